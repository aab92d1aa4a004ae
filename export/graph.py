"""A plain form of an ONNX graph: a list of nodes, with NumPy constants and no metadata."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from lfrt.core.errors import Error, brief
from lfrt.runtime.bundle.folder import EXTERNAL_DATA_KEY

OPSET = 20
IR_VERSION = 9

Values = dict[str, NDArray[Any]]
Signature = tuple[Any, Sequence[int | str] | None]  # dtype and shape


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each element of the result is an element of the data, or padding.
MOVEMENT = _names(
    "Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape "
    "ScatterElements ScatterND Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze"
)
# Each element of the result depends on the elements at its own place, after broadcasting.
POINTWISE = _names(
    "Abs Add Ceil Celu Clip Cos Div Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Log Max "
    "Min Mish Mul Neg PRelu Pow Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign "
    "Sqrt Sub Sum Tanh"
)
REDUCTIONS = _names("ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")


@dataclass(frozen=True)
class Node:
    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    module: str = ""  # the PyTorch module that it came from, if known

    @property
    def output(self) -> str:
        return self.outputs[0]

    def data_inputs(self) -> Sequence[int]:
        """For a movement: the inputs that are moved, as against those that steer."""
        if self.operator == "Concat":
            return range(len(self.inputs))
        return (0, 2) if self.operator.startswith("Scatter") else (0,)

    def moves_only(self) -> bool:
        return self.operator in MOVEMENT and self.attributes.get("reduction", "none") == "none"

    def renamed(self, names: Mapping[str, str]) -> "Node":
        inputs, outputs = ([names.get(n, n) for n in side] for side in (self.inputs, self.outputs))
        return replace(self, inputs=inputs, outputs=outputs)

    def to_proto(self) -> onnx.NodeProto:
        name = f"{_harmless(self.module)}:{self.output}" if self.module else self.output
        return helper.make_node(self.operator, self.inputs, self.outputs, name, **self.attributes)


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    constants: Values = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    _serial: Iterator[int] = field(default_factory=itertools.count)

    def __deepcopy__(self, memo: object) -> "Graph":
        """Nodes and constants are never changed in place."""
        return replace(self, nodes=list(self.nodes), constants=dict(self.constants))

    def name(self, hint: str) -> str:
        return f"{hint.lower()}.{next(self._serial)}"

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        name = self.name("constant")
        self.constants[name] = np.array(value, dtype, order="C")
        return name

    def add(self, operator: str, *inputs: str, into: str = "", **attributes: Any) -> str:
        self.nodes.append(Node(operator, inputs, [into or self.name(operator)], attributes))
        return self.nodes[-1].output

    def part(self, outputs: Iterable[str], given: Iterable[str] = ()) -> "Graph":
        """What `outputs` need, taking the `given` tensors as inputs."""
        outputs, sources = list(outputs), dict.fromkeys([*self.inputs, *given])
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if any(name in needed and name not in sources for name in node.outputs):
                nodes.append(node)
                needed.update(node.inputs)
        constants = {name: value for name, value in self.constants.items() if name in needed}
        inputs = [name for name in sources if name in needed]
        return Graph(nodes[::-1], constants, inputs, outputs, self._serial)

    def dependants(self, sources: Iterable[str], *, through_shapes: bool = False) -> set[str]:
        """The tensors whose values depend on those of `sources`."""
        reached = set(sources)
        for node in self.nodes:
            reads_values = through_shapes or node.operator not in ("Shape", "Size")
            if reads_values and reached.intersection(node.inputs):
                reached.update(node.outputs)
        return reached

    def to_proto(self, signatures: Mapping[str, Signature]) -> onnx.ModelProto:
        def described(name: str) -> onnx.ValueInfoProto:
            if name not in signatures:
                return helper.make_empty_tensor_value_info(name)
            dtype, shape = signatures[name]
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, kind, shape)

        graph = helper.make_graph(
            [node.to_proto() for node in self.nodes],
            "lfrt",
            [described(name) for name in self.inputs],
            [described(name) for name in self.outputs],
            [numpy_helper.from_array(value, name) for name, value in self.constants.items()],
        )
        # Opset 22 changes nothing that lfrt uses but to allow BF16, and fewer tools read it.
        needs_22 = any(value.dtype.name == "bfloat16" for value in self.constants.values())
        opsets = [helper.make_opsetid("", 22 if needs_22 else OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION + needs_22, producer_name="lfrt"
        )

    def run(self, inputs: Values, outputs: Sequence[str] | None = None) -> Values:
        """Evaluate exactly these nodes, with no optimisation."""
        graph = Graph(self.nodes, self.constants, self.inputs, list(outputs or self.outputs))
        model = graph.to_proto({name: (inputs[name].dtype, None) for name in self.inputs})
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = (
            4,
            1 if len(self.nodes) < 8 else 0,
        )
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Each of these would hold on to finished tensors, and one attention map can take 1 GB.
        options.enable_cpu_mem_arena = options.enable_mem_reuse = options.enable_mem_pattern = False
        # In the graph's own order, or a tensor would stay alive until a late reader of it has run.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        try:
            session = ort.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
            feeds = {name: np.asarray(inputs[name], order="C") for name in self.inputs}
            return dict(zip(graph.outputs, session.run(None, feeds), strict=True))
        except Exception as error:  # ONNX Runtime's exceptions share no base
            raise Error(
                f"ONNX Runtime cannot run the traced graph ({brief(error)}). "
                "Rewrite that operation, or check that the model takes views of any size."
            ) from error

    def probe(self, inputs: Values) -> Values:
        """Every tensor's value."""
        made = [name for node in self.nodes for name in node.outputs if name]
        return self.constants | inputs | self.run(inputs, made)

    def outline(self, inputs: Values, pictures: Iterable[str], *, forget: bool = False) -> Values:
        """Like `probe`, but what depends on the pictures gets only its shape, with no arithmetic.

        With `forget`, so does every other tensor once it has been used, which saves memory.
        """
        values, heavy = self.constants | inputs, self.dependants(pictures)
        last_reader = {name: node for node in self.nodes for name in node.inputs if name and forget}
        for node in self.nodes:
            arguments = [values[name] if name else None for name in node.inputs]
            results = _inferred(node, arguments, heavy) if node.output in heavy else None
            if results is None:
                results = evaluate(node, arguments)
                results = (
                    [blank(r.shape, r.dtype) for r in results] if node.output in heavy else results
                )
            values.update(zip(node.outputs, results, strict=True))
            for name in node.inputs:
                if last_reader.get(name) is node:
                    values[name] = blank(values[name].shape, values[name].dtype)
        return values

    def with_constants_folded(self) -> "Graph":
        varying = self.dependants(self.inputs, through_shapes=True)
        fixed = [
            node
            for node in self.nodes
            if node.output not in varying and node.output not in self.outputs
        ]
        graph = replace(
            self,
            nodes=[
                node for node in self.nodes if node.output in varying or node.output in self.outputs
            ],
        )
        wanted = {name for node in graph.nodes for name in node.inputs}.intersection(
            name for node in fixed for name in node.outputs
        )
        if wanted:
            graph.constants = self.constants | Graph(fixed, self.constants).part(wanted).run({})
        graph = graph.part(self.outputs)
        graph.inputs = self.inputs
        return graph

    def spliced(self, other: "Graph", inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Append another graph between these tensors. Its own get names that meet none here."""
        prefix = self.name("part")
        made = [*other.constants, *(name for node in other.nodes for name in node.outputs if name)]
        names = {name: f"{prefix}.{name.removeprefix('traced.')}" for name in made}
        names |= dict(zip(other.inputs, inputs, strict=True))
        for own, wanted in zip(other.outputs, outputs, strict=True):
            if own in other.inputs or own in other.constants or names[own] in outputs:
                other = replace(
                    other, nodes=[*other.nodes, Node("Identity", [own], [f"{own}.{wanted}"])]
                )
                own = f"{own}.{wanted}"
            names[own] = wanted
        self.nodes += [node.renamed(names) for node in other.nodes]
        self.constants |= {names[name]: value for name, value in other.constants.items()}


def blank(shape: Sequence[int], dtype: Any = np.float32) -> NDArray[Any]:
    """Zeros that take no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def _inferred(node: Node, arguments: Sequence[Any], heavy: set[str]) -> list[NDArray[Any]] | None:
    given = {name: a for name, a in zip(node.inputs, arguments, strict=True) if name}
    kind = helper.np_dtype_to_tensor_dtype
    types = {
        name: helper.make_tensor_type_proto(kind(a.dtype), a.shape) for name, a in given.items()
    }
    steering = {
        n: numpy_helper.from_array(a, n)
        for n, a in given.items()
        if n not in heavy and a.size <= 64
    }
    schema = onnx.defs.get_schema(node.operator, OPSET)
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node.to_proto(), types, steering)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise Error(
            f"The traced {node.operator} does not fit its inputs ({brief(error)})."
        ) from error
    results = [found[name].tensor_type for name in node.outputs if name in found]
    known = all(
        r.HasField("shape") and all(d.HasField("dim_value") for d in r.shape.dim) for r in results
    )
    if not known or len(results) < len(node.outputs):
        return None
    return [
        blank([d.dim_value for d in r.shape.dim], helper.tensor_dtype_to_np_dtype(r.elem_type))
        for r in results
    ]


