"""`Form`: what the user asked to be written, checked before anything is read."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from lfrt.core.display.views import Size
from lfrt.core.errors import Error
from lfrt.core.io import video, writing
from lfrt.core.orientation import AS_STORED, ORIENTATIONS, Orientation, Position
from lfrt.model import Description
from lfrt.outputs.displays import DISPLAYS, Display
from lfrt.settings import DisplayOptions, ViewOptions

Kind = Literal[
    "views", "npy", "mat", "h5", "mosaic", "macpi", "eslf",
    "video", "gif", "webp", "quilt", "sbs", "refocus", "depth", "rgbd",
]  # fmt: skip
ARRAYS = ("npy", "mat", "h5")
LOOPS = {"video": "mp4", "gif": "gif", "webp": "webp"}  # with their files' endings


@dataclass(frozen=True)
class Form:
    kind: Kind = "views"
    image_format: str = "png"
    select: tuple[Position, ...] | None = None  # as the views are stored
    spread: ViewOptions = ViewOptions()
    wishes: DisplayOptions = DisplayOptions()

    def __post_init__(self) -> None:
        writing.check_image_format(self.image_format)
        if self.image_format != "png" and self.kind in (*ARRAYS, *LOOPS):
            raise Error(f"--to {self.kind} writes no images. Leave --image-format out.")
        display = DISPLAYS.get(self.kind)
        if display and self.select and len(self.select) not in display.selections:
            if not display.selections:
                raise Error(f"--to {self.kind} chooses its own views. Leave --select out.")
            raise Error(f"--to {self.kind} shows {display.selections[0]}. Select that many views.")
        self._refuse_unheeded(display)
        if self.kind == "video":
            video.pyav()

    def _refuse_unheeded(self, display: type[Display] | None) -> None:
        for name, value in asdict(self.wishes).items():
            if value is not None and name not in (display.options if display else ()):
                kinds = [kind for kind, each in DISPLAYS.items() if name in each.options]
                kinds = list(dict.fromkeys("loops" if kind in LOOPS else kind for kind in kinds))
                raise Error(f"--{name.replace('_', '-')} is for {', '.join(kinds)}. Leave it out.")

    def check_for_takes(self) -> None:
        video.pyav()
        if self.kind in ("gif", "webp"):
            raise Error("A loop is made of one moment. For a take, use --to video, sbs or quilt.")
        self._refuse_unheeded(self._display_type(is_take=True))

    def check_for(self, description: Description) -> None:
        if description.makes_map and self.kind in DISPLAYS:
            raise Error("The result is a map, which a picture would clip. Use --to npy, mat or h5.")
        display = DISPLAYS.get(self.kind)
        if display and display.shows_maps and not description.makes_disparity:
            raise Error(
                f"--to {self.kind} needs a model that finds disparity, as the default does."
            )

    def _display_type(self, is_take: bool) -> type[Display] | None:
        """A take's `video` is its views, each as it is."""
        return None if is_take and self.kind == "video" else DISPLAYS.get(self.kind)

    def display(
        self,
        description: Description,
        stored: Size,
        is_take: bool,
        order: Orientation = ORIENTATIONS[AS_STORED],
    ) -> Display | None:
        """For cameras of the `stored` size."""
        if (kind := self._display_type(is_take)) is None:
            return None
        shape = self.spread.result(description)
        factor = self.spread.shrink(stored) * description.scale
        size = max(1, round(stored[0] * factor)), max(1, round(stored[1] * factor))
        selected = [order.position(position, shape) for position in self.select or ()]
        return kind(self.wishes, shape, description.takes_positions, size, selected)

    def shrink(self, description: Description, stored: Size, is_take: bool) -> float:
        """The factor for the cameras: that of --max-side, or else what the display can show."""
        display = self.display(description, stored, is_take)
        needs_own_size = description.scale > 1 or description.given_inputs
        if display is None or self.spread.max_side or needs_own_size:
            return self.spread.shrink(stored)
        return min(1, display.shrink)

    def name(self, stem: str, display: Display | None, is_take: bool) -> str:
        """Of the output, in a folder that holds others."""
        if display:
            suffix = "mp4" if is_take else LOOPS.get(self.kind, self.image_format)
            return f"{stem}{display.ending(self.kind)}.{suffix}"
        if self.kind == "views":
            return stem
        if is_take:
            return f"{stem}_{self.kind}"
        if self.kind in ARRAYS:
            return f"{stem}.{self.kind}"
        return f"{stem}_{self.kind}.{self.image_format}"

    def is_one_file(self, is_take: bool) -> bool:
        return self._display_type(is_take) is not None if is_take else self.kind != "views"

    def is_one_video(self, path: Path) -> bool:
        """Whether a take's only selected view goes there, and not into a folder."""
        return self.kind == "video" and path.suffix.lower() in video.SUFFIXES
