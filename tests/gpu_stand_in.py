"""torch's CPU arrays, held to a GPU's rules, so that tests without a GPU catch what would fail on one."""

import contextlib

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class Traffic(TorchFunctionMode):
    """Counts the bytes that are sent, and refuses any other mixing of tensors with NumPy's arrays."""

    sent = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        arrays = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, np.ndarray)]
        assert function is not torch.Tensor.__array__, "NumPy was given a tensor"
        assert not arrays or function is torch.asarray, f"{function} was given a NumPy array"
        self.sent += sum(array.nbytes for array in arrays)
        result = function(*arguments, **(keywords or {}))
        assert not (isinstance(result, torch.Tensor) and result.is_meta), f"{function} was given no device"
        return result


@contextlib.contextmanager
def strict_torch():
    """Yields the `Traffic`. A tensor that is made without naming its device is an error."""
    with torch.device("meta"), Traffic() as traffic:
        yield traffic
