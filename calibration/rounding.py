"""Weights and biases that make up for what rounding does to a layer's result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lfrt.calibration.layers import LEVELS, QuantisableConv
from lfrt.calibration.simulator import Inputs, Simulator

DAMPING = 0.003


@torch.no_grad()
def round_with_feedback(layer: QuantisableConv, moments: Tensor) -> None:
    """Round one input at a time, and let the inputs that are left absorb its error.

    How they do so is learned from the data's second moments, as in Frantar et al.'s GPTQ.
    """
    gains = layer.by_group(layer.log_gains.exp()).expand_as(layer.weight)
    steps = layer.integers()[1]
    levels = (layer.weight / gains / steps).reshape(layer.groups, -1, layer.weight[0].numel())
    # Each row's largest weight sets its step, so it must stay the largest.
    peaks = levels.abs().argmax(2, keepdim=True)
    signs = levels.sign()
    scale = gains.reshape(levels.shape)[:, :1]
    moments = (moments * scale * scale.mT).double()
    diagonal = moments.diagonal(dim1=1, dim2=2)
    diagonal += DAMPING * diagonal.mean() + 1e-9
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(moments))
    feedback = torch.linalg.cholesky(inverse, upper=True).float()
    for index in range(levels.shape[2]):
        column = levels[:, :, index : index + 1]
        chosen = torch.where(
            peaks == index, LEVELS * signs[:, :, index : index + 1], column.round()
        )
        row = feedback[:, index : index + 1, index:]
        levels[:, :, index:] -= (column - chosen.clamp(-LEVELS, LEVELS)) * row / row[:, :, :1]
    layer.weight.copy_(levels.round().view(layer.weight.shape) * steps * gains)


@torch.no_grad()
def correct_biases(simulator: Simulator, frames: Sequence[Inputs]) -> None:
    """Take the mean of each layer's own error out of its bias."""
    shifts: dict[QuantisableConv, Tensor] = {}

    def compare(layer: QuantisableConv, x: Tensor) -> Tensor:
        exact = layer.in_float(x)
        shifts[layer] = (layer.in_int8(x) - exact).mean((0, 2, 3)) + shifts.get(layer, 0)
        return exact

    for frame in frames:
        simulator.run(frame, compare)
    for layer, shift in shifts.items():
        layer.bias -= shift / len(frames)
