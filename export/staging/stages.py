"""The graph split into stages, with what the planner must know of each.

It is cut between a model's parts, at each mean over the frame, and between what all views share
and what each needs for itself.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from lfrt.core.errors import Error
from lfrt.export.frontend.composing import WHOLE_FRAME_SUFFIX, part_tensor_names
from lfrt.export.frontend.converted import Converted
from lfrt.export.staging.costs import costs, frame_of, line_values, pair_values
from lfrt.export.staging.reach import Probing, UnboundedError, reaches_of
from lfrt.graphs.graph import (
    Builder,
    Graph,
    Input,
    Signature,
    by_name,
    dependants,
    name_of,
    names_of,
    part,
    reduced_axes,
)
from lfrt.model import POSITIONS, VIEWS, Part
from lfrt.runtime.bundle.manifest import SHARE, Stage, Tensor

FEW_VIEWS = 2
MANY_VIEWS = 3
REDUCED_BY = (1, 2, 4, 8)


@dataclass(frozen=True)
class Staged:
    graphs: list[ir.Graph]
    stages: list[Stage]
    tensors: dict[str, Tensor]
    stride: int
    size: tuple[int, int] | None
    obstacle: str | None  # to tiles

    def signatures(self, half: bool) -> dict[str, Signature]:
        def signature(tensor: Tensor, of: str = "") -> Signature:
            over = f"_over_{tensor.reduction}" if tensor.reduction > 1 else ""
            sides = self.size or [f"{of}height{over}", f"{of}width{over}"]
            pixels: Any = {"planar": sides, "mean": (1, 1), "positions": ()}[tensor.kind]
            dtype = np.float16 if half and tensor.half else np.float32
            return dtype, [tensor.batch or "wanted", tensor.channels, *pixels]

        signatures = {name: signature(tensor) for name, tensor in self.tensors.items()}
        for stage in self.stages:
            for name, source in stage.whole_frame_tensors.items():
                signatures[name] = signature(self.tensors[source], "frame_")
        return signatures


class _Piece(NamedTuple):
    graph: Graph
    reach: int | None


def split_into_stages(converted: Converted) -> Staged:
    return _Splitter(converted).staged()


class _Splitter:
    def __init__(self, converted: Converted) -> None:
        self._converted = converted
        self._graph = converted.graph
        self._description = converted.description
        self._size = converted.source.size
        self._step = step = max(self._description.multiple, converted.source.granularity)
        # Two sizes tell the axes that follow the frame or the views from those that are fixed.
        sizes = [(25, 40), (48, 33)] if step == 1 else [(3 * step, 8 * step), (8 * step, 4 * step)]
        self._few = converted.infer_shapes(*sizes[0], FEW_VIEWS, only_shapes=True)
        self._many = converted.infer_shapes(*sizes[1], MANY_VIEWS, only_shapes=True)
        self._named = by_name(self._graph)
        self._tensors: dict[Input, Tensor] = {
            value: found
            for value in dependants(self._graph, through_shapes=True)
            if (found := next(self._fitting(value), None))
        }
        self._stride = step
        self._obstacle: str | None = None

    def _fitting(self, value: Input) -> Iterator[Tensor]:
        """Whatever describes it, if it can pass between stages."""
        shape = self._few[value].shape
        if len(shape) != 4 or self._few[value].dtype != np.float32:
            return
        kinds: list[tuple[Any, int]] = [*(("planar", n) for n in REDUCED_BY), ("mean", 1)]
        probes = (self._few, FEW_VIEWS), (self._many, MANY_VIEWS)
        for batch, (kind, reduction) in itertools.product((shape[0], None), kinds):
            tensor = Tensor(kind, batch, shape[1], reduction)
            if all(tensor.shape(n, frame_of(v)) == list(v[value].shape) for v, n in probes):
                yield tensor

    def _planar(self, graph: Graph, reductions: Sequence[int]) -> set[Input]:
        described = ((value, self._tensors.get(value)) for value in dependants(graph))
        return {v for v, t in described if t and t.kind == "planar" and t.reduction in reductions}

    def staged(self) -> Staged:
        ends = (tuple(names_of(method)) for method in (self._graph.inputs, self._graph.outputs))
        inputs, outputs = ends
        forward = Part("forward", inputs, outputs, None if self._size else "derived")
        graphs = []
        stages = []
        for values in self._description.parts or [forward]:
            for graph, stage in self._stages_of(values):
                graphs.append(graph)
                stages.append(stage)
        tensors = {name_of(value): tensor for value, tensor in self._tensors.items()}
        tensors |= {SHARE: Tensor("planar", 1, 1), POSITIONS: Tensor("positions", None, 2)}
        used = [VIEWS]
        for stage in stages:
            used += [
                *stage.reads,
                *stage.writes,
                *stage.per_view_tensors,
                *stage.whole_frame_tensors.values(),
            ]
            tensors |= {name: replace(tensors[name], batch=None) for name in stage.per_view_tensors}
        kept = {name: tensors[name] for name in used}
        return Staged(graphs, stages, kept, self._stride, self._size, self._obstacle)

    def _stages_of(self, method: Part) -> Iterator[tuple[ir.Graph, Stage]]:
        inputs, outputs = (
            [self._named[name] for name in names] for names in part_tensor_names(method)
        )
        for value in outputs:
            if value not in self._tensors:
                raise Error(
                    f"{method.method} makes {value.name} as {self._few[value].shape}. A part's "
                    "tensors must be (N, C, H, W), at the frame's size or a half, quarter or "
                    "eighth of it."
                )
            self._stride = math.lcm(self._stride, self._tensors[value].reduction)
        subgraph = part(self._graph, outputs, inputs)
        pairs = 0 if self._size else pair_values(subgraph, self._few, self._many)
        lines = 0 if self._size else line_values(subgraph, self._few, self._many)
        means = [] if method.reach is None else self._means(subgraph)
        graphs = _cut_at_means(subgraph, means, self._planar(subgraph, (1,)))
        pieces = list(map(_Piece, graphs, self._reaches(method, graphs, means, pairs or lines)))
        per_view_tensors = {}
        if method.per_view:
            sliced = names_of([inputs[0], *outputs])
            per_view_tensors = dict(zip(sliced, [method.inputs[0], *method.outputs], strict=True))
        if (per_view_tensors or POSITIONS in method.inputs) and not method.kernel:
            view_input = inputs[0] if per_view_tensors else self._named[POSITIONS]
            pieces += self._shared_and_per_view(pieces.pop(), view_input, method)
        for piece, reach in pieces:
            graph = self._finished(piece, means)
            names = names_of(graph.inputs)
            sliced_tensors = per_view_tensors if inputs[0] in piece.inputs else {}
            if sliced_tensors:
                views = self._description.grid.view_count
            else:
                views = MANY_VIEWS if POSITIONS in names else 1
            piece_pairs = pairs
            if pairs and not means:  # the attention then lies in one piece alone
                piece_pairs = pair_values(piece, self._few, self._many) / views
            whole_frame_tensors = {
                name: name.removesuffix(WHOLE_FRAME_SUFFIX)
                for name in names
                if name.endswith(WHOLE_FRAME_SUFFIX)
            }
            stage = Stage(
                names,
                names_of(graph.outputs),
                reach,
                *costs(piece, self._many, views),
                pair_values=piece_pairs,
                per_view_tensors=sliced_tensors,
                line_values=lines,
                whole_frame_tensors=whole_frame_tensors,
                kernel=method.kernel,
            )
            yield graph, stage

    def _means(self, graph: Graph) -> list[ir.Node]:
        planar = self._planar(graph, (1,))
        return [
            node
            for node in graph
            if node.op_type in ("ReduceMean", "GlobalAveragePool")
            and node.inputs[0] in planar
            and reduced_axes(node, self._few) == (2, 3)
            and self._few[node.outputs[0]].ndim == 4
        ]

    def _reaches(
        self, method: Part, graphs: Sequence[Graph], means: Sequence[ir.Node], attention: float
    ) -> Sequence[int | None]:
        if method.reach != "derived":
            return [method.reach] * len(graphs)
        before_mean = {node.outputs[0]: node.inputs[0] for node in means}
        local = [part(g, (before_mean.get(value, value) for value in g.outputs)) for g in graphs]
        last_view = max(self._description.grid.result) - 1
        probing = Probing(
            lambda height, width: self._converted.infer_shapes(height, width, FEW_VIEWS),
            {value for value, tensor in self._tensors.items() if tensor.kind == "planar"},
            {value: (0, last_view) for value in self._graph.inputs if value.name == POSITIONS},
            self._step,
        )
        try:
            if attention:  # a long probe of it would take gigabytes
                products = (node for graph in graphs for node in graph if node.op_type == "MatMul")
                widest = max(products, key=lambda node: self._many[node.outputs[0]].size)
                raise UnboundedError(widest, "compares distant pixels, as attention does")
            reaches, stride = reaches_of(local, self._graph, probing)
        except UnboundedError as obstacle:
            self._obstacle = str(obstacle)
            return [None] * len(graphs)
        self._stride = math.lcm(self._stride, stride)
        return reaches

    def _shared_and_per_view(
        self, piece: _Piece, view_input: ir.Value, method: Part
    ) -> list[_Piece]:
        """What all views share, and what each view needs for itself."""
        graph, reach = piece
        per_view = dependants(graph, [view_input], through_shapes=True)
        node_outputs = [value for node in graph for value in node.outputs]
        planar = self._planar(graph, (1,) if method.per_view else REDUCED_BY[:3]) - per_view
        results = [value for value in graph.outputs if value in per_view]
        for_one_view = part(graph, results, (value for value in node_outputs if value in planar))
        handed_on = [value for value in for_one_view.inputs if value not in graph.inputs]
        shared = part(graph, [*handed_on, *(v for v in graph.outputs if v not in per_view)])
        if not shared.outputs:
            return [_Piece(for_one_view, reach)]
        if method.per_view:
            return [_Piece(shared, method.shared_reach), _Piece(for_one_view, reach)]
        return [_Piece(shared, reach), _Piece(for_one_view, None if reach is None else 0)]

    def _finished(self, piece: Graph, means: Sequence[ir.Node]) -> ir.Graph:
        """As a graph of its own, in which each mean is this tile's part of it."""
        builder = Builder("stage.")
        twins = self._twins(piece)
        for value in piece.inputs:
            if value not in twins:
                builder.stand_in(value, builder.input(name_of(value)))
        for value, twin in twins.items():
            builder.stand_in(value, builder.ours(twin))
        share = builder.input(SHARE) if any(node in means for node in piece) else None
        for node in piece:
            if node in means:
                source = builder.ours(node.inputs[0])
                result = node.outputs[0]
                builder.stand_in(result, sum_over_share(builder, source, share, name_of(result)))
            else:
                builder.copy(node, names=names_of(node.outputs))
        return builder.finish(list(map(builder.ours, piece.outputs)))

    def _twins(self, piece: Graph) -> dict[ir.Value, ir.Value]:
        """For each input that is read only for its sides, another with the same ones. TensorRT
        warns of an input whose values go unused."""

        def reads_sides(node: ir.Node) -> bool:
            return node.op_type == "Shape" and node.attributes.get_int("start", 0) >= 2

        used = {value for node in piece if not reads_sides(node) for value in node.inputs}
        reductions = {
            value: tensor.reduction
            for value in piece.inputs
            if (tensor := self._tensors.get(value))
            and tensor.kind == "planar"
            and not name_of(value).endswith(WHOLE_FRAME_SUFFIX)
        }
        first_used = {n: value for value, n in reversed(reductions.items()) if value in used}
        return {
            v: first_used[n] for v, n in reductions.items() if v not in used and n in first_used
        }


