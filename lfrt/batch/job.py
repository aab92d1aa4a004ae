"""What a batch is asked to do, in a form that can travel to a worker."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from lfrt.batch.ledger import Entry, Ledger
from lfrt.batch.tasks import Task, segments
from lfrt.capture import NO_RIG
from lfrt.core.errors import Error, brief
from lfrt.core.io.atomic import staged
from lfrt.core.io.naming import usual_grid
from lfrt.core.io.takes import Take
from lfrt.core.io.writing import is_one_file
from lfrt.core.ordering import AUTO
from lfrt.core.rig import Rig
from lfrt.outputs.form import Form
from lfrt.runtime.bundle.folder import MANIFEST, open_bundle
from lfrt.scenes import ModelChoice
from lfrt.settings import DisplayOptions, EngineOptions, InputOptions, ViewOptions

SEGMENT = re.compile(r"_\d{6,}$")


class Outcome(NamedTuple):
    name: str
    state: Literal["made", "skipped", "failed"]
    detail: str = ""
    notes: Sequence[str] = ()  # what the user should know about an output


def failure(task: Task, error: Exception) -> Outcome:
    cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {brief(error)}."
    return Outcome(task.name, "failed", cause)


@dataclass(frozen=True)
class Job:
    models: ModelChoice
    form: Form
    running: EngineOptions
    reading: InputOptions
    force: bool
    rig: str

    def writing(self, entry: Entry, name: str, notes: list[str]) -> AbstractContextManager[Path]:
        """Yields a scratch path to make an output at."""
        raise NotImplementedError

    @cached_property
    def settings(self) -> str:
        """All that changes the pictures. A back end does not, and nor does an exact tiling."""
        running = self.running
        bundles = [
            (open_bundle(model).path / MANIFEST).read_text("utf-8")
            for model in self.models.possible
        ]
        inexact = running.precision, running.accept_tiling_error
        rig = self.rig if self.rig in (AUTO, NO_RIG) else Rig.load(self.rig).corrections()
        form = self.form
        stated = {
            "depth": running.bits,
            "rig": None if rig == AUTO else rig,
            "views": None if form.spread == ViewOptions() else asdict(form.spread),
            "display": None if form.wishes == DisplayOptions() else asdict(form.wishes),
            "tiles": [running.tile, running.memory_limit] if running.accept_tiling_error else None,
        }
        # Options that were left out do not count, so that adding one outdates no record.
        options = [{name: value} for name, value in stated.items() if value is not None]
        written = {"kind": form.kind, "image_format": form.image_format, "select": form.select}
        return _digest([bundles, inexact, written, asdict(self.reading), *options])

    def take(self, task: Task) -> Take:
        grid = self.reading.sides()
        if grid is None and (self.reading.layout or (self.models.named and len(task.paths) > 1)):
            row = 1, len(task.paths)
            description = self.models.description(row if self.models.named else (2, 2))
            is_left_open = not self.reading.layout and description.spans(usual_grid(row[1]))
            grid = row if description.spans(row) and row[1] > 1 else description.grid.cameras
            grid = None if is_left_open else grid
        return Take(task.paths, grid, self.reading.layout)

    def entry(self, task: Task) -> Entry:
        recipe = _digest([self.settings, task.stamps(), str(task.frames)])
        return Entry(
            f"{task.name}.{self.form.kind}", recipe, [str(path.resolve()) for path in task.paths]
        )


@dataclass(frozen=True)
class SingleJob(Job):
    """That of `lfrt run`, which keeps no record."""

    output: Path

    def path_for(self, name: str, is_take: bool) -> Path:
        """A file that goes into a folder gets the `name` that a batch gives it."""
        is_file = self.form.is_one_file(is_take)
        return self.output / name if is_file and not is_one_file(self.output) else self.output

    def writing(self, entry: Entry, name: str, notes: list[str]) -> AbstractContextManager[Path]:
        return staged(self.path_for(name, is_take=True))


@dataclass(frozen=True)
class BatchJob(Job):
    ledger: Ledger

    def writing(self, entry: Entry, name: str, notes: list[str]) -> AbstractContextManager[Path]:
        return self.ledger.writing(entry, name, notes)

    def named(self, tasks: Sequence[Task], segment: int | None) -> Iterator[Task]:
        """Each task, or its segments, under the first of its names that no other input holds."""
        taken: set[str] = set()
        for task in tasks:
            parts = segments(task, segment, self.take)
            for name in task.names():
                renamed = [
                    replace(part, name=name + part.name.removeprefix(task.name)) for part in parts
                ]
                if name.casefold() not in taken and not any(
                    map(self._belongs_to_other_input, renamed)
                ):
                    break
            taken.add(name.casefold())
            yield from renamed

    def _belongs_to_other_input(self, task: Task) -> bool:
        try:
            return self.ledger.belongs_to_other_input(self.entry(task))
        except (Error, OSError):  # `settled` will say why
            return False

    def settled(self, task: Task) -> Outcome | None:
        """None if there is work to do."""
        try:
            notes = self.ledger.notes_if_done(self.entry(task))
        except (Error, OSError) as error:
            return failure(task, error)
        return None if notes is None else Outcome(task.name, "skipped", notes=notes)

    def remove_stale_segments(self, tasks: Sequence[Task], failed: set[str]) -> Iterator[str]:
        """Those of another length, once a take is whole again. It yields a line for each."""
        takes: dict[tuple[Path, ...], list[Task]] = defaultdict(list)
        for task in tasks:
            if task.is_take:
                takes[task.paths].append(task)
        for paths, parts in takes.items():
            current = {f"{part.name}.{self.form.kind}" for part in parts}
            is_whole = not failed & {part.name for part in parts}
            for entry, output in self.ledger.made_from([str(path.resolve()) for path in paths]):
                name, _, kind = entry.rpartition(".")
                if entry in current or kind != self.form.kind:
                    continue
                if is_whole and SEGMENT.search(name) and self.ledger.remove(entry):
                    yield f"Removed {output}, a segment of another length."
                else:
                    yield f"{output} is left from an earlier run, and is no part of this one."


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
