"""The forms that a batch writes, for one light field and for a take of many."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.display import QUILT_GRID, quilt, quilt_grid
from lfrt.core.encoding import Encoding
from lfrt.core.errors import Error
from lfrt.core.grid import GridShape
from lfrt.core.io import images, writing
from lfrt.core.io.animation import write_animation
from lfrt.core.io.sound import Sound
from lfrt.core.io.video import video_writer
from lfrt.core.orientation import Position
from lfrt.model import Description

Kind = Literal["views", "npy", "mat", "h5", "mosaic", "macpi", "eslf", "video", "quilt"]


class Convergence(NamedTuple):
    """How a take's or a scene's views are turned toward a display."""

    shift: float  # of the plane of focus, in pixels from the first camera to the last
    near: int  # the sign of the disparity toward the cameras


@dataclass(frozen=True)
class Form:
    kind: Kind = "views"
    image_format: str = "png"
    select: tuple[Position, ...] | None = None

    def __post_init__(self) -> None:
        writing.check_output(Path("folder"), None, self.image_format)
        if self.select and self.kind == "quilt":
            raise Error("A quilt chooses its own views. Leave --select out.")
        if self.image_format != "png" and self.kind in ("npy", "mat", "h5", "video"):
            raise Error(f"--to {self.kind} writes no images. Leave --image-format out.")

    def positions(self, description: Description, result: GridShape) -> list[Position] | None:
        """A display moves only sideways, so a quilt is the central row, as finely as possible."""
        if self.kind != "quilt":
            return list(self.select) if self.select else None
        rows, columns = result
        count = QUILT_GRID[0] * QUILT_GRID[1] if description.takes_positions else columns
        return [((rows - 1) // 2, column) for column in np.linspace(0, columns - 1, count).tolist()]

    def name(self, stem: str, first: NDArray[Any], is_take: bool) -> str:
        if self.kind == "quilt":
            (rows, columns) = quilt_grid(first.shape[1])
            (height, width) = first.shape[2:4]
            ending = "mp4" if is_take else self.image_format
            return f"{stem}_qs{columns}x{rows}a{round(width / height, 3)}.{ending}"
        if self.kind == "views":
            return stem
        if is_take:
            return f"{stem}_{self.kind}"
        if self.kind in ("mosaic", "macpi", "eslf"):
            return f"{stem}_{self.kind}.{self.image_format}"
        return f"{stem}.{'mp4' if self.kind == 'video' else self.kind}"

    def _named(self, views: NDArray[Any]) -> dict[Position, NDArray[Any]]:
        places = self.select or [(u, v) for u, v in np.ndindex(views.shape[:2])]
        return dict(zip(places, (view for row in views for view in row), strict=True))

    def write_scene(
        self, path: Path, views: NDArray[Any], encoding: Encoding, toward: Convergence
    ) -> None:
        """Selected views are one row."""
        if self.kind == "views":
            writing.write_folder(path, self._named(views), encoding, self.image_format)
        elif self.kind == "quilt":
            images.write_picture(path, _quilt(views, toward), encoding)
        elif self.kind == "video":
            write_animation(
                path,
                views,
                encoding,
                0 if self.select else toward.shift / max(1, views.shape[1] - 1),
            )
        else:
            writing.write_views(
                path, views, encoding, "mosaic" if self.kind == "mosaic" else "macpi"
            )

    def write_take(
        self,
        path: Path,
        frames: Iterable[tuple[int, float, NDArray[Any]]],
        rate: Fraction,
        sound: Sound | None,
        encoding: Encoding,
        toward: Convergence,
    ) -> None:
        """Each frame comes with its number and its time in seconds."""
        if self.kind != "quilt":
            path.mkdir()
        with ExitStack() as open_videos:
            writers: dict[Path, Any] = {}
            for number, second, views in frames:
                if self.kind not in ("quilt", "video"):
                    self.write_scene(
                        path / self.name(f"frame_{number:06}", views, False),
                        views,
                        encoding,
                        toward,
                    )
                    continue
                for file, picture in self._pictures(path, views, toward).items():
                    if file not in writers:
                        writers[file] = open_videos.enter_context(video_writer(file, rate, sound))
                    writers[file](encoding.as_srgb_bytes(picture), second)

    def _pictures(
        self, path: Path, views: NDArray[Any], toward: Convergence
    ) -> dict[Path, NDArray[Any]]:
        if self.kind == "quilt":
            return {path: _quilt(views, toward)}
        return {path / f"{writing.view_name(*p)}.mp4": v for p, v in self._named(views).items()}


def _quilt(row: NDArray[Any], toward: Convergence) -> NDArray[Any]:
    return quilt(row, toward.shift / max(1, row.shape[1] - 1), toward.near)
