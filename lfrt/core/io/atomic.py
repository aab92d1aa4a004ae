"""Outputs that appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from lfrt.core.errors import Error

SCRATCH = ".lfrt-scratch-"  # starts the name of a folder in which an output is being made
LOCK = "lock"
MADE = "made"


def refuse_existing(path: Path) -> None:
    """An empty folder may be filled; anything else at the path is the user's."""
    if path.is_dir() and all(e.name.startswith((SCRATCH, "lost+found")) for e in path.iterdir()):
        return
    if os.path.lexists(path):
        raise Error(
            f"{path} already exists, and lfrt overwrites nothing. Remove it or name another."
        )


@contextmanager
def staged(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield a scratch path to make a file or folder at, and move that to `path` on success."""
    target = path.resolve()
    try:
        if not replace:
            refuse_existing(path)
        # A folder that exists is filled from inside: it may be a mount point, or a shell's own.
        fills = target.is_dir() and not replace
        with _scratch_in(target if fills else target.parent) as scratch:
            yield (made := scratch / target.name)
            if not replace:
                refuse_existing(path)
            if fills and made.is_dir():
                for entry in list(made.iterdir()):
                    entry.replace(target / entry.name)
            else:
                made.replace(target)
    except OSError as error:
        raise Error(
            f"Cannot write {path}: {error.strerror or error}. Check the path and the free space."
        ) from error


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """Locked while it is in use, so that the next writer can remove what a killed one left."""
    folder.mkdir(parents=True, exist_ok=True)
    for left in folder.glob(f"{SCRATCH}*/{MADE}"):
        with suppress(OSError), FileLock(left.with_name(LOCK), timeout=0):
            shutil.rmtree(left.parent)
    scratch = Path(tempfile.mkdtemp(prefix=SCRATCH, dir=folder))
    try:
        with FileLock(scratch / LOCK):
            (scratch / MADE).mkdir()
            yield scratch / MADE
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
