"""`Presenter`: the views that a form needs of one scene or take, and the files made from them."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.capture import Capture
from lfrt.core import terminal
from lfrt.core.display.views import Picture, Size, offsets_in, with_even_sides
from lfrt.core.grid import GridShape
from lfrt.core.io import writing
from lfrt.core.io.atomic import staged
from lfrt.core.io.takes import Take
from lfrt.core.io.video import video_writer
from lfrt.core.margins import Margins
from lfrt.core.orientation import Position
from lfrt.model import Description
from lfrt.outputs.displays import Display, Shown
from lfrt.outputs.form import Form
from lfrt.outputs.staging import Staging, Survey
from lfrt.reconstruction import Asked, Result, views_of
from lfrt.runtime.engine import Engine
from lfrt.scenes import Scene


@dataclass(frozen=True)
class Presenter:
    form: Form
    description: Description
    capture: Capture
    cameras: GridShape
    stored: Size  # of a camera, before any shrinking
    is_take: bool = False
    tiling: str = "exact"

    @classmethod
    def of(cls, form: Form, scene: Scene, tiling: str = "exact") -> "Presenter":
        form.check_for(scene.description)
        cameras = scene.cameras.shape[0], scene.cameras.shape[1]
        return cls(form, scene.description, scene.capture, cameras, scene.size, tiling=tiling)

    @cached_property
    def display(self) -> Display | None:
        return self.form.display(self.description, self.stored, self.is_take, self.capture.order)

    def name(self, stem: str) -> str:
        return self.form.name(stem, self.display, self.is_take)

    @cached_property
    def _shown(self) -> list[Position]:
        assert self.display
        return list(self.display.selected) or self.display.positions()

    @cached_property
    def _surveyed(self) -> list[Position]:
        assert self.display
        first, last = self.display.ends
        return [first, self.display.centre, last]

    @cached_property
    def _made(self) -> list[Position]:
        return list(dict.fromkeys([*self._surveyed, *self._shown]))

    def views(
        self,
        engine: Engine,
        cameras: NDArray[Any],
        capture: Capture,
        images: Mapping[str, Any] | None = None,
    ) -> Result:
        """`capture` is this frame's own."""
        form = self.form
        wanted = list(form.select) if form.select else None
        if self.display:
            shape = self.display.shape
            wanted = [capture.order.stored_position(position, shape) for position in self._made]
        with_maps = bool(self.display) and self.description.makes_disparity
        asked = Asked(
            wanted, form.spread, self.tiling, images, with_maps and self.tiling == "exact"
        )
        return views_of(engine, cameras, capture, asked)

    def _picked(self, made: NDArray[Any] | None, positions: Sequence[Position]) -> list[Picture]:
        return [] if made is None else [made[0, self._made.index(each)] for each in positions]

    def survey(self, result: Result) -> Survey:
        """It copies what it needs, so that the other views can be freed."""
        assert self.display
        first, middle, last = map(np.array, self._picked(result.views, self._surveyed))
        mapped = [self._surveyed[1], *(self._shown if self.display.shows_maps else [])]
        maps = list(map(np.array, self._picked(result.maps, mapped)))
        left, centre, right = (column for _, column in self._surveyed)
        return Survey(first, middle, last, (left, centre, right), maps)

    def staging(self, surveys: Sequence[Survey], source: object, notes: list[str]) -> Staging:
        """It prints the scene's range, and adds to the `notes` if near and far were guessed."""
        display = self.display
        assert display
        shrink = self.capture.shrink / self.form.spread.shrink(self.stored)
        staging = Staging.of(surveys, self.form.wishes, shrink, display.strays)
        near, far = (end / shrink for end in staging.ends())
        line = (
            f"Disparity in {source} runs from {near:z.2f} (near) to {far:z.2f} (far) pixels a view."
        )
        if display.shows_maps:
            line += " In a picture, white and black stand for those two, and for anything beyond."
        else:
            line += f" The focus is at {staging.focus / shrink:z.2f}."
        terminal.aside.print(line)
        notes += staging.guess(source) if display.shows_depth else []
        return staging

    def _shown_of(self, result: Result, staging: Staging) -> Shown:
        assert self.display
        shape = self.display.shape
        span = self.form.spread.span
        # In baselines between two views. A grid's rows need not be as close as its columns.
        down, across = np.maximum(np.subtract(self.cameras, 1), 1) / np.maximum(
            np.subtract(shape, 1), 1
        )
        offsets = offsets_in(shape, self._shown) * (down / across, 1)
        margins = self.capture.rig.margins if self.capture.rig else Margins()
        # No camera saw the edge of a view that stands outside them.
        beyond = (shape[1] - 1) / 2 * max(0, 1 - 1 / span)
        unseen = beyond * max(abs(end - staging.focus) for end in staging.ends())
        return Shown(
            self._picked(result.views, self._shown),
            self._picked(result.maps, self._shown),
            offsets,
            margins.scaled(self.description.scale).widened(0, unseen),
            self.capture.encoding,
        )

    def write_scene(self, path: Path, result: Result, source: object, notes: list[str]) -> None:
        if self.display is None:
            self._write_views(path, result.views)
            return
        staging = self.staging([self.survey(result)], source, notes)
        with staged(path) as scratch:
            self.display.write(scratch, self._shown_of(result, staging), staging)

    def _write_views(self, path: Path, views: NDArray[Any]) -> None:
        """Selected views are one row."""
        form = self.form
        encoding = self.capture.encoding
        if self.description.makes_map:
            writing.write_maps(path, views)
        elif form.kind == "views":
            writing.write_folder(path, self._named(views), encoding, form.image_format)
        else:
            writing.write_views(
                path, views, encoding, "mosaic" if form.kind == "mosaic" else "macpi"
            )

    def _named(self, views: NDArray[Any]) -> dict[Position, Picture]:
        places = self.form.select or [(u, v) for u, v in np.ndindex(views.shape[:2])]
        return dict(zip(places, (view for row in views for view in row), strict=True))

    def write_take(
        self,
        path: Path,
        take: Take,
        moments: Sequence[int],
        results: Iterable[Result],
        staging: Staging | None,
    ) -> None:
        if not (self.display or self.form.is_one_video(path)):
            path.mkdir()
        sound = take.sound(moments[0], moments[-1])
        encoding = self.capture.encoding
        with ExitStack() as open_videos:
            writers: dict[Path, Any] = {}
            for moment, result in zip(moments, results, strict=True):
                if not self.display and self.form.kind != "video":
                    name = self.form.name(f"frame_{moment:06}", None, is_take=False)
                    self._write_views(path / name, result.views)
                    continue
                for file, picture in self._pictures(path, result, staging).items():
                    if file not in writers:
                        writer = video_writer(file, take.rate, sound, take.colour)
                        writers[file] = open_videos.enter_context(writer)
                    pixels = encoding.filling(picture, np.dtype(take.colour.pixel_type))
                    writers[file](pixels, take.seconds[moment] - take.seconds[moments[0]])

    def _pictures(self, path: Path, result: Result, staging: Staging | None) -> dict[Path, Picture]:
        """By the video that each belongs to."""
        if self.display and staging:
            picture = self.display.picture(self._shown_of(result, staging), staging)
            return {path: with_even_sides(picture)}
        named = self._named(result.views)
        if self.form.is_one_video(path):
            return dict(zip([path], named.values(), strict=True))
        return {path / f"{writing.view_name(*place)}.mp4": view for place, view in named.items()}
