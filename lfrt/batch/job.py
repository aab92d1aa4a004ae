"""What a batch is asked to do, in a form that can travel to a worker."""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from lfrt.batch.ledger import Ledger
from lfrt.batch.outputs import Form
from lfrt.batch.tasks import Task
from lfrt.core.errors import Error, brief
from lfrt.runtime.bundle.folder import open_bundle
from lfrt.settings import EngineOptions, InputOptions


class Outcome(NamedTuple):
    name: str
    state: Literal["made", "skipped", "failed"]
    detail: str = ""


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

    @cached_property
    def settings(self) -> str:
        """All that changes the pictures. A back end or a tile size does not."""
        bundles = [open_bundle(model).manifest.to_json() for model in self.models]
        inexact = self.running.precision, self.running.accept_tiling_error
        facts = [bundles, inexact, asdict(self.form), asdict(self.reading)]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def entry(self, task: Task) -> tuple[str, str]:
        """The task's name in the ledger, and its recipe."""
        facts = [self.settings, task.stamps(), str(task.frames)]
        return f"{task.name}.{self.form.kind}", hashlib.sha256(
            json.dumps(facts).encode()
        ).hexdigest()

    def settled(self, task: Task) -> Outcome | None:
        """None if there is work to do."""
        if task.fault:
            return Outcome(task.name, "failed", task.fault)
        try:
            return Outcome(task.name, "skipped") if self.ledger.is_done(*self.entry(task)) else None
        except (Error, OSError) as error:
            return failure(task, error)
