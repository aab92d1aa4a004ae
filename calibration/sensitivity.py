"""How much each layer's rounding harms the picture, for all layers in one backward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lfrt.calibration.layers import QuantisableConv
from lfrt.calibration.simulator import Inputs, Simulator


class Sample(NamedTuple):
    inputs: Inputs
    tolerance: float  # the float model's own mean squared error here: noise counts against it


def relative_error(simulator: Simulator, sample: Sample) -> Tensor:
    with torch.no_grad():
        exact = simulator.run(sample.inputs, QuantisableConv.in_float)
    return (simulator.run(sample.inputs) - exact).square().mean() / sample.tolerance


def harms(simulator: Simulator, samples: Sequence[Sample]) -> dict[QuantisableConv, float]:
    """The squared error that each layer adds to the result, as a share of the tolerance.

    With random signs on the result, the squared gradient at a layer is the gain of its noise.
    """
    totals = dict.fromkeys(simulator.layers, 0.0)

    def listen(layer: QuantisableConv, x: Tensor) -> Tensor:
        exact = layer.in_float(x)
        with torch.no_grad():
            noise = layer.in_int8(x.detach()) - exact

        def add(gradient: Tensor) -> None:
            totals[layer] += float((gradient * noise).square().sum()) / len(samples)

        exact.requires_grad_().register_hook(add)
        return exact

    for sample in samples:
        result = simulator.run(sample.inputs, listen)
        signs = torch.randint_like(result, 2) * 2 - 1
        result.backward(signs / (result.numel() * sample.tolerance) ** 0.5)
    return totals
