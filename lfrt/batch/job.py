"""What a batch is asked to do, in a form that can travel to a worker."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from lfrt.batch.ledger import Entry, Ledger
from lfrt.batch.outputs import Form
from lfrt.batch.tasks import Task, segments
from lfrt.core.errors import Error, brief
from lfrt.core.rig import Rig
from lfrt.runtime.bundle.folder import MANIFEST, open_bundle
from lfrt.settings import EngineOptions, InputOptions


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
    ledger: Ledger
    models: tuple[str | Path, ...]
    form: Form
    running: EngineOptions
    reading: InputOptions
    force: bool
    rig: str = "auto"
    focus: float | None = None

    @cached_property
    def settings(self) -> str:
        """All that changes the pictures. A back end or a tile size does not."""
        bundles = [(open_bundle(model).path / MANIFEST).read_text("utf-8") for model in self.models]
        inexact = self.running.precision, self.running.accept_tiling_error
        rig = (
            None
            if self.rig == "auto"
            else self.rig
            if self.rig == "none"
            else Rig.load(self.rig).offsets.tolist()
        )
        stated = {"bits": self.running.bits, "rig": rig, "focus": self.focus}
        facts = [bundles, inexact, asdict(self.form), asdict(self.reading)]
        return _digest(
            facts + [{name: value} for name, value in stated.items() if value is not None]
        )

    def entry(self, task: Task) -> Entry:
        recipe = _digest([self.settings, task.stamps(), str(task.frames)])
        return Entry(
            f"{task.name}.{self.form.kind}", recipe, [str(path.resolve()) for path in task.paths]
        )

    def named(self, tasks: Sequence[Task], segment: int | None) -> Iterator[Task]:
        """Each task, or its segments, under the first of its names that no other input holds."""
        taken: set[str] = set()
        side = open_bundle(self.models[0]).manifest.description.views_in
        for task in tasks:
            parts = segments(task, segment, side, self.reading.layout)
            for name in task.names():
                renamed = [
                    replace(part, name=name + part.name.removeprefix(task.name)) for part in parts
                ]
                if name.casefold() not in taken and not any(map(self._is_anothers, renamed)):
                    break
            taken.add(name.casefold())
            yield from renamed

    def _is_anothers(self, task: Task) -> bool:
        try:
            return self.ledger.is_anothers(self.entry(task))
        except (Error, OSError):  # `settled` will say why
            return False

    def settled(self, task: Task) -> Outcome | None:
        """None if there is work to do."""
        try:
            notes = self.ledger.notes_if_done(self.entry(task))
        except (Error, OSError) as error:
            return failure(task, error)
        return None if notes is None else Outcome(task.name, "skipped", notes=notes)


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
