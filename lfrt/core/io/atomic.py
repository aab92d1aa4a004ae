"""Outputs that appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lfrt.core.errors import Error


def refuse_existing(path: Path) -> None:
    """An empty folder may be filled; anything else at the path is the user's."""
    if path.is_dir() and not any(path.iterdir()):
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
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
        try:
            yield scratch / target.name
            if not replace:
                refuse_existing(path)
            _move(scratch / target.name, target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise Error(
            f"Cannot write {path}: {error.strerror or error}. Check the path and the free space."
        ) from error


def _move(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir() and (target == Path.cwd() or target.is_mount()):
        # Replacing these would strand the user's shell, or fail.
        for entry in list(source.iterdir()):
            shutil.move(entry, target)
    else:
        source.replace(target)
