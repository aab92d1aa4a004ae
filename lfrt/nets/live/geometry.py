"""Each camera's disparity, from a sweep around a first estimate and one refinement at full size.

Cameras lie on the batch axis, four for each scene. Disparity D is in pixels between corners: a
point at x in one camera is at x + D·step in another, where `step` is that camera's direction.
`places` are the sampling coordinates of the pixels being worked on, which may be a tile of the
pictures that are read.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lfrt.nets.autocast import in_float32
from lfrt.nets.layers import Trunk, conv, relative_odds

CAMERAS = 4
PAIRS = 3  # each camera's horizontal, vertical and diagonal partner
PLANES = 25
PLANE_STEP = 1.5  # pixels of the level that is swept
COST_FLOOR = 0.002  # about the noise of 8-bit pixels
HINTS = 4
TRAITS = 3  # what the renderer's weights take from each pixel


class SamplingGrid(NamedTuple):
    """What the pixels being worked on need in order to find themselves in the other cameras."""

    places: Tensor  # (1, 2, H, W): x and y, from -1 to 1 over the whole frame
    unit: Tensor  # (1, 2, 1, 1): how far one pixel of disparity moves them, along x and y
    cameras: int = CAMERAS  # of each scene. Two are the first row of four.


def partners(x: Tensor, cameras: int = CAMERAS) -> Tensor:
    """(4·N, ...) to (12·N, ...): each camera's partners."""
    order = torch.tensor([c ^ pair for c in range(cameras) for pair in range(1, cameras)])
    scenes = torch.unflatten(x, 0, (-1, cameras))
    return scenes.index_select(1, order.to(x.device)).flatten(0, 1)


