"""Things that are slow to make and depend on the machine, stored under all that they depend on.

An entry is a file and a readable record beside it. It is used only if the record matches.
"""

import atexit
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from lfrt.core.errors import Error
from lfrt.core.io.atomic import staged

log = logging.getLogger("lfrt")

Key = Mapping[str, Any]

COMPILER_CACHES = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("LFRT_CACHE") or Path(base, "lfrt"))


@contextmanager
def library_caches(variables: Mapping[str, str], folder: Path | None = None) -> Iterator[None]:
    """Points each of these environment variables at its subfolder, for the length of the block.

    They lie under `folder`, or else under the cache. If that cannot be written, they are temporary.
    """
    with ExitStack() as restore:
        folder = folder or cache_folder()
        try:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
                probe.write(b"?")
        except OSError as error:
            _warn_once(folder, error.strerror)
            folder = _temporary_folder()
        for variable, name in variables.items():
            if variable in os.environ:
                restore.callback(os.environ.__setitem__, variable, os.environ[variable])
            else:
                restore.callback(os.environ.pop, variable, None)
            os.environ[variable] = str((folder / name).absolute())
        yield


@cache
def _temporary_folder() -> Path:
    """It lasts as long as the program, which may load what was compiled into it at any time."""
    folder = tempfile.mkdtemp(prefix="lfrt-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def without_caches(variables: Mapping[str, str]) -> AbstractContextManager[None]:
    """For a second try, in case the first one met a damaged entry."""
    return library_caches(variables, _temporary_folder())


@cache
def _warn_once(folder: Path, cause: str | None) -> None:
    log.warning("Cannot use the cache %s (%s), which costs time. Set LFRT_CACHE.", folder, cause)


def entry_path(folder: Path, key: Key, suffix: str) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return folder / f"{digest[:24]}{suffix}"


def lookup(folder: Path, key: Key, suffix: str) -> bytes | None:
    path = entry_path(folder, key, suffix)
    try:
        data = path.read_bytes()
        record = _record_path(path).read_text("utf-8")
        return data if json.loads(record) == json.loads(_record(key, data)) else None
    except (OSError, ValueError):
        return None


def store(folder: Path, key: Key, suffix: str, data: bytes) -> None:
    path = entry_path(folder, key, suffix)
    for target, content in ((path, data), (_record_path(path), _record(key, data).encode())):
        with staged(target, replace=True) as scratch:
            scratch.write_bytes(content)


def replace(key: Key, suffix: str, data: bytes) -> None:
    """A cache that cannot be written only costs time, so that is a warning."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        store(cache_folder(), key, suffix, data)
    except (Error, OSError) as error:
        _warn_once(cache_folder(), getattr(error.__cause__ or error, "strerror", None))


def cached(key: Key, suffix: str, make: Callable[[], bytes]) -> bytes:
    """Of several processes that want one entry, one makes it while the others wait."""
    folder = cache_folder()
    if (data := lookup(folder, key, suffix)) is not None:
        return data
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            held.enter_context(FileLock(entry_path(folder, key, ".lock")))
        except OSError as error:
            _warn_once(folder, error.strerror)
            return make()
        if (data := lookup(folder, key, suffix)) is None:
            data = make()
            replace(key, suffix, data)
        return data


def _record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _record(key: Key, data: bytes) -> str:
    return json.dumps({**key, "sha256": hashlib.sha256(data).hexdigest()}, indent=1)