def evaluate(node: Node, arguments: Sequence[NDArray[Any] | None]) -> list[NDArray[Any]]:
    """One node on other values than its own."""
    if quick := _in_numpy(node, arguments):
        return quick
    feeds = {f"in{i}": value for i, value in enumerate(arguments) if value is not None}
    inputs = [f"in{i}" if f"in{i}" in feeds else "" for i in range(len(arguments))]
    single = Node(node.operator, inputs, node.outputs, node.attributes)
    return list(Graph([single], {}, list(feeds), list(node.outputs)).run(feeds).values())


def _in_numpy(node: Node, arguments: Sequence[Any]) -> list[NDArray[Any]] | None:
    """The commonest nodes, for which starting a session would take most of a build."""
    x, operator, attributes = arguments[0] if arguments else None, node.operator, node.attributes
    if x is None:
        return None
    match operator:
        case "Shape":
            result = np.array(x.shape[attributes.get("start") : attributes.get("end")], np.int64)
        case "Identity":
            result = x
        case "Concat":
            result = np.concatenate(arguments, attributes["axis"])
        case "Transpose":
            result = x.transpose(attributes.get("perm"))
        case "Reshape" if not attributes.get("allowzero"):
            result = x.reshape([n or x.shape[axis] for axis, n in enumerate(arguments[1].tolist())])
        case "DepthToSpace" if attributes.get("mode") == "CRD":
            (batch, _, height, width), side = x.shape, attributes["blocksize"]
            blocks = x.reshape(batch, -1, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
            result = blocks.reshape(batch, -1, height * side, width * side)
        case "Expand":
            result = np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(arguments[1])))
        case "Unsqueeze":
            result = np.expand_dims(x, tuple(arguments[1].tolist()))
        case "Gather":
            result = np.asarray(x.take(arguments[1], attributes.get("axis", 0)))
        case "Slice" if len(arguments) == 5 and all(a is not None for a in arguments):
            index = [slice(None)] * x.ndim
            for start, end, axis, step in zip(*(a.tolist() for a in arguments[1:]), strict=True):
                index[axis] = slice(start, end, step)
            result = x[tuple(index)]
        case "Add" | "Mul":
            result = np.asarray((np.add if operator == "Add" else np.multiply)(*arguments))
        case _:
            return None
    return [result]


