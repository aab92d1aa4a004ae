"""The graph, split at each mean over the frame, with what the planner must know of each part."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lfrt.export.graph import Graph, Node, Signature, Values, reduced_axes
from lfrt.export.staging.bounds import Bounds
from lfrt.export.staging.reach import reach_along
from lfrt.runtime.bundle.manifest import (
    DENSE,
    DISPARITY,
    POSITIONS,
    SHARE,
    VIEWS,
    Geometry,
    Stage,
    Tensor,
)

# A reach over a third of the probe may have been cut short by it, so a longer one is tried.
PROBE_LENGTHS = (256, 768)
PROBE_BREADTH = 16
FEW_VIEWS, MANY_VIEWS = 2, 3
CHANNEL_BLOCK = 16  # CPU convolutions pad their channels to the width of a vector
SAMPLING_TAPS = {"nearest": 1, "linear": 4, "cubic": 16}

Prober = Callable[[int, int, int], Values]  # height, width, views: every tensor's value


@dataclass(frozen=True)
class Staged:
    graphs: list[Graph]
    stages: list[Stage]
    tensors: dict[str, Tensor]
    stride: int

    def signatures(self, half: bool) -> dict[str, Signature]:
        def signature(tensor: Tensor) -> Signature:
            over = f"_over_{tensor.reduction}" if tensor.reduction > 1 else ""
            sides = [f"height{over}", f"width{over}"]
            pixels: Any = {"planar": sides, "mean": (1, 1), "positions": ()}[tensor.kind]
            dtype = np.float16 if half and tensor.half else np.float32
            return dtype, [tensor.batch or "wanted", tensor.channels, *pixels]

        return {name: signature(tensor) for name, tensor in self.tensors.items()}


def split_into_stages(graph: Graph, geometry: Geometry, probe: Prober) -> Staged:
    # Two probes tell the axes that follow the frame or the views wanted from those that are fixed.
    few, many = probe(25, 40, FEW_VIEWS), probe(48, 33, MANY_VIEWS)
    tensors = planar_tensors(graph, few, many)
    full_size = {name for name, tensor in tensors.items() if tensor.reduction == 1}
    means = [node for node in graph.nodes if _is_frame_mean(node, few, full_size)]
    parts = _cut(graph, means, full_size)
    pairs, lines = pair_values(graph, few, many), _line_values(graph, few, many)
    reaches: list[int | None] = [None] * len(parts)
    stride = 1
    if not (pairs or lines):  # a long probe of such attention would not fit in memory
        reaches, stride = _reaches(parts, means, full_size, geometry, probe)
    if geometry.positional:
        parts[-1:] = shared_and_own(parts[-1], set(tensors), POSITIONS)
        reaches.append(None if reaches[-1] is None else 0)
    stages = []
    for part, reach in zip(parts, reaches, strict=True):
        work, live, widest = costs(part, many, MANY_VIEWS if POSITIONS in part.inputs else 1)
        _sum_over_share(part, means)
        stages.append(
            Stage(part.inputs, part.outputs, reach, work, live, widest, pairs, line_values=lines)
        )
    tensors |= {node.output: replace(tensors[node.inputs[0]], kind="mean") for node in means}
    tensors |= {SHARE: Tensor("planar", 1, 1), POSITIONS: Tensor("positions", None, 2)}
    used = dict.fromkeys(
        [VIEWS, *(name for part in parts for name in (*part.inputs, *part.outputs))]
    )
    return Staged(
        parts, stages, {name: tensors[name] for name in used}, math.lcm(stride, geometry.multiple)
    )


def pair_values(graph: Graph, few: Values, many: Values) -> float:
    """For each pair of pixels, the values of tensors that grow with the square of their number."""
    return _attention_values(graph, few, many, lambda rows, columns: (rows * columns) ** 2)


def _line_values(graph: Graph, few: Values, many: Values) -> float:
    """The same for each pair of pixels that share a row, or a column."""
    return max(
        _attention_values(graph, few, many, lambda rows, columns: rows * columns**2),
        _attention_values(graph, few, many, lambda rows, columns: columns * rows**2),
    )


def _attention_values(
    graph: Graph, few: Values, many: Values, pairs: Callable[[int, int], int]
) -> float:
    small, large = (pairs(*values[VIEWS].shape[2:]) for values in (few, many))
    growing = [
        many[name].size / large
        for name in graph.dependants(graph.inputs)
        if many[name].size * small == few[name].size * large
    ]
    return 2 * max(growing, default=0)  # a product and its softmax


def planar_tensors(graph: Graph, few: Values, many: Values) -> dict[str, Tensor]:
    described = {name: _planar(name, few, many) for name in sorted(graph.dependants([VIEWS]))}
    return {name: tensor for name, tensor in described.items() if tensor}


def _planar(name: str, few: Values, many: Values) -> Tensor | None:
    """A description that fits the tensor in both probes, if there is one."""
    shape = few[name].shape
    if len(shape) != 4 or few[name].dtype != np.float32:
        return None
    for batch, reduction in itertools.product((shape[0], None), (1, 2, 4)):
        tensor = Tensor("planar", batch, shape[1], reduction)
        probes = ((few, FEW_VIEWS), (many, MANY_VIEWS))
        if all(tensor.shape(n, v[VIEWS].shape[2:]) == list(v[name].shape) for v, n in probes):
            return tensor
    return None


def shared_and_own(part: Graph, planar: set[str], own_input: str) -> list[Graph]:
    """What all views share, and what each view needs for itself."""
    per_view = part.dependants([own_input], through_shapes=True)
    made = [name for node in part.nodes for name in node.outputs]
    own = part.part(
        (name for name in part.outputs if name in per_view),
        (name for name in made if name in planar - per_view),
    )
    handed_on = [name for name in own.inputs if name in made]
    return [part.part([*handed_on, *(n for n in part.outputs if n not in per_view)]), own]


def _is_frame_mean(node: Node, values: Values, planar: set[str]) -> bool:
    if node.operator not in ("ReduceMean", "GlobalAveragePool") or node.inputs[0] not in planar:
        return False
    return reduced_axes(node, values) == (2, 3) and values[node.output].ndim == 4


def _cut(graph: Graph, means: list[Node], planar: set[str]) -> list[Graph]:
    """A stage takes means and planar tensors from earlier ones, and recomputes anything else."""
    pooled = {node.output for node in means}
    level: dict[str, int] = {}
    for node in graph.nodes:
        ready = max((level.get(name, 0) + (name in pooled) for name in node.inputs), default=0)
        level |= dict.fromkeys(node.outputs, ready)
    last = max(level[name] for name in graph.outputs)
    level |= {name: last for name in graph.outputs if name in (DENSE, DISPARITY)}
    wanted, parts = list(graph.outputs), []
    for stage in range(last, -1, -1):
        earlier = [name for name in level if level[name] < stage and name in planar | pooled]
        parts.append(graph.part(dict.fromkeys(n for n in wanted if level.get(n) == stage), earlier))
        wanted += parts[-1].inputs
    return parts[::-1]


def _sum_over_share(part: Graph, means: list[Node]) -> None:
    """Each mean becomes this tile's part of it. Rows are summed first, which keeps FP32 exact."""
    nodes, part.nodes = part.nodes, []
    for node in nodes:
        if node not in means:
            part.nodes.append(node)
            continue
        rows = part.add("ReduceSum", part.add("Mul", node.inputs[0], SHARE), part.constant([3]))
        part.add("ReduceSum", rows, part.constant([2]), into=node.output)
        part.inputs = [*(name for name in part.inputs if name != SHARE), SHARE]


