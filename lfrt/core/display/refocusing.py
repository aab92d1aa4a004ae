"""One picture from many views, as through a wide lens.

The plain mean of the views shows anything far from the focus as a mesh of copies. So the views'
pixels are sorted into layers by their distance from the focus, and each layer is blurred by the gap
between its copies. Nearer layers are laid over farther ones, which keeps a sharp outline sharp.
"""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from lfrt.core import flow
from lfrt.core.aliases import Floats
from lfrt.core.display.parallax import parallax_of
from lfrt.core.display.views import (
    Picture,
    check_focus,
    checked_views,
    for_opencv,
    offsets_in,
    shifted,
)
from lfrt.core.errors import Error
from lfrt.core.margins import Margins

# Of each layer's blur, which is a box of this width applied twice.
WIDTHS = np.array([1, 3, 5, 7, 11, 15, 21, 31, 45, 63, 91, 127, 181, 255])
WIDEST_GAPS = np.maximum(1.1 * WIDTHS[:-1], 1.4)  # in pixels, that each of those hides
NO_LAYER = -128
RIM = 0.35  # of a step: a view this far outside the aperture still counts
ROW_HEIGHT = 0.6  # of a row's length: the blur that stands in for the rows that it lacks
LEAST_WEIGHT = 1e-4


class Lens(NamedTuple):
    offsets: NDArray[Any]  # (views, 2): down and to the right of the centre, in steps
    spacing: float  # between neighbours, in steps

    @property
    def stretch(self) -> float:
        """Of each layer's blur, down against across."""
        return 1 if self.offsets[:, 0].any() else max(1, ROW_HEIGHT * len(self.offsets))


def check_aperture(aperture: object) -> None:
    if not (isinstance(aperture, Real) and 0 < float(aperture) <= 1):
        raise Error(f"An aperture is a share of the views, above 0 and up to 1, not {aperture!r}.")


def places_within(shape: Sequence[int], aperture: float) -> list[tuple[int, ...]]:
    """Those of a grid that a round aperture covers, and at least the nearest to its centre."""
    places = list(np.ndindex(*shape[:2]))
    distances = np.hypot(*offsets_in(shape, places).T)
    radius = max(distances.min(), aperture * (max(shape[:2]) - 1) / 2) + RIM
    return [place for place, distance in zip(places, distances, strict=True) if distance <= radius]


def refocus(
    views: NDArray[Any],
    disparity: float | None = None,
    *,
    aperture: float = 1,
    maps: NDArray[Any] | None = None,
) -> Picture:
    """One picture, sharp at this disparity and blurred elsewhere.

    The default is the scene's middle. `aperture` is the share of the grid that the lens covers.
    `maps` are the views' disparities, which are otherwise estimated.
    """
    views = checked_views(views)
    check_focus(disparity)
    check_aperture(aperture)
    if maps is not None and np.shape(maps) not in (views.shape[:4], views.shape[1:4]):
        raise Error(f"`maps` has shape {np.shape(maps)}. Pass one (H, W) map for each view.")
    found = parallax_of(views)
    places = places_within(views.shape, aperture)
    lens = Lens(offsets_in(views.shape, places), 1)
    chosen = [views[place] for place in places]
    if maps is None:
        chosen_maps = estimated_maps(chosen, lens.offsets)
    else:
        chosen_maps = [np.reshape(maps, views.shape[:4])[place] for place in places]
    focus = found.middle if disparity is None else disparity
    return through_lens(chosen, chosen_maps, lens, focus, found.near)


def estimated_maps(views: Sequence[Picture], offsets: NDArray[Any]) -> list[Floats]:
    """Each from the flow to the nearest other view."""
    if len(views) == 1:
        return [np.zeros(views[0].shape[:2], np.float32)]
    maps = []
    for view, offset in zip(views, offsets, strict=True):
        partner = np.argsort(np.hypot(*(offsets - offset).T), kind="stable")[1]
        step = (offsets[partner] - offset)[::-1]
        maps.append(flow.flow_along(view, views[partner], -step / (step @ step)))
    return maps


def through_lens(
    views: Sequence[Picture], maps: Sequence[Floats], lens: Lens, focus: float, near: int
) -> Picture:
    moves = focus * lens.offsets
    moved = [for_opencv(shifted(view, *move)) for view, move in zip(views, moves, strict=True)]
    layers = [
        _layers_of(near * (each - focus) * lens.spacing * lens.stretch, move)
        for each, move in zip(maps, moves, strict=True)
    ]
    present = np.any(
        [np.bincount(each.ravel().view(np.uint8), minlength=256) for each in layers], 0
    )
    numbers = np.flatnonzero(present).astype(np.uint8).view(np.int8)

    # Where no view holds a pixel, the first one's repeated edge stays.
    picture = np.atleast_3d(moved[0]).astype(np.float32)
    behind = np.zeros(picture.shape[:2], np.float32)  # how many views show a farther layer
    is_known = behind > 0
    for number in np.sort(numbers[numbers != NO_LAYER]):
        colours, counts = _sums_of_layer(moved, layers, number)
        width = int(WIDTHS[abs(number)])
        box = int(width / lens.stretch) | 1, width
        old_weight = _blurred(behind, box) * is_known
        weight = _blurred(counts, box) + old_weight
        is_known = weight > LEAST_WEIGHT
        total = _blurred(colours, box).reshape(picture.shape) + old_weight[..., None] * picture
        np.divide(total, weight[..., None], out=picture, where=is_known[..., None])
        behind += counts
    kind = views[0].dtype
    return (picture if kind.kind == "f" else np.rint(picture)).astype(kind).reshape(views[0].shape)


def _layers_of(gaps: Floats, move: NDArray[Any]) -> NDArray[np.int8]:
    """Of a moved view's pixels. They count up toward the cameras, and 0 is in focus."""
    down, right = move
    moved = shifted(np.asarray(gaps, np.float32), down, right, cv2.INTER_NEAREST)
    numbers = np.searchsorted(WIDEST_GAPS, np.abs(moved)).astype(np.int8)
    inside = Margins(*np.maximum((down, -down, right, -right), 0)).inside(*gaps.shape)
    layers = np.full(gaps.shape, NO_LAYER, np.int8)
    layers[inside] = np.where(moved < 0, -numbers, numbers)[inside]
    return layers


def _sums_of_layer(
    views: Sequence[Picture], layers: Sequence[NDArray[np.int8]], number: int
) -> tuple[Floats, Floats]:
    colours = np.zeros(views[0].shape, np.float32)
    counts = np.zeros(views[0].shape[:2], np.uint16)
    for view, layer in zip(views, layers, strict=True):
        is_inside = (layer == number).view(np.uint8)
        cv2.accumulate(view, colours, is_inside)
        counts += is_inside
    return colours, counts.astype(np.float32)


def _blurred(image: Floats, box: tuple[int, int]) -> Floats:
    return image if box == (1, 1) else np.asarray(cv2.blur(cv2.blur(image, box), box), np.float32)
