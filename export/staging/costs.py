"""What a graph costs in arithmetic and memory, from its tensors' shapes."""

import itertools
import math
from collections.abc import Callable

import onnx_ir as ir

from lfrt.graphs.graph import (
    Graph,
    Input,
    Values,
    attributes_of,
    dependants,
    moves_only,
)

CHANNEL_BLOCK = 16  # CPU convolutions pad their channels to the width of a vector
SAMPLING_TAPS = {"nearest": 1, "linear": 4, "cubic": 16}
PASS_COST = 50  # multiply-adds that take as long as one value's trip through memory
FUSED_OR_FREE = ("Identity", "LeakyRelu", "PRelu", "Relu", "Reshape", "Squeeze", "Unsqueeze")


def frame_of(values: Values) -> tuple[int, ...]:
    """The height and width at which a whole graph's shapes were inferred. Its views come first."""
    return next(iter(values.values())).shape[2:]


def time_estimate(graph: Graph, values: Values) -> float:
    """In multiply-adds. It only has to rank two forms of one network."""
    varying = dependants(graph)
    total = 0.0
    for node in graph:
        if node.outputs[0] in varying and node.op_type not in FUSED_OR_FREE:
            total += values[node.outputs[0]].size * (_multiply_adds(node, values) + PASS_COST)
    return total


def pair_values(graph: Graph, few: Values, many: Values) -> float:
    """For each pair of pixels, the values of tensors that grow with the square of their number."""
    return _attention_values(graph, few, many, lambda rows, columns: (rows * columns) ** 2)


def line_values(graph: Graph, few: Values, many: Values) -> float:
    """The same for each pair of pixels that share a row, or a column."""
    return max(
        _attention_values(graph, few, many, lambda rows, columns: rows * columns**2),
        _attention_values(graph, few, many, lambda rows, columns: columns * rows**2),
    )


def _attention_values(
    graph: Graph, few: Values, many: Values, pairs: Callable[[int, int], int]
) -> float:
    small, large = (pairs(*frame_of(values)) for values in (few, many))
    # Only scores count. A padded or per-view tensor may grow by the same factor by chance.
    scores = {node.outputs[0] for node in graph if node.op_type in ("MatMul", "Softmax")}
    growing = [
        many[value].size / large
        for value in scores & dependants(graph)
        # Roughly, since a search's chunks are rounded up.
        if math.isclose(many[value].size * small, few[value].size * large, rel_tol=0.03)
    ]
    return 2 * max(growing, default=0)  # a product and its softmax


def costs(stage: Graph, values: Values, views: int) -> tuple[float, float, float]:
    """Multiply-adds, the most values alive at once, and the widest tensor, for one pixel."""
    last_reader = {value: node for node in stage for value in node.inputs}
    convolved = [(node.inputs[0], node.outputs[0]) for node in stage if node.op_type == "Conv"]
    blocked = {values[value].shape for value in itertools.chain(*convolved)}

    def stored(value: Input) -> int:
        shape = list(values[value].shape)
        if values[value].shape in blocked:
            shape[1] += -shape[1] % CHANNEL_BLOCK
        return math.prod(shape)

    live: dict[Input, int] = {}
    work = 0.0
    peak = 0
    widest = 0
    for node in stage:
        output_sizes: dict[Input, int] = {
            value: values[value].size for value in node.outputs if value
        }
        work += sum(output_sizes.values()) * _multiply_adds(node, values)
        live |= {
            value: stored(value)
            for value in (*output_sizes, *node.inputs[: node.op_type == "Conv"])
        }
        peak = max(peak, sum(live.values()))
        widest = max(widest, *output_sizes.values(), 0)
        live = {
            value: size for value, size in live.items() if last_reader.get(value, node) is not node
        }
    count = math.prod(frame_of(values)) * views
    return round(work / count, 1), round(peak / count, 1), round(widest / count, 1)


def _multiply_adds(node: ir.Node, values: Values) -> float:
    """For each element of the result. A lone addition or activation counts as half."""
    if node.op_type == "Conv":
        return int(values[node.inputs[1]][0].size)
    if node.op_type == "ConvTranspose":
        weight = values[node.inputs[1]]
        return float(
            weight.size / weight.shape[1] / math.prod(attributes_of(node).get("strides", [1]))
        )
    if node.op_type in ("MatMul", "Gemm"):
        return int(values[node.inputs[0]].shape[-1])
    if node.op_type in ("GridSample", "Resize"):
        return SAMPLING_TAPS[attributes_of(node).get("mode", "linear")]
    if moves_only(node) or node.op_type == "Shape":
        return 0
    return 0.5 * max(1, values[node.inputs[0]].size / max(1, values[node.outputs[0]].size))
