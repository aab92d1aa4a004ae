"""AHQRG and LFREFINE. Both are the blending module of Jin et al. (AAAI 2020), with its key names.

Each takes one light field, or several in a row, as (49·N, planes, H, W).
"""

from torch import Tensor, nn
from torch.nn import functional

from lfrt.nets.lfttsr.resizing import SCALE, Bicubic

SIDE = 7
VIEW_COUNT = SIDE**2
CENTRE = VIEW_COUNT // 2


def across_views(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """A convolution over the 7x7 grid of each pixel."""
    _, channels, height, width = x.shape
    if conv.training:  # the same sums as a 3-D layer, which moves no data and trains twice as fast
        pixels = x.permute(0, 2, 3, 1).reshape(-1, SIDE, SIDE, height * width, channels)
        volume = pixels.permute(0, 4, 1, 2, 3)
        mixed = functional.conv3d(volume, conv.weight[..., None], conv.bias, padding=(1, 1, 0))
        pixels = mixed.permute(0, 2, 3, 4, 1).reshape(-1, height, width, channels)
        return pixels.permute(0, 3, 1, 2)
    grids = x.reshape(-1, VIEW_COUNT, channels, height * width).permute(0, 3, 2, 1)
    mixed = conv(grids.reshape(-1, channels, SIDE, SIDE))
    views: Tensor = mixed.reshape(-1, height * width, channels, VIEW_COUNT).permute(0, 3, 2, 1)
    return views.reshape(-1, channels, height, width)


class AlternatingFilter(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.spaconv = nn.Conv2d(channels, channels, 3, padding=2, dilation=2)
        self.angconv = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return across_views(self.angconv, self.spaconv(x).relu()).relu()


class Collapse(nn.Sequential):
    """Three 3-D layers that take the 49 views to 12, 3 and 1: (N, outputs, H, W)."""

    def __init__(self, channels: int, outputs: int, bias: bool = True) -> None:
        def layer(width: int, depth: int, stride: int) -> nn.Conv3d:
            return nn.Conv3d(channels, width, (depth, 3, 3), (stride, 1, 1), (0, 1, 1), bias=bias)

        super().__init__(
            layer(channels, 5, 4), nn.ReLU(), layer(channels, 4, 4), nn.ReLU(), layer(outputs, 3, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.unflatten(0, (-1, VIEW_COUNT)).transpose(1, 2)
        for layer in self:
            x = layer(x)
        return x.squeeze(2)


class Blending(nn.Module):
    def __init__(self, inputs: int, channels: int, filters: int, outputs: int) -> None:
        super().__init__()
        self.lf_conv0 = nn.Sequential(nn.Conv2d(inputs, channels, 3, padding=1), nn.ReLU())
        self.lf_altblock = nn.Sequential(*(AlternatingFilter(channels) for _ in range(filters)))
        self.lf_res_conv = Collapse(channels, outputs)
        self.layer_reach = 1 + 2 * filters + 3

    def residual(self, views: Tensor) -> Tensor:
        result: Tensor = self.lf_res_conv(self.lf_altblock(self.lf_conv0(views)))
        return result


class AHQRG(Blending):
    """The central view, four times larger."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__(3, channels, filters, 3 * SCALE**2)
        self.bicubic = Bicubic(3)
        self.reach = self.layer_reach

    def forward(self, views: Tensor) -> Tensor:
        residual = functional.pixel_shuffle(self.residual(views), SCALE)
        return self.bicubic.enlarge(views[CENTRE::VIEW_COUNT]) + residual


class LFREFINE(Blending):
    """The enlarged views' luma, made consistent across the grid."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__(1, channels, filters, VIEW_COUNT)
        self.reach = -(-self.layer_reach // SCALE)  # in pixels of the small views

    def forward(self, luma: Tensor) -> Tensor:
        return luma + self.residual(luma).flatten(0, 1).unsqueeze(1)
