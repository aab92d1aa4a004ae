"""FP16 and BF16: which tensors take them, their graphs, and a simulation that rounds each layer."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from onnx import TensorProto, helper

from lfrt.export.graph import Graph, Node, Values, reduced_axes
from lfrt.model import VIEWS

TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
SETS_ITS_TYPE = ("Cast", "CastLike")
SHAPING = ("Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
SAFE_MAGNITUDE = 65504 / 2  # other pictures may give larger values
FEW_CHANNELS = 8
BLAMED_LAYERS = 3


@dataclass(frozen=True)
class Narrowing:
    kind: int  # an ONNX type
    narrow: set[str]
    floats: set[str]

    def typed(self, graph: Graph, wide_ends: bool = False) -> Graph:
        """Strongly typed: each node's float inputs are cast to the type of its result.

        With `wide_ends`, the graph still takes and returns FP32.
        """
        result = replace(graph, nodes=[], constants=dict(graph.constants))
        given_wide = set(graph.inputs if wide_ends else ())
        inner = {n: result.name("narrow") for n in graph.outputs if wide_ends and n in self.narrow}

        @cache
        def cast(name: str, narrow: bool) -> str:
            if (name in self.narrow and name not in given_wide) == narrow:
                return inner.get(name, name)
            if name in graph.constants:
                with np.errstate(over="ignore"):
                    return result.constant(
                        graph.constants[name], helper.tensor_dtype_to_np_dtype(self.kind)
                    )
            return result.add(
                "Cast", inner.get(name, name), to=self.kind if narrow else TensorProto.FLOAT
            )

        for node in graph.nodes:
            result.nodes.append(self._with_inputs(node, cast).renamed(inner))
        for name, narrow in inner.items():
            result.add("Cast", narrow, into=name, to=TensorProto.FLOAT)
        return result.part(graph.outputs)

    def simulated(self, graph: Graph) -> Graph:
        """FP32 arithmetic, rounded as it is stored. A CPU would skip that and hide overflow."""
        result = replace(graph, nodes=[], constants=dict(graph.constants))

        def rounded(name: str, into: str = "") -> str:
            return result.add(
                "Cast", result.add("Cast", name, to=self.kind), into=into, to=TensorProto.FLOAT
            )

        @cache
        def cast(name: str, narrow: bool) -> str:
            return rounded(name) if narrow and name not in self.narrow else name

        for node in graph.nodes:
            wide = {name: result.name("wide") for name in node.outputs if name in self.narrow}
            result.nodes.append(self._with_inputs(node, cast).renamed(wide))
            for name, source in wide.items():
                rounded(source, into=name)
        return result

    def _with_inputs(self, node: Node, cast: Callable[[str, bool], str]) -> Node:
        typed = {"Resize": 1, "Shape": 0}.get(node.operator, len(node.inputs))
        inputs = [
            cast(name, node.output in self.narrow)
            if name in self.floats and index < typed
            else name
            for index, name in enumerate(node.inputs)
        ]
        return replace(node, inputs=inputs)

    def without_overflow(
        self, graph: Graph, frames: Iterable[Values]
    ) -> tuple["Narrowing", list[str]]:
        """Whatever makes or reads values near FP16's largest goes back to FP32."""
        watched, peaks = replace(graph, nodes=[]), {}
        for node in graph.nodes:
            watched.nodes.append(node)
            for name in (
                self.floats.intersection(node.outputs) if node.operator not in SHAPING else ()
            ):
                peaks[name] = watched.add("ReduceMax", watched.add("Abs", name), keepdims=0)
        weights = {n: v for n, v in graph.constants.items() if n in self.floats}
        # An attention mask's infinities are exact in any float.
        large = {
            n
            for n, v in weights.items()
            if np.abs(v[np.isfinite(v)]).max(initial=0) > SAFE_MAGNITUDE
        }
        for inputs in frames:
            values = watched.run(inputs, list(peaks.values()))
            large |= {
                name for name, peak in peaks.items() if SAFE_MAGNITUDE < values[peak] < np.inf
            }
        for node in graph.nodes:
            if node.operator in SHAPING and node.inputs[0] in large:
                large.add(node.output)
        nodes = [
            n for n in graph.nodes if n.output in self.narrow and large & {*n.inputs, *n.outputs}
        ]
        narrow = self.narrow.difference(*(node.outputs for node in nodes))
        return replace(self, narrow=narrow), list(
            dict.fromkeys(n.module or n.output for n in nodes)
        )

    def blame(self, graph: Graph, inputs: Values) -> str:
        """The layer that overflows, or else those that add the most error."""
        exact, rounded = graph.probe(inputs), self.simulated(graph).run(inputs, sorted(self.narrow))
        errors: dict[str, float] = {}
        added: dict[str, float] = {}
        for node in graph.nodes:
            errors[node.output] = inherited = max(
                (errors.get(n, 0) for n in node.inputs), default=0
            )
            if node.output in self.narrow:
                layer = f"{node.module or node.output} ({node.operator})"
                truth, value = exact[node.output].astype(float), rounded[node.output]
                if not np.isfinite(value).all():
                    return f"{layer} overflows (in FP32 its values reach {np.abs(truth).max():.3g})"
                errors[node.output] = float(np.std(value - truth) / (np.std(truth) + 1e-12))
                added[layer] = errors[node.output] - inherited
        worst = sorted(added, key=lambda layer: -added[layer])[:BLAMED_LAYERS]
        return f"most error comes from {', '.join(worst)}"


