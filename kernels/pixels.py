"""What the frame kernels need to know about colour and about the views of a result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import FLOAT_OVERSHOOT, RGB_TO_YCBCR, YCBCR_OFFSET, white_level

# The last two are the network's own planes, which pass unconverted.
Space = Literal["rgb", "bgr", "grey", "luma", "ycbcr"]

MOST_BRIGHTENING = 4  # of an 8-bit frame; more would only magnify its rounding

SLOT = np.dtype([("weights", "f4", 4), ("cameras", "i2", 4), ("source", "i2"), ("captured", "i2")])


@dataclass(frozen=True)
class Colour:
    """Affine maps between stored pixel values and YCbCr, each 3x4 with the offset last.

    A frame whose brightest value lies outside `usual` is multiplied by the power of two that brings
    it just under white, up to `most_gain`. The result is divided by the same.
    """

    to_planes: NDArray[np.float32]
    to_pixels: NDArray[np.float32]
    channels: int
    white: float
    usual: tuple[float, float] = (0, math.inf)
    most_gain: float = 1

    @property
    def adapts(self) -> bool:
        return self.usual != (0, math.inf)

    def gain(self, peak: float) -> float:
        lowest, highest = self.usual
        if lowest <= peak <= highest or not 0 < peak < math.inf:
            return 1.0
        return min(2.0 ** math.floor(math.log2(np.float32(self.white / peak))), self.most_gain)


class Frame(NamedTuple):
    """One (H, W, C) array for each camera, and where in them the planes begin."""

    cameras: Sequence[Any]
    colour: Colour
    top: int = 0
    left: int = 0
    peak: Any = None  # one float32 on the device: the frame's brightest value, if `colour.adapts`


@cache
def colour_for(space: Space, dtype: np.dtype[Any], bits: int | None = None) -> Colour:
    first, white = np.eye(3)[:, :1], white_level(dtype, bits)
    matrix = {
        "rgb": RGB_TO_YCBCR,
        "bgr": RGB_TO_YCBCR[:, ::-1],
        "grey": first * RGB_TO_YCBCR[0].sum(),
        "luma": first,
        "ycbcr": np.eye(3),
    }[space] / white
    offset = YCBCR_OFFSET * {"luma": (0, 1, 1), "ycbcr": (0, 0, 0)}.get(space, (1, 1, 1))
    channels = matrix.shape[1]
    inverse = np.linalg.pinv(matrix)
    to_planes, to_pixels = np.zeros((2, 3, 4), np.float32)
    to_planes[:, :channels], to_planes[:, 3] = matrix, offset
    to_pixels[:channels, :3], to_pixels[:channels, 3] = inverse, -inverse @ offset
    return Colour(to_planes, to_pixels, channels, white)


@cache
def adapting_colour(
    space: Space, dtype: np.dtype[Any], bits: int | None, brightens: bool
) -> Colour:
    """It finds a depth that `bits` does not state. With `brightens`, it lifts dark frames too."""
    colour, is_float = colour_for(space, dtype, bits), dtype.kind == "f"
    white = colour.white
    if brightens:
        levels = 2**16 if is_float and not bits else white + 1
        most = max(1, MOST_BRIGHTENING * levels / 256)
        return replace(colour, usual=(white / 2, 2 * white), most_gain=most)
    if bits or dtype == np.uint8:
        return colour
    usual = (0, FLOAT_OVERSHOOT) if is_float else (white / 4, white)
    return replace(colour, usual=usual, most_gain=256)
