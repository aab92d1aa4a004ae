"""Things that are slow to make and depend on the machine, stored under all that they depend on.

An entry is a file and a readable record beside it. It is used only if the record matches.
"""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock

from lfrt.core.errors import Error
from lfrt.core.io.atomic import staged

log = logging.getLogger("lfrt")

Key = Mapping[str, Any]


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("LFRT_CACHE") or Path(base, "lfrt"))


def entry_path(folder: Path, key: Key, suffix: str) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return folder / f"{digest[:24]}{suffix}"


def lookup(folder: Path, key: Key, suffix: str) -> bytes | None:
    path = entry_path(folder, key, suffix)
    try:
        data, record = path.read_bytes(), _record_path(path).read_text("utf-8")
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
        store(cache_folder(), key, suffix, data)
    except Error as error:
        log.warning("%s", error)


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
            log.warning("Cannot use the cache %s (%s). Set LFRT_CACHE.", folder, error.strerror)
            return make()
        if (data := lookup(folder, key, suffix)) is None:
            data = make()
            replace(key, suffix, data)
        return data


def _record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _record(key: Key, data: bytes) -> str:
    return json.dumps({**key, "sha256": hashlib.sha256(data).hexdigest()}, indent=1)
