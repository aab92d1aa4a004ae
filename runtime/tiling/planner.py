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
from lfrt.runtime.tiling.patches import patch_spans

RESERVED_BYTES = 150_000_000  # for Python, the libraries and the weights
RESERVED_SHARE = 0.1  # for the allocator's waste
MAX_VALUES = 2**31 - 1  # in one tensor of TensorRT or cuDNN
NO_LIMIT = (2**31, 2**31)
MIN_INTERIOR = 8
MAX_GROUP = 15  # views that a per-view stage makes in one run
CHROMA_REACH = 2  # of the bicubic that enlarges it


class Box(NamedTuple):
    rows: slice
    columns: slice

    def within(self, outer: "Box") -> "Box":
        return Box(
            *(slice(a.start - b.start, a.stop - b.start) for a, b in zip(self, outer, strict=True))
        )

    def scaled(self, factor: int) -> "Box":
        return Box(*(slice(axis.start * factor, axis.stop * factor) for axis in self))

    def reduced(self, factor: int) -> "Box":
        return Box(*(slice(axis.start // factor, -(-axis.stop // factor)) for axis in self))

    def clipped(self, height: int, width: int) -> "Box":
        ends = zip(self, (height, width), strict=True)
        return Box(*(slice(min(axis.start, end), min(axis.stop, end)) for axis, end in ends))

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start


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


def _layouts(manifest: Manifest, workload: Workload) -> list["_Layout"]:
    views, busy = (
        workload.views,
        max(1, workload.group_pixels // (workload.height * workload.width)),
    )
    sizes = range(1, min(largest_group(manifest), busy) + 1)
    groups = {math.ceil(views / math.ceil(views / size)) for size in sizes}  # as even as can be
    passes = range(len(_own_passes(manifest)))
    if any(stage.reach is None or stage.whole for stage in manifest.stages):
        passes = passes[-1:]
    return [_Layout(manifest, workload, stored, group) for stored in passes for group in groups]


def _own_passes(manifest: Manifest) -> list[range]:
    """A last stage that takes positions runs on the tile of the stage before it, where it can."""
    last, count = manifest.stages[-1], len(manifest.stages)
    joined = POSITIONS in last.inputs and not last.whole and count > 1
    return [range(i, i + 1) for i in range(count - 1 - joined)] + [range(count - 1 - joined, count)]


def _least_work(layouts: list["_Layout"], budget: float) -> Plan | None:
    options = [(layout, window) for layout in layouts for window in layout.windows(budget)]
    if not options:
        return None
    layout, window = min(options, key=lambda option: option[0].work(option[1]))
    return layout.plan(window)


def smaller_plan(manifest: Manifest, workload: Workload, failed: Plan) -> Plan | None:
    """What to try after memory ran out, down to the smallest plan that there is."""
    layouts = _layouts(manifest, workload)
    least = min(layout.memory(layout.smallest()) for layout in layouts)
    return _least_work(layouts, max(least, failed.memory / 2)) if least < failed.memory else None


def _budget(memory_limit: int) -> float:
    return (1 - RESERVED_SHARE) * max(memory_limit - RESERVED_BYTES, memory_limit / 2)


def still_serves(plan: Plan, planned: Workload, wanted: Workload, memory_limit: int) -> bool:
    """Other views or outputs change only the transfer buffers, which may still fit."""
    same = replace(wanted, views=planned.views, staging=planned.staging, held=planned.held)
    more = (wanted.staging - planned.staging) * math.prod(plan.window) + wanted.held - planned.held
    return same == planned and plan.memory + more <= _budget(memory_limit)


def plan_tiles(manifest: Manifest, workload: Workload, memory_limit: int) -> Plan:
    """The plan that does the least work within the limit."""
    layouts = _layouts(manifest, workload)
    if plan := _least_work(layouts, _budget(memory_limit)):
        return plan
    frame = f"{workload.width}x{workload.height} views"
    needed = min(layout.memory(layout.smallest()) for layout in layouts) / (1 - RESERVED_SHARE)
    needed += min(needed, RESERVED_BYTES)
    if all(layout.obstacle(layout.smallest()) for layout in layouts):
        obstacle = layouts[0].obstacle(layouts[0].smallest())
        remedy = "Use a smaller tile." if workload.tile else "Use smaller frames."
        raise Error(
            f"This back end cannot take {frame} of {manifest.name} in one piece: {obstacle}. "
            f"{inexact_remedy(manifest) or remedy}"
        )
    why = " in these tiles" if workload.tile else ""
    raise Error(
        f"{manifest.name} needs {format_bytes(needed * 1.001)} for {frame}{why}, over the memory "
        f"limit of {format_bytes(memory_limit)}. Raise the limit"
        f"{', or use a smaller tile' if workload.tile else ''}. {inexact_remedy(manifest)}"
    )


def inexact_remedy(manifest: Manifest) -> str:
    if any(stage.each and stage.reach is None for stage in manifest.stages):
        return "One of its parts takes the whole frame. If that is a search, build with --search 2."
    if manifest.tileable or manifest.size:
        return ""
    cause = f", because {manifest.tiling_obstacle}" if manifest.tiling_obstacle else ""
    return (
        f"It cannot be tiled exactly{cause}. Small tiles came to {manifest.tiling_db} dB of the "
        "whole frame. To tile it all the same, pass --accept-tiling-error."
    )


class _Layout:
    """One choice of how many stages' outputs are stored, and of how many views make a group."""

    def __init__(self, manifest: Manifest, workload: Workload, stored: int, group: int) -> None:
        self.manifest, self.workload, self.stride = manifest, workload, manifest.stride
        stages, description = manifest.stages, manifest.description
        self.frame = description.padded(workload.height), description.padded(workload.width)
        self.in_patches = manifest.size not in (None, list(self.frame))
        self.group, self.own = group, _own_passes(manifest)
        self.chains = {
            own.start: range(min(stored, own.start), own.stop)
            for own in self.own
            if own.start < stored
            or own.stop == len(stages)
            or any(manifest.tensors[name].kind == "mean" for name in stages[own.start].outputs)
        }
        least = CHROMA_REACH if description.scale > 1 else 0
        self.margins = {
            target: self._aligned(max(least, sum(stages[i].reach or 0 for i in chain)))
            for target, chain in self.chains.items()
        }
        self.margin = max(self.margins.values())
        self.tile = workload.tile and self._aligned(workload.tile)
        unused = [] if workload.kernel_bytes is None else stages[-1].outputs
        planar = {
            n: t for n, t in manifest.tensors.items() if t.kind == "planar" and n not in unused
        }
        sizes = {
            name: (t.batch or group)
            * t.channels
            * (2 if t.half and workload.half else 4)
            / t.reduction**2
            for name, t in planar.items()
        }
        made = [name for stage in stages[:stored] for name in stage.writes]
        made += [name for stage in stages for name in stage.whole.values()]
        made += [n for s in stages[1:-1] if s.reach is None for n in (*s.reads, *s.each)]
        results = {manifest.result, *(port.name for port in description.outputs)}
        self.stored = [n for n in dict.fromkeys(made) if n in planar and n not in results]
        self.stored_bytes = sum(sizes[name] for name in self.stored) * math.prod(self.frame)
        self.pixel_bytes = sum(sizes.values()) + workload.staging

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
        inner, least = size - 2 * self.margin, self._aligned(MIN_INTERIOR)
        counts = range(1, max(1, inner // least) + 1)
        interiors = {max(least, self._aligned(-(-inner // count))) for count in counts}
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
        manifest, views = self.manifest, self.workload.views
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
            passes = [Pass(own, tiles(own.start), own.start) for own in self.own]
            return Plan(self.frame, window, self.group, passes, [], self.memory(window))
        passes = [Pass(chain, tiles(target), target) for target, chain in self.chains.items()]
        return Plan(self.frame, window, self.group, passes, self.stored, self.memory(window))
