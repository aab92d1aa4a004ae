"""What the frame kernels need to know about colour, exposure and the views of a result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import DEPTHS, FLOAT_OVERSHOOT, RGB_TO_YCBCR, YCBCR_OFFSET, white_level

# The last two are the network's own planes, which pass unconverted.
Space = Literal["rgb", "bgr", "grey", "luma", "ycbcr"]

MAX_BRIGHTENING = 4  # of an 8-bit frame; more would only magnify its rounding
OCTAVES = 64  # in a frame's histogram, half of which lie above white
SAMPLES_A_CAMERA = 4096  # in that histogram, or a few more

SLOT = np.dtype([("weights", "f4", 4), ("cameras", "i2", 4), ("source", "i2"), ("captured", "i2")])


class Scale(NamedTuple):
    """One frame's, decided once. The network gets the pixels times `gain`, and its result is
    divided by the same."""

    gain: float
    limit: float  # the result saturates here
    # Past this, after the gain, the network gets the logarithm, and its result is expanded again.
    # So a lamp can neither overflow FP16 nor swamp a mean over the frame.
    knee: float


class Exposure(NamedTuple):
    """How a frame's `Scale` follows from its level, which is counted in octaves below white.

    The level is that of its bright parts, so that a lamp or a hot pixel cannot move it.
    """

    brightest_usual: int  # between these two, the gain is 1
    darkest_usual: int
    step: int  # the gain's exponent is a multiple of this
    max_gain: float
    knee: float  # in whites
    min_limit: float  # of integers: white, if it is known


@dataclass(frozen=True)
class ColourTransform:
    """Affine maps between stored pixel values and YCbCr, each 3x4 with the offset last."""

    to_planes: NDArray[np.float32]
    to_pixels: NDArray[np.float32]
    channels: int
    white: float
    is_integer: bool
    exposure: Exposure | None = None  # without one, every frame has the `fixed_scale`

    @property
    def fixed_scale(self) -> Scale:
        return Scale(1, self.white if self.is_integer else math.inf, math.inf)

    def scale_for(self, octave: int, peak: float) -> Scale:
        """As `decide_scale` in frame.cu."""
        assert self.exposure
        rule = self.exposure
        gain = 1.0
        if not rule.brightest_usual <= octave <= rule.darkest_usual:
            gain = min(2.0 ** (octave // rule.step * rule.step), rule.max_gain)
        has_highlights = peak * gain > rule.knee * self.white
        limit = peak if has_highlights else math.inf
        if self.is_integer:
            # An overshoot must not make a 10-bit result look like a deeper one.
            holding = next(2**bits - 1 for bits in DEPTHS if peak < 2**bits)
            limit = rule.min_limit if peak <= rule.min_limit else holding
        return Scale(gain, limit, rule.knee * self.white if has_highlights else math.inf)


class Frame(NamedTuple):
    """One (H, W, C) array for each camera, and where in them the planes begin."""

    cameras: Sequence[Any]
    colour: ColourTransform
    top: int = 0
    left: int = 0
    scale: Any = None  # its `Scale` as float32 on the device, if the colour has an exposure


def sampling_step(height: int, width: int) -> int:
    """Between the histogram's samples. It is odd, so that it meets every phase of a pattern."""
    step = math.isqrt(height * width // SAMPLES_A_CAMERA)
    return max(1, step if step % 2 else step - 1)


@cache
def colour_for(space: Space, dtype: np.dtype[Any], bits: int | None = None) -> ColourTransform:
    first = np.eye(3)[:, :1]
    white = white_level(dtype, bits)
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
    to_planes[:, :channels] = matrix
    to_planes[:, 3] = offset
    to_pixels[:channels, :3] = inverse
    to_pixels[:channels, 3] = -inverse @ offset
    return ColourTransform(to_planes, to_pixels, channels, white, dtype.kind == "u")


@cache
def adapting_colour(
    space: Space, dtype: np.dtype[Any], bits: int | None, brightens: bool
) -> ColourTransform:
    """It finds a depth that `bits` does not state. With `brightens`, it lifts dark frames too."""
    colour = colour_for(space, dtype, bits)
    is_float = dtype.kind == "f"
    is_known = bits is not None or dtype == np.uint8
    limit = colour.white if is_known else 2 ** DEPTHS[0] - 1
    if brightens:
        levels = 2**16 if is_float and not bits else colour.white + 1
        max_gain = max(1, MAX_BRIGHTENING * levels / 256)
        exposure = Exposure(-1, 1, 1, max_gain, MAX_BRIGHTENING, limit)
    elif dtype == np.uint8 and colour.white == 255:
        return colour
    elif is_known:
        exposure = Exposure(-OCTAVES, OCTAVES, 1, 1, FLOAT_OVERSHOOT, limit)
    elif is_float:  # white is at 1, unless it is surely at 255 or beyond
        brightest = -int(math.log2(FLOAT_OVERSHOOT))
        exposure = Exposure(brightest, OCTAVES, 2, 2.0 ** -DEPTHS[0], FLOAT_OVERSHOOT, limit)
    else:  # the usual depths are two bits apart
        exposure = Exposure(0, 1, 2, 2.0 ** (16 - DEPTHS[0]), FLOAT_OVERSHOOT, limit)
    return replace(colour, exposure=exposure)
