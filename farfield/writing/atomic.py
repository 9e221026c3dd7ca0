"""Replacing files and folders whole or not at all, also under kill -9 or on a full disk.

The new output is written into a hidden staging folder beside the old one, and then renamed. A writer holds a
lock in its staging folder, so the next writer can tell which ones a killed process left, and removes them.
"""

import contextlib
import ctypes
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from farfield._utils.hashing import digest_bytes

_STAGING = ".farfield-partial-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # macOS's RENAME_SWAP is 2 as well


def follow_links(path: Path) -> Path:
    """Return the file that writing to `path` would change. A link to an output stays a link."""
    if path.is_symlink() and _STAGING in str(path.readlink()):  # left by a kill in `_link_together`
        return Path(os.path.realpath(path.parent), path.name)
    return Path(os.path.realpath(path))


@contextlib.contextmanager
def replacing(targets: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield a path to write for each target. If the block ends well, they replace the targets together."""
    parent = targets[0].parent
    prefix = f"{_STAGING}{digest_bytes(os.fsencode(targets[0].name)).hex()[:8]}-"
    parent.mkdir(parents=True, exist_ok=True)
    for abandoned in parent.glob(f"{prefix}*"):
        with contextlib.suppress(Timeout, OSError), FileLock(abandoned / "lock", timeout=0):
            _remove_staging(abandoned, targets)
    staging = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        with FileLock(staging / "lock"):
            (staging / "old").mkdir()
            (staging / "new").mkdir()
            staged = [staging / "new" / target.name for target in targets]
            yield staged
            for new, target in zip(staged, targets, strict=True):
                _finish(new, target)
            if len(targets) > 1:
                with contextlib.suppress(OSError):  # a file system without links gets the renames alone
                    _link_together(staging, targets)
            for new, target in zip(staged, targets, strict=True):
                _rename(new, target, staging)
    finally:
        _remove_staging(staging, targets)


def _finish(new: Path, old: Path) -> None:
    """Sync a new file or folder, and give it the old one's permissions, so that a private one stays so."""
    if new.is_dir():
        for member in new.iterdir():
            _finish(member, old / member.name)
    else:
        with new.open("rb") as file:
            os.fsync(file.fileno())
    if old.exists():
        with contextlib.suppress(OSError):  # only root can give a file away
            os.chown(new, -1, old.stat().st_gid)
            os.chown(new, old.stat().st_uid, -1)
        with contextlib.suppress(OSError):  # FAT and CIFS have no permissions
            shutil.copymode(old, new)


def _link_together(staging: Path, targets: Sequence[Path]) -> None:
    """Switch several files to their new content at one instant.

    Each becomes a link through `staging/current`, which leads to the old files, and then to the new ones.
    """

    def link(name: Path, leads_to: str) -> None:
        (staging / "link").symlink_to(leads_to)
        (staging / "link").replace(name)

    for target in filter(Path.exists, targets):
        os.link(target, staging / "old" / target.name)
    link(staging / "current", "old")
    for target in targets:
        link(target, os.path.relpath(staging / "current" / target.name, target.parent))
    link(staging / "current", "new")


def _rename(new: Path, target: Path, staging: Path) -> None:
    if not target.is_dir():
        new.replace(target)
    elif not _swap_folders(new, target):
        target.rename(staging / "old" / target.name)  # `_remove_staging` puts it back after a kill here
        new.rename(target)


def _swap_folders(first: Path, second: Path) -> bool:
    """Exchange two folders in one step. Return False where the file system cannot, as NFS cannot."""
    libc, one, other = ctypes.CDLL(None, use_errno=True), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _RENAME_EXCHANGE)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(one, other, _RENAME_EXCHANGE)
    else:
        return False
    if failed and ctypes.get_errno() not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return not failed


def _remove_staging(staging: Path, targets: Sequence[Path]) -> None:
    """Delete a staging folder, after moving out whatever a target still needs from it."""
    for target in targets:
        if target.is_symlink() and staging.name in str(target.readlink()):
            if target.exists():
                target.resolve().replace(target)
            else:
                target.unlink()
        elif (old := staging / "old" / target.name).is_dir() and not target.exists():
            old.rename(target)
    shutil.rmtree(staging, ignore_errors=True)
