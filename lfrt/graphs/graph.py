"""What lfrt asks of an onnx_ir graph, and how it writes a new one."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper

from lfrt.core.limits import EXTERNAL_DATA_KEY

OPSET = 20
IR_VERSION = 9

Graph = ir.Graph | ir.GraphView  # a view is a part of a graph, and shares its nodes
Input = ir.Value | None  # of a node. None is an optional one that is left out.
Values = dict[Input, NDArray[Any]]
Signature = tuple[DTypeLike, Sequence[int | str] | None]  # dtype and shape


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
COMPARISONS = _names("Equal Greater GreaterOrEqual Less LessOrEqual")
# Pointwise too, but their operands or results are not all floats.
MIXED_POINTWISE = COMPARISONS | _names("And Cast IsInf IsNaN Mod Not Or Where Xor")
REDUCTIONS = _names("ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")
READS_SHAPE = _names("Shape Size")


def name_of(value: Input) -> str:
    return (value and value.name) or ""


def names_of(values: Iterable[Input]) -> list[str]:
    return list(map(name_of, values))


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def constant_of(value: Input) -> NDArray[Any] | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def module_of(node: ir.Node) -> str:
    """The PyTorch module that it came from, if that is known."""
    return str(node.meta.get("module", ""))


def label_of(node: ir.Node) -> str:
    return module_of(node) or name_of(node.outputs[0])


def data_inputs(node: ir.Node) -> Sequence[Input]:
    """For a movement: the inputs that are moved, as against those that steer."""
    if node.op_type == "Concat":
        return node.inputs
    return node.inputs[:3:2] if node.op_type.startswith("Scatter") else node.inputs[:1]


def moves_only(node: ir.Node) -> bool:
    return node.op_type in MOVEMENT and node.attributes.get_string("reduction", "none") == "none"


def reduced_axes(node: ir.Node, values: Values) -> tuple[int, ...]:
    rank = values[node.inputs[0]].ndim
    if node.op_type.startswith("Global"):
        return tuple(range(2, rank))
    axes = values[node.inputs[1]].ravel().tolist() if any(node.inputs[1:]) else []
    everything = () if node.attributes.get_int("noop_with_empty_axes") else tuple(range(rank))
    return tuple(sorted(axis % rank for axis in axes)) or everything


def by_name(graph: Graph) -> dict[str, ir.Value]:
    node_outputs = (value for node in graph for value in node.outputs)
    return {name_of(value): value for value in (*graph.inputs, *node_outputs)}


def part(graph: Graph, outputs: Iterable[Input], known: Iterable[ir.Value] = ()) -> ir.GraphView:
    """What `outputs` need, taking the `given` tensors as inputs."""
    results = [value for value in outputs if value]
    sources = dict.fromkeys([*graph.inputs, *known])
    needed: set[Input] = set(results)
    nodes = []
    for node in reversed(graph):
        if any(value in needed and value not in sources for value in node.outputs):
            nodes.append(node)
            needed.update(node.inputs)
    return ir.GraphView(
        [value for value in sources if value in needed],
        results,
        nodes=nodes[::-1],
        initializers=[value for value in graph.initializers.values() if value in needed],
    )


def dependants(
    graph: Graph, sources: Iterable[Input] | None = None, *, through_shapes: bool = False
) -> set[Input]:
    """The tensors whose values depend on those of `sources`, or else of the graph's inputs."""
    reached: set[Input] = set(graph.inputs if sources is None else sources)
    for node in graph:
        if (through_shapes or node.op_type not in READS_SHAPE) and not reached.isdisjoint(
            node.inputs
        ):
            reached.update(node.outputs)
    return reached


def to_proto(graph: Graph, signatures: Mapping[str, Signature]) -> onnx.ModelProto:
    def described(name: str) -> onnx.ValueInfoProto:
        if name not in signatures:
            return helper.make_empty_tensor_value_info(name)
        dtype, shape = signatures[name]
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, kind, shape)

    # Opset 22 changes nothing that lfrt uses but to allow BF16, and fewer tools read it.
    needs_22 = any(value.dtype == ir.DataType.BFLOAT16 for value in graph.initializers.values())
    model = onnx.ModelProto(ir_version=IR_VERSION + needs_22, producer_name="lfrt")
    model.opset_import.append(helper.make_opsetid("", 22 if needs_22 else OPSET))
    ir.serde.serialize_graph_into(model.graph, graph)  # type: ignore[arg-type]
    model.graph.name = "lfrt"
    for field, ends in (("input", graph.inputs), ("output", graph.outputs)):
        model.graph.ClearField(field)
        getattr(model.graph, field).extend(map(described, names_of(ends)))
    model.graph.ClearField("value_info")
    return model