def directions(like: Tensor, cameras: int = CAMERAS) -> Tensor:
    """(4·N, 3, 2): x and y from each camera to each partner."""
    steps = [
        [[((c ^ pair) & 1) - (c & 1), ((c ^ pair) >> 1) - (c >> 1)] for pair in range(1, cameras)]
        for c in range(cameras)
    ]
    return torch.tensor(steps * (like.shape[0] // cameras), dtype=torch.float32, device=like.device)


def seen_by_partners(images: Tensor, disparity: Tensor, sampling: SamplingGrid) -> Tensor:
    """One plane (4·N, 1, ...) at each of K disparities (4·N, K, h, w): (4·N, 3, K, h, w)."""
    cameras = sampling.cameras
    count = disparity.shape[1]
    (height, width) = disparity.shape[2:]
    steps = (directions(images, cameras) * sampling.unit.view(1, 1, 2))[:, :, None, None, None]
    grids = disparity[:, None, ..., None] * steps + sampling.places.permute(0, 2, 3, 1)
    flat = grids.reshape(-1, count * height, width, 2)
    seen = functional.grid_sample(partners(images, cameras), flat, "bilinear", "border", False)
    return seen.reshape(-1, cameras - 1, count, height, width)


def seen_on_planes(images: Tensor, base: Tensor, planes: Tensor, sampling: SamplingGrid) -> Tensor:
    """`seen_by_partners` at `base` plus each of K `planes` (..., K, 1, 1), with less work."""
    count = planes.shape[-3]
    (height, width) = base.shape[2:]
    steps = (directions(images) * sampling.unit.view(1, 1, 2))[:, :, None, None, None]
    centres = base[:, None, ..., None] * steps + sampling.places.permute(0, 2, 3, 1)
    shifts = (planes[..., None] * steps).expand(-1, -1, -1, -1, width, -1)
    # A sum over whole rows vectorises on a CPU, and one over pairs of x and y does not.
    grids = centres.flatten(4) + shifts.flatten(4)
    flat = grids.reshape(-1, count * height, width, 2)
    seen = functional.grid_sample(partners(images), flat, "bilinear", "border", False)
    return seen.reshape(-1, PAIRS, count, height, width)


def as_channels(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A filter on each plane. A CPU pads the channels to 16, so few of them waste its time."""
    made = function(x.reshape(1, -1, *x.shape[2:]))
    return made.reshape(*x.shape[:2], *made.shape[2:])


def box(x: Tensor, side: int) -> Tensor:
    def mean(planes: Tensor) -> Tensor:
        weight = torch.full((planes.shape[1], 1, side, side), 1 / side**2, device=x.device)
        return functional.conv2d(planes, weight, padding=side // 2, groups=planes.shape[1])

    with in_float32(x):
        return as_channels(mean, x) if x.shape[1] <= CAMERAS else mean(x)


def enlarged(x: Tensor, factor: int = 2) -> Tensor:
    return as_channels(lambda x: functional.interpolate(x, None, factor, "bilinear"), x)


def logarithm(x: Tensor) -> Tensor:
    """Within 5e-5 from 0.002 to 500. OpenVINO's own takes one value at a time."""
    root = x.sqrt().sqrt().sqrt().sqrt()
    z = (root - 1) / (root + 1)
    return z * (32 + z * z * (32 / 3 + z * z * 32 / 5))


def squashed(x: Tensor, knee: float) -> Tensor:
    """Linear near zero, and within ±2."""
    return 2 * x / (x.abs() + knee)


def summed(x: Tensor) -> Tensor:
    """Over the partners. TensorRT's compiler fails on a sum of one."""
    return x if x.shape[1] == 1 else x.sum(1, keepdim=True)


def dilated(x: Tensor, side: int) -> Tensor:
    """The largest value nearby."""
    x = functional.max_pool2d(x, (side, 1), 1, (side // 2, 0))
    return functional.max_pool2d(x, (1, side), 1, (0, side // 2))


def extremes(x: Tensor, side: int) -> tuple[Tensor, Tensor]:
    both = as_channels(lambda planes: dilated(planes, side), torch.cat([x, -x], 1))
    return both[:, :1], -both[:, 1:]


def places_of(like: Tensor) -> Tensor:
    """The sampling coordinates of a whole picture's own pixels."""
    height, width = like.shape[2:]
    rows, columns = (torch.arange(n, device=like.device).float() for n in (height, width))
    rows, columns = ((2 * axis + 1) / (axis[-1:] + 1) - 1 for axis in (rows, columns))
    return torch.stack([columns.expand(height, width), rows[:, None].expand(height, width)])[None]


def unit_of(like: Tensor) -> Tensor:
    """One of a whole picture's pixels, in sampling coordinates."""
    sides = (torch.arange(n, device=like.device).float()[-1:] + 1 for n in like.shape[:1:-1])
    return (2 / torch.cat(list(sides))).view(1, 2, 1, 1)


class Swept(NamedTuple):
    disparity: Tensor
    features: Tensor
    scores: Tensor  # of each plane


class Sweep(nn.Module):
    """Disparity at half the pictures' size, within 18 pixels of `base`. Every level shares it."""

    planes: Tensor

    def __init__(self, channels: int, layers: int) -> None:
        super().__init__()
        dilations = [(1, 2, 4, 8, 2, 1)[index % 6] for index in range(layers)]
        self.reach = 2 * (2 + sum(dilations))
        self.trunk = Trunk(conv(2 * PLANES + 7, channels, 1, gain=1.2), dilations)
        self.scores_head = conv(channels, PLANES + 2, 1, gain=0.1)
        planes = (torch.arange(PLANES) - PLANES // 2) * PLANE_STEP
        self.register_buffer("planes", planes[:, None, None], persistent=False)

    def forward(self, own: Tensor, smooth: Tensor, base: Tensor, sampling: SamplingGrid) -> Swept:
        """`own` is the luma being worked on, and `smooth` the whole frame's after `smoothed`."""
        places = sampling.places.permute(0, 2, 3, 1).expand(own.shape[0], -1, -1, -1)
        centre = functional.grid_sample(smooth, places, "bilinear", "border", False)
        errors = (seen_on_planes(smooth, base, self.planes, sampling) - centre[:, None]).abs()
        a, b, c = errors.unbind(1)
        costs = (a + b + c) / PAIRS
        # The best partner still matches where the others are occluded.
        mean, best = (logarithm(x + COST_FLOOR) + 4.5 for x in (costs, a.minimum(b).minimum(c)))
        nearby = box(mean - 1, 3)
        odds = relative_odds(-4 * nearby, 1)
        first = (odds * self.planes).sum(1, keepdim=True) / odds.sum(1, keepdim=True)
        detail = squashed(functional.pixel_unshuffle(own, 2) - centre, 0.05)
        slope = squashed(base - box(base, 3) / box(torch.ones_like(base), 3), 1)
        features = self.trunk(torch.cat([mean, best, detail, centre * 4 - 2, first / 6, slope], 1))
        answer = self.scores_head(features).float()
        trust = (2 * answer[:, PLANES:]).sigmoid()
        scores = 3 * answer[:, :PLANES] - 5 * trust[:, :1] * nearby - trust[:, 1:] * best
        # Squaring the odds keeps a second surface from pulling the mean between the two.
        odds = relative_odds(2 * scores, 1)
        offset = (odds * self.planes).sum(1, keepdim=True) / odds.sum(1, keepdim=True)
        return Swept(base + offset, features, scores)


def smoothed(luma: Tensor) -> Tensor:
    """A slight blur, which lets planes that are 1.5 pixels apart match fine texture."""
    taps = torch.tensor([0.15, 0.7, 0.15], device=luma.device)
    padded = functional.pad(luma, [1] * 4, "replicate")
    with in_float32(luma):
        return functional.conv2d(padded, (taps[:, None] * taps)[None, None])


class Refined(NamedTuple):
    disparity: Tensor
    traits: Tensor
    luma_change: Tensor  # for each of a pixel's four quarters


class Refine(nn.Module):
    """At full size, it picks a side at each depth edge and takes one Lucas-Kanade step."""

    def __init__(self, channels: int, layers: int, pairs: int = PAIRS) -> None:
        super().__init__()
        dilations = [1 + index % 2 for index in range(layers)]
        self.reach = 10 + sum(dilations)
        self.trunk = Trunk(conv(4 * pairs + 8 + HINTS + 4, channels, gain=1.2), dilations)
        self.maps_head = conv(channels, 6 + TRAITS + 4, 1, gain=0.05)

    def forward(
        self,
        views: Tensor,
        guesses: Tensor,
        hints: Tensor,
        luma: Tensor,
        all_disparity: Tensor,
        near: Tensor,
        sampling: SamplingGrid,
    ) -> Refined:
        """`guesses` are a first disparity, and the highest and lowest near it. `luma` and
        `all_disparity` are whole, and the rest is being worked on."""
        own = views[:, :1]
        middle = guesses[:, :1]
        fixed = guesses.detach()
        errors = seen_by_partners(luma, fixed, sampling) - own[:, None]
        theirs = seen_by_partners(all_disparity.detach(), fixed[:, :1], sampling)[:, :, 0]
        padded = functional.pad(own, [1] * 4, "replicate")
        across = (padded[:, :, 1:-1, 2:] - padded[:, :, 1:-1, :-2]) / 2
        down = (padded[:, :, 2:, 1:-1] - padded[:, :, :-2, 1:-1]) / 2
        steps = directions(own, sampling.cameras)[..., None, None]
        slopes = across * steps[:, :, 0] + down * steps[:, :, 1]
        misses = errors[:, :, 0]
        apart = theirs - fixed[:, :1]
        weighted = slopes / (
            (1 + 4 * apart * apart) * (1e-4 + slopes * slopes + 4 * misses * misses)
        )
        sums = torch.cat([summed(weighted * x) for x in (misses, slopes)], 1)
        sums = box(sums, 5)
        step = -sums[:, :1] / (sums[:, 1:] + 0.05)
        seen = [
            squashed(errors.flatten(1, 2).abs(), 0.025),
            squashed(apart, 1),
            squashed(fixed[:, 1:] - fixed[:, :1], 2),
            squashed(torch.cat([across, down], 1), 0.05),
            own * 4 - 2,
            squashed(summed(apart) * near, 2),
            squashed((2 * fixed[:, :1] - fixed[:, 1:].sum(1, keepdim=True)) * near, 2),
            squashed(box(own, 5) - own, 0.03),
            squashed(sums[:, 1:], 0.5),
            2 * step,
            hints,
            views[:, 1:] * 8 - 4,
        ]
        answer = self.maps_head(self.trunk(torch.cat(seen, 1))).float()
        nearer = answer[:, 5:6] * near
        lean = (4 * (answer[:, :2] + torch.cat([nearer, -nearer], 1)) - 2).clamp(max=10).exp()
        chosen = (middle + (lean * guesses[:, 1:]).sum(1, keepdim=True)) / (
            1 + lean.sum(1, keepdim=True)
        )
        moved = (
            (0.7 + answer[:, 2:3]) * step
            + 0.3 * answer[:, 3:4]
            + answer[:, 4:5] * summed(apart.clamp(-0.5, 0.5)) / apart.shape[1]
        )
        contrast = (across.abs() + down.abs() + 0.01).clamp(max=0.1)
        return Refined(chosen + moved, answer[:, 6:-4], contrast * answer[:, -4:])
