"""Cameras that share one image: side by side, over and under, or as a strip of film."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from lfrt.core.aliases import Floats
from lfrt.core.encoding import bright_level
from lfrt.core.errors import Error
from lfrt.core.grid import GridShape

MOST_PANELS = 9
PANEL_SIDE = 128  # the longer one, at which two panels are compared
MIN_PANEL_SIDE = 24
PATCHES = 4  # along each axis of a panel
# Of a panel's height and width: how far a patch is looked for in the next one.
REACH = (0.06, 0.22)
ALIKE = 0.7  # the correlation of a typical patch
# Both are of one less a correlation.
CLEARLY_LESS = 0.5
NOISE = 0.02
ON_THE_WAY = (0.35, 0.5)  # shares of the way to the next panel. Any more would reach it.
# Of a frame's side. Frames that differ by more are not of one rig.
SIZE_SHARE = 0.02
SIZE_PIXELS = 4
WIDEST_BORDER = 0.15  # of a film's frame
BORDER_CONTRAST = 0.25  # of a usual line's

Shares = tuple[float, float]


def packing_of(image: NDArray[Any], source: object) -> GridShape | None:
    """1xN for panels side by side, Nx1 for panels over each other, and None for one picture."""
    grey = _grey(image, 1024)
    across, down = _panels_along(grey, REACH), _panels_along(grey.T, REACH[::-1])
    if across and down:
        raise Error(
            f"{source} repeats both across and down. Give its layout and its grid, as in "
            f"--layout mosaic --grid {down}x{across}."
        )
    return (down or 1, across or 1) if across or down else None


def _grey(image: NDArray[Any], longest: int) -> Floats:
    step = max(1, max(image.shape[:2]) // (2 * longest))
    grey = np.nan_to_num(np.atleast_3d(image[::step, ::step]).mean(2, np.float32))
    return np.asarray(grey / np.float32(max(bright_level(grey), 1e-20)))


def _panels_along(grey: Floats, reach: Shares) -> int | None:
    """The most that fit, since the halves of a strip of four are alike too."""
    return next((n for n in range(MOST_PANELS, 1, -1) if _has_panels(grey, n, reach)), None)


def _has_panels(grey: Floats, count: int, reach: Shares) -> bool:
    size = np.array([len(grey), grey.shape[1] / count])
    height, width = (size * min(1, PANEL_SIDE / size.max())).astype(int).tolist()
    if min(height, width) < MIN_PANEL_SIDE:
        return False
    small = cv2.resize(grey, (count * width, height), interpolation=cv2.INTER_AREA)
    detail = cv2.GaussianBlur(small, (0, 0), 0.7) - cv2.GaussianBlur(small, (0, 0), 4)
    found = [
        _best_matches(detail, panel * width, width, width, reach) for panel in range(count - 1)
    ]
    if min(map(len, found)) < PATCHES:
        return False
    period = width + np.median(np.concatenate(found)[:, 1])
    # A pattern that repeats by itself matches as well on the way to the next panel.
    by_chance = max(
        float(np.median(_best_matches(detail, 0, width, round(share * width), reach)[:, 0]))
        for share in ON_THE_WAY
    )
    least = max(ALIKE, 1 - CLEARLY_LESS * (1 - by_chance) - NOISE)
    are_alike = (
        min(float(np.median(each[:, 0])) for each in found) > least and by_chance < 1 - 3 * NOISE
    )
    return bool(are_alike and round(count * width / period) == count)


def _best_matches(detail: Floats, start: int, width: int, offset: int, reach: Shares) -> Floats:
    """For each patch of a panel that shows a place: its correlation `offset` on, and its move."""
    height = len(detail)
    rows, columns = height // (PATCHES + 1), width // (PATCHES + 1)
    down, across = round(reach[0] * height), round(reach[1] * width)
    found = []
    for row, column in np.ndindex(PATCHES, PATCHES):
        top, left = rows // 2 + row * rows, start + columns // 2 + column * columns
        patch = detail[top : top + rows, left : left + columns]
        # A level edge would match anywhere along itself.
        if (patch - patch.mean(1, keepdims=True)).std() > max(0.003, 0.4 * patch.std()):
            first = left + offset - across
            window = detail[max(0, top - down) : top + rows + down, first:][
                :, : columns + 2 * across
            ]
            _, best, _, place = cv2.minMaxLoc(
                cv2.matchTemplate(window, patch, cv2.TM_CCOEFF_NORMED)
            )
            found.append((best, place[0] - across))
    return np.array(found, np.float32).reshape(-1, 2)


def panels_of(image: NDArray[Any], packing: GridShape) -> list[NDArray[Any]]:
    """Each of one size. A film's frames lose the bare base around them."""
    count = max(packing)
    panels = np.array_split(image, count, int(packing[1] > 1))
    panels = [_without_border(panel) for panel in panels] if count > 2 else panels
    return _centres(panels)


def _without_border(panel: NDArray[Any]) -> NDArray[Any]:
    grey = _grey(panel, max(panel.shape))
    kept = []
    for axis in (1, 0):
        lines = grey.take(range(grey.shape[axis] // 6, grey.shape[axis] * 5 // 6), axis)
        levels, contrast = lines.mean(axis), lines.std(axis)
        is_bare = (contrast < BORDER_CONTRAST * np.median(contrast)) & (abs(levels - 0.55) > 0.35)
        widest = int(WIDEST_BORDER * len(levels))
        # A sliver of the next frame may lie beyond the base.
        start, end = (
            np.flatnonzero(side[:widest]).max(initial=-1) + 1 for side in (is_bare, is_bare[::-1])
        )
        kept.append(slice(start, len(levels) - end))
    return panel[kept[0], kept[1]]


def are_nearly_one_size(pictures: Sequence[NDArray[Any]]) -> bool:
    sizes = np.array([picture.shape[:2] for picture in pictures])
    return bool((np.ptp(sizes, axis=0) <= np.maximum(SIZE_PIXELS, SIZE_SHARE * sizes[0])).all())


def _centres(pictures: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    size = np.min([picture.shape[:2] for picture in pictures], 0)
    corners = ((picture.shape[:2] - size) // 2 for picture in pictures)
    return [
        picture[top : top + size[0], left : left + size[1]]
        for picture, (top, left) in zip(pictures, corners, strict=True)
    ]


def cropped_to_fit(pictures: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """If they differ by a few pixels. Otherwise they stay as they are."""
    return _centres(pictures) if are_nearly_one_size(pictures) else list(pictures)
