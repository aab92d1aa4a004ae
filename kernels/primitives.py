"""What `views.py` and `detail.py` are built from, stated for one pixel in plain Python.

Each target has its own fast form of these: `lanes.py` on a CPU, and `cuda/views.cu` on a GPU.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SURFACE_PLANES = 6


class Axis(NamedTuple):
    """A picture's rows, or its columns."""

    last: float
    before_last: float  # the float32 just under it, so that a bilinear read has a second pixel


class Scene(NamedTuple):
    """The four cameras' maps, which every view of a frame reads."""

    surface: NDArray[np.float32]  # (4, H, W, the fields of `Surface`)
    seeds: NDArray[np.float32]  # (4, H, W, the fields of `Seeds`)
    luma: NDArray[np.float32]  # (4, 2·H, 2·W, 1)
    rows: Axis
    columns: Axis
    fine_rows: Axis  # of `luma`
    fine_columns: Axis
    aspect: float  # the vertical baseline over the horizontal one
    inverse_aspect: float
    near: float  # the sign of the disparity toward the cameras


class Surface(NamedTuple):
    disparity: float
    bias: float
    strictness: float
    falloff: float
    blue: float
    red: float


class SurfacePair(NamedTuple):
    left: Surface
    right: Surface


class LumaPair(NamedTuple):
    left: float
    right: float


class Seeds(NamedTuple):
    high: float
    low: float


class Image(NamedTuple):
    """Pixels as the caller stores them."""

    pixels: NDArray[Any]  # (H, W, C)
    rows: Axis
    columns: Axis


class Colour(NamedTuple):
    """A pixel's channels. Those of a grey one are all alike."""

    first: float
    second: float
    third: float


def axis_of(length: int) -> Axis:
    last = np.float32(length - 1)
    return Axis(float(last), float(np.nextafter(last, np.float32(0))))


def axes_of(height: int, width: int) -> tuple[Axis, ...]:
    """A scene's rows, columns, fine rows and fine columns."""
    return tuple(map(axis_of, (height, width, 2 * height, 2 * width)))


def minimum(a: float, b: float) -> float:
    """`b` if `a` is NaN."""
    return a if a < b else b


def maximum(a: float, b: float) -> float:
    """`b` if `a` is NaN."""
    return a if a > b else b


def saturate(value: float) -> float:
    """Clamped from 0 to 1, which a GPU does for nothing. A NaN becomes 0."""
    return minimum(maximum(value, 0.0), 1.0)


def nearest(place: float, axis: Axis) -> int:
    """The nearest index that exists. It is a safe one for a NaN too."""
    return to_int(minimum(maximum(place, 0.0), axis.last) + 0.5)


def to_int(value: float) -> int:
    """Of a number that is not negative."""
    return int(value)


def to_float(index: int) -> float:
    return float(index)


def exp(value: float) -> float:
    return math.exp(value)


def read_disparity(scene: Scene, camera: int, row: int, column: int) -> float:
    return float(scene.surface[camera, row, column, 0])


def read_seeds(scene: Scene, camera: int, row: int, column: int) -> Seeds:
    return Seeds(*scene.seeds[camera, row, column].tolist())


def read_surface(scene: Scene, camera: int, row: int, column: int) -> SurfacePair:
    """A pixel, and the one on its right."""
    left, right = scene.surface[camera, row, column : column + 2].tolist()
    return SurfacePair(Surface(*left), Surface(*right))


def read_luma(scene: Scene, camera: int, row: int, column: int) -> LumaPair:
    """A pixel of the doubled luma, and the one on its right."""
    return LumaPair(*scene.luma[camera, row, column : column + 2, 0].tolist())


def read_value(image: Image, row: int, column: int) -> float:
    return float(image.pixels[row, column, 0])


def read_colour(image: Image, row: int, column: int) -> Colour:
    return Colour(*np.broadcast_to(image.pixels[row, column], 3).astype(float).tolist())
