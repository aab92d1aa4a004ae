"""The buffers and bound stages of one plan, and the loop that runs a frame through them."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.runtime.backends.base import Backend
from lfrt.runtime.bundle.manifest import POSITIONS, SHARE, UNMATCHED, VIEWS, Manifest
from lfrt.runtime.devices.base import Job, phase
from lfrt.runtime.request import Request
from lfrt.runtime.tiling.planner import Plan, Tile


class Workspace:
    def __init__(self, manifest: Manifest, backend: Backend, plan: Plan) -> None:
        self.manifest, self.plan, self._ops = manifest, plan, backend.device.ops
        self._whole = plan.window == plan.frame
        with ExitStack() as resources:

            def buffer(name: str, size: tuple[int, int]) -> Any:
                tensor = manifest.tensors[name]
                dtype = np.float16 if tensor.half and backend.half else np.float32
                shape = tensor.shape(plan.group, size)
                woven = backend.channels_last and tensor.kind == "planar" and name in self._features
                array = backend.device.empty(
                    [shape[0], *shape[2:], shape[1]] if woven else shape, dtype
                )
                resources.callback(backend.device.free, array)
                return array.transpose(0, 3, 1, 2) if woven else array

            consumed = {name for stage in manifest.stages for name in stage.inputs}
            # What a search reads is no convolution's, and is fastest as planes.
            searches = any(stage.each for stage in manifest.stages)
            self._features = set() if searches else consumed - {VIEWS, SHARE, POSITIONS}
            self.buffers = {name: buffer(name, plan.window) for name in manifest.tensors}
            self._kept = {name: buffer(name, plan.frame) for name in plan.kept}
            means = [name for name, tensor in manifest.tensors.items() if tensor.kind == "mean"]
            self._totals = {
                name: self.buffers[name] if self._whole else buffer(name, (1, 1)) for name in means
            }
            for array in [*self.buffers.values(), *self._totals.values(), *self._kept.values()]:
                if array.dtype == np.float32:  # a back end may try its stages on them
                    self._ops.fill(array, 0)
            if SHARE in self.buffers:
                self._ops.fill(self.buffers[SHARE], 1 / (plan.frame[0] * plan.frame[1]))
            tensors = [
                {name: self._totals.get(name, self._arrays(index)[name]) for name in stage.inputs}
                | {name: self._arrays(index)[name] for name in stage.outputs}
                for index, stage in enumerate(manifest.stages)
            ]
            self._programs = resources.enter_context(backend.bound(tensors))
            resources.callback(backend.device.wait)
            self.close = resources.pop_all().close

    def _arrays(self, stage: int) -> dict[str, Any]:
        """A stage that takes the whole frame works on the kept tensors themselves."""
        untiled = self.manifest.stages[stage].reach is None and not self._whole
        return self._kept if untiled else self.buffers

    def _run_stage(self, stage: int) -> None:
        described, arrays = self.manifest.stages[stage], self._arrays(stage)
        if not described.each:
            self._programs[stage]()
            return
        views, group = self.manifest.geometry.views_out**2, self.plan.group
        for start in range(0, views, group):
            some = slice(min(start, views - group), start + group)  # the last group slides back
            for name in described.each.keys() & described.inputs:
                self._ops.copy(arrays[described.each[name]][some], arrays[name])
            self._programs[stage]()
            for name in described.each.keys() & described.outputs:
                self._ops.copy(arrays[name], arrays[described.each[name]][some])

    def run(self, request: Request, job: Job, progress: Callable[[float], object]) -> None:
        last = len(self.manifest.stages) - 1
        positions = None
        if self.manifest.geometry.positional:  # the last group is filled up with repeats
            wanted, group = request.selection.positions, self.plan.group
            positions = job.readable(np.resize(wanted, (-(-len(wanted) // group), group, 2)))
        groups = 1 if positions is None else len(positions)
        runs = [
            len(each.tiles) * (len(each.stages) + (groups - 1) * (last in each.stages))
            for each in self.plan.passes
        ]
        done, total = itertools.count(1), sum(runs)

        def run_stage(stage: int) -> None:
            with phase(job, f"stage {stage}"):
                self._run_stage(stage)
            progress(next(done) / total)

        for number, (stages, tiles, stored) in enumerate(self.plan.passes):
            moves = self._arrays(stored) is self.buffers
            for index, tile in enumerate(tiles):
                if moves:
                    with phase(job, "in"):
                        self._load(stages, tile, job, first=number == 0)
                for stage in range(stages.start, min(stages.stop, last)):
                    run_stage(stage)
                if moves and stored < last and not self._whole:
                    with phase(job, "out"):
                        self._store(stored, tile, first=index == 0)
                if last in stages:
                    self._finish(request, tile, job, positions, partial(run_stage, last))
        if UNMATCHED in self._totals:
            job.watch(self._totals[UNMATCHED])

    def _load(self, stages: range, tile: Tile, job: Job, first: bool) -> None:
        if self._whole and not first:
            return
        needed = {name for stage in stages for name in self.manifest.stages[stage].reads}
        if VIEWS in needed or first:
            self._ops.gather(
                job.frame(tile.window, tile.window), self.buffers[VIEWS], job.bad_input
            )
        if self._whole:
            return
        for name in needed & self._kept.keys() - {VIEWS}:
            self._ops.copy(self._kept[name][:, :, *tile.window], self.buffers[name])
        if SHARE in needed:
            share, (height, width) = self.buffers[SHARE], self.plan.frame
            self._ops.fill(share, 0)
            self._ops.fill(share[:, :, *tile.interior.within(tile.window)], 1 / (height * width))

    def _store(self, stage: int, tile: Tile, first: bool) -> None:
        for name in [*self.manifest.stages[stage].writes, *([] if stage else [VIEWS])]:
            if name in self._totals:
                (self._ops.copy if first else self._ops.add)(self.buffers[name], self._totals[name])
            elif name in self._kept:
                interior = self.buffers[name][:, :, *tile.interior.within(tile.window)]
                self._ops.copy(interior, self._kept[name][:, :, *tile.interior])

    def _finish(
        self, request: Request, tile: Tile, job: Job, positions: Any, run_last: Callable[[], None]
    ) -> None:
        """Run the last stage, once or for each group of views, and scatter what it makes."""
        interior = tile.interior.clipped(*request.size)
        if 0 in interior.size:
            return
        frame = job.frame(tile.window, interior)
        targets = [(p, job.targets(p, interior.scaled(p.scale))) for p in request.products]
        count = len(self.buffers[self.manifest.result])
        for group in range(1 if positions is None else len(positions)):
            if positions is not None:
                self._ops.copy(positions[group], self.buffers[POSITIONS])
            run_last()
            with phase(job, "out"):
                for product, parts in targets:
                    planes = self.buffers[product.tensor][:, :, *interior.within(tile.window)]
                    seen = frame._replace(colour=product.colour)
                    for slots, target in _made_by(parts, range(group * count, (group + 1) * count)):
                        self._ops.scatter(seen, planes, slots, target, job.bad_output)


def _made_by(
    parts: list[tuple[NDArray[Any], Any]], made: range
) -> Iterator[tuple[NDArray[Any], Any]]:
    """The runs of slots whose views a group makes, with their sources counted within it."""
    for slots, target in parts:
        ours = (slots["source"] >= made.start) & (slots["source"] < made.stop)
        for start, stop in np.flatnonzero(np.diff(ours, prepend=False, append=False)).reshape(
            -1, 2
        ):
            run = slots[start:stop].copy()
            run["source"] -= made.start
            yield run, target[start:stop]
