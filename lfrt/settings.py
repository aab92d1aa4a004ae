"""How a command runs a model, how it reads its input, and which views it makes and shows."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from lfrt.core.crops import Stored
from lfrt.core.display.quilts import check_aspect
from lfrt.core.display.refocusing import check_aperture
from lfrt.core.display.views import check_focus, check_near
from lfrt.core.errors import Error
from lfrt.core.grid import as_shape
from lfrt.core.io import containers, images
from lfrt.core.io.files import ImageLayout, open_listed, open_views
from lfrt.core.ordering import AUTO
from lfrt.core.orientation import orientation_named
from lfrt.core.units import parse_pair
from lfrt.kernels.driver import gpu_count
from lfrt.model import Description
from lfrt.runtime.engine import Engine
from lfrt.runtime.loading import Model, load, open_bundles

LARGE_FRAME_FLOPS = 5e11  # a second or two of a library on a CPU


@dataclass(frozen=True)
class EngineOptions:
    backend: str = "auto"
    device: str | None = None
    precision: str | None = None
    tile: int | None = None
    memory_limit: str | None = None
    accept_tiling_error: bool = False
    bits: int | None = None

    def load(
        self, model: Model | Sequence[Model], *, many_frames: bool = False, pixels: int = 0
    ) -> Engine:
        """`pixels` are one view's, over all frames. `bits` is left to each input."""
        is_worth_compiling = many_frames or self._repays_cpu_kernels(model, pixels)
        return load(model, **asdict(replace(self, bits=None)), compile=is_worth_compiling)

    def _repays_cpu_kernels(self, model: Model | Sequence[Model], pixels: int) -> bool:
        """They compile in seconds. The torch back end takes minutes, which no one frame repays."""
        if not pixels or self.backend != "auto" or (self.device != "cpu" and gpu_count()):
            return False
        flops = sum(bundle.manifest.flops() for bundle in open_bundles(model))
        return pixels * flops >= LARGE_FRAME_FLOPS


@dataclass(frozen=True)
class InputOptions:
    layout: ImageLayout | None = None
    grid: str | None = None
    key: str | None = None
    orientation: str = "auto"

    def __post_init__(self) -> None:
        if self.orientation != AUTO:
            orientation_named(self.orientation)
        self.sides()

    def sides(self) -> tuple[int, int] | None:
        return parse_pair(self.grid, "--grid", "7x7") if self.grid else None

    def refuse_unused(self, *paths: Path) -> None:
        suffixes = {path.suffix.lower() for path in paths if not path.is_dir()}
        if self.layout and (len(paths) > 1 or not suffixes & set(images.SUFFIXES)):
            raise Error("--layout is for an input that is a single image. Leave it out.")
        if self.key and not suffixes & set(containers.SUFFIXES) - {".npy"}:
            raise Error("--key is for a .mat, .h5 or .npz file. Leave it out.")

    def open(self, *paths: Path) -> Stored:
        """One light field, or one image for each camera."""
        if len(paths) > 1:
            return open_listed(paths, self.sides())
        stored = open_views(paths[0], self.layout, self.sides(), self.key)
        # Panels over each other are cameras side by side.
        return stored.as_row() if self.layout == "mosaic" and stored.grid[1] == 1 else stored


@dataclass(frozen=True)
class ViewOptions:
    views: str | None = None
    span: float = 1
    max_side: int | None = None

    def __post_init__(self) -> None:
        self.sides()

    def sides(self) -> tuple[int, int] | None:
        return parse_pair(self.views, "--views", "1x7") if self.views else None

    def result(self, description: Description) -> tuple[int, int]:
        return self.sides() or description.grid.result

    def shrink(self, size: Sequence[int]) -> float:
        """The factor for cameras of this size."""
        return min(1, self.max_side / max(size)) if self.max_side else 1


@dataclass(frozen=True)
class DisplayOptions:
    """Each is None unless the user gave it."""

    focus: float | None = None
    focus_at: str | None = None
    aperture: float | None = None
    near: int | None = None
    quilt: str | None = None
    aspect: float | None = None

    def __post_init__(self) -> None:
        check_focus(self.focus)
        check_near(self.near)
        check_aspect(self.aspect)
        if self.aperture is not None:
            check_aperture(self.aperture)
        if self.pixel() and self.focus is not None:
            raise Error("--focus and --focus-at both set the focus. Give one.")
        self.tiles()

    def pixel(self) -> tuple[int, int] | None:
        """Its x and y."""
        if self.focus_at is None:
            return None
        if not (match := re.fullmatch(r"\s*(\d+)\s*,\s*(\d+)\s*", self.focus_at)):
            raise Error(f"--focus-at {self.focus_at} is not a pixel. Write X,Y, as in 640,360.")
        return int(match[1]), int(match[2])

    def tiles(self) -> tuple[int, int] | None:
        """Columns and rows."""
        return as_shape(parse_pair(self.quilt, "--quilt", "11x6")) if self.quilt else None