def reduced_axes(node: Node, values: Values) -> tuple[int, ...]:
    rank = values[node.inputs[0]].ndim
    if node.operator.startswith("Global"):
        return tuple(range(2, rank))
    axes = values[node.inputs[1]].tolist() if any(node.inputs[1:]) else []
    everything = () if node.attributes.get("noop_with_empty_axes") else tuple(range(rank))
    return tuple(sorted(axis % rank for axis in axes)) or everything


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


def move(node: Node, values: Values, data: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
    """A movement applied to stand-ins for its data. Other data and all padding count as zero."""
    arguments: list[NDArray[Any] | None] = [values[name] if name else None for name in node.inputs]
    dtype = next(data[name].dtype for name in node.inputs if name in data)
    for index in node.data_inputs():
        name = node.inputs[index]
        arguments[index] = data[name] if name in data else blank(values[name].shape, dtype)
    if quick := _in_numpy(node, arguments):
        return quick
    for index in node.data_inputs():  # ONNX Runtime has every movement for doubles
        arguments[index] = np.asarray(arguments[index], float)
    if node.operator == "Pad" and len(arguments) > 2:
        arguments[2] = None
    return [result.astype(dtype) for result in evaluate(node, arguments)]


def _harmless(name: str) -> str:
    """The runtime refuses a stage that has ONNX's word for data in another file."""
    return name.replace(EXTERNAL_DATA_KEY, EXTERNAL_DATA_KEY.title())


def from_proto(model: onnx.ModelProto) -> Graph:
    """Tensors get a prefix, so that no name of the user's can meet one of ours."""

    def own(names: Iterable[str]) -> list[str]:
        return [name and f"traced.{_harmless(name)}" for name in names]

    source = onnx.shape_inference.infer_shapes(model).graph
    types = {tensor.name: tensor.data_type for tensor in source.initializer}
    for described in (*source.input, *source.value_info, *source.output):
        types[described.name] = described.type.tensor_type.elem_type
    graph = Graph(
        constants={own([t.name])[0]: numpy_helper.to_array(t) for t in source.initializer}
    )
    graph.inputs = [n for n in own(i.name for i in source.input) if n not in graph.constants]
    graph.outputs = own(output.name for output in source.output)
    for node in source.node:
        scopes = {entry.key: entry.value for entry in node.metadata_props}.get("namespace", "")
        module = (["", *(scope.split(":")[0] for scope in scopes.split("/"))])[-2]
        module = re.sub(r"^((function|module)(\.|$))+", "", module)
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        if node.domain or any(isinstance(a, onnx.GraphProto) for a in attributes.values()):
            raise Error(
                f"lfrt cannot export {node.op_type}{module and f' in {module}'}: it is a custom "
                "operator, a branch or a loop. Write it with plain tensor operations."
            )
        attributes = {k: v.decode() if isinstance(v, bytes) else v for k, v in attributes.items()}
        operator, inputs = node.op_type, own(node.input)
        if operator in ("Cast", "CastLike") and (wanted := types.get(node.output[0])):
            idle = types.get(node.input[0]) == wanted
            operator, attributes = ("Identity", {}) if idle else ("Cast", {"to": wanted})
            inputs = inputs[:1]
        graph.nodes.append(Node(operator, inputs, own(node.output), attributes, module))
    return graph.with_constants_folded()
