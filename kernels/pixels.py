"""What the frame kernels need to know about colour and about the views of a result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import RGB_TO_YCBCR, YCBCR_OFFSET, white_level

Space = Literal["rgb", "bgr", "grey", "luma"]

SLOT = np.dtype([("weights", "f4", 4), ("cameras", "i2", 4), ("source", "i2"), ("captured", "i2")])


@dataclass(frozen=True)
class Colour:
    """Affine maps between stored pixel values and YCbCr, each 3x4 with the offset last."""

    to_planes: NDArray[np.float32]
    to_pixels: NDArray[np.float32]
    channels: int


class Frame(NamedTuple):
    """One (H, W, C) array for each camera, and where in them the planes begin."""

    cameras: Sequence[Any]
    colour: Colour
    top: int = 0
    left: int = 0


@cache
def colour_for(space: Space, dtype: np.dtype[Any]) -> Colour:
    first = np.eye(3)[:, :1]
    matrix = {
        "rgb": RGB_TO_YCBCR,
        "bgr": RGB_TO_YCBCR[:, ::-1],
        "grey": first * RGB_TO_YCBCR[0].sum(),
        "luma": first,
    }[space] / white_level(dtype)
    offset = YCBCR_OFFSET * (space != "luma", 1, 1)
    channels = matrix.shape[1]
    inverse = np.linalg.pinv(matrix)
    to_planes, to_pixels = np.zeros((2, 3, 4), np.float32)
    to_planes[:, :channels], to_planes[:, 3] = matrix, offset
    to_pixels[:channels, :3], to_pixels[:channels, 3] = inverse, -inverse @ offset
    return Colour(to_planes, to_pixels, channels)
