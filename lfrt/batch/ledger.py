"""Which outputs a folder holds, and what made them. A kill at any moment leaves it true.

An old output goes first, then its record changes, and the new output arrives last.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lfrt.core.errors import Error
from lfrt.core.io.atomic import refuse_existing

BOOKS = ".lfrt"
VERSION = 1


def _stamps(output: Path) -> dict[str, str]:
    """Hidden files are left out, since file browsers add their own."""
    files = output.rglob("[!.]*") if output.is_dir() else [output]
    stats = {f.relative_to(output).as_posix(): f.stat() for f in files if f.is_file()}
    return {name: f"{stat.st_size} {stat.st_mtime_ns}" for name, stat in stats.items()}


@dataclass(frozen=True)
class Ledger:
    folder: Path

    @property
    def _scratch(self) -> Path:
        return self.folder / BOOKS / "scratch"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """For one whole job, which also clears what a killed one left."""
        try:
            self._scratch.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.folder / BOOKS / "lock").acquire(blocking=False)
        except Timeout as error:
            raise Error(f"Another batch is writing to {self.folder}. Wait for it.") from error
        except OSError as error:
            raise Error(
                f"Cannot write to {self.folder}: {error.strerror}. Name another."
            ) from error
        with lock:
            shutil.rmtree(self._scratch, ignore_errors=True)
            try:
                yield
            finally:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def is_claimed(self) -> bool:
        return (self.folder / BOOKS).is_dir()

    def _record(self, entry: str) -> dict[str, Any] | None:
        """None unless its output is there too."""
        try:
            record: dict[str, Any] = json.loads(
                (self.folder / BOOKS / f"{entry}.json").read_bytes()
            )
            name, version = record["output"], record["version"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        if version > VERSION:
            raise Error(f"A newer lfrt wrote {self.folder / name}. Upgrade lfrt.")
        return record if Path(name).name == name and (self.folder / name).exists() else None

    def is_done(self, entry: str, recipe: str) -> bool:
        """If not, whatever is there may be replaced: it holds nothing of the user's."""
        record = self._record(entry)
        if record is None:
            return False
        stamps = _stamps(output := self.folder / record["output"])
        if record["recipe"] == recipe and stamps.keys() >= record["stamps"].keys():
            return True
        if not stamps.items() <= record["stamps"].items():
            raise Error(
                f"{output} is out of date, but has changed since lfrt wrote it. Move it away."
            )
        return False

    @contextmanager
    def writing(self, entry: str, recipe: str, name: str) -> Iterator[Path]:
        """Yield a scratch path to make the output at."""
        old, target = self._record(entry), self.folder / name
        if not (old and old["output"] == name):
            refuse_existing(target)
        self._scratch.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            made, record = Path(folder, "new", name), Path(folder, "record")
            made.parent.mkdir()
            yield made
            facts = {"version": VERSION, "output": name, "recipe": recipe, "stamps": _stamps(made)}
            record.write_text(json.dumps(facts), "utf-8")
            if old:
                (self.folder / old["output"]).replace(Path(folder, "old"))
            refuse_existing(target)
            record.replace(self.folder / BOOKS / f"{entry}.json")
            made.replace(target)
