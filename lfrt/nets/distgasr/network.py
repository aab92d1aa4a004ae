"""DistgASR, 2x2 to 7x7 views, with the key names and shapes of its published checkpoints.

Wang et al., "Disentangling Light Fields for Super-Resolution and Disparity Estimation". It is
written the way the field writes it, per-pixel loops and all, to prove the exporter on that.
Features are MacPIs, [N, C, H·A, W·A]. No layer has a bias.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from lfrt.nets.descriptions import views_in_a_mosaic

SLOPE = 0.1
A = 2


@dataclass(frozen=True)
class Config:
    """The defaults are the paper's network: 2,675,840 parameters."""

    channels: int = 64
    groups: int = 4
    blocks: int = 4
    views_out: int = 7
    views_in: ClassVar[int] = A


def mix(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 1, bias=False)


def within_views(inputs: int, outputs: int, views: int = A) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=views, dilation=views, bias=False)


def across_views(channels: int, views: int) -> list[nn.Module]:
    """From each macro-pixel to one of `views` a side."""
    gather = nn.Conv2d(channels, channels, A, stride=A, bias=False)
    return [gather, nn.LeakyReLU(SLOPE), mix(channels, views**2 * channels), nn.PixelShuffle(views)]


class WidthShuffle(nn.Module):
    """Channel f·C + c at column x goes to channel c at column A·x + f."""

    def forward(self, x: Tensor) -> Tensor:
        n, channels, rows, columns = x.shape
        split = x.view(n, A, channels // A, rows, columns)
        return split.permute(0, 2, 3, 4, 1).reshape(n, channels // A, rows, columns * A)


class Block(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        epi = nn.Conv2d(c, c, (1, A * A), stride=(1, A), padding=(0, 1), bias=False)
        self.AngConv = nn.Sequential(*across_views(c, A))
        self.EPIConv = nn.Sequential(epi, nn.LeakyReLU(SLOPE), mix(c, A * c), WidthShuffle())
        self.squeezeConv = nn.Sequential(mix(4 * c, c), nn.LeakyReLU(SLOPE))
        self.SpaConv = nn.Sequential(within_views(c, c), nn.LeakyReLU(SLOPE), within_views(c, c))

    def forward(self, x: Tensor) -> Tensor:
        vertical = self.EPIConv(x.transpose(2, 3).contiguous()).transpose(2, 3)
        fused: Tensor = self.squeezeConv(
            torch.cat([x, self.AngConv(x), self.EPIConv(x), vertical], 1)
        )
        spatial: Tensor = self.SpaConv(fused)
        return spatial + fused


def in_a_row(layers: nn.ModuleList, x: Tensor) -> list[Tensor]:
    """The input, then each layer's result."""
    results = [x]
    for layer in layers:
        results.append(layer(results[-1]))
    return results


class Group(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.Blocks = nn.ModuleList(Block(config.channels) for _ in range(config.blocks))
        self.fuse = mix((config.blocks + 1) * config.channels, config.channels)

    def forward(self, x: Tensor) -> Tensor:
        fused: Tensor = self.fuse(torch.cat(in_a_row(self.Blocks, x), 1))
        return fused


class Groups(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.Group = nn.ModuleList(Group(config) for _ in range(config.groups))
        self.fuse = mix(config.groups * config.channels, config.channels)

    def forward(self, x: Tensor) -> Tensor:
        fused: Tensor = self.fuse(torch.cat(in_a_row(self.Group, x)[1:], 1))
        return fused


def regrouped(image: Tensor, down: int, across: int) -> Tensor:
    """Every (down, across)-th pixel, for each start in turn: mosaic to MacPI, and back."""
    rows = [[image[:, :, y::down, x::across] for x in range(across)] for y in range(down)]
    return torch.cat([torch.cat(row, 3) for row in rows], 2)


class DistgASR(nn.Module):
    """Luma mosaic [N, 1, 2H, 2W] to luma mosaic [N, 1, 7H, 7W]."""

    def __init__(self, config: Config = Config()) -> None:
        super().__init__()
        self.config = config
        c = config.channels
        out = config.views_out
        self.description = views_in_a_mosaic(A, out)
        self.init_conv = within_views(1, c)
        self.DistgGroup = Groups(config)
        self.UpSample = nn.Sequential(*across_views(c, out), within_views(c, 1, out))

    def forward(self, mosaic: Tensor) -> Tensor:
        macpi = regrouped(mosaic, mosaic.shape[2] // A, mosaic.shape[3] // A)
        dense = self.UpSample(self.DistgGroup(self.init_conv(macpi)))
        return regrouped(dense, self.config.views_out, self.config.views_out)
