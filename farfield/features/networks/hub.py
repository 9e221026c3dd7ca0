"""Pinning a Hugging Face repository to a commit."""

from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from farfield.errors import InputError, explain


def pin(repository: str, revision: str | None, filenames: Sequence[str]) -> str:
    """The commit that `revision` means, after fetching the first of `filenames` that it has.

    A copy in the local cache wins, so that what `farfield fetch` downloaded works offline.
    """
    for name in filenames:
        if isinstance(
            cached := huggingface_hub.try_to_load_from_cache(repository, name, revision=revision), str
        ):
            return _commit(cached)
    for name in filenames:
        try:
            return _commit(huggingface_hub.hf_hub_download(repository, name, revision=revision))
        except hub_errors.RemoteEntryNotFoundError:
            continue
        except Exception as error:  # the hub's client passes on whatever its HTTP library raises
            at = f" at revision {revision}" if revision else ""
            raise InputError(
                f"Cannot download {repository}{at} from Hugging Face: "
                f"{explain(error).splitlines()[0]}\nCheck the name and the network, run `farfield "
                "fetch` where there is one, or give a `checkpoint:` file."
            ) from None
    raise InputError(f"Cannot download {repository} from Hugging Face: it has no {filenames[0]}.")


def _commit(cached_file: str) -> str:
    parts = Path(cached_file).parts
    return parts[len(parts) - parts[::-1].index("snapshots")]
