"""TTSR (Yang et al., CVPR 2020), with the key names and shapes of its published checkpoints.

Pictures are RGB in [-1, 1]. The streams a, b and c are at 1x, 2x and 4x.
"""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from lfrt.nets.lfttsr.texture_search import search, transfer

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def _conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2)


def _up(x: Tensor, factor: int) -> Tensor:
    return functional.interpolate(x, scale_factor=factor, mode="bicubic")


def _joined(*parts: Tensor) -> Tensor:
    return torch.cat(parts, 1)


class LTE(nn.Module):
    """The texture extractor: the first twelve layers of VGG19, under their own numbers."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.sub_mean = _conv(3, 3, 1).requires_grad_(False)
        deviation = torch.tensor(IMAGENET_DEVIATION)
        self.sub_mean.weight.copy_(torch.diag(1 / deviation)[..., None, None])
        self.sub_mean.get_parameter("bias").copy_(-torch.tensor(IMAGENET_MEAN) / deviation)

        def deeper(first: int, c: int) -> nn.Sequential:
            layers = (_conv(c, c), nn.ReLU(), nn.MaxPool2d(2), _conv(c, 2 * c), nn.ReLU())
            return nn.Sequential(OrderedDict((str(n), m) for n, m in enumerate(layers, first)))

        self.slice1 = nn.Sequential(_conv(3, width), nn.ReLU())
        self.slice2 = deeper(2, width)
        self.slice3 = deeper(7, 2 * width)

    def forward(self, picture: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        level1 = self.slice1(self.sub_mean((picture + 1) / 2))
        level2 = self.slice2(level1)
        return level1, level2, self.slice3(level2)


class ResBlock(nn.Module):
    def __init__(self, c: int, bias: bool = True) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(c, c, 3, padding=1, bias=bias) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = x + self.conv2(self.conv1(x).relu())
        return result


def _blocks(c: int, count: int) -> nn.Sequential:
    return nn.Sequential(*(ResBlock(c) for _ in range(count)))


class SFE(nn.Module):
    def __init__(self, c: int, blocks: int) -> None:
        super().__init__()
        self.conv_head = _conv(3, c)
        self.RBs = _blocks(c, blocks)
        self.conv_tail = _conv(c, c)

    def forward(self, picture: Tensor) -> Tensor:
        shallow = self.conv_head(picture).relu()
        result: Tensor = shallow + self.conv_tail(self.RBs(shallow))
        return result


class CSFI2(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.conv12 = _conv(c, c, 1)
        self.conv21 = _conv(c, c, stride=2)
        self.conv_merge1 = _conv(2 * c, c)
        self.conv_merge2 = _conv(2 * c, c)

    def forward(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return (
            self.conv_merge1(_joined(a, self.conv21(b).relu())).relu(),
            self.conv_merge2(_joined(b, self.conv12(_up(a, 2)).relu())).relu(),
        )


class CSFI3(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.conv12, self.conv13, self.conv23 = (_conv(c, c, 1) for _ in range(3))
        self.conv21, self.conv31_1, self.conv31_2, self.conv32 = (
            _conv(c, c, stride=2) for _ in range(4)
        )
        self.conv_merge1, self.conv_merge2, self.conv_merge3 = (_conv(3 * c, c) for _ in range(3))

    def forward(self, a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        to_a = self.conv21(b).relu(), self.conv31_2(self.conv31_1(c).relu()).relu()
        to_b = self.conv12(_up(a, 2)).relu(), self.conv32(c).relu()
        to_c = self.conv13(_up(a, 4)).relu(), self.conv23(_up(b, 2)).relu()
        return (
            self.conv_merge1(_joined(a, *to_a)).relu(),
            self.conv_merge2(_joined(b, *to_b)).relu(),
            self.conv_merge3(_joined(c, *to_c)).relu(),
        )


class MergeTail(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.conv13 = _conv(c, c, 1)
        self.conv23 = _conv(c, c, 1)
        self.conv_merge = _conv(3 * c, c)
        self.conv_tail1 = _conv(c, c // 2)
        self.conv_tail2 = _conv(c // 2, 3, 1)

    def forward(self, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        streams = _joined(c, self.conv13(_up(a, 4)).relu(), self.conv23(_up(b, 2)).relu())
        picture: Tensor = self.conv_tail2(self.conv_tail1(self.conv_merge(streams).relu()))
        return picture.clamp(-1, 1)


class MainNet(nn.Module):
    def __init__(self, c: int, blocks: Sequence[int]) -> None:
        super().__init__()
        self.SFE = SFE(c, blocks[0])
        self.conv11_head = _conv(5 * c, c)
        self.RB11 = _blocks(c, blocks[1])
        self.conv11_tail = _conv(c, c)
        self.conv12 = _conv(c, 4 * c)
        self.conv22_head = _conv(3 * c, c)
        self.ex12 = CSFI2(c)
        self.RB21, self.RB22 = (_blocks(c, blocks[2]) for _ in range(2))
        self.conv21_tail, self.conv22_tail = (_conv(c, c) for _ in range(2))
        self.conv23 = _conv(c, 4 * c)
        self.conv33_head = _conv(2 * c, c)
        self.ex123 = CSFI3(c)
        self.RB31, self.RB32, self.RB33 = (_blocks(c, blocks[3]) for _ in range(3))
        self.conv31_tail, self.conv32_tail, self.conv33_tail = (_conv(c, c) for _ in range(3))
        self.merge_tail = MergeTail(c)

    def forward(self, picture: Tensor, confidence: Tensor, textures: Sequence[Tensor]) -> Tensor:
        a = self.SFE(picture)
        a = a + confidence * self.conv11_head(_joined(a, textures[2]))
        a = a + self.conv11_tail(self.RB11(a))

        b = functional.pixel_shuffle(self.conv12(a), 2).relu()
        b = b + _up(confidence, 2) * self.conv22_head(_joined(b, textures[1]))
        mixed_a, mixed_b = self.ex12(a, b)
        a = a + self.conv21_tail(self.RB21(mixed_a))
        b = b + self.conv22_tail(self.RB22(mixed_b))

        c = functional.pixel_shuffle(self.conv23(b), 2).relu()
        c = c + _up(confidence, 4) * self.conv33_head(_joined(c, textures[0]))
        mixed_a, mixed_b, mixed_c = self.ex123(a, b, c)
        a = a + self.conv31_tail(self.RB31(mixed_a))
        b = b + self.conv32_tail(self.RB32(mixed_b))
        c = c + self.conv33_tail(self.RB33(mixed_c))
        result: Tensor = self.merge_tail(a, b, c)
        return result


class TTSR(nn.Module):
    def __init__(
        self, channels: int = 64, blocks: Sequence[int] = (16, 16, 8, 4), radius: int | None = None
    ) -> None:
        super().__init__()
        self.MainNet = MainNet(channels, blocks)
        self.LTE = LTE(channels)
        self.radius = radius
        # At most, in small pixels.
        self.feature_reach = 3
        self.body_reach = 2 * sum(blocks) + 23

    def forward(self, picture: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """`query` is the picture enlarged, `value` the reference, and `key` that blurred."""
        confidence, match = search(self.LTE(query)[2], self.LTE(key)[2], self.radius)
        textures = [
            transfer(level, match, picture.shape[2:], stride)
            for level, stride in zip(self.LTE(value), (4, 2, 1), strict=True)
        ]
        result: Tensor = self.MainNet(picture, confidence, textures)
        return result
