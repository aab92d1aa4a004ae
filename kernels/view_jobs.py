"""What the views kernel is given, on either device."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lfrt.core.arrays import Array
from lfrt.core.view_weights import LAST, MIN_NEARNESS, MIN_SHARE, NEARNESS_POWER
from lfrt.kernels.pixels import Frame

CAMERA_PLACES = np.array([(0, 0), (0, 1), (1, 0), (1, 1)])
MAP_BYTES = 4 * 13 * 4  # at most, for each pixel: what `Renderer.pack` keeps of the four cameras
CARRIED_VIEWS = 4  # to which a GPU carries a pair's heights at a time
PAIR_BYTES = MAP_BYTES // 2 + CARRIED_VIEWS * 2 * 2 * 4
SKETCHED_VIEWS = 16  # of a large frame, at a time
DISPARITY_SCALE = -1 / LAST  # from pixels between the cameras, to pixels for each step of the grid


class ViewMaps(NamedTuple):
    """The network's tensors for the whole frame. The first three are (cameras, planes, H, W)."""

    surface: Array
    seeds: Array
    fine: Array  # luma at twice the size, as four planes
    unit: Array
    near: Array


class Drawing(NamedTuple):
    """Some views, over one box of the frame."""

    aims: NDArray[np.float32]  # from `aims_at`. A view whose aims are all zero is left out.
    picture: Array  # (views, rows, columns, channels)
    disparity: Array | None  # (views, rows, columns, 1)
    non_finite: Array
    disparity_scale: float = DISPARITY_SCALE


class Detailing(NamedTuple):
    """Some views of a large frame, with their sketches. There are always four cameras."""

    drawing: Drawing
    frame: Frame  # the full cameras, and where in them the drawing begins
    shrunk: Sequence[Array]
    zoom: int
    sketch: Array  # (views, rows, columns, channels)
    sketch_disparity: Array  # (views, rows, columns, 1), in shrunk pixels between the cameras
    sketch_corner: tuple[int, int]  # in the shrunk frame
    unit: Array  # that of `ViewMaps`
    unit_size: Sequence[int]  # of those maps


class Renderer(Protocol):
    def pack(self, view_maps: ViewMaps, frame: Frame) -> None:
        """Take a new frame's tensors."""

    def draw(self, drawing: Drawing, frame: Frame, top: int, left: int) -> None: ...


def aims_at(positions: NDArray[np.float32]) -> NDArray[np.float32]:
    """(views, cameras, the fields of `views.Aim`), for (views, 2) places on the grid."""
    offsets = positions[:, None] / LAST - CAMERA_PLACES
    nearness = (np.prod(1 - np.abs(offsets), -1) + MIN_NEARNESS) ** NEARNESS_POWER
    return np.dstack([offsets, np.abs(offsets).max(-1), nearness]).astype(np.float32)


def pair_aims_at(positions: NDArray[np.float32]) -> NDArray[np.float32]:
    offsets = positions[:, 1:] / np.float32(LAST) - np.arange(2, dtype=np.float32)
    distances = np.abs(offsets)
    return np.dstack([0 * offsets, offsets, distances, (1 - distances).clip(MIN_SHARE)])
