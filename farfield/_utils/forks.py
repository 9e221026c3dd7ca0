"""Letting a process that was forked from a service run networks. This module does not import torch."""

import functools
import os
import sys
import threading

TORCH_LOCK = threading.RLock()  # torch's flags and seed, and a network's hooks, are shared by all threads
PILLOW_LOCK = threading.Lock()  # one image may be given twice, and two threads cannot read its file at once


@functools.cache
def prepare_for_forks() -> None:
    """Give torch one thread in forked processes. They inherit OpenMP's pool without its threads, and hang.

    A fork also waits for the locks, since a thread that holds one would not be there to release it.
    """
    if os.name != "posix":
        return
    for lock in (PILLOW_LOCK, TORCH_LOCK):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    os.register_at_fork(after_in_child=_use_one_thread)


def _use_one_thread() -> None:
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
