"""FP16 and BF16: which tensors take them, their graphs, and a simulation that rounds each layer."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnx_ir as ir

from lfrt.core.aliases import Arrays
from lfrt.core.precisions import Precision
from lfrt.graphs.evaluation import Session, probe
from lfrt.graphs.graph import (
    READS_SHAPE,
    Builder,
    Graph,
    Input,
    Values,
    by_name,
    constant_of,
    label_of,
    name_of,
    names_of,
    reduced_axes,
)

FLOAT = ir.DataType.FLOAT
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
SETS_ITS_TYPE = ("Cast", "CastLike")
SHAPING = ("Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
SUMS = ("CumSum", "ReduceL1", "ReduceL2", "ReduceSum")
SAFE_MAGNITUDE = 65504 / 2  # other pictures may give larger values
FEW_CHANNELS = 8
BLAMED_LAYERS = 3

# It takes a tensor of the FP32 graph and whether its reader is narrow, and gives the new one.
ReadTensor = Callable[[ir.Value, bool], ir.Value]


@dataclass(frozen=True)
class Narrowing:
    """Tensors go by their names, which a graph shares with its stages."""

    kind: ir.DataType
    narrow: set[str]
    floats: set[str]  # of those that are no constants

    def _is_float(self, value: ir.Value) -> bool:
        return value.name in self.floats or (value.const_value is not None and value.dtype == FLOAT)

    def _inputs(self, node: ir.Node, builder: Builder, read: ReadTensor) -> list[Input]:
        typed = {"Resize": 1, "Shape": 0}.get(node.op_type, len(node.inputs))
        is_narrow = node.outputs[0].name in self.narrow
        return [
            value
            and (
                read(value, is_narrow)
                if index < typed and self._is_float(value)
                else builder.ours(value)
            )
            for index, value in enumerate(node.inputs)
        ]

    def typed(self, graph: Graph, wide_ends: bool = False) -> ir.Graph:
        """Strongly typed: each node's float inputs are cast to the type of its result.

        With `wide_ends`, the graph still takes and returns FP32.
        """
        builder = Builder("typed.")
        builder.take_inputs(graph)
        narrow = self.narrow - set(names_of(graph.inputs) if wide_ends else ())
        widened = self.narrow & set(names_of(graph.outputs) if wide_ends else ())

        @cache
        def read(value: ir.Value, is_narrow: bool) -> ir.Value:
            if (value.name in narrow) == is_narrow:
                return builder.ours(value)
            if (content := constant_of(value)) is not None:
                with np.errstate(over="ignore"):
                    return builder.constant(content, self.kind.numpy())
            return builder.add("Cast", builder.ours(value), to=self.kind if is_narrow else FLOAT)

        for node in graph:
            names = [
                f"{name}.narrow" if name in widened else name for name in names_of(node.outputs)
            ]
            builder.copy(node, self._inputs(node, builder, read), names)
        results = [
            builder.add("Cast", builder.ours(value), into=name_of(value), to=FLOAT)
            if value.name in widened
            else builder.ours(value)
            for value in graph.outputs
        ]
        return builder.finish(results)

    def simulated(self, graph: Graph) -> ir.Graph:
        """FP32 arithmetic, rounded as it is stored. A CPU would skip that and hide overflow."""
        builder = Builder("rounded.")
        builder.take_inputs(graph)

        def rounded(value: ir.Value, into: str = "") -> ir.Value:
            return builder.add(
                "Cast", builder.add("Cast", value, to=self.kind), into=into, to=FLOAT
            )

        @cache
        def read(value: ir.Value, is_narrow: bool) -> ir.Value:
            is_rounded = value.name in self.narrow
            return (
                rounded(builder.ours(value))
                if is_narrow and not is_rounded
                else builder.ours(value)
            )

        for node in graph:
            names = ["" if name in self.narrow else name for name in names_of(node.outputs)]
            wide_outputs = builder.copy(node, self._inputs(node, builder, read), names)
            for value, wide in zip(node.outputs, wide_outputs, strict=True):
                if value.name in self.narrow:
                    builder.stand_in(value, rounded(wide, name_of(value)))
        return builder.finish(list(map(builder.ours, graph.outputs)))

    def without_overflow(
        self, graph: Graph, frames: Iterable[Arrays]
    ) -> tuple["Narrowing", list[str]]:
        """Whatever makes or reads values near FP16's largest goes back to FP32."""
        builder = Builder()
        peaks = {}
        builder.take_inputs(graph)
        for node in graph:
            for value, copy in zip(node.outputs, builder.copy(node), strict=True):
                if value.name in self.floats and node.op_type not in SHAPING:
                    peaks[value] = builder.add("ReduceMax", builder.add("Abs", copy), keepdims=0)
        measure = Session(builder.finish(peaks.values()))
        large: set[Input] = {v for v in graph.initializers.values() if _is_large_weight(v)}
        for found in map(measure, frames):
            large |= {
                v for v, peak in peaks.items() if SAFE_MAGNITUDE < found[name_of(peak)] < np.inf
            }
        widened = []
        for node in graph:
            if node.op_type in SHAPING and node.inputs[0] in large:
                large.add(node.outputs[0])
            if node.outputs[0].name in self.narrow and large & {*node.inputs, *node.outputs}:
                widened.append(node)
        narrow = self.narrow.difference(*(names_of(node.outputs) for node in widened))
        return replace(self, narrow=narrow), list(dict.fromkeys(map(label_of, widened)))

    def blame(self, graph: Graph, inputs: Arrays) -> str:
        """The layer that overflows, or else those that add the most error."""
        simulated = self.simulated(graph)
        exact = probe(graph, inputs)
        narrow = [value for name, value in by_name(simulated).items() if name in self.narrow]
        rounded = Session(simulated, narrow)(inputs)
        errors: dict[Input, float] = {}
        added: dict[str, float] = {}
        for node in graph:
            result = node.outputs[0]
            errors[result] = inherited = max((errors.get(v, 0) for v in node.inputs), default=0)
            if result.name in rounded:
                layer = f"{label_of(node)} ({node.op_type})"
                truth = exact[result].astype(float)
                value = rounded[name_of(result)]
                if not np.isfinite(value).all():
                    return f"{layer} overflows (in FP32 its values reach {np.abs(truth).max():.3g})"
                errors[result] = float(np.std(value - truth) / (np.std(truth) + 1e-12))
                added[layer] = errors[result] - inherited
        worst = sorted(added, key=lambda layer: -added[layer])[:BLAMED_LAYERS]
        return f"most error comes from {', '.join(worst)}"


