"""The nodes that no kernel takes, as one small model for OpenVINO or ONNX Runtime."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from lfrt.graphs.graph import Builder, name_of, to_proto
from lfrt.runtime.backends.numba.fusion import Flow
from lfrt.runtime.backends.numba.steps import LibraryPiece
from lfrt.runtime.backends.numba.tensors import Tensors

# Bytes. A larger one, such as a sampling grid, is an input, so that no library makes copies of it.
LARGEST_CONSTANT = 2**16


def add_piece(nodes: Sequence[ir.Node], flow: Flow, tensors: Tensors) -> None:
    builder = Builder("piece.")
    buffers = {}
    for node in nodes:
        for value in node.inputs:
            if value is None or builder.has(value):
                continue
            if value in flow.varying:
                builder.stand_in(value, builder.input(name_of(value)))
                buffers[value] = tensors.as_array(value)
            elif value.producer() and flow.values[value].nbytes > LARGEST_CONSTANT:
                builder.stand_in(value, builder.input(name_of(value)))
                buffers[value] = tensors.memory.around(
                    np.ascontiguousarray(flow.values[value]), is_constant=True
                )
            else:
                content = flow.values[value]
                builder.stand_in(value, builder.constant(content, content.dtype))
        builder.copy(node, names=[name_of(value) for value in node.outputs])

    inside = set(nodes)
    results = [
        value
        for node in nodes
        for value in node.outputs
        if value.is_graph_output() or not inside.issuperset(flow.readers(value))
    ]
    if not results:
        return
    for value in results:
        buffers[value] = tensors.buffer_for(value)
        tensors.put_in_buffer(value, buffers[value])
    ends = {name_of(value): (buffer, flow.values[value]) for value, buffer in buffers.items()}
    signatures = {name: (like.dtype, like.shape) for name, (_, like) in ends.items()}
    model = to_proto(builder.finish(map(builder.ours, results)), signatures)
    operators = [node.op_type for node in nodes]
    inner = (value for node in nodes for value in node.outputs if value not in buffers)
    inner_bytes = max((flow.values[value].nbytes for value in inner), default=0)
    tensors.steps.append(LibraryPiece(model.SerializeToString(), ends, operators, inner_bytes))