def narrowing(
    graph: Graph, values: Values, precision: str, pictures: Collection[str] = ()
) -> Narrowing:
    """Learned features go narrow. Pixels, means, coordinates, scores and last sums stay FP32.

    So do the `pictures` that one part of a model hands to the next.
    """
    floats = {name for name, value in values.items() if value.dtype == np.float32}
    layers = [n for n in graph.nodes if n.operator in WEIGHTED and not _is_fixed(n, values)]
    weighted = {node.output for node in layers}
    learned = set(weighted)
    per_pixel = {VIEWS}
    for node in graph.nodes:
        pools = node.operator.endswith("Mean") and reduced_axes(node, values) == (2, 3)
        if per_pixel.intersection(node.inputs) and not pools:
            per_pixel.update(node.outputs)
        if learned.intersection(node.inputs) and node.operator not in ("Shape", "Size"):
            learned.update(set(node.outputs).difference(pictures))
    exact = _leading_to(graph, {*graph.outputs, *pictures}, floats - weighted)
    for node in layers:
        first = learned.isdisjoint(node.inputs)
        # BF16's eight bits cannot hold a pixel, so what reads or makes pixels stays wide.
        if precision == "bf16" and first and values[node.inputs[0]].shape[1] < FEW_CHANNELS:
            exact.add(node.output)
        elif precision == "fp16" and not first:
            exact.discard(node.output)
    made = {n for node in graph.nodes if node.operator not in SETS_ITS_TYPE for n in node.outputs}
    return Narrowing(TYPES[precision], (made & floats & learned & per_pixel) - exact, floats)


def _is_fixed(node: Node, values: Values) -> bool:
    """A resize, a mean or a change of colour space, which is a convolution only in form."""
    if node.operator != "Conv":
        return False
    weight = values[node.inputs[1]]
    averages = weight.shape[1] == 1 and np.allclose(
        weight.reshape(len(weight), -1).sum(1), 1, atol=1e-4
    )
    return averages or (weight.shape == (3, 3, 1, 1) and values[node.inputs[0]].shape[1] == 3)


def _leading_to(graph: Graph, results: set[str], passing: Collection[str]) -> set[str]:
    """From results, sampling grids, norms and scores, back to the nearest layers with weights."""
    found = results | {n.inputs[1] for n in graph.nodes if n.operator == "GridSample"}
    if scores := {node.inputs[0] for node in graph.nodes if node.operator == "ArgMax"}:
        norms = {node.output for node in graph.nodes if node.operator == "Reciprocal"}
        found |= scores | norms | {n.output for n in graph.nodes if norms.intersection(n.inputs)}
    for node in reversed(graph.nodes):
        if node.output in passing and found.intersection(node.outputs):
            found.update(node.inputs, node.outputs)
    return found