def sum_over_share(builder: Builder, planes: ir.Value, share: Input, name: str) -> ir.Value:
    """Rows are summed first, which keeps FP32 exact."""
    rows = builder.add("ReduceSum", builder.add("Mul", planes, share), builder.constant([3]))
    return builder.add("ReduceSum", rows, builder.constant([2]), into=name)


def _cut_at_means(graph: Graph, means: Sequence[ir.Node], planar: set[Input]) -> list[Graph]:
    """A stage takes means and planar tensors from earlier ones, and recomputes anything else."""
    pooled = {node.outputs[0] for node in means}
    level: dict[Any, int] = {}
    for node in graph:
        ready = max((level.get(value, 0) + (value in pooled) for value in node.inputs), default=0)
        level |= dict.fromkeys(node.outputs, ready)
    last = max(level[value] for value in graph.outputs)
    level |= {value: last for value in graph.outputs if value not in pooled}
    wanted = list(graph.outputs)
    passable = planar | pooled
    pieces: list[Graph] = []
    for stage in range(last, -1, -1):
        earlier = [value for value in level if level[value] < stage and value in passable]
        pieces.append(
            part(graph, dict.fromkeys(v for v in wanted if level.get(v) == stage), earlier)
        )
        wanted += pieces[-1].inputs
    return pieces[::-1]
