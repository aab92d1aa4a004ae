"""The buffers and bound stages of one plan, and the loop that runs a frame through them."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.kernels import twins
from lfrt.kernels.pixels import Frame
from lfrt.model import POSITIONS, VIEWS
from lfrt.runtime.backends.stages import StageBackends
from lfrt.runtime.bundle.manifest import SHARE, Manifest
from lfrt.runtime.devices.base import Job, phase
from lfrt.runtime.request import Request
from lfrt.runtime.tiling.planner import Box, Plan, Tile


def channels_last_tensors(manifest: Manifest) -> set[str]:
    """The features between stages, for a back end that convolves in channels-last."""
    # Keep NCHW around a patch search or a whole-frame warp, which are slower in channels-last.
    if any(stage.each or stage.whole for stage in manifest.stages):
        return set()
    read = {name for stage in manifest.stages for name in stage.inputs} - {VIEWS, SHARE}
    return {name for name in read if manifest.tensors[name].kind == "planar"}


class Workspace:
    def __init__(self, backends: StageBackends, plan: Plan) -> None:
        self.manifest = manifest = backends.manifest
        self.plan, self._ops, device = plan, backends.device.ops, backends.device
        self._one_tile, self._kernel = plan.window == plan.frame, backends.views_kernel
        stages = manifest.stages[:-1] if self._kernel else manifest.stages
        woven = channels_last_tensors(manifest) if backends.channels_last else set()
        if self._kernel and backends.channels_last and not device.gpu:
            woven |= set(manifest.stages[-1].whole.values())  # as the kernel reads them
        self.runs = [1] * len(manifest.stages)  # of each stage, in the last frame
        with ExitStack() as resources:

            def allocate(shape: list[int], dtype: Any = np.float32) -> Any:
                array = device.empty(shape, dtype)
                resources.callback(device.free, array)
                if dtype == np.float32:  # a back end may try its stages on it
                    self._ops.fill(array, 0)
                return array

            def buffer(name: str, size: tuple[int, int]) -> Any:
                tensor = manifest.tensors[name]
                dtype = np.float16 if tensor.half and backends.half else np.float32
                shape = tensor.shape(plan.group, size)
                if name not in woven:
                    return allocate(shape, dtype)
                return allocate([shape[0], *shape[2:], shape[1]], dtype).transpose(0, 3, 1, 2)

            unused = manifest.stages[-1].outputs if self._kernel else []
            self.buffers = {n: buffer(n, plan.window) for n in manifest.tensors if n not in unused}
            self._stored = {name: buffer(name, plan.frame) for name in plan.stored}
            self._peak = allocate([1])
            # With one tile, partial means are final, so nothing needs separate storage.
            self.totals = {
                name: self.buffers[name] if self._one_tile else buffer(name, (1, 1))
                for name, tensor in manifest.tensors.items()
                if tensor.kind == "mean"
            }
            if SHARE in self.buffers:
                self._ops.fill(self.buffers[SHARE], 1 / (plan.frame[0] * plan.frame[1]))
            self.stage_tensors = [self._tensors(index) for index in range(len(stages))]
            self._programs = resources.enter_context(backends.bound(self.stage_tensors))
            resources.callback(device.wait)
            self.close = resources.pop_all().close

    def _arrays(self, stage: int) -> dict[str, Any]:
        """A stage that takes the whole frame works on the stored tensors themselves."""
        untiled = self.manifest.takes_whole_frame(stage) and not self._one_tile
        return self._stored | self.totals if untiled else self.buffers

    def _inputs(self, index: int) -> dict[str, Any]:
        stage, whole = self.manifest.stages[index], self.buffers | self._stored
        arrays = self._arrays(index) | self.totals | {n: whole[s] for n, s in stage.whole.items()}
        return {name: arrays[name] for name in stage.inputs}

    def _tensors(self, index: int) -> dict[str, Any]:
        outputs = self.manifest.stages[index].outputs
        return self._inputs(index) | {name: self._arrays(index)[name] for name in outputs}

    def _view_groups(self, stage: int, request: Request) -> list[slice]:
        """The views of each run of a stage. The last group slides back, so that all are full."""
        described, size = self.manifest.stages[stage], self.plan.group
        if not described.per_view:
            return [slice(0, self.manifest.description.views_out**2)]
        wanted = POSITIONS in described.inputs
        count = (
            len(request.selection.positions) if wanted else self.manifest.description.views_out**2
        )
        starts = (min(start, count - size) for start in range(0, count, size))
        return [slice(start, start + size) for start in starts]

    def run(self, request: Request, job: Job, progress: Callable[[float], object]) -> None:
        last = len(self.manifest.stages) - 1
        groups = [self._view_groups(stage, request) for stage in range(last + 1)]
        if self._kernel:
            groups[last] = [slice(0, 0)]
        self.runs = [
            sum(len(p.tiles) for p in self.plan.passes if stage in p.stages) * len(each)
            for stage, each in enumerate(groups)
        ]
        total, done = sum(self.runs), itertools.count(1)
        positions = job.readable(request.selection.positions)
        with phase(job, "in"):
            self._measure_peak(request)
        for number, (stages, tiles, target) in enumerate(self.plan.passes):
            tiled = self._arrays(target) is self.buffers
            for index, tile in enumerate(tiles):
                if tiled and (number == 0 or not self._one_tile):
                    with phase(job, "in"):
                        self._load(stages, tile, request, job, first=number == 0)
                for stage in stages:
                    emit = self._emitter(request, tile, job) if stage == last else None
                    for views in groups[stage]:
                        if not (emit and self._kernel):
                            with phase(job, f"stage {stage}"):
                                self._run_group(stage, views, positions)
                        if emit:
                            with phase(job, f"stage {stage}" if self._kernel else "out"):
                                emit(views)
                        progress(next(done) / total)
                if tiled and not self._one_tile:
                    with phase(job, "out"):
                        self._store(target, tile, first=index == 0)
        job.watch({w.name: self.totals[w.name] for w in self.manifest.description.watches})

    def _measure_peak(self, request: Request) -> None:
        if request.colour.adapts and request.on_gpu:
            self._ops.brightest(Frame(request.cameras, request.colour, peak=self._peak))
        elif request.colour.adapts:
            self._ops.fill(self._peak, twins.peak_of(list(map(np.asarray, request.cameras))))

    def _frame(self, request: Request, job: Job, window: Box, origin: Box) -> Frame:
        return job.frame(window, origin)._replace(
            peak=self._peak if request.colour.adapts else None
        )

    def _run_group(self, stage: int, views: slice, positions: Any) -> None:
        described, arrays = self.manifest.stages[stage], self._arrays(stage)
        if POSITIONS in described.inputs:
            self._ops.copy(positions[views], arrays[POSITIONS])
        for name in described.each.keys() & described.inputs:
            self._ops.copy(arrays[described.each[name]][views], arrays[name])
        self._programs[stage]()
        for name in described.each.keys() & described.outputs:
            self._ops.copy(arrays[name], arrays[described.each[name]][views])

    def _part(self, arrays: dict[str, Any], name: str, box: Box) -> Any:
        return arrays[name][:, :, *box.reduced(self.manifest.tensors[name].reduction)]

    def _load(self, stages: range, tile: Tile, request: Request, job: Job, first: bool) -> None:
        needed = {name for stage in stages for name in self.manifest.stages[stage].reads}
        if VIEWS in needed or first:
            frame = self._frame(request, job, tile.window, tile.window)
            self._ops.gather(frame, self.buffers[VIEWS], job.bad_input)
        if self._one_tile:
            return
        for name in needed & self._stored.keys() - {VIEWS}:
            self._ops.copy(self._part(self._stored, name, tile.window), self.buffers[name])
        if SHARE in needed:
            share, (height, width) = self.buffers[SHARE], self.plan.frame
            self._ops.fill(share, 0)
            self._ops.fill(share[:, :, *tile.interior.within(tile.window)], 1 / (height * width))

    def _store(self, stage: int, tile: Tile, first: bool) -> None:
        for name in [*self.manifest.stages[stage].writes, *([] if stage else [VIEWS])]:
            if name in self.totals:
                (self._ops.copy if first else self._ops.add)(self.buffers[name], self.totals[name])
            elif name in self._stored:
                interior = self._part(self.buffers, name, tile.interior.within(tile.window))
                self._ops.copy(interior, self._part(self._stored, name, tile.interior))

    def _emitter(self, request: Request, tile: Tile, job: Job) -> Callable[[slice], None]:
        """A function that turns a group of the last stage's views into the caller's pixels."""
        interior = tile.interior.clipped(*request.size)
        if 0 in interior.size:
            return lambda views: None
        frame, inside = (
            self._frame(request, job, tile.window, interior),
            interior.within(tile.window),
        )
        targets = [(o, job.targets(o, interior.scaled(o.scale))) for o in request.outputs]

        def emit(views: slice) -> None:
            for output, parts in targets:
                seen = (
                    frame if output.is_picture else frame._replace(colour=output.colour, peak=None)
                )
                if self._kernel:
                    inputs = self._inputs(len(self.manifest.stages) - 1)
                    self._kernel(inputs, request, output, seen, interior, parts, job.bad_output)
                    continue
                # A stage that runs on slices fills a tensor of all the views.
                made = views if self.manifest.stages[-1].each else slice(None)
                planes = self.buffers[output.tensor][made, :, *inside]
                for slots, target in _made_by(parts, views):
                    self._ops.scatter(seen, planes, slots, target, job.bad_output)

        return emit


def _made_by(
    parts: list[tuple[NDArray[Any], Any]], made: slice
) -> Iterator[tuple[NDArray[Any], Any]]:
    """The runs of slots whose views a group makes, with their sources counted within it."""
    for slots, target in parts:
        ours = (slots["source"] >= made.start) & (slots["source"] < made.stop)
        edges = np.flatnonzero(np.diff(ours, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):
            run = slots[start:stop].copy()
            run["source"] -= made.start
            yield run, target[start:stop]
