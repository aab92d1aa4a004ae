"""The buffers and bound stages of one plan, and the loop that runs a frame through them."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from lfrt.core.arrays import Array
from lfrt.kernels.pixels import Frame, colour_for
from lfrt.model import POSITIONS, VIEWS
from lfrt.runtime.backends.stages import StageBackends
from lfrt.runtime.bundle.manifest import SHARE
from lfrt.runtime.devices.base import FrameJob, phase
from lfrt.runtime.output.base import LastStage, TileTargets
from lfrt.runtime.output.magnifier import LARGEST_PIECE
from lfrt.runtime.output.scatter import ScatteredGraph
from lfrt.runtime.request import Request
from lfrt.runtime.tiling.box import Box
from lfrt.runtime.tiling.patches import mirrored_runs
from lfrt.runtime.tiling.planner import Plan, Tile


class Workspace:
    def __init__(self, backends: StageBackends, plan: Plan) -> None:
        self.manifest = manifest = backends.manifest
        self.plan = plan
        self._backends = backends
        self._device = device = backends.device
        self._ops = device.ops
        self._one_tile = plan.window == plan.frame
        self._last = len(manifest.stages) - 1
        self._in_patches = bool(manifest.size) and not self._one_tile
        # Of the frame under way, on the device.
        self._positions: Array
        self._maps: list[Array] = []
        self._cameras: list[Array] = []  # only for patches; other frames cross tile by tile
        self.runs = [1] * len(manifest.stages)  # of each stage, in the last frame
        with ExitStack() as self._resources:
            unused = manifest.stages[-1].outputs if backends.kernel else []
            self.buffers = {
                name: self._buffer(name, plan.window)
                for name in manifest.tensors
                if name not in unused
            }
            self._stored = {name: self._buffer(name, plan.frame) for name in plan.stored}
            # With one tile, partial means are final, so nothing needs separate storage.
            self.totals = {
                name: self.buffers[name] if self._one_tile else self._buffer(name, (1, 1))
                for name, tensor in manifest.tensors.items()
                if tensor.kind == "mean"
            }
            if SHARE in self.buffers:
                self._ops.fill(self.buffers[SHARE], 1 / (plan.frame[0] * plan.frame[1]))
            self._last_stage = self._make_last_stage()
            graphs = range(self._last if backends.kernel else self._last + 1)
            self.stage_tensors = [self._tensors(index) for index in graphs]
            self._runners = self._resources.enter_context(backends.bound(self.stage_tensors))
            self._resources.callback(device.wait)
            self._resources = self._resources.pop_all()

    def close(self) -> None:
        self._resources.close()
        del self._last_stage  # it refers back to this, which would keep the buffers alive

    def _allocate(self, shape: list[int], dtype: DTypeLike = np.float32) -> Array:
        array = self._device.empty(shape, dtype)
        self._resources.callback(self._device.free, array)
        return array

    def _buffer(self, name: str, size: tuple[int, int]) -> Array:
        tensor = self.manifest.tensors[name]
        shape = tensor.shape(self.plan.group, size)
        dtype = np.float16 if tensor.half and self._backends.half else np.float32
        if self._backends.channels_last and name in self.manifest.channels_last_tensors():
            array = self._allocate([shape[0], *shape[2:], shape[1]], dtype).transpose(0, 3, 1, 2)
        else:
            array = self._allocate(shape, dtype)
        if dtype == np.float32 and self._device.gpu:  # a back end runs its stages as it binds them
            self._ops.fill(array, 0)
        return array

    def _make_last_stage(self) -> LastStage:
        if kernel := self._backends.kernel:
            return kernel(self.manifest, self._inputs(self._last), self._device, self._allocate)
        groups = partial(self._view_groups, self._last)
        run_graph = partial(self._run_group, self._last)
        return ScatteredGraph(
            self.manifest.stages[-1], self.buffers, self._device, groups, run_graph
        )

    def _arrays(self, stage: int) -> dict[str, Array]:
        """A stage that takes the whole frame works on the stored tensors themselves."""
        untiled = self.manifest.takes_whole_frame(stage) and not self._one_tile
        return self._stored | self.totals if untiled else self.buffers

    def _inputs(self, index: int) -> dict[str, Array]:
        stage = self.manifest.stages[index]
        largest = self.buffers | self._stored
        arrays = (
            self._arrays(index)
            | self.totals
            | {n: largest[s] for n, s in stage.whole_frame_tensors.items()}
        )
        return {name: arrays[name] for name in stage.inputs}

    def _tensors(self, index: int) -> dict[str, Array]:
        outputs = self.manifest.stages[index].outputs
        return self._inputs(index) | {name: self._arrays(index)[name] for name in outputs}

    def _view_groups(self, stage: int, request: Request) -> list[slice]:
        """The views of each run of a stage. The last group slides back, so that all are full."""
        described = self.manifest.stages[stage]
        size = self.plan.group
        if not described.per_view:
            return [slice(0, self.manifest.description.grid.view_count)]
        wanted = POSITIONS in described.inputs
        count = (
            len(request.selection.positions)
            if wanted
            else self.manifest.description.grid.view_count
        )
        starts = (max(0, min(start, count - size)) for start in range(0, count, size))
        return [slice(start, start + size) for start in starts]

    def run(self, request: Request, job: FrameJob, progress: Callable[[float], object]) -> None:
        groups = [self._view_groups(stage, request) for stage in range(self._last)]
        groups.append(self._last_stage.view_groups(request))
        self.runs = [
            sum(len(p.tiles) for p in self.plan.passes if stage in p.stages) * len(stage_groups)
            for stage, stage_groups in enumerate(groups)
        ]
        total = sum(self.runs)
        done = itertools.count(1)
        # A plan that was made for more views still gets a full group.
        positions = request.selection.positions
        self._positions = job.readable(
            np.resize(positions, (max(len(positions), self.plan.group), 2))
        )
        self._maps = [job.on_device(f"map {n}", plane) for n, plane in enumerate(request.maps)]
        uploaded = request.cameras if self._in_patches else []
        self._cameras = [job.on_device(f"camera {n}", camera) for n, camera in enumerate(uploaded)]
        for number, (stages, tiles, target) in enumerate(self.plan.passes):
            tiled = self._arrays(target) is self.buffers
            for index, tile in enumerate(tiles):
                if tiled and (number == 0 or not self._one_tile):
                    with phase(job, "in"):
                        self._load(stages, tile, request, job, first=number == 0)
                for stage in stages:
                    run = self._stage_function(stage, request, job, tile)
                    for views in groups[stage]:
                        run(views)
                        progress(next(done) / total)
                if tiled and not self._one_tile:
                    with phase(job, "out"):
                        self._store(target, tile, first=index == 0)
        job.watch({w.name: self.totals[w.name] for w in self.manifest.description.watches})

    def _stage_function(
        self, stage: int, request: Request, job: FrameJob, tile: Tile
    ) -> Callable[[slice], None]:
        """A function that runs the stage on this tile, for a group of views."""
        if stage < self._last:
            return partial(self._run_group, stage, job)
        interior = tile.interior.clipped(*request.size)
        if 0 in interior.size or not request.outputs:
            # Nothing is delivered, but a graph may still add to the watched means.
            is_graph = self._backends.kernel is None
            return partial(self._run_group, stage, job) if is_graph else lambda views: None
        if request.zoom > 1:
            return partial(self._write_large, request, job, interior)
        frame = self._frame(request, job, tile.window, interior)
        targets = _targets(request, job, frame, interior, interior.within(tile.window))
        return lambda views: self._last_stage.write(request, job, views, targets)

    def _write_large(self, request: Request, job: FrameJob, interior: Box, views: slice) -> None:
        """In pieces no larger than a window, which the transfer buffers hold."""
        full = interior.scaled(request.zoom).clipped(*request.originals[0].shape[:2])
        for piece in full.pieces(*map(min, LARGEST_PIECE, self.plan.window)):
            corner = piece.rows.start, piece.columns.start
            frame = Frame(request.originals, request.colour, *corner, request.scale)
            targets = _targets(request, job, frame, piece, piece)
            self._last_stage.write(request, job, views, targets)

    def _frame(self, request: Request, job: FrameJob, window: Box, origin: Box) -> Frame:
        if self._in_patches:  # a mirrored window reads pixels from outside itself
            place = origin.rows.start, origin.columns.start
            return Frame(self._cameras, request.colour, *place, request.scale)
        return job.frame(window, origin)._replace(scale=request.scale)

    def _run_group(self, stage: int, job: FrameJob, views: slice) -> None:
        described = self.manifest.stages[stage]
        arrays = self._arrays(stage)
        with phase(job, f"stage {stage}"):
            if POSITIONS in described.inputs:
                self._ops.copy(self._positions[views], arrays[POSITIONS])
            for name in described.per_view_tensors.keys() & described.inputs:
                self._ops.copy(arrays[described.per_view_tensors[name]][views], arrays[name])
            self._runners[stage]()
            for name in described.per_view_tensors.keys() & described.outputs:
                self._ops.copy(arrays[name], arrays[described.per_view_tensors[name]][views])

    def _part(self, arrays: dict[str, Array], name: str, box: Box) -> Array:
        return arrays[name][:, :, *box.reduced(self.manifest.tensors[name].reduction)]

    def _gather(self, window: Box, request: Request, job: FrameJob) -> None:
        """The cameras and then any maps, as planes."""
        planes = self.buffers[VIEWS]
        count = len(request.cameras)
        sources = [(self._frame(request, job, window, window), planes[:count])]
        if request.maps:
            colour = colour_for("luma", np.dtype(np.float32))
            frame = Frame(self._maps, colour, window.rows.start, window.columns.start)
            sources.append((frame, planes[count:]))
        for frame, target in sources:
            if self._in_patches:
                self._gather_mirrored(frame, window, target, job)
            else:
                self._ops.gather(frame, target, job.bad_input)

    def _gather_mirrored(self, frame: Frame, window: Box, planes: Array, job: FrameJob) -> None:
        runs = map(mirrored_runs, window, frame.cameras[0].shape)
        for (top, rows, down), (left, columns, across) in itertools.product(*runs):
            cameras = [camera[rows, columns][::down, ::across] for camera in frame.cameras]
            piece = frame._replace(cameras=cameras, top=0, left=0)
            self._ops.gather(piece, planes[:, :, top, left], job.bad_input)

    def _load(
        self, stages: range, tile: Tile, request: Request, job: FrameJob, first: bool
    ) -> None:
        needed = {name for stage in stages for name in self.manifest.stages[stage].reads}
        if VIEWS in needed or first:
            self._gather(tile.window, request, job)
        if self._one_tile:
            return
        for name in needed & self._stored.keys() - {VIEWS}:
            self._ops.copy(self._part(self._stored, name, tile.window), self.buffers[name])
        if SHARE in needed:
            share = self.buffers[SHARE]
            (height, width) = self.plan.frame
            self._ops.fill(share, 0)
            self._ops.fill(share[:, :, *tile.interior.within(tile.window)], 1 / (height * width))

    def _store(self, stage: int, tile: Tile, first: bool) -> None:
        for name in [*self.manifest.stages[stage].writes, *([] if stage else [VIEWS])]:
            if name in self.totals:
                (self._ops.copy if first else self._ops.add)(self.buffers[name], self.totals[name])
            elif name in self._stored:
                interior = self._part(self.buffers, name, tile.interior.within(tile.window))
                self._ops.copy(interior, self._part(self._stored, name, tile.interior))


def _targets(request: Request, job: FrameJob, frame: Frame, box: Box, inside: Box) -> TileTargets:
    outputs = [(out, job.targets(out, box.scaled(out.scale))) for out in request.outputs]
    return TileTargets(frame, box, inside, outputs)
