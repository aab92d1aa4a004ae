"""Patterns of an FP16 stage that our kernels can take. They are found on the graph alone."""

from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor

from lfrt.runtime.backends.pytorch import fused
from lfrt.runtime.backends.pytorch.interpreter import OWN_DOMAIN, Function, as_torch, name_of
from lfrt.runtime.bundle.manifest import SHARE

ACTIVATIONS = ("LeakyRelu", "Relu")


class Term(NamedTuple):
    """One summand: a tensor, through a 1x1 if there is a matrix."""

    value: ir.Value
    matrix: Tensor | None


def fuse(graph: ir.Graph, tuning: fused.Tuning) -> int:
    """Changes the graph, and returns how many kernels it placed."""
    placed = 0
    for match in (_chain, _pair):
        for node in reversed(list(graph)):  # from the end, so that each pattern is met whole
            if node.graph is graph and match(graph, node, tuning):
                placed += 1
                RemoveUnusedNodesPass()(ir.Model(graph, ir_version=10))
    return placed


def _private(value: ir.Value | None, *operators: str, readers: int = 1) -> ir.Node | None:
    """The node that makes a tensor, if nothing outside the pattern wants that tensor."""
    node = None if value is None else value.producer()
    private = value and len(value.uses()) == readers and not value.is_graph_output()
    return node if node is not None and private and node.op_type in operators else None


