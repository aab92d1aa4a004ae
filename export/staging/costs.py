"""What a graph costs in arithmetic and memory, from its tensors' shapes."""

import itertools
import math
from collections.abc import Callable

from lfrt.export.graph import Graph, Node, Values
from lfrt.model import VIEWS

CHANNEL_BLOCK = 16  # CPU convolutions pad their channels to the width of a vector
SAMPLING_TAPS = {"nearest": 1, "linear": 4, "cubic": 16}
PASS_COST = 50  # multiply-adds that take as long as one value's trip through memory
FUSED_OR_FREE = ("Identity", "LeakyRelu", "PRelu", "Relu", "Reshape", "Squeeze", "Unsqueeze")


def time_estimate(graph: Graph, values: Values) -> float:
    """In multiply-adds. It only has to rank two forms of one network."""
    varying, total = graph.dependants(graph.inputs), 0.0
    for node in graph.nodes:
        if node.output in varying and node.operator not in FUSED_OR_FREE:
            total += values[node.output].size * (_multiply_adds(node, values) + PASS_COST)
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
    small, large = (pairs(*values[VIEWS].shape[2:]) for values in (few, many))
    # Only scores count. A padded or per-view tensor may grow by the same factor by chance.
    scores = {node.output for node in graph.nodes if node.operator in ("MatMul", "Softmax")}
    growing = [
        many[name].size / large
        for name in scores & graph.dependants(graph.inputs)
        # Roughly, since a search's chunks are rounded up.
        if math.isclose(many[name].size * small, few[name].size * large, rel_tol=0.03)
    ]
    return 2 * max(growing, default=0)  # a product and its softmax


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
    if node.operator == "ConvTranspose":
        weight = values[node.inputs[1]]
        return float(weight.size / weight.shape[1] / math.prod(node.attributes.get("strides", [1])))
    if node.operator in ("MatMul", "Gemm"):
        return int(values[node.inputs[0]].shape[-1])
    if node.operator in ("GridSample", "Resize"):
        return SAMPLING_TAPS[node.attributes.get("mode", "linear")]
    if node.moves_only() or node.operator == "Shape":
        return 0
    return 0.5 * max(1, values[node.inputs[0]].size / max(1, values[node.output].size))
