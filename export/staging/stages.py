"""The graph split into stages, with what the planner must know of each.

It is cut between a model's parts, at each mean over the frame, and between what all views share
and what each needs for itself.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lfrt.core.errors import Error
from lfrt.export.frontend.composing import own_names
from lfrt.export.frontend.convert import Converted
from lfrt.export.graph import Graph, Node, Signature, Values, reduced_axes
from lfrt.export.staging.costs import costs, line_values, pair_values
from lfrt.export.staging.reach import reaches_of
from lfrt.model import POSITIONS, VIEWS, Part
from lfrt.runtime.bundle.manifest import SHARE, Stage, Tensor

FEW_VIEWS, MANY_VIEWS = 2, 3
REDUCTIONS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Staged:
    graphs: list[Graph]
    stages: list[Stage]
    tensors: dict[str, Tensor]
    stride: int
    size: tuple[int, int] | None

    def signatures(self, half: bool) -> dict[str, Signature]:
        def signature(tensor: Tensor, of: str = "") -> Signature:
            over = f"_over_{tensor.reduction}" if tensor.reduction > 1 else ""
            sides = self.size or [f"{of}height{over}", f"{of}width{over}"]
            pixels: Any = {"planar": sides, "mean": (1, 1), "positions": ()}[tensor.kind]
            dtype = np.float16 if half and tensor.half else np.float32
            return dtype, [tensor.batch or "wanted", tensor.channels, *pixels]

        whole = {
            n: signature(self.tensors[s], "frame_")
            for stage in self.stages
            for n, s in stage.whole.items()
        }
        return {name: signature(tensor) for name, tensor in self.tensors.items()} | whole


def split_into_stages(converted: Converted) -> Staged:
    graph, description, size = converted.graph, converted.description, converted.source.size
    step = max(description.multiple, converted.source.granularity)
    # Two probes tell the axes that follow the frame or the views wanted from those that are fixed.
    sizes = (
        [(25, 40), (48, 33)] if step == 1 else [(step * a, step * b) for a, b in ((3, 8), (8, 4))]
    )
    few = converted.probe(*sizes[0], FEW_VIEWS)
    many = (
        few if size and not description.takes_positions else converted.probe(*sizes[1], MANY_VIEWS)
    )
    tensors = _describe(graph, few, many)
    parts = description.parts or [
        Part("forward", tuple(graph.inputs), tuple(graph.outputs), None if size else "derived")
    ]
    graphs, stages, stride = (
        [],
        [],
        math.lcm(step, *(tensors[n].reduction for p in parts for n in p.outputs if n in tensors)),
    )
    for part in parts:
        inputs, outputs = own_names(part)
        if unknown := [name for name in outputs if name not in tensors]:
            raise Error(
                f"{part.method} makes {unknown[0]} as {few[unknown[0]].shape}. A part's tensors "
                "must be (N, C, H, W), at the frame's size or a half, quarter or eighth of it."
            )
        own = graph.part(outputs, inputs)
        pairs, lines = (
            (0, 0) if size else (pair_values(own, few, many), line_values(own, few, many))
        )
        pieces, means = _cut(own, few, tensors, split_means=part.reach is not None)
        reaches: list[int | None] = [None if part.reach == "derived" else part.reach] * len(pieces)
        if part.reach == "derived" and not (pairs or lines):  # attention reaches everywhere
            reaches, repeat = reaches_of(pieces, means, tensors, converted, step)
            stride = math.lcm(stride, repeat)
        each = (
            dict(zip([inputs[0], *outputs], [part.inputs[0], *part.outputs], strict=True))
            if part.per_view
            else {}
        )
        if (each or POSITIONS in inputs) and not part.kernel:
            shared, per_view = _shared_and_own(
                pieces.pop(), tensors, inputs[0] if each else POSITIONS
            )
            last = reaches.pop()
            pair = (part.shared_reach, last) if each else (last, None if last is None else 0)
            pieces += [shared, per_view] if shared.outputs else [per_view]
            reaches += pair if shared.outputs else [last]
        for piece, reach in zip(pieces, reaches, strict=True):
            _drop_inputs_read_for_their_sides(piece, tensors)
            sliced = each if inputs[0] in piece.inputs else {}
            views = (
                description.views_out**2
                if sliced
                else MANY_VIEWS
                if POSITIONS in piece.inputs
                else 1
            )
            figures = costs(piece, many, views)
            _sum_over_share(piece, means)
            whole = {n: n.removesuffix(".whole") for n in piece.inputs if n.endswith(".whole")}
            own_pairs = pair_values(piece, few, many) / views if pairs and not means else pairs
            stages.append(
                Stage(
                    piece.inputs,
                    piece.outputs,
                    reach,
                    *figures,
                    own_pairs,
                    sliced,
                    lines,
                    whole,
                    part.kernel,
                )
            )
        tensors |= {name: replace(tensors[name], batch=None) for name in each}
        graphs += pieces
    tensors |= {SHARE: Tensor("planar", 1, 1), POSITIONS: Tensor("positions", None, 2)}
    used = [VIEWS, *(n for s in stages for n in (*s.reads, *s.writes, *s.each, *s.whole.values()))]
    return Staged(graphs, stages, {name: tensors[name] for name in used}, stride, size)


def _describe(graph: Graph, few: Values, many: Values) -> dict[str, Tensor]:
    """Every tensor that can pass between stages."""
    names = sorted(graph.dependants(graph.inputs, through_shapes=True))
    return {name: found for name in names if (found := next(_fitting(name, few, many), None))}


def _fitting(name: str, few: Values, many: Values) -> Iterator[Tensor]:
    shape = few[name].shape
    if len(shape) == 4 and few[name].dtype == np.float32:
        kinds: list[tuple[Any, int]] = [*(("planar", n) for n in REDUCTIONS), ("mean", 1)]
        for batch, (kind, reduction) in itertools.product((shape[0], None), kinds):
            tensor, probes = (
                Tensor(kind, batch, shape[1], reduction),
                ((few, FEW_VIEWS), (many, MANY_VIEWS)),
            )
            if all(tensor.shape(n, v[VIEWS].shape[2:]) == list(v[name].shape) for v, n in probes):
                yield tensor


def _planar(graph: Graph, tensors: dict[str, Tensor], reductions: tuple[int, ...]) -> set[str]:
    described = ((name, tensors.get(name)) for name in graph.dependants(graph.inputs))
    return {name for name, t in described if t and t.kind == "planar" and t.reduction in reductions}


def _shared_and_own(part: Graph, tensors: dict[str, Tensor], own_input: str) -> tuple[Graph, Graph]:
    """What all views share, and what each view needs for itself."""
    per_view = part.dependants([own_input], through_shapes=True)
    made = [name for node in part.nodes for name in node.outputs]
    planar = _planar(part, tensors, REDUCTIONS[:3] if own_input == POSITIONS else (1,)) - per_view
    own = part.part((n for n in part.outputs if n in per_view), (n for n in made if n in planar))
    handed_on = [name for name in own.inputs if name in made]
    return part.part([*handed_on, *(n for n in part.outputs if n not in per_view)]), own


def _cut(
    graph: Graph, values: Values, tensors: dict[str, Tensor], split_means: bool
) -> tuple[list[Graph], list[Node]]:
    """A stage takes means and planar tensors from earlier ones, and recomputes anything else."""
    planar = _planar(graph, tensors, (1,))
    means = [
        node
        for node in graph.nodes
        if split_means
        and node.operator in ("ReduceMean", "GlobalAveragePool")
        and node.inputs[0] in planar
        and reduced_axes(node, values) == (2, 3)
        and values[node.output].ndim == 4
    ]
    pooled = {node.output for node in means}
    level: dict[str, int] = {}
    for node in graph.nodes:
        ready = max((level.get(name, 0) + (name in pooled) for name in node.inputs), default=0)
        level |= dict.fromkeys(node.outputs, ready)
    last = max(level[name] for name in graph.outputs)
    level |= {name: last for name in graph.outputs if name not in pooled}
    wanted, parts, passable = list(graph.outputs), [], planar | pooled
    for stage in range(last, -1, -1):
        earlier = [name for name in level if level[name] < stage and name in passable]
        parts.append(graph.part(dict.fromkeys(n for n in wanted if level.get(n) == stage), earlier))
        wanted += parts[-1].inputs
    return parts[::-1], means


def _drop_inputs_read_for_their_sides(part: Graph, tensors: dict[str, Tensor]) -> None:
    """Another input has the same sides, and TensorRT warns of one whose values go unused."""

    def for_sides(node: Node) -> bool:
        return node.operator == "Shape" and node.attributes.get("start", 0) >= 2

    used = {name for node in part.nodes if not for_sides(node) for name in node.inputs}
    tiled = [
        n
        for n in part.inputs
        if n in tensors and tensors[n].kind == "planar" and not n.endswith(".whole")
    ]
    for name in set(tiled) - used:
        if twins := [
            n for n in tiled if n in used and tensors[n].reduction == tensors[name].reduction
        ]:
            part.nodes = [node.renamed({name: twins[0]}) for node in part.nodes]
            part.inputs = [other for other in part.inputs if other != name]


def _sum_over_share(part: Graph, means: list[Node]) -> None:
    """Each mean becomes this tile's part of it. Rows are summed first, which keeps FP32 exact."""
    nodes, part.nodes = part.nodes, []
    pooled = {node.output for node in means}
    for node in nodes:
        if node.output not in pooled:
            part.nodes.append(node)
            continue
        rows = part.add("ReduceSum", part.add("Mul", node.inputs[0], SHARE), part.constant([3]))
        part.add("ReduceSum", rows, part.constant([2]), into=node.output)
        part.inputs = [*(name for name in part.inputs if name != SHARE), SHARE]
