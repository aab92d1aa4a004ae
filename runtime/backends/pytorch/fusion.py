"""Patterns of an FP16 stage that our kernels can take. They are found on the graph alone."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor

from lfrt.graphs.graph import name_of
from lfrt.runtime.backends.pytorch import fused
from lfrt.runtime.backends.pytorch.interpreter import OWN_DOMAIN, Function, as_torch
from lfrt.runtime.bundle.manifest import SHARE

ACTIVATIONS = ("LeakyRelu", "Relu")


class Term(NamedTuple):
    """One summand: a tensor, through a 1x1 if there is a matrix."""

    value: ir.Value
    matrix: Tensor | None


class Site(NamedTuple):
    """A piece of a graph that one launch can replace."""

    kind: str  # sites of one kind compile to the same kernel
    graph: ir.Graph
    inputs: list[ir.Value]
    outputs: list[ir.Value]

    def extracted(self) -> ir.Graph:
        return ir.convenience.extract(self.graph, list(dict.fromkeys(self.inputs)), self.outputs)


Chooser = Callable[[Site], fused.Tuning | None]  # None leaves the site to the library


class _Match(NamedTuple):
    site: Site
    operator: str
    arguments: list[ir.Value | Tensor | None]  # the tensors become constants
    function: Function  # it takes a `tuning` too
    convolution: ir.Node  # the pattern's own


def always(tuning: fused.Tuning, site: Site) -> fused.Tuning:
    return tuning


def fuse(graph: ir.Graph, choose: Chooser) -> None:
    declined: set[ir.Node] = set()
    for find in (_chain, _convolution):
        for node in reversed(list(graph)):  # from the end, so that each pattern is met whole
            match = find(graph, node) if node.graph is graph else None
            if match is None or match.convolution in declined:
                continue
            if tuning := choose(match.site):
                _replace(match, tuning)
                RemoveUnusedNodesPass()(ir.Model(graph, ir_version=10))
            else:
                declined.add(match.convolution)


def _private(value: ir.Value | None, *operators: str, readers: int = 1) -> ir.Node | None:
    """The node that makes a tensor, if nothing outside the pattern wants that tensor."""
    node = None if value is None else value.producer()
    private = value and len(value.uses()) == readers and not value.is_graph_output()
    return node if node is not None and private and node.op_type in operators else None


def _parameters(conv: ir.Node | None, size: int, groups: int = 1) -> tuple[Tensor, Tensor] | None:
    """Of a plain FP16 convolution that keeps the size. A 1x1 must keep the channels too."""
    if conv is None or conv.op_type != "Conv":
        return None
    weight, *bias = (as_torch(value and value.const_value) for value in conv.inputs[1:])
    if any(tensor is None for tensor in (weight, *bias)) or weight.shape[2:] != (size, size):
        return None
    outputs, inputs = weight.shape[:2]
    if size == 1:
        fits = inputs * groups == outputs and inputs <= fused.MAX_CHANNELS * fused.CAMERAS
    else:
        fits = max(inputs, outputs) <= fused.MAX_CHANNELS
    get = conv.attributes.get_ints
    dilation = _dilation(conv)
    is_plain = (
        weight.dtype == torch.float16
        and conv.attributes.get_int("group", 1) == groups
        and list(get("pads", [0] * 4)) == [dilation * (size // 2)] * 4
        and list(get("dilations", [1, 1])) == [dilation] * 2
        and list(get("strides", [1, 1])) == [1, 1]
    )
    if not (fits and is_plain):
        return None
    return weight.float(), bias[0].float() if bias else torch.zeros(outputs)


def _dilation(conv: ir.Node) -> int:
    return conv.attributes.get_ints("dilations", [1, 1])[0]


def _slope(activation: ir.Node) -> float:
    return 0.0 if activation.op_type == "Relu" else activation.attributes.get_float("alpha", 0.01)


def _replace(match: _Match, tuning: fused.Tuning) -> None:
    graph = match.site.graph
    old = match.site.outputs
    values = []
    for index, argument in enumerate(match.arguments):
        if isinstance(argument, Tensor):
            constant = ir.tensor(argument.numpy())
            argument = ir.Value(name=f"{old[0].name}.packed{index}", const_value=constant)
            graph.register_initializer(argument)
        values.append(argument)
    node = ir.Node(OWN_DOMAIN, match.operator, values, num_outputs=len(old))
    node.meta["function"] = partial(match.function, tuning=tuning)
    graph.insert_before(old[0].producer(), node)  # type: ignore[arg-type]
    ir.convenience.replace_all_uses_with(old, node.outputs, replace_graph_outputs=True)
    for before, after in zip(old, node.outputs, strict=True):
        before.name, after.name = f"{before.name}.unfused", before.name


def _summands(node: ir.Node, matrix: Tensor | None) -> tuple[list[Term], Any]:
    """A tree of additions and 1x1s as a flat sum, and that sum's bias."""
    bias: Any = 0
    if found := _parameters(node, 1):
        weight = found[0][:, :, 0, 0]
        bias, matrix = (
            (found[1], weight) if matrix is None else (matrix @ found[1], matrix @ weight)
        )
    terms: list[Any] = []
    for value in node.inputs[: 1 if found else 2]:
        assert value
        inner = _private(value, "Add", "Conv")
        if inner is not None and (inner.op_type == "Add" or _parameters(inner, 1)):
            more, more_bias = _summands(inner, matrix)
            terms = terms + more
            bias = bias + more_bias
        else:
            terms.append(Term(value, matrix))
    return terms, bias


