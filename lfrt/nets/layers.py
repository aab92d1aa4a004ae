"""Small parts that `guided` and `live` share."""

import torch
from torch import Tensor, nn
from torch.nn import functional

SLOPE = 0.1


def conv(inputs: int, outputs: int, size: int = 3, dilation: int = 1, gain: float = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, padding=dilation * (size // 2), dilation=dilation)
    nn.init.normal_(layer.weight, std=gain * (inputs * size * size) ** -0.5)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class Trunk(nn.Module):
    """A convolution, then residual ones with these dilations."""

    def __init__(self, entry: nn.Conv2d, dilations: list[int]) -> None:
        super().__init__()
        self.entry = entry
        width = entry.out_channels
        self.layers = nn.ModuleList(conv(width, width, 3, dilation) for dilation in dilations)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.leaky_relu(
            self.entry(x.contiguous(memory_format=torch.channels_last)), SLOPE
        )
        for layer in self.layers:
            x = x + functional.leaky_relu(layer(x), SLOPE)
        return x


def relative_odds(scores: Tensor, axis: int) -> Tensor:
    """A softmax before its division. ONNX Runtime's own is slow along any axis but the last."""
    return (scores - scores.detach().amax(axis, keepdim=True)).exp()
