"""A graph's values: all of them on ONNX Runtime, or only their shapes where pixels flow."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

from lfrt.core.aliases import Arrays
from lfrt.core.errors import Error, brief
from lfrt.graphs.graph import (
    IR_VERSION,
    OPSET,
    Graph,
    Input,
    Values,
    attributes_of,
    data_inputs,
    dependants,
    name_of,
    names_of,
    to_proto,
)

LONGEST_STEERING = 64  # a tensor with more elements is no shape, pad or list of axes

Arguments = Sequence[NDArray[Any] | None]


class GraphError(Error):
    """A graph does not run on these inputs."""


def blank(shape: Sequence[int], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Zeros that take no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def _open(model: bytes, threads: int) -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Each of these would hold on to finished tensors, and one attention map can take 1 GB.
    options.enable_cpu_mem_arena = options.enable_mem_reuse = options.enable_mem_pattern = False
    # In the graph's own order, or a tensor would stay alive until a late reader of it has run.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


class Session:
    """Runs exactly a graph's nodes, with no optimisation, on float32 inputs."""

    def __init__(self, graph: Graph, outputs: Sequence[ir.Value] | None = None) -> None:
        wanted = graph.outputs if outputs is None else outputs
        initializers = list(graph.initializers.values())
        self._graph = ir.GraphView(graph.inputs, wanted, nodes=graph, initializers=initializers)
        self._opened: Any = None

    def __call__(self, inputs: Arrays) -> Arrays:
        names = names_of(self._graph.inputs)
        try:
            if self._opened is None:
                model = to_proto(self._graph, dict.fromkeys(names, (np.float32, None)))
                self._opened = _open(model.SerializeToString(), threads=0)
            results = self._opened.run(None, {n: np.asarray(inputs[n], order="C") for n in names})
        except Exception as error:  # ONNX Runtime's exceptions share no base
            raise GraphError(f"ONNX Runtime cannot run the graph ({brief(error)}).") from error
        return dict(zip(names_of(self._graph.outputs), results, strict=True))


def _inputs_and_weights(graph: Graph, inputs: Arrays) -> Values:
    values: Values = {value: inputs[name_of(value)] for value in graph.inputs}
    return values | {v: v.const_value.numpy() for v in graph.initializers.values() if v.const_value}


def probe(graph: Graph, inputs: Arrays) -> Values:
    """Every tensor's value."""
    node_outputs = [value for node in graph for value in node.outputs if value.name]
    results = Session(graph, node_outputs)(inputs)
    return _inputs_and_weights(graph, inputs) | {
        value: results[name_of(value)] for value in node_outputs
    }


def infer_shapes(graph: Graph, inputs: Arrays, *, only_shapes: bool = False) -> Values:
    """Like `probe`, but what depends on a picture gets only its shape, with no arithmetic.

    With `only_shapes`, so does every other tensor that is too large to steer anything.
    """
    values = _inputs_and_weights(graph, inputs)
    from_pixels = dependants(graph, [value for value in graph.inputs if values[value].ndim > 2])
    for node in graph:
        arguments = [values[value] if value else None for value in node.inputs]
        is_from_pixels = node.outputs[0] in from_pixels
        results = _inferred(node, arguments, from_pixels) if is_from_pixels or only_shapes else None
        if results is None or (not is_from_pixels and results[0].size <= LONGEST_STEERING):
            results = evaluate(node, arguments)
            if is_from_pixels:
                results = [blank(result.shape, result.dtype) for result in results]
        values.update(zip(node.outputs, results, strict=True))
    return values


def _standalone(node: ir.Node) -> bytes:
    """The node with numbered tensors, so that all nodes like it share one answer."""
    if "alone" not in node.meta or len(node.inputs) != node.meta["alone"][0]:
        inputs = [f"in{index}" if value else "" for index, value in enumerate(node.inputs)]
        proto = helper.make_node(
            node.op_type, inputs, [f"out{n}" for n in range(len(node.outputs))]
        )
        proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
        node.meta["alone"] = len(inputs), proto.SerializeToString()
    serialised: bytes = node.meta["alone"][1]
    return serialised


