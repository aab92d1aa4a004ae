"""How a command runs a model, and how it reads its input."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from lfrt.core.crops import Stored
from lfrt.core.intake import check_orientation
from lfrt.core.io.files import ImageLayout, open_listed, open_views
from lfrt.core.units import parse_pair
from lfrt.runtime.engine import Engine
from lfrt.runtime.loading import Model, load


@dataclass(frozen=True)
class EngineOptions:
    backend: str = "auto"
    device: str | None = None
    precision: str | None = None
    tile: int | None = None
    memory_limit: str | None = None
    accept_tiling_error: bool = False
    bits: int | None = None

    def load(self, model: Model | Sequence[Model], *, many_frames: bool = False) -> Engine:
        """Only many frames repay the torch back end's compilation."""
        return load(model, **asdict(self), compile=many_frames)


@dataclass(frozen=True)
class InputOptions:
    layout: ImageLayout | None = None
    grid: str | None = None
    key: str | None = None
    orientation: str = "auto"

    def __post_init__(self) -> None:
        check_orientation(self.orientation)
        self.sides()

    def sides(self) -> tuple[int, int] | None:
        return parse_pair(self.grid, "--grid", "7x7") if self.grid else None

    def open(self, *paths: Path) -> Stored:
        """One light field, or one image for each camera."""
        if len(paths) > 1:
            return open_listed(paths)
        return open_views(paths[0], self.layout, self.sides(), self.key)