def _convolution(graph: ir.Graph, last: ir.Node) -> _Match | None:
    """A 3x3 and its activation, with the sum of 1x1s and residuals that it ends in, and that
    sum's pooling."""
    is_sum = last.op_type == "Add" or _parameters(last, 1)
    terms, sum_bias = _summands(last, None) if is_sum else ([Term(last.outputs[0], None)], 0)
    for index, term in enumerate(terms):
        end = _private(term.value, "Conv", *ACTIVATIONS) if is_sum else last
        is_activated = end is not None and end.op_type in ACTIVATIONS
        conv = _private(end.inputs[0], "Conv") if end is not None and is_activated else end
        parameters = _parameters(conv, 3)
        if end is None or conv is None or parameters is None:
            continue
        weight, bias = parameters
        if term.matrix is not None and is_activated:
            continue
        if term.matrix is not None:  # a 1x1 after a 3x3 is a 3x3
            weight = torch.tensordot(term.matrix, weight, 1)
            bias = term.matrix @ bias
        others = terms[:index] + terms[index + 1 :]
        matrices = [other.matrix for other in others if other.matrix is not None]
        channels = len(weight)
        added = len(others) - len(matrices)
        if max(len(matrices), added) > fused.MAX_TERMS:
            return None
        if not is_activated:
            bias = bias + sum_bias
            sum_bias = 0
        packed = [
            fused.pack_blocks(weight.permute(2, 3, 0, 1).flatten(0, 1)),
            fused.pack_blocks(torch.stack(matrices) if matrices else torch.zeros(0, 1, 1)),
            fused.pack_rows([bias, torch.zeros(channels) + sum_bias], channels),
        ]
        share, pooled = _pooled_sum(last.outputs[0])
        values = [other.value for other in sorted(others, key=lambda other: other.matrix is None)]
        kind = f"3x3 {weight.shape[1]} to {channels}, {len(matrices)} + {added} + {len(pooled)}"
        inputs = [value for value in (conv.inputs[0], share, *values) if value is not None]
        function = partial(
            fused.conv3x3,
            channels=channels,
            slope=_slope(end) if is_activated else 1.0,
            dilation=_dilation(conv),
        )
        site = Site(kind, graph, inputs, [last.outputs[0], *pooled])
        return _Match(site, "Conv3x3", [conv.inputs[0], *packed, share, *values], function, conv)
    return None


def _pooled_sum(value: ir.Value) -> tuple[ir.Value | None, list[ir.Value]]:
    """Only a stage's part of a mean multiplies by the share, and two sums always follow."""
    for cast in value.consumers():
        for product in cast.outputs[0].consumers() if cast.op_type == "Cast" else ():
            if name_of(product.inputs[-1]) == SHARE:
                rows = product.outputs[0].consumers()[0]
                return product.inputs[-1], [rows.outputs[0].consumers()[0].outputs[0]]
    return None, []


def _chain(graph: ir.Graph, last: ir.Node) -> _Match | None:
    """Products across four views in a row, each adding its own term to a sum for each view."""
    as_batch = _regroups(last, fused.CAMERAS)
    total = _private(last.inputs[0], "Add") if as_batch else last
    terms: list[ir.Node] = []
    while total is not None and total.op_type == "Add":
        if (term := _private(total.inputs[0], "Conv")) is None:
            return None
        terms.insert(0, term)
        total = _private(total.inputs[1], "Add", "Conv")
    if total is None or not terms:
        return None
    sources: list[Any] = []
    layers: list[tuple[Tensor, ...]] = []
    for term in (terms := [total, *terms]):
        activation = _private(term.inputs[0], *ACTIVATIONS, readers=1 + (term is not terms[-1]))
        product = None if activation is None else _private(activation.inputs[0], "Conv")
        across_views = _parameters(product, 1)
        fusion = _parameters(term, 1, fused.CAMERAS)
        if activation is None or product is None or not (across_views and fusion):
            return None
        if layers and product.inputs[0] is not terms[len(layers) - 1].inputs[0]:
            return None
        sources.append(product.inputs[0])
        layers.append((*across_views, torch.tensor(_slope(activation)), *fusion))
    weights, biases, slopes, fusions, fusion_biases = map(torch.stack, zip(*layers, strict=True))
    channels = fusions.shape[2]
    source = sources[0]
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

    def function(
        x: Tensor, *arguments: Tensor, tuning: fused.Tuning, out: Tensor | None = None
    ) -> Tensor:
        views = fused.view_chain(x, *arguments, channels=channels, tuning=tuning, out=out)
        return views if as_batch else views.reshape(1, -1, *views.shape[2:])

    site = Site(f"chain of {len(layers)} on {channels}", graph, [source], list(last.outputs))
    return _Match(site, "ViewChain", [source, *packed], function, terms[0])


def _regroups(node: ir.Node | None, rows: int) -> bool:
    """Whether it is a reshape that only deals the channels into this many rows."""
    if node is None or node.op_type != "Reshape":
        return False
    shape = as_torch(node.inputs[1] and node.inputs[1].const_value)
    return shape is not None and shape.tolist()[::2] == [rows, 0] and shape.tolist()[3:] == [0]
