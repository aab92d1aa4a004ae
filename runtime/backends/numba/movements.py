"""ONNX's operators that only move data, applied to addresses."""

import numpy as np
import onnx_ir as ir

from lfrt.graphs.graph import Values, attributes_of
from lfrt.runtime.backends.numba.addresses import Addresses, NotInPlaceError

RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
OF_ONE_TENSOR = (
    *RESHAPES, "DepthToSpace", "Expand", "Gather", "Pad", "Slice", "SpaceToDepth", "Split",
    "Transpose",
)  # fmt: skip


def moved(node: ir.Node, source: Addresses, values: Values) -> list[Addresses]:
    """One for each result. `values` has every shape, and the node's other inputs."""
    shape = values[node.outputs[0]].shape
    attributes = attributes_of(node)
    rank = len(source.shape)
    match node.op_type:
        case "Transpose":
            return [source.transposed(attributes.get("perm", range(rank)[::-1]))]
        case "Expand":
            return [source.broadcast(shape)]
        case "Gather":
            indices = values[node.inputs[1]].ravel()
            return [source.taken(attributes.get("axis", 0) % rank, indices).reshaped(shape)]
        case "Split":
            axis = attributes.get("axis", 0) % rank
            ends = np.cumsum([values[result].shape[axis] for result in node.outputs])
            return [source.taken(axis, part) for part in np.split(np.arange(ends[-1]), ends[:-1])]
        case "Slice":
            return [_sliced(node, source, values)]
        case "Pad":
            return [_padded(node, source, values)]
        case "DepthToSpace":
            batch, channels, height, width = source.shape
            side = attributes["blocksize"]
            if attributes.get("mode") == "CRD":
                split = source.reshaped([batch, channels // side**2, side, side, height, width])
                return [split.transposed([0, 1, 4, 2, 5, 3]).reshaped(shape)]
            split = source.reshaped([batch, side, side, channels // side**2, height, width])
            return [split.transposed([0, 3, 4, 1, 5, 2]).reshaped(shape)]
        case "SpaceToDepth":
            side = attributes["blocksize"]
            split = source.reshaped([*source.shape[:2], shape[2], side, shape[3], side])
            return [split.transposed([0, 3, 5, 1, 2, 4]).reshaped(shape)]
    return [source.reshaped(shape)]


def _optional(node: ir.Node, index: int, values: Values, default: list[int]) -> list[int]:
    is_given = any(node.inputs[index : index + 1])
    return list(values[node.inputs[index]].ravel().tolist()) if is_given else default


def _sliced(node: ir.Node, source: Addresses, values: Values) -> Addresses:
    starts, ends = (values[value].tolist() for value in node.inputs[1:3])
    axes = _optional(node, 3, values, list(range(len(starts))))
    steps = _optional(node, 4, values, [1] * len(starts))
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        indices = np.arange(source.shape[axis])[start:end:step]
        source = source.taken(axis % len(source.shape), indices)
    return source


def _padded(node: ir.Node, source: Addresses, values: Values) -> Addresses:
    rank = len(source.shape)
    pads = values[node.inputs[1]].reshape(2, -1)
    mode = attributes_of(node).get("mode", "constant")
    if any(_optional(node, 2, values, [0])) or (mode != "constant" and pads.min() < 0):
        raise NotInPlaceError
    for axis, before, after in zip(
        _optional(node, 3, values, list(range(rank))), *pads, strict=True
    ):
        length = source.shape[axis]
        if mode == "constant":
            source = source.zero_padded(axis % rank, np.arange(-before, length + after))
        else:
            source = source.taken(axis % rank, np.pad(np.arange(length), (before, after), mode))
    return source
