"""The forms that are made to be looked at. Each chooses its views, and makes a picture of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.aliases import Floats
from lfrt.core.display import loops, refocusing
from lfrt.core.display.quilts import PORTRAIT, QuiltLayout
from lfrt.core.display.views import Picture, Size, held_still, offsets_in
from lfrt.core.encoding import Encoding
from lfrt.core.grid import GridShape
from lfrt.core.io import images, writing
from lfrt.core.io.animation import write_animation
from lfrt.core.margins import Margins
from lfrt.core.orientation import Position
from lfrt.outputs.staging import Staging
from lfrt.settings import DisplayOptions

FOCUS = "focus", "focus_at"
SPARE = 1.2  # of a quilt's tile, since the views lose a margin
LENS_GRID = (5, 5)  # the views of a refocused picture, if they may stand anywhere
LENS_ROW = (1, 9)


class Shown(NamedTuple):
    """A display's views of one frame."""

    views: list[Picture]
    maps: list[Floats]  # or none
    offsets: NDArray[Any]  # (views, 2): down and to the right of the centre, in column steps
    margins: Margins
    encoding: Encoding

    def held_still(self, staging: Staging) -> list[Picture]:
        return held_still(self.views, self.offsets, staging.focus, self.margins)


@dataclass(frozen=True)
class Display:
    wishes: DisplayOptions
    shape: GridShape  # of the result's grid
    takes_any_place: bool
    size: Size  # of a view, unless the display shrinks it
    selected: Sequence[Position]  # in the grid's order

    options: ClassVar[tuple[str, ...]]  # the `wishes` that it heeds
    selections: ClassVar[range] = range(0)  # how many views --select may name
    shows_maps: ClassVar[bool] = False  # and so cannot do without a model's own
    shows_depth: ClassVar[bool] = True  # and so is wrong if near and far are swapped
    strays: ClassVar[float] = 1  # percent, at each end of the range

    @property
    def centre(self) -> Position:
        rows, columns = self.shape
        return (rows - 1) // 2, (columns - 1) / 2 if self.takes_any_place else (columns - 1) // 2

    @property
    def ends(self) -> list[Position]:
        return [(self.centre[0], column) for column in (0, self.shape[1] - 1)]

    @property
    def shrink(self) -> float:
        """The factor that brings a view down to what is shown of it."""
        return 1

    def positions(self) -> list[Position]:
        raise NotImplementedError

    def picture(self, shown: Shown, staging: Staging) -> Picture:
        raise NotImplementedError

    def write(self, path: Path, shown: Shown, staging: Staging) -> None:
        images.write_picture(path, self.picture(shown, staging), shown.encoding)

    def ending(self, kind: str) -> str:
        """Of a file's name."""
        return f"_{kind}"


class Loop(Display):
    options = FOCUS
    selections = range(1, 2**16)
    shows_depth = False
    longest_side = 1920

    @property
    def shrink(self) -> float:
        return self.longest_side / max(self.size)

    def positions(self) -> list[Position]:
        return loops.circuit(self.shape, self.takes_any_place)

    def write(self, path: Path, shown: Shown, staging: Staging) -> None:
        write_animation(path, shown.held_still(staging), shown.encoding)

    def ending(self, kind: str) -> str:
        return ""


class Gif(Loop):
    longest_side = 960  # it takes about a byte for each pixel of each frame


class Quilt(Display):
    options = *FOCUS, "near", "quilt", "aspect"

    @cached_property
    def layout(self) -> QuiltLayout:
        tiles = self.wishes.tiles()
        count = math.prod(tiles or PORTRAIT) if self.takes_any_place else self.shape[1]
        return QuiltLayout.of(count, self.size, tiles, self.wishes.aspect)

    @property
    def shrink(self) -> float:
        return SPARE * self.layout.shrink_for(self.size)

    def positions(self) -> list[Position]:
        """A display moves only sideways."""
        columns = np.linspace(0, self.shape[1] - 1, self.layout.columns * self.layout.rows)
        return [(self.centre[0], column) for column in columns.tolist()]

    def picture(self, shown: Shown, staging: Staging) -> Picture:
        return self.layout.assembled(shown.held_still(staging), staging.near)

    def ending(self, kind: str) -> str:
        return self.layout.ending


class SideBySide(Display):
    options = *FOCUS, "near"
    selections = range(2, 3)

    def positions(self) -> list[Position]:
        return self.ends

    def picture(self, shown: Shown, staging: Staging) -> Picture:
        """The left eye's view is on the left: the one in which near things lie further right."""
        order = np.argsort(staging.near * shown.offsets[:, 1], kind="stable")
        eyes = shown.held_still(staging)
        return np.hstack([eyes[index] for index in order])


class Refocused(Display):
    options = *FOCUS, "near", "aperture"
    shows_depth = False

    @cached_property
    def _lens(self) -> tuple[list[Position], float]:
        """Its places, and the steps between two neighbours."""
        aperture = self.wishes.aperture or 1
        if not self.takes_any_place:
            return [(u, v) for u, v in refocusing.places_within(self.shape, aperture)], 1
        grid = LENS_GRID if self.shape[0] > 1 else LENS_ROW
        middle = (np.array(self.shape) - 1) / 2
        spacing = aperture * 2 * middle / np.maximum(np.subtract(grid, 1), 1)
        places = middle + spacing * offsets_in(grid, refocusing.places_within(grid, 1))
        return [(u, v) for u, v in places.round(6).tolist()], float(spacing[1])

    def positions(self) -> list[Position]:
        return self._lens[0]

    def picture(self, shown: Shown, staging: Staging) -> Picture:
        maps = shown.maps or refocusing.estimated_maps(shown.views, shown.offsets)
        lens = refocusing.Lens(shown.offsets, self._lens[1])
        return refocusing.through_lens(shown.views, maps, lens, staging.focus, staging.near)


class Depth(Display):
    options = ("near",)
    selections = range(1, 2)
    shows_maps = True
    strays = 0.0

    def positions(self) -> list[Position]:
        return [self.centre]

    def _shades(self, shown: Shown, staging: Staging) -> Floats:
        """From 0 at the far end of the range, to 1 at the near end."""
        near, far = staging.ends()
        return np.asarray(((shown.maps[0] - far) / (near - far or 1)).clip(0, 1), np.float32)

    def picture(self, shown: Shown, staging: Staging) -> Picture:
        return shown.encoding.from_unit(self._shades(shown, staging), shown.views[0].dtype)

    def write(self, path: Path, shown: Shown, staging: Staging) -> None:
        if writing.holds_floats(path):
            writing.write_map(path, shown.maps[0])
        else:
            images.write_image(path, self._shades(shown, staging))


class ColourAndDepth(Depth):
    """RGB-D, as displays take it: the picture on the left, and its depth on the right."""

    strays = 0.1

    def picture(self, shown: Shown, staging: Staging) -> Picture:
        view = np.atleast_3d(shown.views[0])
        depth = np.broadcast_to(super().picture(shown, staging)[..., None], view.shape)
        inside = shown.margins.inside(*view.shape[:2])
        return np.hstack([view[inside], depth[inside]])

    write = Display.write


DISPLAYS: dict[str, type[Display]] = {
    "video": Loop,
    "webp": Loop,
    "gif": Gif,
    "quilt": Quilt,
    "sbs": SideBySide,
    "refocus": Refocused,
    "depth": Depth,
    "rgbd": ColourAndDepth,
}