class Builder:
    """Writes a graph node by node. Its tensors' names are the same in every build."""

    def __init__(self, prefix: str = "") -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET})
        self.origin: Mapping[str, Any] = {}  # the module and line that new nodes come from
        self._prefix = prefix
        self._numbers = itertools.count()
        self._numbered: set[ir.Value] = set()
        self._copies: dict[Input, ir.Value] = {}  # of other graphs' tensors

    def _new(self, hint: str, name: str = "") -> ir.Value:
        value = ir.Value(name=name or f"{self._prefix}{hint.lower()}.{next(self._numbers)}")
        if not name:
            self._numbered.add(value)
        return value

    def input(self, name: str) -> ir.Value:
        self.graph.inputs.append(value := ir.Value(name=name))
        return value

    def constant(self, content: ArrayLike, dtype: DTypeLike = np.int64, name: str = "") -> ir.Value:
        value = self._new("constant", name)
        value.const_value = ir.Tensor(np.asarray(content, dtype, order="C"))
        value.dtype = value.const_value.dtype
        self.graph.register_initializer(value)
        return value

    def add(self, operator: str, *inputs: Input, into: str = "", **attributes: Any) -> ir.Value:
        settings = ir.convenience.convert_attributes(attributes)
        return self._append(operator, inputs, settings, [into], self.origin)[0]

    def _append(
        self,
        operator: str,
        inputs: Iterable[Input],
        attributes: Iterable[ir.Attr],
        names: Sequence[str],
        origin: Mapping[str, Any],
    ) -> list[ir.Value]:
        outputs = [self._new(operator, name) for name in names]
        # The runtime refuses a stage that has ONNX's word for data in another file.
        module = origin.get("module", "").replace(EXTERNAL_DATA_KEY, EXTERNAL_DATA_KEY.title())
        name = f"{module}:{outputs[0].name}" if module else outputs[0].name
        node = ir.Node("", operator, inputs, attributes, outputs=outputs, name=name)
        node.meta.update(origin)
        self.graph.append(node)
        return outputs

    def stand_in(self, theirs: Input, ours: ir.Value) -> None:
        """Copied nodes read `ours` from now on."""
        self._copies[theirs] = ours

    def has(self, theirs: Input) -> bool:
        return theirs is None or theirs in self._copies or theirs.const_value is not None

    def ours(self, theirs: Input) -> ir.Value:
        """For a tensor of another graph that has been copied, or a constant."""
        if theirs not in self._copies:
            content = constant_of(theirs)
            assert content is not None, theirs
            self._copies[theirs] = self.constant(content, content.dtype)
        return self._copies[theirs]

    def copy(
        self, node: ir.Node, inputs: Sequence[Input] | None = None, names: Sequence[str] = ()
    ) -> list[ir.Value]:
        """Another graph's node. Its results get these `names`, or else new ones."""
        if inputs is None:
            inputs = [value and self.ours(value) for value in node.inputs]
        names = names or [""] * len(node.outputs)
        outputs = self._append(node.op_type, inputs, node.attributes.values(), names, node.meta)
        self._copies.update(zip(node.outputs, outputs, strict=True))
        return outputs

    def take_inputs(self, other: Graph) -> None:
        for value in other.inputs:
            self.stand_in(value, self.input(name_of(value)))

    def inline(
        self, other: Graph, inputs: Sequence[ir.Value] | None = None, *, keep_names: bool = False
    ) -> list[ir.Value]:
        """Another graph on these tensors, or else on inputs like its own. Returns its results."""
        if inputs is None:
            self.take_inputs(other)
        else:
            self._copies.update(zip(other.inputs, inputs, strict=True))
        for node in other:
            self.copy(node, names=names_of(node.outputs) if keep_names else ())
        return list(map(self.ours, other.outputs))

    def named(self, value: ir.Value, name: str) -> ir.Value:
        """It is renamed if it has only a number so far, and else copied."""
        node = value.producer()
        if node and value in self._numbered:
            self._numbered.remove(value)
            node.name = str(node.name).removesuffix(name_of(value)) + name
            value.name = name
        return value if value.name == name else self.add("Identity", value, into=name)

    def finish(self, outputs: Iterable[ir.Value]) -> ir.Graph:
        """Without whatever these do not need."""
        self.graph.outputs.extend(outputs)
        needed = part(self.graph, self.graph.outputs)
        self.graph.remove(set(self.graph) - set(needed), safe=True)
        for name in self.graph.initializers.keys() - needed.initializers.keys():
            del self.graph.initializers[name]
        return self.graph
