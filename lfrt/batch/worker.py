"""One engine over many tasks. Reading, inference and writing each have a thread."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.aligning import rig_and_order
from lfrt.batch.job import Job, Outcome, failure
from lfrt.batch.ledger import Entry
from lfrt.batch.outputs import Convergence
from lfrt.batch.tasks import Task
from lfrt.batch.watching import Watcher
from lfrt.core.crops import cameras_of
from lfrt.core.display import parallax_of
from lfrt.core.errors import Error
from lfrt.core.intake import refuse_black
from lfrt.core.io.takes import Take
from lfrt.core.orientation import ORIENTATIONS, Orientation
from lfrt.core.rig import Rig
from lfrt.reconstruction import check_match, in_stored_order, is_mismatched
from lfrt.runtime.selection import select_views
from lfrt.runtime.streaming import FrameStream

WAITING_RESULTS = 2


class _Setup(NamedTuple):
    """What is measured once for a scene, or for a whole take."""

    rig: Rig | None
    order: Orientation
    toward: Convergence
    take: Take | None


@dataclass(eq=False)
class _Progress:
    """What the three threads share of one task."""

    task: Task
    entry: Entry = field(init=False)
    setup: _Setup = field(init=False)
    moments: Sequence[int] = (0,)
    watcher: Watcher | None = None
    notes: list[str] = field(default_factory=list)
    error: Exception | None = None


Frame = tuple[_Progress, int, NDArray[Any] | None]  # None follows an error


class Worker:
    def __init__(self, job: Job) -> None:
        self.job, self.engine = job, job.running.load(job.models, many_frames=True)
        self._description = description = self.engine.manifest.description
        if description.makes_map and job.form.kind not in ("npy", "mat", "h5"):
            raise Error("The result is a map, which a picture would clip. Use --to npy, mat or h5.")
        self._wanted = job.form.positions(description)
        select_views(description, self._wanted, raw=False, every=False)  # refuse at once
        self._last_take: tuple[object, _Setup] | None = None  # its segments share it

    def run(
        self, tasks: Iterable[Task], advanced: Callable[[float], object] = float
    ) -> Generator[Outcome, None, None]:
        """`advanced` gets the share of a task that each frame was."""
        frames = (frame for task in tasks for frame in self._read(_Progress(task)))
        with closing(FrameStream(self._infer, 1, WAITING_RESULTS, None).results(frames)) as results:
            for progress, made in itertools.groupby(results, lambda frame: frame[0]):
                try:
                    yield Outcome(
                        progress.task.name,
                        "made",
                        self._write(progress, made, advanced),
                        progress.notes,
                    )
                except Exception as error:  # whatever one input causes, the others go on
                    progress.error = error
                    yield failure(progress.task, error)

    def _read(self, progress: _Progress) -> Iterator[Frame]:
        try:
            progress.entry = self.job.entry(progress.task)  # first, in case the input is changing
            frames = self._take(progress) if progress.task.is_take else self._scene(progress)
            for number, cameras in zip(progress.moments, frames, strict=True):
                if progress.error:
                    return
                if progress.watcher:
                    progress.watcher.see_cameras(number, cameras)
                rig = progress.setup.rig
                yield progress, number, rig.apply(cameras) if rig else cameras
        except Exception as error:
            progress.error = error
            yield progress, 0, None

    def _scene(self, progress: _Progress) -> Iterable[NDArray[Any]]:
        task, description = progress.task, self._description
        stored = self.job.reading.open(task.paths[0])
        cameras = cameras_of(stored, description.views_in, description.views_out)
        refuse_black(cameras, task.name)
        progress.setup = self._set_up([cameras], task.name, None, is_rig=stored.grid == (2, 2))
        return [cameras]

    def _take(self, progress: _Progress) -> Iterable[NDArray[Any]]:
        task = progress.task
        if self._last_take is None or self._last_take[0] != (task.paths, task.stamps()):
            take = Take(task.paths, self._description.views_in, self.job.reading.layout)
            self._last_take = (
                (task.paths, task.stamps()),
                self._set_up(take.samples(), task.name, take, is_rig=True),
            )
        progress.setup = self._last_take[1]
        found = progress.setup.take
        assert found is not None
        moments = task.frames or range(len(found))
        progress.moments, progress.watcher = found.whole(moments), Watcher(found.camera_name)
        if gaps := found.gaps(moments):
            progress.notes.append(
                f"{'; '.join(gaps)}. Those moments are left out, and the rest keep their times."
            )
        if not progress.moments:
            raise Error(f"{'; '.join(gaps)}, so there is nothing to make.")
        return found.read(progress.moments)

    def _set_up(
        self, samples: list[NDArray[Any]], name: str, take: Take | None, *, is_rig: bool
    ) -> _Setup:
        job, toward = self.job, Convergence(0, 0)
        rig, order = rig_and_order(samples, name, job.rig, job.reading.orientation, is_rig=is_rig)
        if job.form.kind == "quilt" or (job.form.kind == "video" and take is None):
            found = [
                parallax_of(order.apply(rig.apply(frame) if rig else frame)) for frame in samples
            ]
            description = self._description
            middle = (
                float(np.median([each.middle for each in found]))
                * (description.views_in - 1)
                * description.scale
            )
            shift = middle if job.focus is None else job.focus * (description.views_out - 1)
            toward = Convergence(shift, int(np.sign(sum(each.near for each in found))))
        return _Setup(rig, order, toward, take)

    def _infer(self, frame: Frame, taken: Callable[[], None]) -> Frame:
        taken()
        progress, number, cameras = frame
        if cameras is None or progress.error:
            return progress, number, None
        try:
            order, form = progress.setup.order, self.job.form
            # A display's views move the right way, however the cameras were stored.
            if form.kind == "quilt" or (
                form.kind == "video" and not (progress.watcher or form.select)
            ):
                cameras, order = order.apply(cameras), ORIENTATIONS["as-stored"]
            views, unmatched = in_stored_order(self.engine, cameras, order, self._wanted)
            if progress.watcher is None:
                check_match(progress.task.name, self.engine, unmatched, self.job.force)
            elif unmatched and is_mismatched(self.engine, unmatched):
                progress.watcher.see_mismatch(number, unmatched)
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
                advanced(1 / len(progress.moments))
            self._judge(progress)

        task, form, frames = progress.task, self.job.form, checked()
        first = next(frames)
        name, (_, _, toward, take) = form.name(task.name, first[1], task.is_take), progress.setup
        with self.job.ledger.writing(progress.entry, name, progress.notes) as path:
            if take is None:
                form.write_scene(path, first[1], toward)
            else:
                times = take.seconds - take.seconds[first[0]]
                form.write_take(
                    path,
                    ((n, times[n], views) for n, views in itertools.chain([first], frames)),
                    take.rate,
                    toward,
                )
        return name

    def _judge(self, progress: _Progress) -> None:
        """Once every frame has been seen, so that all the bad ones are named."""
        if progress.watcher and (findings := "; ".join(progress.watcher.findings())):
            if progress.watcher.has_faults and not self.job.force:
                raise Error(
                    f"{findings}. --segment keeps the good parts, and --force writes them all."
                )
            progress.notes.append(f"{findings}.")
