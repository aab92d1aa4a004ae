"""Tiles whose result is the whole frame's, chosen to fit a memory limit.

The outputs of the first few stages are stored for the whole frame, and later ones are recomputed.
A stage gets its own pass over the tiles if its outputs are stored, or if the next needs its means.
If any stage needs the whole frame, every stage's outputs are stored.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lfrt.core.errors import Error
from lfrt.core.units import format_bytes
from lfrt.model import POSITIONS
from lfrt.runtime.bundle.manifest import Manifest, Stage
from lfrt.runtime.tiling.box import Box
from lfrt.runtime.tiling.patches import patch_spans

RESERVED_BYTES = 150_000_000  # for Python, the libraries and the weights
RESERVED_SHARE = 0.1  # for the allocator's waste
MAX_VALUES = 2**31 - 1  # in one tensor of TensorRT or cuDNN
NO_LIMIT = (2**31, 2**31)
MIN_INTERIOR = 8
MAX_GROUP = 15  # views that a per-view stage makes in one run
CHROMA_REACH = 2  # of the bicubic that enlarges it


class OverLimitError(Error):
    """No plan fits the memory limit."""


class Tile(NamedTuple):
    window: Box  # what is computed
    interior: Box  # what is used of it


class Pass(NamedTuple):
    stages: range
    tiles: list[Tile]
    target: int  # the stage whose means and stored tensors it collects


@dataclass(frozen=True)
class Plan:
    frame: tuple[int, int]
    window: tuple[int, int]  # every tile has this size, so buffers and CUDA graphs serve them all
    group: int  # views that a per-view stage makes at a time
    passes: list[Pass]
    stored: list[str]  # tensors held for the whole frame
    memory: int  # estimated bytes


class MemoryUse(NamedTuple):
    """How a back end uses memory, and what it can take."""

    slack: float = 1.25  # its working memory over the live tensors': it holds reordered copies
    stages_share_memory: bool = True  # since only one runs at a time
    largest_windows: tuple[tuple[int, int], ...] = ()  # of each stage, if it has such limits
    fixed: int = 0  # bytes of scratch that it takes whatever the window
    reserved: int = RESERVED_BYTES


@dataclass(frozen=True)
class Workload:
    """What a frame asks of the planner."""

    height: int
    width: int
    views: int  # that the network makes
    group_pixels: int = 1  # of all the views in a group: what keeps the device busy
    half: bool = False
    # If a kernel stands in for the last stage: what it takes for each pixel of the frame.
    kernel_bytes: int | None = None
    staging: int = 0  # bytes of transfer buffers for each pixel position
    held: int = 0  # bytes that count toward the limit, whatever the plan
    tile: int | None = None
    memory_use: MemoryUse = field(default_factory=MemoryUse)


def spans(size: int, window: int, margin: int, stride: int) -> Iterator[tuple[slice, slice]]:
    """(window, interior) along one axis. Nothing is padded: windows slide inward at the frame's
    edges, where they need no margin and their interiors are wider."""
    start = 0
    while start < size:
        origin = min(max(0, (start - margin) // stride * stride), size - window)
        stop = size if origin + window == size else origin + window - margin
        yield slice(origin, origin + window), slice(start, stop)
        start = stop


def largest_group(manifest: Manifest) -> int:
    """A search over the whole frame fills any device with one view."""
    return MAX_GROUP if any(s.per_view and not s.pair_values for s in manifest.stages) else 1


def _schedules(manifest: Manifest, workload: Workload) -> list["_Schedule"]:
    views = workload.views
    busy = max(1, workload.group_pixels // (workload.height * workload.width))
    sizes = range(1, min(largest_group(manifest), busy) + 1)
    groups = {math.ceil(views / math.ceil(views / size)) for size in sizes}  # as even as can be
    passes = range(len(_stage_runs(manifest)))
    if any(stage.reach is None or stage.whole_frame_tensors for stage in manifest.stages):
        passes = passes[-1:]
    return [_Schedule(manifest, workload, stored, group) for stored in passes for group in groups]


def _stage_runs(manifest: Manifest) -> list[range]:
    """A last stage that takes positions runs on the tile of the stage before it, where it can."""
    last = manifest.stages[-1]
    count = len(manifest.stages)
    joined = POSITIONS in last.inputs and not last.whole_frame_tensors and count > 1
    return [range(i, i + 1) for i in range(count - 1 - joined)] + [range(count - 1 - joined, count)]


def _least_work(schedules: list["_Schedule"], budget: float) -> Plan | None:
    options = [(schedule, window) for schedule in schedules for window in schedule.windows(budget)]
    if not options:
        return None
    schedule, window = min(options, key=lambda option: option[0].work(option[1]))
    return schedule.plan(window)


def smaller_plan(manifest: Manifest, workload: Workload, failed: Plan) -> Plan | None:
    """What to try after memory ran out, down to the smallest plan that there is."""
    schedules = _schedules(manifest, workload)
    minimum = min(schedule.memory(schedule.smallest()) for schedule in schedules)
    return (
        _least_work(schedules, max(minimum, failed.memory / 2)) if minimum < failed.memory else None
    )


def _budget(memory_limit: int, workload: Workload) -> float:
    return (1 - RESERVED_SHARE) * max(memory_limit - workload.memory_use.reserved, memory_limit / 2)


def still_serves(plan: Plan, planned: Workload, wanted: Workload, memory_limit: int) -> bool:
    """Other views or outputs change only the transfer buffers, which may still fit."""
    same = replace(wanted, views=planned.views, staging=planned.staging, held=planned.held)
    more = (wanted.staging - planned.staging) * math.prod(plan.window) + wanted.held - planned.held
    return same == planned and plan.memory + more <= _budget(memory_limit, wanted)


def plan_tiles(manifest: Manifest, workload: Workload, memory_limit: int) -> Plan:
    """The plan that does the least work within the limit."""
    schedules = _schedules(manifest, workload)
    if plan := _least_work(schedules, _budget(memory_limit, workload)):
        return plan
    frame = f"{workload.width}x{workload.height} views"
    needed = min(schedule.memory(schedule.smallest()) for schedule in schedules) / (
        1 - RESERVED_SHARE
    )
    needed += min(needed, workload.memory_use.reserved)
    if all(schedule.obstacle(schedule.smallest()) for schedule in schedules):
        obstacle = schedules[0].obstacle(schedules[0].smallest())
        remedy = "Use a smaller tile." if workload.tile else "Use smaller frames."
        raise Error(
            f"This back end cannot take {frame} of {manifest.name} in one piece: {obstacle}. "
            f"{inexact_remedy(manifest) or remedy}"
        )
    why = " in these tiles" if workload.tile else ""
    raise OverLimitError(
        f"{manifest.name} needs {format_bytes(needed * 1.001)} for {frame}{why}, over the memory "
        f"limit of {format_bytes(memory_limit)}. Raise the limit"
        f"{', or use a smaller tile' if workload.tile else ''}. {inexact_remedy(manifest)}"
    )


def inexact_remedy(manifest: Manifest) -> str:
    if any(stage.per_view_tensors and stage.reach is None for stage in manifest.stages):
        return "One of its parts takes the whole frame. If that is a search, build with --search 2."
    if manifest.tileable or manifest.size:
        return ""
    cause = f", because {manifest.tiling_obstacle}" if manifest.tiling_obstacle else ""
    return (
        f"It cannot be tiled exactly{cause}. Small tiles came to {manifest.tiling_db} dB of the "
        "whole frame. To tile it all the same, pass --accept-tiling-error."
    )


class _Schedule:
    """One choice of how many stages' outputs are stored, and of how many views make a group."""

    def __init__(self, manifest: Manifest, workload: Workload, stored: int, group: int) -> None:
        self.manifest = manifest
        self.workload = workload
        self.group = group
        self.stride = manifest.stride
        padded = manifest.description.padded
        self.frame = padded(workload.height), padded(workload.width)
        self.in_patches = manifest.size not in (None, list(self.frame))
        self.tile = workload.tile and self._aligned(workload.tile)

        self.chains = self._chains(stored)
        self.margins = {target: self._margin(chain) for target, chain in self.chains.items()}
        self.margin = max(self.margins.values())

        pixel_bytes = self._bytes_a_pixel()
        self.stored = [name for name in self._kept_between_passes(stored) if name in pixel_bytes]
        self.stored_bytes = sum(pixel_bytes[name] for name in self.stored) * math.prod(self.frame)
        self.pixel_bytes = sum(pixel_bytes.values()) + workload.staging

    def _chains(self, stored: int) -> dict[int, range]:
        """For each stage that needs a pass over the tiles, the stages that the pass runs."""
        stages = self.manifest.stages
        tensors = self.manifest.tensors
        chains = {}
        for run in _stage_runs(self.manifest):
            makes_means = any(tensors[name].kind == "mean" for name in stages[run.start].outputs)
            if run.start < stored or makes_means or run.stop == len(stages):
                chains[run.start] = range(min(stored, run.start), run.stop)
        return chains

    def _margin(self, chain: range) -> int:
        reach = sum(self.manifest.stages[index].reach or 0 for index in chain)
        minimum = CHROMA_REACH if self.manifest.description.scale > 1 else 0
        return self._aligned(max(minimum, reach))

    def _bytes_a_pixel(self) -> dict[str, float]:
        """Of each planar tensor that gets a buffer."""
        has_kernel = self.workload.kernel_bytes is not None
        unused = self.manifest.stages[-1].outputs if has_kernel else []
        sizes = {}
        for name, tensor in self.manifest.tensors.items():
            if tensor.kind == "planar" and name not in unused:
                values = (tensor.batch or self.group) * tensor.channels / tensor.reduction**2
                sizes[name] = values * (2 if tensor.half and self.workload.half else 4)
        return sizes

    def _kept_between_passes(self, stored: int) -> list[str]:
        stages = self.manifest.stages
        names = [name for stage in stages[:stored] for name in stage.writes]
        names += [name for stage in stages for name in stage.whole_frame_tensors.values()]
        for stage in stages[1:-1]:
            if stage.reach is None:
                names += [*stage.reads, *stage.per_view_tensors]
        results = {self.manifest.result, *(p.name for p in self.manifest.description.outputs)}
        return [name for name in dict.fromkeys(names) if name not in results]

    def _aligned(self, length: int) -> int:
        return -(-length // self.stride) * self.stride

    def _side(self, size: int, wanted: int) -> int:
        """The last window ends at the frame's edge and must still begin on the stride."""
        return min(size, wanted + (size - wanted) % self.stride)

    def _sides(self, axis: int) -> list[int]:
        """The window sides worth trying, from the smallest."""
        size = self.frame[axis]
        if self.manifest.size:
            return [self.manifest.size[axis]]
        if not self.manifest.tileable:
            return [size]
        if self.tile:
            return [self._side(size, self.tile + 2 * self.margin)]
        inner = size - 2 * self.margin
        smallest = self._aligned(MIN_INTERIOR)
        counts = range(1, max(1, inner // smallest) + 1)
        interiors = {max(smallest, self._aligned(-(-inner // count))) for count in counts}
        return sorted({self._side(size, interior + 2 * self.margin) for interior in interiors})

    def smallest(self) -> tuple[int, int]:
        return self._sides(0)[0], self._sides(1)[0]

    def _sizes(self, window: tuple[int, int]) -> Iterator[tuple[Stage, int, tuple[int, int]]]:
        """Each stage, how many views it runs on, and at what size."""
        stages = self.manifest.stages
        for index, stage in enumerate(
            stages if self.workload.kernel_bytes is None else stages[:-1]
        ):
            views = self.manifest.views_factor(index, self.group)
            yield stage, views, self.frame if self.manifest.takes_whole_frame(index) else window

    def obstacle(self, window: tuple[int, int]) -> str | None:
        """The limit that this window would pass, if any."""
        limits = self.workload.memory_use.largest_windows or itertools.repeat(NO_LIMIT)
        for (stage, views, (rows, columns)), limit in zip(
            self._sizes(window), limits, strict=False
        ):
            if rows > limit[0] or columns > limit[1]:
                return f"its limit is {limit[1]}x{limit[0]}"
            if rows * columns * views * stage.widest_values > MAX_VALUES:
                return "a tensor would pass 2^31 values"
        return None

    def memory(self, window: tuple[int, int]) -> int:
        stored = 0 if window == self.frame else self.stored_bytes
        memory_use = self.workload.memory_use
        live = (max if memory_use.stages_share_memory else sum)(
            views * stage.peak_values(*size) for stage, views, size in self._sizes(window)
        )
        # Four bytes a value in FP16 too: a CPU computes it in FP32, and some layers stay so.
        working = math.prod(window) * self.pixel_bytes + 4 * live * memory_use.slack
        kernel = (self.workload.kernel_bytes or 0) * math.prod(self.frame)
        return int(self.workload.held + memory_use.fixed + kernel + stored + working)

    def windows(self, budget: float) -> Iterator[tuple[int, int]]:
        """For each height, the widest window that fits."""

        def fits(window: tuple[int, int]) -> bool:
            return not self.obstacle(window) and self.memory(window) <= budget

        widths = self._sides(1)
        for height in self._sides(0):
            if count := bisect.bisect(widths, False, key=lambda w: not fits((height, w))):
                yield height, widths[count - 1]

    def _spans(self, window: tuple[int, int], margin: int) -> list[list[tuple[slice, slice]]]:
        return [
            list(
                patch_spans(size, side)
                if self.in_patches
                else spans(size, side, margin, self.stride)
            )
            for size, side in zip(self.frame, window, strict=True)
        ]

    def work(self, window: tuple[int, int]) -> tuple[float, int, int]:
        """What to minimise: the arithmetic, then the number of runs, then the memory."""
        manifest = self.manifest
        views = self.workload.views
        costs = [
            1 + s.multiply_adds * manifest.views_factor(i, views)
            for i, s in enumerate(manifest.stages)
        ]
        if window == self.frame:
            return sum(costs) * window[0] * window[1], -self.group, 0
        total = 0.0
        for target, chain in self.chains.items():
            rows, columns = self._spans(window, self.margins[target])
            tiled = len(rows) * len(columns) * math.prod(window)
            pixels = math.prod(self.frame) if manifest.takes_whole_frame(target) else tiled
            total += pixels * sum(costs[i] for i in chain)
        return total, -self.group, self.memory(window)

    def plan(self, window: tuple[int, int]) -> Plan:
        def tiles(target: int) -> list[Tile]:
            size = self.frame if self.manifest.takes_whole_frame(target) else window
            pairs = itertools.product(*self._spans(size, self.margins.get(target, 0)))
            return [Tile(Box(y[0], x[0]), Box(y[1], x[1])) for y, x in pairs]

        # With one tile, partial means are final, so nothing needs separate storage.
        if window == self.frame:
            passes = [
                Pass(stages, tiles(stages.start), stages.start)
                for stages in _stage_runs(self.manifest)
            ]
            return Plan(self.frame, window, self.group, passes, [], self.memory(window))
        passes = [Pass(chain, tiles(target), target) for target, chain in self.chains.items()]
        return Plan(self.frame, window, self.group, passes, self.stored, self.memory(window))
