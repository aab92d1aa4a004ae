"""Every kind of ONNX convolution, as plain 2-D ones on views of its tensors."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lfrt.graphs.graph import attributes_of
from lfrt.kernels.layers.jobs import LANES, Table, Word
from lfrt.kernels.layers.winograd import DIRECT
from lfrt.runtime.backends.numba.addresses import MAX_TABLE, Addresses
from lfrt.runtime.backends.numba.convolutions import ConvolutionStep, Filter
from lfrt.runtime.backends.numba.fusion import Flow, Fused
from lfrt.runtime.backends.numba.memory import MIN_CHANNELS, blocks_for
from lfrt.runtime.backends.numba.tables import Blocks
from lfrt.runtime.backends.numba.tensors import Tensors, as_planes, from_planes
from lfrt.runtime.backends.numba.windows import Window, cheapest_method, windows_of


class Part(NamedTuple):
    """A convolution, or a part of one. Its tensors are (N, C, ...)."""

    filter: Filter
    source: Addresses
    target: Addresses
    residual: Addresses | None


def is_for_the_kernels(node: ir.Node, flow: Flow) -> bool:
    source, *parameters = node.inputs
    attributes = attributes_of(node)
    shape = flow.values[source].shape
    groups = attributes.get("group", 1)
    channels = max(shape[1], flow.values[node.outputs[0]].shape[1]) // groups
    if node.op_type == "ConvTranspose":
        taps = flow.values[parameters[0]].shape[2:]
        is_plain = max(attributes.get("dilations", [1])) == groups == 1
        leaves_gaps = np.any(np.less(taps, attributes.get("strides", 1)))
        if not is_plain or leaves_gaps or "output_shape" in attributes:
            return False
    return (
        flow.varying.isdisjoint(parameters)
        and attributes.get("auto_pad", "NOTSET") == "NOTSET"
        and len(shape) in (4, 5)
        and math.prod(shape[2:]) > 1
        and channels >= MIN_CHANNELS
    )


def add_convolution(
    node: ir.Node, fused: Fused, may_round: bool, flow: Flow, tensors: Tensors
) -> None:
    shape = flow.values[fused.result].shape
    groups = node.attributes.get_int("group", 1)
    source = tensors.of(node.inputs[0])
    target = new_target(fused, groups, flow, tensors)
    residual = tensors.of(fused.residual).broadcast(shape) if fused.residual else None
    whole = Part(
        replace(filter_of(node, fused, flow), may_round=may_round), source, target, residual
    )
    for part in _phases(whole) if node.op_type == "ConvTranspose" else groups_of(whole, groups):
        if len(shape) == 5:
            part = _with_slices_as_channels(part, tensors)
        for step in _with_taps_as_outputs(part, tensors):
            add_step(step, tensors)
    tensors.places[fused.result] = target


def is_linear_layer(node: ir.Node, flow: Flow) -> bool:
    """A product of tokens, each a row of channels, with constant weights."""
    tokens, weight = (flow.values[value] for value in node.inputs)
    is_wide = weight.ndim == 2 and weight.shape[1] % LANES == 0 and len(weight) >= MIN_CHANNELS
    are_rows = tokens.ndim == 2 and 1 < len(tokens) <= MAX_TABLE
    return is_wide and are_rows and node.inputs[1] not in flow.varying


def add_linear_layer(node: ir.Node, fused: Fused, flow: Flow, tensors: Tensors) -> None:
    """As a 1x1 convolution. Its result has no gaps, since a library mostly reads it."""
    shape = flow.values[fused.result].shape
    weight = flow.values[node.inputs[1]].T * fused.scales.astype(np.float32)[:, None]
    slopes = np.ones(len(weight)) if fused.slopes is None else fused.slopes
    windows = Window.of_one_tap(1), Window.of_one_tap(shape[0])
    layer = Filter(weight[:, :, None, None], fused.shifts, slopes, windows, fused.adds_last)
    source = as_planes(tensors.of(node.inputs[0]), 1)
    residual = as_planes(tensors.of(fused.residual).broadcast(shape), 1) if fused.residual else None
    buffer = tensors.buffer_for(fused.result)
    target = Addresses.dense(shape, buffer.start)
    add_step(Part(layer, source, as_planes(target, 1), residual), tensors)
    tensors.put_in_buffer(fused.result, buffer)


def new_target(fused: Fused, groups: int, flow: Flow, tensors: Tensors) -> Addresses:
    shape = flow.values[fused.result].shape
    planes_shape = shape[0] * math.prod(shape[2:-2]), shape[1], *shape[-2:]
    planes = tensors.new_planes(fused.result, planes_shape, _lanes_for(fused, groups, flow), 1)
    return from_planes(planes, shape, 1)


def filter_of(node: ir.Node, fused: Fused, flow: Flow) -> Filter:
    weight, *biases = (flow.values[value] for value in node.inputs[1:] if value)
    if node.op_type == "ConvTranspose":
        weight = weight.swapaxes(0, 1)
    axes = weight.ndim - 2
    return Filter(
        weight * fused.scales.astype(np.float32).reshape(-1, *[1] * (axes + 1)),
        sum(biases) * fused.scales + fused.shifts,
        np.ones(len(weight)) if fused.slopes is None else fused.slopes,
        windows_of(node, weight.shape[2:], flow.values[fused.result].shape),
        fused.adds_last,
    )


def _lanes_for(fused: Fused, groups: int, flow: Flow) -> Table:
    """Channels that go on together begin a block, so that their reader needs no copy."""
    shape = flow.values[fused.result].shape
    sets = np.arange(shape[1]).reshape(groups, -1)
    reader = flow.only_reader(fused.result)
    after = flow.values[reader.outputs[0]].shape if reader else ()
    if (
        reader
        and groups == 1
        and after[1:]
        and after[1] >= MIN_CHANNELS
        and not shape[1] % after[1]
    ):
        if reader.attributes.get_string("mode") == "CRD":
            sets = sets.reshape(after[1], -1).T
        elif reader.op_type == "DepthToSpace" or (
            reader.op_type == "Reshape" and after[2:] == shape[2:]
        ):
            sets = sets.reshape(-1, after[1])
    lanes = np.empty(shape[1], np.int64)
    starts = np.arange(len(sets)) * blocks_for(sets.shape[1]) * LANES
    lanes[sets] = np.add.outer(starts, np.arange(sets.shape[1]))
    return lanes


def groups_of(whole: Part, count: int) -> Iterator[Part]:
    """Groups that have the same filter are one convolution over more images."""
    filters = whole.filter.split(count)
    if all(filters[0].equals(other) for other in filters[1:]):

        def as_images(tensor: Addresses) -> Addresses:
            images, channels, *sides = tensor.shape
            return tensor.reshaped([images * count, channels // count, *sides])

        residual = whole.residual and as_images(whole.residual)
        yield Part(filters[0], as_images(whole.source), as_images(whole.target), residual)
        return
    for group, own_filter in enumerate(filters):

        def channels_of(tensor: Addresses, group: int = group) -> Addresses:
            return tensor.taken(1, np.arange(tensor.shape[1]).reshape(count, -1)[group])

        residual = whole.residual and channels_of(whole.residual)
        yield Part(own_filter, channels_of(whole.source), channels_of(whole.target), residual)


def _phases(whole: Part) -> Iterator[Part]:
    """A transposed convolution makes every `stride`-th result by a plain one, with some of its
    taps."""
    layer = whole.filter
    for phases in itertools.product(*(range(min(w.stride, w.results)) for w in layer.windows)):
        weight = layer.weight
        target = whole.target
        residual = whole.residual
        windows = []
        for axis, (phase, window) in enumerate(zip(phases, layer.windows, strict=True), 2):
            skipped, first_tap = divmod(phase + window.padding, window.stride)
            taps = np.arange(first_tap, window.taps, window.stride)[::-1]
            results = np.arange(phase, window.results, window.stride)
            weight = weight.take(taps, axis)
            target = target.taken(axis, results)
            residual = residual and residual.taken(axis, results)
            windows.append(Window(len(taps), 1, 1, len(taps) - 1 - skipped, len(results)))
        yield Part(
            replace(layer, weight=weight, windows=tuple(windows)), whole.source, target, residual
        )


def _with_slices_as_channels(part: Part, tensors: Tensors) -> Part:
    """A 3-D convolution is a 2-D one whose channels are those of several slices."""
    layer, source, target, residual = part
    if not Blocks.of(as_planes(source, 1), tensors.memory):
        source = from_planes(tensors.copied(as_planes(source, 1)), source.shape, 1)
    # The tiles should span the axes that have taps.
    flat = next((axis for axis in range(3) if layer.windows[axis].taps == 1), 0)
    axes = [flat, *(axis for axis in range(3) if axis != flat)]
    depth, down, across = (layer.windows[axis] for axis in axes)
    order = [0, 1, *(2 + axis for axis in axes)]
    weight = layer.weight.transpose(order)
    source = source.transposed(order)
    target = target.transposed(order)
    residual = residual and residual.transposed(order)
    images, channels, _, height, width = source.shape
    slices = source.zero_padded(2, depth.read(DIRECT).ravel())
    split = slices.reshaped([images, channels, depth.results, depth.taps, height, width])
    stacked = split.transposed([0, 2, 3, 1, 4, 5])
    weight = weight.swapaxes(1, 2).reshape(len(weight), -1, down.taps, across.taps)
    return Part(
        replace(layer, weight=weight, windows=(down, across)),
        stacked.reshaped([images * depth.results, depth.taps * channels, height, width]),
        as_planes(target, 1),
        residual and as_planes(residual, 1),
    )


def _with_taps_as_outputs(part: Part, tensors: Tensors) -> list[Part]:
    """A few outputs would leave most of each vector idle. So each column of taps first makes
    outputs of its own, and a second convolution only shifts and adds those."""
    layer, source, target, residual = part
    outputs, inputs, rows, columns = layer.weight.shape
    down, across = layer.windows
    images, _, _, width = source.shape
    terms = outputs * columns
    first_windows = down, Window.of_one_tap(width)
    second_windows = Window.of_one_tap(down.results), across
    in_two_steps = cheapest_method(*first_windows, inputs, terms).cost
    in_two_steps += cheapest_method(*second_windows, terms, outputs).cost
    if (
        outputs >= MIN_CHANNELS
        or in_two_steps >= cheapest_method(down, across, inputs, outputs).cost
    ):
        return [part]
    by_column = layer.weight.transpose(3, 0, 1, 2).reshape(terms, inputs, rows, 1)
    shifts = (
        np.eye(terms, dtype=np.float32).reshape(columns, outputs, terms, 1).transpose(1, 2, 3, 0)
    )
    between = tensors.memory.new_planes(images, np.arange(terms), down.results, width)
    return [
        Part(
            Filter(by_column, np.zeros(terms), np.ones(terms), first_windows), source, between, None
        ),
        Part(replace(layer, weight=shifts, windows=second_windows), between, target, residual),
    ]


def add_step(part: Part, tensors: Tensors) -> None:
    target = Blocks.of(part.target, tensors.memory)
    assert target
    if (word := part.filter.packing.word) is not Word.FLOAT:
        target = target.as_channels(word, len(part.filter.weight))
    source = tensors.blocks(part.source)
    residual = tensors.blocks(part.residual, target.lanes) if part.residual else None
    tensors.steps.append(ConvolutionStep(part.filter, source, residual, target, tensors.weights))
