"""A stage's graph as steps. The nodes that no kernel takes wait, and go to the library together
as soon as a kernel needs one of their results."""

import numpy as np
import onnx_ir as ir

from lfrt.core.aliases import Arrays
from lfrt.graphs.evaluation import blank, infer_shapes
from lfrt.graphs.graph import Input, attributes_of, name_of
from lfrt.runtime.backends.numba import movements, planar
from lfrt.runtime.backends.numba.addresses import Addresses, NotInPlaceError, concatenated
from lfrt.runtime.backends.numba.attention import AttentionStep, Pattern, attention_from
from lfrt.runtime.backends.numba.features import FeatureNodes
from lfrt.runtime.backends.numba.fusion import ACTIVATIONS, Flow, fused_with
from lfrt.runtime.backends.numba.layers import (
    add_convolution,
    add_linear_layer,
    is_for_the_kernels,
    is_linear_layer,
)
from lfrt.runtime.backends.numba.narrow import NarrowLayers, add_narrow_convolution
from lfrt.runtime.backends.numba.pieces import add_piece
from lfrt.runtime.backends.numba.tensors import Tensors


def lowered(
    graph: ir.Graph,
    narrow: NarrowLayers,
    arrays: Arrays,
    tries_kernels: bool = True,
) -> Tensors:
    """Without `tries_kernels`, the whole stage is one piece for the library."""
    lowering = _Lowering(graph, narrow, arrays)
    for node in graph:
        lowering.add(node, tries_kernels)
    lowering.finish()
    return lowering.tensors


class _Lowering:
    def __init__(self, graph: ir.Graph, narrow: NarrowLayers, arrays: Arrays) -> None:
        shapes = {name: blank(array.shape, array.dtype) for name, array in arrays.items()}
        self._values = infer_shapes(graph, shapes)
        self._flow = Flow(graph, self._values)
        self._narrow = narrow
        self.tensors = Tensors(self._flow, arrays, self._is_still_needed)
        self._waiting: dict[ir.Node, None] = {}  # in the graph's order
        self._absorbed: set[ir.Node] = set()
        self._features = FeatureNodes(self._flow, self.tensors, arrays, self._ready, self._absorbed)
        self._to_come = {node for node in graph if node.outputs[0] in self._flow.varying}
        self._attentions: dict[ir.Node, Pattern] = {}  # by their last nodes, until those come
        self._undelivered = set[Input](graph.outputs)

    def _is_still_needed(self, value: Input) -> bool:
        readers = (use.node for use in value.uses()) if value else ()
        is_read = any(node in self._to_come or node in self._waiting for node in readers)
        is_read |= any(value in pattern.operands for pattern in self._attentions.values())
        return is_read or value in self._undelivered

    def add(self, node: ir.Node, tries_kernels: bool) -> None:
        is_varying = node in self._to_come
        self._to_come.discard(node)
        if not is_varying or node in self._absorbed:
            return
        varying = [value for value in (*node.inputs, *node.outputs) if value in self._flow.varying]
        arrays = [self._values[value] for value in varying]
        are_floats = all(array.dtype == np.float32 and array.size for array in arrays)
        try:
            if tries_kernels and are_floats and self._take(node):
                return
        except NotInPlaceError:
            pass
        self._waiting[node] = None

    def finish(self) -> None:
        self._run_library()
        for result in self._flow.graph.outputs:
            self._undelivered.remove(result)
            self.tensors.deliver(result)

    def _take(self, node: ir.Node) -> bool:
        if node.op_type in movements.OF_ONE_TENSOR:
            return self._move(node)
        if node.op_type in (*ACTIVATIONS, "Add", "Mul", "Sub"):
            return (
                self._features.sum_over_share(node)
                or self._features.combine(node)
                or self._on_planes(node)
            )
        takers = {
            "Concat": self._features.concatenate,
            "Conv": self._convolve,
            "ConvTranspose": self._convolve,
            "MatMul": self._multiply,
            "ReduceMean": self._features.mean,
        }
        return (node.op_type in takers and takers[node.op_type](node)) or self._on_planes(node)

    def _on_planes(self, node: ir.Node) -> bool:
        if node.op_type == "Concat":
            return self._concatenate_planes(node)
        if node.op_type not in planar.OPERATORS:
            return False
        planes = planar.PlanarNode(node, self._flow, self.tensors, lambda v: self._ready(v)[0])
        self.tensors.places[node.outputs[0]] = planes.result()
        return True

    def _concatenate_planes(self, node: ir.Node) -> bool:
        rank = self._values[node.outputs[0]].ndim
        present = [value for value in node.inputs if self._values[value].size]
        splits = [self.tensors.split_for(self._values[value].shape, []) for value in present]
        if len({split.size for split in splits}) > 1:
            return False
        lazy = self.tensors.lazy
        parts = [
            lazy.put(lazy.expressions(part, split), split, part.shape)
            for part, split in zip(self._ready(*present), splits, strict=True)
        ]
        result = concatenated(parts, attributes_of(node)["axis"] % rank)
        if (
            lazy.split_of(result) is None
            or self.tensors.split_for(result.shape, []).size != splits[0].size
        ):
            return False
        self.tensors.places[node.outputs[0]] = result
        return True

    def _exists(self, value: Input) -> bool:
        return value in self.tensors.places or value not in self._flow.varying

    def _is_awaited(self, value: Input) -> bool:
        return value is not None and value.producer() in self._waiting

    def _ready(self, *values: Input) -> list[Addresses]:
        if any(map(self._is_awaited, values)):
            self._run_library()
        return [self.tensors.of(value) for value in values]

    def _run_library(self) -> None:
        nodes = list(self._waiting)
        self._waiting.clear()
        add_piece(nodes, self._flow, self.tensors)

    def _move(self, node: ir.Node) -> bool:
        source, *steering = node.inputs
        if self._is_awaited(source) or not self._flow.varying.isdisjoint(steering):
            return False
        results = movements.moved(node, self.tensors.of(source), self._values)
        self.tensors.places.update(zip(node.outputs, results, strict=True))
        return True

    def _multiply(self, node: ir.Node) -> bool:
        if not is_linear_layer(node, self._flow):
            return self._attend(node)
        self._ready(node.inputs[0])
        fused = fused_with(node, self._flow, self._exists)
        add_linear_layer(node, fused, self._flow, self.tensors)
        self._absorbed.update(fused.nodes)
        return True

    def _attend(self, node: ir.Node) -> bool:
        """Its step comes at the second product, by when the values exist."""
        if pattern := self._attentions.pop(node, None):
            self._ready(*pattern.operands)
            result = node.outputs[0]
            buffers = [*map(self.tensors.as_array, pattern.operands)]
            buffers.append(self.tensors.buffer_for(result))
            self.tensors.steps.append(AttentionStep(pattern, self._flow, buffers))
            self.tensors.put_in_buffer(result, buffers[-1])
            return True
        if pattern := attention_from(node, self._flow):
            self._attentions[pattern.nodes[-1]] = pattern
            self._absorbed.update(pattern.nodes[1:-1])
        return pattern is not None

    def _convolve(self, node: ir.Node) -> bool:
        if not is_for_the_kernels(node, self._flow):
            return False
        name = name_of(node.outputs[0])
        self._ready(node.inputs[0])
        fused = fused_with(node, self._flow, self._exists)
        if self._narrow.get(name):
            add_narrow_convolution(node, fused, self._narrow, self._flow, self.tensors)
        else:
            add_convolution(node, fused, name in self._narrow, self._flow, self.tensors)
        self._absorbed.update(fused.nodes)
        return True
