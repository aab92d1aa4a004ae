"""Convolutions in BF16 and INT8.

The FP32 stage is lowered in any precision. The narrow stage only says which of its convolutions may
multiply narrow numbers, and with what weights. Whatever would gain nothing stays in FP32.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lfrt.graphs.graph import Input, constant_of, name_of
from lfrt.kernels.layers.jobs import BYTE_ZERO, LANES, Word
from lfrt.runtime.backends.numba.addresses import Addresses
from lfrt.runtime.backends.numba.fusion import Flow, Fused
from lfrt.runtime.backends.numba.layers import (
    Part,
    add_step,
    filter_of,
    groups_of,
    is_for_the_kernels,
    new_target,
)
from lfrt.runtime.backends.numba.steps import FLOATS, ChannelEnding, Combination, Packing
from lfrt.runtime.backends.numba.tables import Blocks
from lfrt.runtime.backends.numba.tensors import Tensors

MIN_BF16_OUTPUTS = 128  # with fewer, the pass that rounds the pixels costs more than it saves


class NarrowLayer(NamedTuple):
    packing: Packing  # of its source
    words: NDArray[np.int32]  # its weight, as (outputs, the words of its inputs, rows, columns)
    scales: NDArray[Any] | float
    bias: NDArray[Any]


# By the name of each narrow convolution's result. One with None reads and writes floats, but may
# round the points of Winograd's algorithms to 16 bits.
NarrowLayers = Mapping[str, NarrowLayer | None]


def narrow_layers(stage: ir.Graph) -> NarrowLayers:
    layers = {}
    for node in stage:
        if node.op_type != "Conv":
            continue
        weight = node.inputs[1]
        assert weight
        if (maker := weight.producer()) and maker.op_type == "DequantizeLinear":
            layers[name_of(node.outputs[0])] = _in_bytes(node)
        elif weight.const_value and weight.const_value.dtype == ir.DataType.BFLOAT16:
            layers[name_of(node.outputs[0])] = _in_bf16(node)
    return layers


def _content(value: Input) -> NDArray[Any]:
    content = constant_of(value)
    assert content is not None
    return content


def _maker(value: Input) -> ir.Node:
    node = value and value.producer()
    assert node
    return node


def _in_bytes(conv: ir.Node) -> NarrowLayer | None:
    """Its source is multiplied by gains, quantised and dequantised, as `calibration.qdq` writes."""
    weight, scales = map(_content, _maker(conv.inputs[1]).inputs[:2])
    if not _fills_words(conv, weight, Word.BYTES):
        return None
    quantise = _maker(_maker(conv.inputs[0]).inputs[0])
    step = _content(quantise.inputs[1])
    gains = _content(_maker(quantise.inputs[0]).inputs[1]).ravel() / step
    scales = scales.astype(float) * step
    bias = _content(conv.inputs[2]) - BYTE_ZERO * weight.sum((1, 2, 3)) * scales
    return NarrowLayer(Packing(Word.BYTES, tuple(gains)), _as_words(weight), scales, bias)


def _in_bf16(conv: ir.Node) -> NarrowLayer | None:
    """Only a 1x1. On a larger filter, Winograd's algorithms save more."""
    weight = _content(conv.inputs[1])
    biases = [constant_of(value) for value in conv.inputs[2:]]
    is_wide = len(weight) >= MIN_BF16_OUTPUTS and weight.shape[2:] == (1, 1)
    if not (is_wide and _fills_words(conv, weight, Word.BF16)):
        return None
    bias = np.zeros(len(weight)) + sum(b.astype(float) for b in biases if b is not None)
    return NarrowLayer(Packing(Word.BF16), _as_words(weight), 1, bias)


def _fills_words(conv: ir.Node, weight: NDArray[Any], word: Word) -> bool:
    """Each group must also begin a vector."""
    is_grouped = conv.attributes.get_int("group", 1) > 1
    return weight.ndim == 4 and not weight.shape[1] % (word.channels * (LANES if is_grouped else 1))


def _as_words(weight: NDArray[Any]) -> NDArray[np.int32]:
    inputs_last = np.ascontiguousarray(np.moveaxis(weight, 1, -1))
    return np.moveaxis(inputs_last.view(np.int32), -1, 1)


def add_narrow_convolution(
    node: ir.Node, fused: Fused, layers: NarrowLayers, flow: Flow, tensors: Tensors
) -> None:
    layer = layers[name_of(node.outputs[0])]
    assert layer
    shape = flow.values[fused.result].shape
    groups = node.attributes.get_int("group", 1)
    source = _packed(node.inputs[0], layer.packing, tensors)
    packing = _packing_for_all_readers(fused.result, layers, flow)
    if packing and (groups == 1 or not shape[1] // groups % (packing.word.channels * LANES)):
        target = tensors.packed[fused.result, packing] = _new_words(shape, packing.word, tensors)
    else:
        packing = FLOATS
        target = tensors.places[fused.result] = new_target(fused, groups, flow, tensors)
    narrow_filter = replace(
        filter_of(node, fused, flow),
        weight=layer.words,
        word=layer.packing.word,
        scales=layer.scales * fused.scales,
        bias=layer.bias * fused.scales + fused.shifts,
        packing=packing,
    )
    residual = tensors.of(fused.residual).broadcast(shape) if fused.residual else None
    for part in groups_of(Part(narrow_filter, source, target, residual), groups):
        add_step(part, tensors)


def _packing_for_all_readers(value: ir.Value, layers: NarrowLayers, flow: Flow) -> Packing | None:
    """If they agree on one, the tensor need never exist in floats."""
    packings = set()
    for reader in flow.readers(value):
        layer = layers.get(name_of(reader.outputs[0]))
        packings.add(layer.packing if layer and is_for_the_kernels(reader, flow) else None)
    return packings.pop() if len(packings) == 1 and not value.is_graph_output() else None


def _new_words(shape: tuple[int, ...], word: Word, tensors: Tensors) -> Addresses:
    images, channels, height, width = shape
    return tensors.memory.new_planes(images, np.arange(channels // word.channels), height, width)


def _packed(value: Input, packing: Packing, tensors: Tensors) -> Addresses:
    if (value, packing) not in tensors.packed:
        floats = tensors.of(value)
        lanes = np.arange(floats.shape[1])
        source = tensors.blocks(floats, lanes)
        words = tensors.packed[value, packing] = _new_words(floats.shape, packing.word, tensors)
        target = Blocks.of(words, tensors.memory)
        assert target
        ending = ChannelEnding(np.ones(1), lanes, packing)
        target = target.as_channels(packing.word, len(lanes))
        tensors.steps.append(Combination(source, None, None, 0, ending, target))
    return tensors.packed[value, packing]
