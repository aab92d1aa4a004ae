"""One engine over many tasks. Reading, inference and writing each have a thread."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.batch.job import Job, Outcome, failure
from lfrt.batch.tasks import Task
from lfrt.core.crops import cameras_of
from lfrt.core.errors import Error
from lfrt.core.intake import orientation_of
from lfrt.core.io import video
from lfrt.core.orientation import ORIENTATIONS, Orientation
from lfrt.reconstruction import check_match, in_stored_order
from lfrt.runtime.selection import select_views
from lfrt.runtime.streaming import FrameStream

WAITING_RESULTS = 2


@dataclass(eq=False)
class _Progress:
    """What the three threads share of one task."""

    task: Task
    entry: tuple[str, str] = ("", "")
    frames: range = field(default_factory=lambda: range(1))
    rate: Fraction = Fraction(1)
    order: Orientation | None = None
    error: Exception | None = None


Frame = tuple[_Progress, int, NDArray[Any] | None]  # None follows an error


class Worker:
    def __init__(self, job: Job) -> None:
        self.job, self.engine = job, job.running.load(job.models)
        self._description = self.engine.manifest.description
        self._wanted = job.form.positions(self._description)
        select_views(self._description, self._wanted, raw=False, every=False)  # refuse at once

    def run(
        self, tasks: Iterable[Task], advanced: Callable[[float], object] = float
    ) -> Generator[Outcome, None, None]:
        """`advanced` gets the share of a task that each frame was."""
        frames = (frame for task in tasks for frame in self._read(_Progress(task)))
        with closing(FrameStream(self._infer, 1, WAITING_RESULTS, None).results(frames)) as results:
            for progress, made in itertools.groupby(results, lambda frame: frame[0]):
                try:
                    yield Outcome(progress.task.name, "made", self._write(progress, made, advanced))
                except Exception as error:  # whatever one input causes, the others go on
                    progress.error = error
                    yield failure(progress.task, error)

    def _read(self, progress: _Progress) -> Iterator[Frame]:
        task, description = progress.task, self._description
        try:
            progress.entry = self.job.entry(task)  # before reading, in case the input is changing
            if task.is_take:
                frames = self._decoded(progress)
            else:
                stored = self.job.reading.open(task.paths[0])
                frames = iter([cameras_of(stored, description.views_in, description.views_out)])
            for number, cameras in zip(progress.frames, frames, strict=True):
                if progress.error:
                    return
                if progress.order is None:
                    progress.order = orientation_of(
                        cameras, task.name, self.job.reading.orientation
                    )
                yield progress, number, cameras
        except Exception as error:
            progress.error = error
            yield progress, 0, None

    def _decoded(self, progress: _Progress) -> Iterator[NDArray[Any]]:
        paths, side = progress.task.paths, self._description.views_in
        if len(paths) != side * side:
            raise Error(
                f"There are {len(paths)} videos, but the model takes {side}x{side} cameras. "
                "Give each take its own folder."
            )
        indices = [video.index_of(path) for path in paths]
        lengths = [f"{len(index.times)} frames at {float(index.rate):.2f}" for index in indices]
        if len(set(lengths)) > 1 or not indices[0].times:
            listed = ", ".join(f"{p.name} has {n}" for p, n in zip(paths, lengths, strict=True))
            raise Error(f"The videos are not in step: {listed} a second. Trim them to match.")
        progress.rate = indices[0].rate
        progress.frames = progress.task.frames or range(len(indices[0].times))
        readers = [
            video.read_frames(*pair, progress.frames) for pair in zip(paths, indices, strict=True)
        ]
        return (_stacked(views, side) for views in zip(*readers, strict=True))

    def _infer(self, frame: Frame, taken: Callable[[], None]) -> Frame:
        taken()
        progress, number, cameras = frame
        if cameras is None or progress.order is None or progress.error:
            return progress, number, None
        try:
            order = progress.order
            if self.job.form.kind == "quilt":  # it moves sideways, however the views were stored
                cameras, order = order.apply(cameras), ORIENTATIONS["as-stored"]
            views = in_stored_order(self.engine, cameras, order, self._wanted)
            if number == progress.frames.start:
                check_match(progress.task.name, self.engine.stats, self.job.force)
        except Exception as error:
            progress.error = error
            return progress, number, None
        return progress, number, views

    def _write(
        self, progress: _Progress, made: Iterator[Frame], advanced: Callable[[float], object]
    ) -> str:
        def checked() -> Iterator[tuple[int, NDArray[Any]]]:
            for _, number, views in made:
                if views is None:
                    assert progress.error
                    raise progress.error
                yield number, views
                advanced(1 / len(progress.frames))

        task, form, frames = progress.task, self.job.form, checked()
        first = next(frames)
        name = form.name(task.name, first[1], task.is_take)
        with self.job.ledger.writing(*progress.entry, name) as path:
            if task.is_take:
                form.write_take(path, itertools.chain([first], frames), progress.rate)
            else:
                form.write_scene(path, first[1])
        return name


def _stacked(views: tuple[NDArray[Any], ...], side: int) -> NDArray[Any]:
    if len({(view.shape, view.dtype) for view in views}) > 1:
        raise Error("The videos differ in size or depth. Convert them to one.")
    return np.stack(views).reshape(side, side, *views[0].shape)