def _reaches(
    parts: list[Graph], means: list[Node], planar: set[str], geometry: Geometry, probe: Prober
) -> tuple[list[int | None], int]:
    before_mean = {node.output: node.inputs[0] for node in means}
    local = [part.part(before_mean.get(name, name) for name in part.outputs) for part in parts]
    for length in PROBE_LENGTHS:
        found = []
        for axis, size in ((2, (length, PROBE_BREADTH)), (3, (PROBE_BREADTH, length))):
            values = probe(*size, FEW_VIEWS)
            limits = {POSITIONS: (0, geometry.views_out - 1)} if geometry.positional else {}
            found.append(
                [
                    reach_along(
                        part,
                        values,
                        planar.intersection(part.inputs),
                        axis,
                        Bounds(part, values, limits),
                    )
                    for part in local
                ]
            )
        reaches, strides = np.moveaxis(np.array(found), 2, 0)
        if reaches.max() <= length // 3:
            return reaches.max(0).tolist(), math.lcm(*strides.flat)
    return [None] * len(parts), 1


def costs(part: Graph, values: Values, views: int) -> tuple[float, float, float]:
    """Multiply-adds, the most values alive at once, and the widest tensor, for one pixel."""
    last_reader = {name: node for node in part.nodes for name in node.inputs}
    convolved = [(node.inputs[0], node.output) for node in part.nodes if node.operator == "Conv"]
    blocked = {values[name].shape for name in itertools.chain(*convolved)}

    def stored(name: str) -> int:
        shape = list(values[name].shape)
        if values[name].shape in blocked:
            shape[1] += -shape[1] % CHANNEL_BLOCK
        return math.prod(shape)

    live: dict[str, int] = {}
    work, peak, widest = 0.0, 0, 0
    for node in part.nodes:
        made = {name: values[name].size for name in node.outputs if name}
        work += sum(made.values()) * _multiply_adds(node, values)
        live |= {name: stored(name) for name in (*made, *node.inputs[: node.operator == "Conv"])}
        peak, widest = max(peak, sum(live.values())), max(widest, *made.values(), 0)
        live = {
            name: size for name, size in live.items() if last_reader.get(name, node) is not node
        }
    count = values[VIEWS][0, 0].size * views
    return round(work / count, 1), round(peak / count, 1), round(widest / count, 1)


def _multiply_adds(node: Node, values: Values) -> float:
    """For each element of the result. A lone addition or activation counts as half."""
    if node.operator == "Conv":
        return int(values[node.inputs[1]][0].size)
    if node.operator in ("MatMul", "Gemm"):
        return int(values[node.inputs[0]].shape[-1])
    if node.operator in ("GridSample", "Resize"):
        return SAMPLING_TAPS[node.attributes.get("mode", "linear")]
    if node.moves_only() or node.operator == "Shape":
        return 0
    return 0.5 * max(1, values[node.inputs[0]].size / max(1, values[node.output].size))
