"""Chains of 1x1s become one.

Before: a 1x1 whose only reader is another 1x1, with nothing between them but data movement.
If it has no bias, the reader may have any kernel.
After: the product of their matrices, where that takes fewer multiply-adds.
This is what removes the OUT²·C-channel tensor of an upsampling head.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.export.rewrite.places import Ids
from lfrt.export.rewrite.program import Conv, Program

RULE = "chain of 1x1s → one"


def fold_linear_layers(program: Program) -> None:
    while _fold_one(program):
        program.fired[RULE] += 1


def _fold_one(program: Program) -> bool:
    readers = program.readers()
    for first in reversed(program.layers):  # from the end, where a network narrows
        second = next(iter(readers[first])) if len(readers[first]) == 1 else None
        if not (isinstance(first, Conv) and isinstance(second, Conv) and first.is_matrix):
            continue
        if second.is_matrix:
            free = program.is_framewide(second.outputs)  # it runs once a frame, not once a pixel
            folded = _row_by_row(first, second) or _all_rows_together(first, second, free)
        else:
            folded = _into_kernel(first, second)
        if folded:
            program.layers[program.layers.index(second)] = folded
            program.layers.remove(first)
            return True
    return False


def _into_kernel(first: Conv, second: Conv) -> Conv | None:
    """A bias would leak into the second's zero padding, so the first must have none."""
    plain = len(first.inputs) == 1 and second.groups == 1 and not first.bias.any()
    cost = first.inputs.size * second.outputs.size * second.weight[0, 0].size
    if (
        not (plain and np.isin(second.inputs, first.outputs).all())
        or cost > first.cost + second.cost
    ):
        return None
    order = np.argsort(first.outputs[0])
    rows = order[np.searchsorted(first.outputs[0], second.inputs, sorter=order)]
    weight = np.einsum("ocyx,rci->roiyx", second.weight, first.weight[rows, :, 0, 0], optimize=True)
    bias = np.tile(second.bias, len(rows))
    flat = weight.reshape(-1, *weight.shape[2:])
    return replace(
        second, outputs=second.outputs.reshape(1, -1), inputs=first.inputs, weight=flat, bias=bias
    )


def _product(
    columns: Ids,
    matrix: NDArray[Any],
    inner_outputs: Ids,
    inner: NDArray[Any],
    inner_bias: NDArray[Any],
) -> tuple[NDArray[np.bool_], NDArray[Any], NDArray[Any]]:
    """Substitute `inner` for the columns that it makes: the other columns, the matrix, the bias."""
    fed = np.isin(columns, inner_outputs)
    order = np.argsort(inner_outputs)
    rows = order[np.searchsorted(inner_outputs, columns[fed], sorter=order)]
    weight = np.hstack([matrix[:, ~fed], matrix[:, fed] @ inner[rows]])
    return ~fed, weight[:, :, None, None], matrix[:, fed] @ inner_bias[rows]


def _row_by_row(first: Conv, second: Conv) -> Conv | None:
    """Each row of the second reads one row of the first, in the same way."""
    fed = np.isin(second.inputs, first.outputs)
    if (fed != fed[0]).any():
        return None
    order = np.argsort(first.outputs, None)
    found = order[np.searchsorted(first.outputs.ravel(), second.inputs[:, fed[0]], sorter=order)]
    rows, channels = np.divmod(found, first.outputs.shape[1])
    if (rows != rows[:, :1]).any() or (channels != channels[0]).any():
        return None
    others, weight, bias = _product(
        second.inputs[0],
        second.weight[:, :, 0, 0],
        first.outputs[rows[0, 0]],
        first.weight[:, :, 0, 0],
        first.bias,
    )
    inputs = np.hstack([second.inputs[:, others], first.inputs[rows[:, 0]]])
    folded = Conv(second.outputs, second.module, inputs, weight, second.bias + bias)
    return folded if folded.cost <= first.cost + second.cost else None


def _all_rows_together(first: Conv, second: Conv, free: bool) -> Conv | None:
    width = len(np.setdiff1d(second.inputs, first.outputs)) + len(np.unique(first.inputs))
    if width * second.outputs.size > first.cost + second.cost and not free:
        return None
    columns, matrix, outer_bias = second.as_one_matrix()
    inner_columns, inner, inner_bias = first.as_one_matrix()
    others, weight, bias = _product(columns, matrix, first.outputs.ravel(), inner, inner_bias)
    inputs = np.concatenate([columns[others], inner_columns])[None]
    return Conv(second.outputs.reshape(1, -1), second.module, inputs, weight, outer_bias + bias)
