"""One engine over many tasks. Reading, inference and writing each have a thread."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from lfrt.batch.job import Job, Outcome, failure
from lfrt.batch.ledger import Entry
from lfrt.batch.setups import Setup, take_setup
from lfrt.batch.tasks import Task
from lfrt.batch.watching import Watcher
from lfrt.capture import Capture
from lfrt.core import terminal
from lfrt.core.errors import Error
from lfrt.core.grid import GridShape
from lfrt.outputs.form import ARRAYS
from lfrt.outputs.presenter import Presenter
from lfrt.outputs.staging import Staging
from lfrt.reconstruction import Result, check_match, is_mismatched
from lfrt.runtime.engine import Engine
from lfrt.runtime.selection import Arrangement, select_views
from lfrt.runtime.streaming import FrameStream
from lfrt.scenes import Models, scene_of

WAITING_RESULTS = 2


@dataclass(eq=False)
class _Progress:
    """What the three threads share of one task."""

    task: Task
    entry: Entry = field(init=False)
    setup: Setup = field(init=False)
    grid: GridShape = field(init=False)  # as it is stored, which decides the model
    moments: Sequence[int] = (0,)
    watcher: Watcher | None = None
    staging: Staging | None = None
    notes: list[str] = field(default_factory=list)
    error: Exception | None = None


class TakeFrame(NamedTuple):
    progress: _Progress
    number: int
    cameras: NDArray[Any] | None = None
    capture: Capture | None = None
    result: Result | None = None  # in place of those two, once it is made. None follows an error.


class Worker:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._engines: dict[Models, Engine] = {}
        if job.models.named:  # refuse at once
            description = self._engine_for((2, 2)).manifest.description
            job.form.check_for(description)
            if description.makes_map and job.form.kind not in ARRAYS:
                raise Error(
                    "The result is a map, which a picture would clip. Use --to npy, mat or h5."
                )
            if not description.each_view:
                spread = job.form.spread
                arrangement = Arrangement(None, spread.sides(), spread.span)
                wanted = job.form.select
                select_views(description, wanted, raw=False, every=False, arrangement=arrangement)
        # A take's segments share these.
        self._last_take: tuple[object, Setup] | None = None
        self._last_staging: tuple[Setup, Staging, list[str]] | None = None

    def _engine_for(self, grid: GridShape) -> Engine:
        models = self.job.models.for_grid(grid)
        if models not in self._engines:
            self._engines[models] = self.job.running.load(models, many_frames=True)
            terminal.aside.print(f"Running {self._engines[models]}")
        return self._engines[models]

    def close(self) -> None:
        for engine in self._engines.values():
            engine.close()

    def run(
        self, tasks: Iterable[Task], advanced: Callable[[float], object] = float
    ) -> Generator[Outcome, None, None]:
        """`advanced` gets the share of a task that each frame was."""
        frames = (frame for task in tasks for frame in self._read(_Progress(task)))
        with closing(FrameStream(self._infer, 1, WAITING_RESULTS).results(frames)) as results:
            for progress, made in itertools.groupby(results, lambda frame: frame.progress):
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

    def _read(self, progress: _Progress) -> Iterator[TakeFrame]:
        try:
            progress.entry = self.job.entry(progress.task)  # first, in case the input is changing
            frames = self._take(progress) if progress.task.is_take else self._scene(progress)
            for number, cameras in zip(progress.moments, frames, strict=True):
                if progress.error:
                    return
                if progress.watcher:
                    progress.watcher.see_cameras(number, cameras)
                capture = progress.setup.capture_for(cameras)
                if progress.watcher and capture is not progress.setup.presenter.capture:
                    progress.watcher.see_flicker(number)
                yield TakeFrame(progress, number, cameras, capture)
        except Exception as error:
            progress.error = error
            yield TakeFrame(progress, 0)

    def _scene(self, progress: _Progress) -> Iterable[NDArray[Any]]:
        task = progress.task
        job = self.job
        stored = job.reading.open(*task.paths)
        settings = job.running.bits, job.rig, job.reading.orientation
        shrink_for = partial(job.form.shrink, is_take=False)
        scene = scene_of(stored, job.models, task.name, *settings, shrink_for)
        progress.setup = Setup(Presenter.of(job.form, scene))
        progress.grid = scene.stored.grid
        return [scene.cameras]

    def _take(self, progress: _Progress) -> Iterable[NDArray[Any]]:
        task = progress.task
        if self._last_take is None or self._last_take[0] != (task.paths, task.stamps()):
            setup = take_setup(self.job, self.job.take(task), task.name)
            self._last_take = (task.paths, task.stamps()), setup
        progress.setup = self._last_take[1]
        found = progress.setup.take
        assert found is not None
        progress.grid = found.grid
        moments = task.frames or range(len(found))
        progress.moments = found.whole(moments)
        progress.watcher = Watcher(found.camera_name, progress.setup.presenter.capture.encoding)
        progress.notes += progress.setup.notes
        if gaps := found.gaps(moments):
            progress.notes.append(
                f"{'; '.join(gaps)}. Those moments are left out, and the rest keep their times."
            )
        if not progress.moments:
            raise Error(f"{'; '.join(gaps)}, so there is nothing to make.")
        return found.read(progress.moments)

    def _infer(self, frame: TakeFrame, taken: Callable[[], None]) -> TakeFrame:
        taken()
        progress, number, cameras, capture, _ = frame
        if cameras is None or capture is None or progress.error:
            return TakeFrame(progress, number)
        try:
            return TakeFrame(
                progress, number, result=self._views(progress, number, cameras, capture)
            )
        except Exception as error:
            progress.error = error
            return TakeFrame(progress, number)

    def _views(
        self, progress: _Progress, number: int, cameras: NDArray[Any], capture: Capture
    ) -> Result:
        watcher = progress.watcher
        engine = self._engine_for(progress.grid)
        if progress.setup.samples and progress.staging is None:
            progress.staging = self._staging(progress, engine)
        result = progress.setup.presenter.views(engine, cameras, capture)
        if watcher is None:
            progress.notes += check_match(progress.task.name, engine, result, self.job.force)
        elif result.has_uneven_tone:
            watcher.see_uneven_tone(number)
        elif result.unmatched and is_mismatched(engine, result.unmatched):
            watcher.see_mismatch(number, result.unmatched)
        if watcher and result.is_uncalibrated:
            watcher.see_uncalibrated(number)
        return result

    def _staging(self, progress: _Progress, engine: Engine) -> Staging:
        setup = progress.setup
        if self._last_staging is None or self._last_staging[0] is not setup:
            presenter = setup.presenter
            results = (
                presenter.views(engine, each, setup.capture_for(each)) for each in setup.samples
            )
            notes: list[str] = []
            staging = presenter.staging(
                list(map(presenter.survey, results)), progress.task.name, notes
            )
            self._last_staging = setup, staging, notes
        _, staging, notes = self._last_staging
        progress.notes += notes
        return staging

    def _write(
        self, progress: _Progress, made: Iterator[TakeFrame], advanced: Callable[[float], object]
    ) -> str:
        def checked() -> Iterator[Result]:
            for frame in made:
                if frame.result is None:
                    assert progress.error
                    raise progress.error
                yield frame.result
                advanced(1 / len(progress.moments))
            self._judge(progress)

        task = progress.task
        results = checked()
        first = next(results)
        presenter = progress.setup.presenter
        name = presenter.name(task.name)
        with self.job.writing(progress.entry, name, progress.notes) as path:
            if take := progress.setup.take:
                every = itertools.chain([first], results)
                presenter.write_take(path, take, progress.moments, every, progress.staging)
            else:
                presenter.write_scene(path, first, task.name, progress.notes)
        return name

    def _judge(self, progress: _Progress) -> None:
        """Once every frame has been seen, so that all the bad ones are named."""
        if progress.watcher and (findings := "; ".join(progress.watcher.findings())):
            if progress.watcher.has_faults and not self.job.force:
                raise Error(
                    f"{findings}. --segment keeps the good parts, and --force writes them all."
                )
            progress.notes.append(f"{findings}.")