def _parameters(conv: ir.Node | None, size: int, groups: int = 1) -> tuple[Tensor, Tensor] | None:
    """Of a plain FP16 convolution that keeps the size and the number of channels."""
    if conv is None or conv.op_type != "Conv":
        return None
    weight, *bias = (as_torch(value and value.const_value) for value in conv.inputs[1:])
    get = conv.attributes.get_ints
    plain = (
        all(each is not None for each in (weight, *bias))
        and weight.dtype == torch.float16
        and weight.shape[1:] == (len(weight) / groups, size, size)
        and weight.shape[1] <= fused.MAX_CHANNELS * (fused.CAMERAS if size == 1 else 1)
        and conv.attributes.get_int("group", 1) == groups
        and list(get("pads", [0] * 4)) == [size // 2] * 4
        and list(get("strides", [1, 1])) == list(get("dilations", [1, 1])) == [1, 1]
    )
    return (
        (weight.float(), bias[0].float() if bias else torch.zeros(len(weight))) if plain else None
    )


def _slope(activation: ir.Node) -> float:
    return 0.0 if activation.op_type == "Relu" else activation.attributes.get_float("alpha", 0.01)


def _replace(
    graph: ir.Graph, old: list[ir.Value], inputs: list[Any], name: str, function: Function
) -> bool:
    """Tensors among the inputs become constants."""
    values = []
    for index, each in enumerate(inputs):
        if isinstance(each, Tensor):
            each = ir.Value(
                name=f"{old[0].name}.packed{index}", const_value=ir.tensor(each.numpy())
            )
            graph.register_initializer(each)
        values.append(each)
    node = ir.Node(OWN_DOMAIN, name, values, num_outputs=len(old))
    node.meta["function"] = function
    graph.insert_before(old[0].producer(), node)  # type: ignore[arg-type]
    ir.convenience.replace_all_uses_with(old, node.outputs, replace_graph_outputs=True)
    for before, after in zip(old, node.outputs, strict=True):
        before.name, after.name = f"{before.name}.unfused", before.name
    return True


def _summands(node: ir.Node, matrix: Tensor | None) -> tuple[list[Term], Any]:
    """A tree of additions and 1x1s as a flat sum, and that sum's bias."""
    bias: Any = 0
    if found := _parameters(node, 1):
        own = found[0][:, :, 0, 0]
        bias, matrix = (found[1], own) if matrix is None else (matrix @ found[1], matrix @ own)
    terms: list[Any] = []
    for value in node.inputs[: 1 if found else 2]:
        assert value
        inner = _private(value, "Add", "Conv")
        if inner is not None and (inner.op_type == "Add" or _parameters(inner, 1)):
            more, more_bias = _summands(inner, matrix)
            terms, bias = terms + more, bias + more_bias
        else:
            terms.append(Term(value, matrix))
    return terms, bias


def _pair(graph: ir.Graph, last: ir.Node, tuning: fused.Tuning) -> bool:
    """3x3, activation, 3x3, with the sum of 1x1s and residuals that it ends in, and its pooling."""
    is_sum = last.op_type == "Add" or _parameters(last, 1)
    terms, bias = _summands(last, None) if is_sum else ([Term(last.outputs[0], None)], 0)
    for index, own in enumerate(terms):
        second = _private(own.value, "Conv") if is_sum else last
        activation = None if second is None else _private(second.inputs[0], *ACTIVATIONS)
        first = None if activation is None else _private(activation.inputs[0], "Conv")
        one, two = _parameters(first, 3), _parameters(second, 3)
        others = terms[:index] + terms[index + 1 :]
        matrices = [term.matrix for term in others if term.matrix is not None]
        if activation is None or first is None or not (one and two):
            continue
        if max(len(matrices), len(others) - len(matrices)) > fused.MAX_TERMS:
            return False
        if own.matrix is not None:  # a 1x1 after a 3x3 is a 3x3
            two = torch.tensordot(own.matrix, two[0], 1), own.matrix @ two[1]
        taps = torch.stack([one[0], two[0]]).permute(0, 3, 4, 1, 2).flatten(0, 2)
        weights = fused.pack_blocks(torch.stack([*taps, *matrices]))
        biases = fused.pack_rows([one[1], two[1] + bias], len(one[0]))
        share, pooled = _pooled_sum(last.outputs[0])
        values = [term.value for term in sorted(others, key=lambda term: term.matrix is None)]
        function = partial(
            fused.conv_pair, projected=len(matrices), slope=_slope(activation), tuning=tuning
        )
        inputs = [first.inputs[0], weights, biases, share, *values]
        return _replace(graph, [last.outputs[0], *pooled], inputs, "ConvPair", function)
    return False


def _pooled_sum(value: ir.Value) -> tuple[ir.Value | None, list[ir.Value]]:
    """Only a stage's part of a mean multiplies by the share, and two sums always follow."""
    for cast in value.consumers():
        for product in cast.outputs[0].consumers() if cast.op_type == "Cast" else ():
            if name_of(product.inputs[-1]) == SHARE:
                rows = product.outputs[0].consumers()[0]
                return product.inputs[-1], [rows.outputs[0].consumers()[0].outputs[0]]
    return None, []


def _chain(graph: ir.Graph, last: ir.Node, tuning: fused.Tuning) -> bool:
    """Products across four views in a row, each adding its own term to a sum for each view."""
    as_batch = _regroups(last, fused.CAMERAS)
    total = _private(last.inputs[0], "Add") if as_batch else last
    terms: list[ir.Node] = []
    while total is not None and total.op_type == "Add":
        if (term := _private(total.inputs[0], "Conv")) is None:
            return False
        terms.insert(0, term)
        total = _private(total.inputs[1], "Add", "Conv")
    if total is None or not terms:
        return False
    sources: list[Any] = []
    layers: list[tuple[Tensor, ...]] = []
    for term in (terms := [total, *terms]):
        activation = _private(term.inputs[0], *ACTIVATIONS, readers=1 + (term is not terms[-1]))
        product = None if activation is None else _private(activation.inputs[0], "Conv")
        own, fusion = _parameters(product, 1), _parameters(term, 1, fused.CAMERAS)
        if activation is None or product is None or not (own and fusion):
            return False
        if layers and product.inputs[0] is not terms[len(layers) - 1].inputs[0]:
            return False
        sources.append(product.inputs[0])
        layers.append((*own, torch.tensor(_slope(activation)), *fusion))
    weights, biases, slopes, fusions, fusion_biases = map(torch.stack, zip(*layers, strict=True))
    channels, source = fusions.shape[2], sources[0]
    if _regroups(source.producer(), 1):
        source = source.producer().inputs[0]
    blocks = weights.view(len(layers), *(fused.CAMERAS, channels) * 2).transpose(2, 3)
    packed = [
        fused.pack_blocks(blocks),
        fused.pack_rows(list(biases), channels),
        slopes,
        fused.pack_blocks(fusions.view(-1, channels, channels)),
        fused.pack_rows([fusion_biases.sum(0)], channels),
    ]

    def function(x: Tensor, *arguments: Tensor, out: Tensor | None = None) -> Tensor:
        views = fused.view_chain(x, *arguments, channels=channels, tuning=tuning, out=out)
        return views if as_batch else views.reshape(1, -1, *views.shape[2:])

    return _replace(graph, list(last.outputs), [source, *packed], "ViewChain", function)


def _regroups(node: ir.Node | None, rows: int) -> bool:
    """Whether it is a reshape that only deals the channels into this many rows."""
    if node is None or node.op_type != "Reshape":
        return False
    shape = as_torch(node.inputs[1] and node.inputs[1].const_value)
    return shape is not None and shape.tolist()[::2] == [rows, 0] and shape.tolist()[3:] == [0]
