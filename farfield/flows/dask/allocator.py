"""Giving a worker that farfield did not start the allocator settings of those that it does."""

import ctypes
import functools
import platform

from farfield._utils.children import KEEP_FREED_MEMORY

_MALLOPT_PARAMETERS = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}  # from malloc.h


@functools.cache
def keep_freed_memory() -> None:
    """Let glibc reuse freed memory in this process.

    Dask's nanny has it return each freed array to the system, which then clears the pages of every new
    temporary. That halves the speed of the analysis.
    """
    if platform.libc_ver()[0] == "glibc":
        for name, value in KEEP_FREED_MEMORY.items():
            ctypes.CDLL(None).mallopt(_MALLOPT_PARAMETERS[name], int(value))
