"""FP16: which tensors take it, the graph that has it, and a simulation that rounds every layer."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
from onnx import TensorProto

from export.graph import Graph, Node, Values, reduced_axes
from runtime.manifest import VIEWS

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
SETS_ITS_TYPE = ("Cast", "CastLike")
BLAMED_LAYERS = 3


def half_tensors(graph: Graph, values: Values) -> set[str]:
    """The learned features. Pixels, means, sampling coordinates and the last sums stay FP32."""
    learned = graph.dependants(n.output for n in graph.nodes if n.operator in WEIGHTED)
    per_pixel = {VIEWS}
    for node in graph.nodes:
        pools = node.operator.endswith("Mean") and reduced_axes(node, values) == (2, 3)
        if per_pixel.intersection(node.inputs) and not pools:
            per_pixel.update(node.outputs)
    exact = {*graph.outputs, *(n.inputs[1] for n in graph.nodes if n.operator == "GridSample")}
    for node in reversed(graph.nodes):
        if node.output in exact and node.operator in WEIGHTED and learned.intersection(node.inputs):
            exact.remove(node.output)
        elif exact.intersection(node.outputs) and node.output in per_pixel:
            exact.update(node.inputs, node.outputs)
    candidates = (learned & per_pixel) - exact
    return {
        name
        for node in graph.nodes
        for name in node.outputs
        if name in candidates
        and values[name].dtype == np.float32
        and node.operator not in SETS_ITS_TYPE
    }


def to_half(graph: Graph, half: set[str], floats: set[str]) -> Graph:
    """Strongly typed: each node's float inputs are cast to the type of its result."""
    result = replace(graph, nodes=[], constants=dict(graph.constants))

    def cast(name: str, to_half: bool) -> str:
        if (name in half) == to_half:
            return name
        if name in graph.constants:
            with np.errstate(over="ignore"):
                return result.constant(graph.constants[name], np.float16)
        return result.add("Cast", name, to=TensorProto.FLOAT16 if to_half else TensorProto.FLOAT)

    convert = cache(cast)
    for node in graph.nodes:
        result.nodes.append(_with_inputs(node, floats | half, convert, node.output in half))
    return result.part(graph.outputs)


def with_rounding(graph: Graph, half: set[str], floats: set[str]) -> Graph:
    """FP32 arithmetic with FP16 storage. A CPU would otherwise skip roundings and hide overflow."""
    result = replace(graph, nodes=[], constants=dict(graph.constants))

    def rounded(name: str, into: str = "") -> str:
        narrow = result.add("Cast", name, to=TensorProto.FLOAT16)
        return result.add("Cast", narrow, into=into, to=TensorProto.FLOAT)

    convert = cache(lambda name, to_half: rounded(name) if to_half and name not in half else name)
    for node in graph.nodes:
        wide = [result.name("wide") if name in half else name for name in node.outputs]
        result.nodes.append(
            replace(_with_inputs(node, floats, convert, node.output in half), outputs=wide)
        )
        for source, name in zip(wide, node.outputs, strict=True):
            if name in half:
                rounded(source, into=name)
    return result


def _with_inputs(
    node: Node, floats: set[str], convert: Callable[[str, bool], str], to_half: bool
) -> Node:
    typed = {"Resize": 1, "Shape": 0}.get(node.operator, len(node.inputs))
    inputs = [
        convert(n, to_half) if n in floats and i < typed else n for i, n in enumerate(node.inputs)
    ]
    return replace(node, inputs=inputs)


def blame(graph: Graph, rounding: Graph, half: set[str], inputs: Values) -> str:
    """The layer that overflows, or else those that add the most error."""
    exact, rounded = graph.probe(inputs), rounding.probe(inputs)
    errors: dict[str, float] = {}
    added: dict[str, float] = {}
    for node in graph.nodes:
        inherited = max((errors.get(name, 0) for name in node.inputs), default=0)
        errors[node.output] = inherited
        if node.output in half:
            layer = f"{node.module or node.output} ({node.operator})"
            truth, value = exact[node.output].astype(float), rounded[node.output]
            if not np.isfinite(value).all():
                return f"{layer} overflows (in FP32 its values reach {np.abs(truth).max():.3g})"
            errors[node.output] = float(np.std(value - truth) / (np.std(truth) + 1e-12))
            added[layer] = errors[node.output] - inherited
    return (
        f"most error comes from {', '.join(sorted(added, key=lambda k: -added[k])[:BLAMED_LAYERS])}"
    )
