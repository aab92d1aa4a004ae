"""The three networks, reshaped for speed: every layer works on the small views' grid.

A large picture is packed, with each 4x4 cell as 16 channels. They take luma, see it without its
local mean and have no biases, so a flat picture stays flat in every precision.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lfrt.nets.lfttsr.blending import CENTRE, VIEW_COUNT, Collapse, across_views
from lfrt.nets.lfttsr.resizing import SCALE, Bicubic
from lfrt.nets.lfttsr.texture_search import search, transfer
from lfrt.nets.lfttsr.ttsr import ResBlock

CELL = SCALE**2
GAIN = 8.0  # brings a picture's detail to about unit size
MATCHED_CHANNELS = 8


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)


def _packed(picture: Tensor) -> Tensor:
    return functional.pixel_unshuffle(picture, SCALE)


def _detail(cells: Tensor) -> Tensor:
    mean = functional.avg_pool2d(cells.mean(1, keepdim=True), 3, 1, 1, count_include_pad=False)
    return (cells - mean) * GAIN


def _with_residual(picture: Tensor, residual: Tensor) -> Tensor:
    return functional.pixel_shuffle(_packed(picture) + residual.float() / GAIN, SCALE)


class ResidualFilter(nn.Module):
    """An alternating filter with a skip connection, and without dilation."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.spaconv = _conv(channels, channels)
        self.angconv = _conv(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return x + across_views(self.angconv, self.spaconv(x).relu())


class Filters(nn.Sequential):
    def __init__(self, channels: int, count: int) -> None:
        super().__init__(*(ResidualFilter(channels) for _ in range(count)))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:  # the layout in which `across_views` moves nothing
            x = x.contiguous(memory_format=torch.channels_last)
        for layer in self:
            x = layer(x)
        return x


class PackedAHQRG(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.shallow = _conv(1, channels)
        self.filters = Filters(channels, filters)
        self.collapse = Collapse(channels, CELL, bias=False)
        self.bicubic = Bicubic(1)
        self.reach = 2 + filters + 3

    def forward(self, views: Tensor) -> Tensor:
        residual = self.collapse(self.filters(self.shallow(_detail(views))))
        return _with_residual(self.bicubic.enlarge(views[CENTRE::VIEW_COUNT]), residual)


class PackedTTSR(nn.Module):
    """One level of texture: the key's features, and the detail that the key lacks."""

    def __init__(self, channels: int, blocks: int, radius: int | None) -> None:
        super().__init__()
        self.radius = radius
        self.extractor = _conv(CELL, MATCHED_CHANNELS)
        self.shallow = _conv(1, channels)
        self.fuse = _conv(2 * MATCHED_CHANNELS + CELL, channels)
        self.blocks = nn.Sequential(*(ResBlock(channels, bias=False) for _ in range(blocks)))
        self.head = _conv(channels, CELL)
        self.feature_reach = 2
        self.body_reach = 2 + 2 * blocks

    def forward(self, picture: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, keys = (self.extractor(_detail(_packed(each))) for each in (query, key))
        confidence, match = search(queries, keys, self.radius)
        values = torch.cat([keys, (_packed(value) - _packed(key)) * GAIN], 1)
        texture = transfer(values, match, picture.shape[2:], 1)
        fused = confidence * self.fuse(torch.cat([queries, texture], 1))
        return _with_residual(query, self.head(self.blocks(self.shallow(_detail(picture)) + fused)))


class PackedLFREFINE(nn.Module):
    """Each view has its own 16 results, where 3-D layers would squeeze all 784 through one view."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.shallow = _conv(CELL, channels)
        self.filters = Filters(channels, filters)
        self.head = _conv(channels, CELL)
        self.reach = 2 + filters + 1

    def forward(self, luma: Tensor) -> Tensor:
        return _with_residual(luma, self.head(self.filters(self.shallow(_detail(_packed(luma))))))
