"""What every display does with views: check them, resize them, and hold one plane still."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error
from lfrt.core.margins import Margins

Picture = NDArray[Any]  # (H, W[, C])
Size = tuple[int, int]  # height and width


def checked_views(views: Any) -> NDArray[Any]:
    views = np.asarray(views)
    is_list = views.ndim == 4 and views.shape[3] in (1, 3)  # as `select` returns them
    views = views[None] if is_list else views
    if views.ndim not in (4, 5) or views.shape[4:] not in ((), (1,), (3,)) or not views.size:
        raise Error(f"Got shape {views.shape}. Pass (U, V, H, W, C) views, or one row of them.")
    return np.asarray(views)


def check_focus(focus: object) -> None:
    if focus is not None and not (isinstance(focus, Real) and math.isfinite(focus)):
        raise Error(f"A plane of focus is one disparity, in pixels for each view, not {focus!r}.")


def check_near(near: object) -> None:
    if near not in (None, -1, 1):
        raise Error(f"`near` is 1 or -1, not {near!r}.")


def offsets_in(shape: Sequence[int], places: Any) -> NDArray[np.float64]:
    """(views, 2): how far down and to the right of a grid's centre these places are."""
    return np.asarray(places - (np.array(shape[:2]) - 1) / 2, np.float64)


def for_opencv(picture: Picture) -> Picture:
    return picture.astype(np.float32) if picture.dtype == np.float16 else picture


def resized(picture: Picture, size: Size) -> Picture:
    if picture.shape[:2] == size:
        return picture
    method = cv2.INTER_AREA if size[1] < picture.shape[1] else cv2.INTER_CUBIC
    made = cv2.resize(for_opencv(picture), size[::-1], interpolation=method)
    return np.asarray(made, picture.dtype).reshape(*size, *picture.shape[2:])


def shrunk(picture: Picture, factor: float) -> Picture:
    height, width = (max(1, round(side * factor)) for side in picture.shape[:2])
    return resized(picture, (height, width))


def shifted(view: Picture, down: float, right: float, method: int = cv2.INTER_CUBIC) -> Picture:
    """Its content is moved by that much, and its edge is repeated."""
    if not (down or right):
        return view
    matrix = np.array([[1, 0, right], [0, 1, down]], float)
    moved = cv2.warpAffine(
        for_opencv(view), matrix, view.shape[1::-1], flags=method, borderMode=cv2.BORDER_REPLICATE
    )
    return np.asarray(moved, view.dtype).reshape(view.shape)


def held_still(
    views: Sequence[Picture], offsets: NDArray[Any], focus: float, margins: Margins = Margins()
) -> list[Picture]:
    """Each is moved so that the plane of focus stays in place, and cut to what all of them hold."""
    moves = focus * offsets
    inside = margins.widened(*np.abs(moves).max(0)).inside(*views[0].shape[:2])
    return [shifted(view, *move)[inside] for view, move in zip(views, moves, strict=True)]


def with_even_sides(picture: Picture) -> Picture:
    """Most players take no other video."""
    height, width = (max(1, side // 2 * 2) for side in picture.shape[:2])
    return picture[:height, :width]