def _inferred(
    node: ir.Node, arguments: Arguments, from_pixels: set[Input]
) -> list[NDArray[Any]] | None:
    def described(value: Input, array: NDArray[Any]) -> tuple[Any, ...]:
        steers = value not in from_pixels and array.size <= LONGEST_STEERING and array.ndim <= 1
        return array.dtype, array.shape, array.tobytes() if steers else None

    operands = zip(node.inputs, arguments, strict=True)
    try:
        return _infer(
            _standalone(node), tuple(None if a is None else described(v, a) for v, a in operands)
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise GraphError(f"Its {node.op_type} does not fit its inputs ({brief(error)}).") from error


@lru_cache(maxsize=4096)
def _infer(serialised: bytes, arguments: tuple[Any, ...]) -> list[NDArray[Any]] | None:
    node = onnx.NodeProto.FromString(serialised)
    types = {}
    steering = {}
    for name, argument in zip(node.input, arguments, strict=True):
        if argument:
            dtype, shape, data = argument
            types[name] = helper.make_tensor_type_proto(
                helper.np_dtype_to_tensor_dtype(dtype), shape
            )
            if data is not None:
                steering[name] = numpy_helper.from_array(np.frombuffer(data, dtype).reshape(shape))
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    found = onnx.shape_inference.infer_node_outputs(schema, node, types, steering)
    results = []
    for name in node.output:
        kind = found[name].tensor_type if name in found else None
        if not (kind and kind.HasField("shape")):
            return None
        if not all(axis.HasField("dim_value") for axis in kind.shape.dim):
            return None
        shape = [axis.dim_value for axis in kind.shape.dim]
        results.append(blank(shape, helper.tensor_dtype_to_np_dtype(kind.elem_type)))
    return results


def evaluate(node: ir.Node, arguments: Arguments) -> list[NDArray[Any]]:
    """One node on other values than its own."""
    feeds = {f"in{index}": array for index, array in enumerate(arguments) if array is not None}
    try:
        if (result := _in_numpy(node, arguments)) is not None:
            return [result]
        session = _session_of(_standalone(node), tuple((n, a.dtype) for n, a in feeds.items()))
        return list(session.run(None, {n: np.asarray(a, order="C") for n, a in feeds.items()}))
    except Exception as error:  # ONNX Runtime's exceptions share no base
        raise GraphError(f"Its {node.op_type} does not run ({brief(error)}).") from error


@lru_cache(maxsize=256)
def _session_of(serialised: bytes, inputs: tuple[tuple[str, np.dtype[Any]], ...]) -> Any:
    node = onnx.NodeProto.FromString(serialised)
    described = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
        for name, dtype in inputs
    ]
    results = list(map(helper.make_empty_tensor_value_info, node.output))
    graph = helper.make_graph([node], "lfrt", described, results)
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    return _open(model.SerializeToString(), threads=1)


def _in_numpy(node: ir.Node, arguments: Sequence[Any]) -> Any:
    """The commonest movements. NumPy does them for any type, and mostly without a copy."""
    x = arguments[0] if arguments else None
    attributes = attributes_of(node)
    if x is None:
        return None
    match node.op_type:
        case "Shape":
            return np.array(x.shape[attributes.get("start") : attributes.get("end")], np.int64)
        case "Identity":
            return x
        case "Concat":
            return np.concatenate(arguments, attributes["axis"])
        case "Transpose":
            return x.transpose(attributes.get("perm"))
        case "Reshape" if attributes.get("allowzero"):
            return x.reshape(arguments[1].tolist())
        case "Reshape":
            return x.reshape([n or x.shape[axis] for axis, n in enumerate(arguments[1].tolist())])
        case "DepthToSpace" if attributes.get("mode") == "CRD":
            (batch, _, height, width) = x.shape
            side = attributes["blocksize"]
            blocks = x.reshape(batch, -1, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
            return blocks.reshape(batch, -1, height * side, width * side)
        case "Expand":
            return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(arguments[1])))
        case "Unsqueeze":
            return np.expand_dims(x, tuple(arguments[1].ravel().tolist()))
        case "Squeeze" if len(arguments) == 2 and arguments[1] is not None:
            return x.squeeze(tuple(arguments[1].ravel().tolist()))
        case "Gather":
            return np.asarray(x.take(arguments[1], attributes.get("axis", 0)))
        case "Slice" if len(arguments) == 5 and all(a is not None for a in arguments):
            index = [slice(None)] * x.ndim
            for start, end, axis, step in zip(*(a.tolist() for a in arguments[1:]), strict=True):
                index[axis] = slice(start, end, step)
            return x[tuple(index)]
    return None


def move(node: ir.Node, values: Values, data: Mapping[Input, NDArray[Any]]) -> list[NDArray[Any]]:
    """A movement applied to stand-ins for its data. Other data and all padding count as zero."""
    moved = data_inputs(node)
    dtype = next(data[value].dtype for value in moved if value in data)

    def arguments(kind: DTypeLike) -> Iterable[NDArray[Any] | None]:
        for index, value in enumerate(node.inputs):
            if value in moved:
                yield np.asarray(data.get(value, blank(values[value].shape, dtype)), kind)
            elif node.op_type == "Pad" and index == 2 and value:
                yield np.zeros((), kind)
            else:
                yield values[value] if value else None

    if (result := _in_numpy(node, list(arguments(dtype)))) is not None:
        return [result]
    # ONNX Runtime has every movement for doubles.
    return [result.astype(dtype) for result in evaluate(node, list(arguments(float)))]


def windows(
    array: NDArray[Any], kernel: Sequence[int], attributes: Mapping[str, Any]
) -> NDArray[Any]:
    """What a convolution or pool sees, zero-padded: (N, C, *positions, *taps)."""
    axes = len(kernel)
    pads = attributes.get("pads", [0] * 2 * axes)
    strides, dilations = (attributes.get(name, [1] * axes) for name in ("strides", "dilations"))
    padded = np.pad(array, [(0, 0), (0, 0), *zip(pads[:axes], pads[axes:], strict=True)])
    extent = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(padded, extent, tuple(range(2, array.ndim)))
    return every[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]
