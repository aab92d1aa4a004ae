"""FP16 and BF16: which tensors take them, their graphs, and a simulation that rounds each layer."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from onnx import TensorProto, helper

from export.graph import Graph, Node, Values, reduced_axes
from runtime.manifest import VIEWS

TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
SETS_ITS_TYPE = ("Cast", "CastLike")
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
        large = set()
        for inputs in frames:
            values = graph.probe(inputs)
            large |= {n for n in self.floats if np.abs(values[n]).max(initial=0) > SAFE_MAGNITUDE}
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


def narrowing(graph: Graph, values: Values, precision: str) -> Narrowing:
    """The learned features go narrow. Pixels, means, coordinates and the last sums stay FP32."""
    floats = {name for name, value in values.items() if value.dtype == np.float32}
    learned = graph.dependants(n.output for n in graph.nodes if n.operator in WEIGHTED)
    per_pixel = {VIEWS}
    for node in graph.nodes:
        pools = node.operator.endswith("Mean") and reduced_axes(node, values) == (2, 3)
        if per_pixel.intersection(node.inputs) and not pools:
            per_pixel.update(node.outputs)
    exact = _leading_to_pixels(graph, per_pixel)
    for node in graph.nodes:
        if node.operator in WEIGHTED:
            first = learned.isdisjoint(node.inputs)
            # BF16's eight bits cannot hold a pixel, so what reads or makes pixels stays wide.
            if precision == "bf16" and first and values[node.inputs[0]].shape[1] < FEW_CHANNELS:
                exact.add(node.output)
            elif precision == "fp16" and not first:
                exact.discard(node.output)
    made = {n for node in graph.nodes if node.operator not in SETS_ITS_TYPE for n in node.outputs}
    return Narrowing(TYPES[precision], (made & floats & learned & per_pixel) - exact, floats)


def _leading_to_pixels(graph: Graph, per_pixel: Collection[str]) -> set[str]:
    """From the results and the sampling grids, back to the nearest layers with weights."""
    found = {*graph.outputs, *(n.inputs[1] for n in graph.nodes if n.operator == "GridSample")}
    for node in reversed(graph.nodes):
        passes_on = node.output in per_pixel and node.operator not in WEIGHTED
        if passes_on and found.intersection(node.outputs):
            found.update(node.inputs, node.outputs)
    return found