def _is_large_weight(value: ir.Value) -> bool:
    """An attention mask's infinities are exact in any float."""
    weight = constant_of(value)
    if weight is None or weight.dtype != np.float32:
        return False
    return bool(np.abs(weight[np.isfinite(weight)]).max(initial=0) > SAFE_MAGNITUDE)


def narrowing(
    graph: Graph,
    values: Values,
    larger: Values,
    precision: Precision,
    pictures: Collection[str] = (),
) -> Narrowing:
    """Learned features go narrow. Pixels, means, coordinates, scores and last sums stay FP32.

    So do the `pictures` that one part of a model hands to the next. `values` and `larger` are the
    graph's shapes at two sizes.
    """
    floats = {value for value, array in values.items() if array.dtype == np.float32}
    handed_on: set[Input] = {value for name, value in by_name(graph).items() if name in pictures}
    layers = [node for node in graph if node.op_type in WEIGHTED and not _is_fixed(node, values)]
    weighted: set[Input] = {node.outputs[0] for node in layers}
    learned = set(weighted)
    per_pixel: set[Input] = {graph.inputs[0]}
    growing: set[Input] = set()  # a sum over pixels, and what follows it up to the next layer
    for node in graph:
        result = node.outputs[0]
        pools = node.op_type.endswith("Mean") and reduced_axes(node, values) == (2, 3)
        if not per_pixel.isdisjoint(node.inputs) and not pools:
            per_pixel.update(node.outputs)
        if not learned.isdisjoint(node.inputs) and node.op_type not in READS_SHAPE:
            learned.update(set(node.outputs) - handed_on)
        follows = not growing.isdisjoint(node.inputs) and result not in weighted
        if follows or _sums_pixels(node, values, larger):
            growing.update(node.outputs)
    exact = _leading_to(graph, {*graph.outputs, *handed_on}, floats - weighted)
    for node in layers:
        is_first = learned.isdisjoint(node.inputs)
        reads_pixels = is_first and values[node.inputs[0]].shape[1:2] < (FEW_CHANNELS,)
        # BF16's eight bits cannot hold a pixel, so what reads or makes pixels stays wide.
        if not precision.holds_pixels and reads_pixels:
            exact.add(node.outputs[0])
        elif precision.holds_pixels and not is_first:
            exact.discard(node.outputs[0])
    computed = {
        value for node in graph if node.op_type not in SETS_ITS_TYPE for value in node.outputs
    }
    narrow = (computed & floats & learned & per_pixel) - exact - growing
    varying = (value for value in floats if constant_of(value) is None)
    return Narrowing(
        ir.DataType[precision.float_type.upper()], set(names_of(narrow)), set(names_of(varying))
    )


def _sums_pixels(node: ir.Node, values: Values, larger: Values) -> bool:
    """Such a sum grows with the frame, so no small frame shows whether it overflows."""
    if node.op_type == "MatMul":
        weights = (value.producer() for value in node.inputs if value)
        is_a_mean = any(producer and producer.op_type == "Softmax" for producer in weights)
        terms = {inferred[node.inputs[0]].shape[-1] for inferred in (values, larger)}
        return len(terms) > 1 and not is_a_mean
    if node.op_type not in SUMS:
        return False
    counts = {
        inferred[node.inputs[0]].size // max(1, inferred[node.outputs[0]].size)
        for inferred in (values, larger)
    }
    return len(counts) > 1 or node.op_type == "CumSum"


def _is_fixed(node: ir.Node, values: Values) -> bool:
    """A resize, a mean or a change of colour space, which is a convolution only in form."""
    if node.op_type != "Conv":
        return False
    weight = values[node.inputs[1]]
    sums = weight.reshape(len(weight), -1).sum(1)
    averages = weight.shape[1] == 1 and np.allclose(sums, 1, atol=1e-4)
    return averages or (weight.shape == (3, 3, 1, 1) and values[node.inputs[0]].shape[1] == 3)


def _leading_to(graph: Graph, results: set[Input], passing: Collection[Input]) -> set[Input]:
    """From results, sampling grids, norms and scores, back to the nearest layers with weights."""
    found = results | {node.inputs[1] for node in graph if node.op_type == "GridSample"}
    if scores := {node.inputs[0] for node in graph if node.op_type == "ArgMax"}:
        norms = {node.outputs[0] for node in graph if node.op_type == "Reciprocal"}
        found |= scores | norms | {n.outputs[0] for n in graph if not norms.isdisjoint(n.inputs)}
    for node in reversed(graph):
        if node.outputs[0] in passing and not found.isdisjoint(node.outputs):
            found.update(node.inputs, node.outputs)
    return found
