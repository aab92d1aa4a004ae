"""What a graph works out from the frame's size alone."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from lfrt.graphs.graph import (
    COMPARISONS,
    READS_SHAPE,
    Graph,
    Input,
    constant_of,
    data_inputs,
    dependants,
    moves_only,
)

THRESHOLDS = COMPARISONS | {"Clip", "Max", "Min", "Mod"}


def size_dependent(graph: Graph) -> set[Input]:
    """The tensors whose values, and not just their shapes, follow the size."""
    found: set[Input] = set()
    for node in graph:
        only_data_counts = moves_only(node) and node.op_type != "Gather"
        sources = data_inputs(node) if only_data_counts else node.inputs
        is_counted = node.op_type != "ConstantOfShape" and not found.isdisjoint(sources)
        if node.op_type in READS_SHAPE or is_counted:
            found.update(node.outputs)
    return found


def far_thresholds(graph: Graph, limit: int) -> Iterator[ir.Node]:
    """Where an index, a mask or a length changes its ways beyond `limit`. No frame that is
    smaller shows that."""
    counted = size_dependent(graph) - dependants(graph)
    rows = dependants(graph, (node.outputs[0] for node in graph if node.op_type == "Range"))
    for node in graph:
        divides_rows = node.op_type == "Div" and node.inputs[0] in rows
        if (node.op_type in THRESHOLDS or divides_rows) and node.outputs[0] in counted:
            numbers = (
                np.abs(constant)
                for constant in map(constant_of, node.inputs)
                if constant is not None
            )
            if any(((limit < number) & (number < 2**31)).any() for number in numbers):
                yield node
