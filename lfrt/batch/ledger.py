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
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from lfrt.core.errors import Error
from lfrt.core.io.atomic import refuse_existing

BOOKS = ".lfrt"
VERSION = 1
LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")  # that file browsers add by themselves


def _stamps(output: Path) -> dict[str, str]:
    files = [f for f in output.rglob("*") if f.name not in LITTER] if output.is_dir() else [output]
    leaves = (f for f in files if f.is_symlink() or not f.is_dir() or not any(f.iterdir()))
    stats = {f.relative_to(output).as_posix(): f.lstat() for f in leaves}
    return {name: f"{stat.st_size} {stat.st_mtime_ns}" for name, stat in stats.items()}


def _is_untouched(output: Path, record: dict[str, Any]) -> bool:
    return bool(_stamps(output).items() <= record["stamps"].items())


def _check_untouched(output: Path, record: dict[str, Any]) -> None:
    if not _is_untouched(output, record):
        raise Error(f"{output} is out of date, but has changed since lfrt wrote it. Move it away.")


class Entry(NamedTuple):
    name: str
    recipe: str  # a digest of all that decides the output
    source: list[str]  # the paths that it is made from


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

    def count_attempt(self, name: str) -> int:
        """How often this job has started that work, this time included."""
        self._scratch.mkdir(exist_ok=True)
        with (self._scratch / f"{name}.attempts").open("ab") as marks:
            marks.write(b".")
            return marks.tell()

    def _record(self, entry: str) -> dict[str, Any] | None:
        """None unless its output is there too."""
        try:
            record: dict[str, Any] = json.loads(
                (self.folder / BOOKS / f"{entry}.json").read_bytes()
            )
            name = record["output"]
            version = record["version"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        if version > VERSION:
            raise Error(f"A newer lfrt wrote {self.folder / name}. Upgrade lfrt.")
        return record if Path(name).name == name and (self.folder / name).exists() else None

    def belongs_to_other_input(self, entry: Entry) -> bool:
        """Whether this name holds the output of another input, or of one that is not known."""
        record = self._record(entry.name)
        if record is None or record.get("source") == entry.source:
            return False
        has_moved = not any(Path(path).exists() for path in record.get("source", ()))
        return not (has_moved and record["recipe"] == entry.recipe)

    def _records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for file in sorted((self.folder / BOOKS).glob("*.json")):
            if record := self._record(file.stem):
                yield file.stem, record

    def outputs(self) -> set[Path]:
        return {self.folder / record["output"] for _, record in self._records()}

    def made_from(self, source: list[str]) -> list[tuple[str, str]]:
        """The name of each entry that has this source, and that of its output."""
        return [(e, r["output"]) for e, r in self._records() if r.get("source") == source]

    def remove(self, entry: str) -> bool:
        """Unless the user has changed its output."""
        record = self._record(entry)
        if record is None or not _is_untouched(output := self.folder / record["output"], record):
            return False
        self._scratch.mkdir(exist_ok=True)
        output.replace(self._scratch / f"{entry}.stale")  # at once; the scratch is cleared later
        (self.folder / BOOKS / f"{entry}.json").unlink()
        return True

    def notes_if_done(self, entry: Entry) -> list[str] | None:
        """If it is not done, whatever is there may be replaced: it holds nothing of the user's."""
        record = self._record(entry.name)
        if record is None:
            return None
        output = self.folder / record["output"]
        if record["recipe"] == entry.recipe and _stamps(output).keys() >= record["stamps"].keys():
            return list(record.get("notes", []))
        _check_untouched(output, record)
        return None

    @contextmanager
    def writing(self, entry: Entry, name: str, notes: list[str]) -> Iterator[Path]:
        """Yield a scratch path to make the output at. `notes` are recorded as they are by then."""
        old = self._record(entry.name)
        target = self.folder / name
        if not (old and old["output"] == name):
            refuse_existing(target)
        self._scratch.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            made = Path(folder, "new", name)
            record = Path(folder, "record")
            made.parent.mkdir()
            yield made
            facts = {
                "version": VERSION,
                "output": name,
                "recipe": entry.recipe,
                "source": entry.source,
            }
            record.write_text(
                json.dumps(facts | {"stamps": _stamps(made), "notes": notes}), "utf-8"
            )
            if old and (replaced := self.folder / old["output"]).exists():
                _check_untouched(replaced, old)  # again, since making it may take hours
                replaced.replace(Path(folder, "old"))
            refuse_existing(target)
            record.replace(self.folder / BOOKS / f"{entry.name}.json")
            made.replace(target)
