"""The detectors that Mahalanobis is judged against. For all, a higher score means more in-distribution.

To add one, write its class in the file of its family, and name it in `detectors/registry.py`.
"""

from farfield._utils.hashing import JsonObject
from farfield.detectors.registry import RIVALS
from farfield.detectors.registry import NotApplicableError as NotApplicableError
from farfield.detectors.rivals.alignment import *  # noqa: F403
from farfield.detectors.rivals.base import LinearHead as LinearHead
from farfield.detectors.rivals.base import Rival as Rival
from farfield.detectors.rivals.logits import *  # noqa: F403
from farfield.detectors.rivals.neighbours import *  # noqa: F403
from farfield.detectors.rivals.shaping import *  # noqa: F403
from farfield.detectors.rivals.subspaces import *  # noqa: F403
from farfield.errors import require_known


def make_rival(name: str, arguments: JsonObject, head: LinearHead | None) -> Rival:
    """Build an unfitted rival from its name in a study, and refuse unknown arguments."""
    rival: Rival = globals()[RIVALS[name].estimator]()
    for argument in arguments:
        require_known(f"argument of {name}", argument, set(rival.get_params()) - {"head"})
    rival.set_params(**arguments)
    if rival.needs.logits:
        rival.set_params(head=head)
    return rival
