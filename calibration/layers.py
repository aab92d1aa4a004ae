"""A convolution that may run in INT8, and the integers that it then holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

LEVELS = 127  # on each side of zero


class Quantised(NamedTuple):
    """x·gains is rounded to INT8, convolved with `weight`, and scaled for each output channel."""

    gains: NDArray[Any]
    weight: NDArray[Any]
    scales: NDArray[Any]
    bias: NDArray[Any]
    result_peaks: NDArray[Any]  # of each output channel


def rounded(x: Tensor) -> Tensor:
    """To INT8 levels. Gradients pass the rounding, and stop at the clipping."""
    clipped = x.clamp(-LEVELS - 1, LEVELS)
    return clipped + (clipped.round() - clipped).detach() if x.requires_grad else clipped.round_()


@dataclass(eq=False)
class QuantisableConv:
    """Each input channel has its own gain, which the weights undo: that equalises the channels."""

    name: str  # of its result
    source: str  # the tensor that it reads. Layers that share one share its gains.
    module: str
    convolve: Callable[[Tensor, Tensor, Tensor], Tensor]
    groups: int
    dilations: Sequence[int]
    original: tuple[Tensor, Tensor]  # weight and bias
    weight: Tensor
    bias: Tensor
    log_gains: Tensor
    result_peaks: Tensor
    multiply_adds: float = 0
    enabled: bool = False

    def by_group(self, channels: Tensor) -> Tensor:
        """A value for each input channel, shaped to multiply the weights."""
        grouped = channels.view(self.groups, 1, -1).expand(-1, len(self.weight) // self.groups, -1)
        return grouped.reshape(*self.weight.shape[:2], 1, 1)

    def integers(self) -> tuple[Tensor, Tensor]:
        """The weights' levels, and each output channel's step."""
        weight = self.weight * self.by_group((-self.log_gains).exp())
        steps = weight.detach().abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-20) / LEVELS
        return rounded(weight / steps), steps

    def in_float(self, x: Tensor) -> Tensor:
        return self.convolve(x, *self.original)

    def in_int8(self, x: Tensor) -> Tensor:
        levels, steps = self.integers()
        return self.convolve(
            rounded(x * self.log_gains.exp()[:, None, None]), levels * steps, self.bias
        )

    def freeze(self) -> Quantised:
        with torch.no_grad():
            levels, steps = self.integers()
            parts = self.log_gains.exp(), levels.to(torch.int8), steps.flatten(), self.bias.detach()
        return Quantised(*(part.contiguous().numpy() for part in (*parts, self.result_peaks)))
