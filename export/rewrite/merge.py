"""Parallel branches become one layer.

Before: 1x1s that read the same layer and meet again, as the view-selective branches do, each
perhaps with its own copy of one activation.
After: one 1x1 over all that they read, and one activation.
Branches that go separate ways are left alone, since their results would have to be cut apart.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from lfrt.export.rewrite.places import Ids
from lfrt.export.rewrite.program import Conv, Layer, Pointwise, Program

RULE = "parallel branches → one 1x1"


def merge_siblings(program: Program) -> None:
    while _merge(program, _activation_family) or _merge(program, _matrix_family):
        pass


Readers = dict[Layer, set[Layer | None]]


def _is_activation(layer: Layer | None) -> bool:
    return isinstance(layer, Pointwise) and len(layer.features()) == 1


def _destinations(layer: Layer, readers: Readers) -> frozenset[Layer | None]:
    """Its readers, looking past an activation of its own."""
    found: set[Layer | None] = set()
    for reader in readers[layer]:
        is_own_activation = (
            reader and _is_activation(reader) and np.isin(reader.reads(), layer.outputs).all()
        )
        found |= readers[reader] if reader and is_own_activation else {reader}
    return frozenset(found)


def _matrix_family(layer: Layer, makers: Ids) -> Hashable:
    if not (isinstance(layer, Conv) and layer.is_matrix and len(layer.inputs) == 1):
        return None
    return frozenset(makers[layer.reads()].tolist())


def _activation_family(layer: Layer, makers: Ids) -> Hashable:
    if not (isinstance(layer, Pointwise) and _is_activation(layer)) or layer.operator == "Clip":
        return None
    kinds = tuple(operand is not None and operand.dtype.kind for operand in layer.operands)
    sources = frozenset(makers[layer.reads()].tolist())
    attributes = None if layer.operator == "LeakyRelu" else str(layer.attributes)
    return layer.operator, attributes, kinds, sources


def _meetings(family: list[Layer], readers: Readers) -> Iterator[list[Layer]]:
    """Those that share a destination, directly or through another of them."""
    destinations = {layer: _destinations(layer, readers) for layer in family}
    while destinations:
        members: list[Layer] = []
        shared = set(next(iter(destinations.values())))
        while joining := [
            layer for layer, targets in destinations.items() if targets & shared or not targets
        ]:
            shared.update(*map(destinations.pop, joining))
            members += joining
        yield sorted(members, key=family.index)


def _merge(program: Program, family_of: Callable[[Layer, Ids], Hashable]) -> bool:
    """Merge the first set of like layers that meet."""
    makers = program.makers()
    readers = program.readers()
    families: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in program.layers:
        families[family_of(layer, makers)].append(layer)
    meetings = (m for key, family in families.items() if key for m in _meetings(family, readers))
    members = next((meeting for meeting in meetings if len(meeting) > 1), None)
    if members is None:
        return False
    if convs := [layer for layer in members if isinstance(layer, Conv)]:
        merged: Layer = _one_matrix(convs)
        program.fired[RULE] += 1
    else:
        merged = _one_activation([layer for layer in members if isinstance(layer, Pointwise)])
    program.layers[program.layers.index(members[0])] = merged
    program.layers = [layer for layer in program.layers if layer not in members]
    return True


def _one_matrix(convs: list[Conv]) -> Conv:
    inputs = np.unique(np.concatenate([conv.reads() for conv in convs]))
    blocks = [np.zeros((len(conv.weight), len(inputs), 1, 1)) for conv in convs]
    for block, conv in zip(blocks, convs, strict=True):
        block[:, np.searchsorted(inputs, conv.reads())] = conv.weight
    outputs = np.concatenate([conv.outputs for conv in convs], 1)
    bias = np.concatenate([conv.bias for conv in convs])
    return Conv(outputs, convs[0].module, inputs[None], np.concatenate(blocks), bias)


def _one_activation(layers: list[Pointwise]) -> Pointwise:
    first = layers[0]
    outputs = np.concatenate([layer.outputs for layer in layers])
    columns = zip(*(layer.operands for layer in layers), strict=True)
    operands = [None if column[0] is None else np.concatenate(column) for column in columns]
    if any(layer.attributes != first.attributes for layer in layers):  # LeakyRelus' slopes
        slopes = [np.full(len(one.outputs), one.attributes.get("alpha", 0.01)) for one in layers]
        return Pointwise(outputs, first.module, "PRelu", [*operands, np.concatenate(slopes)], {})
    return Pointwise(outputs, first.module, first.operator, operands, first.attributes)
