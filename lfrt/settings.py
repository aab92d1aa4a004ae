"""How a command runs a model and reads its input. Each field is also a command-line option."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import typer

from lfrt.core.crops import Stored
from lfrt.core.intake import check_orientation
from lfrt.core.io.files import ImageLayout, open_views
from lfrt.core.orientation import ORIENTATIONS
from lfrt.core.units import parse_pair
from lfrt.runtime.engine import Engine
from lfrt.runtime.loading import Model, load

Backend = Annotated[str, typer.Option(help="auto, tensorrt, torch, openvino or onnxruntime.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: the fastest.")]
Precision = Annotated[
    str | None,
    typer.Option(help="fp32, fp16, bf16 or int8. Default: the fastest that passed its gate."),
]
Grid = Annotated[str | None, typer.Option(help="Views of the input, as ROWSxCOLUMNS.")]
Key = Annotated[str | None, typer.Option(help="Which array of a .mat or .h5 file.")]


@dataclass(frozen=True)
class Running:
    backend: Backend = "auto"
    device: Device = None
    precision: Precision = None
    tile: Annotated[
        int | None, typer.Option(help="Side of a tile's interior. It never changes the picture.")
    ] = None
    memory_limit: Annotated[
        str | None, typer.Option(help="As in 2GB. It covers all but the input and the result.")
    ] = None
    accept_tiling_error: Annotated[
        bool,
        typer.Option("--accept-tiling-error", help="Tile a network that cannot be tiled exactly."),
    ] = False

    def load(self, model: Model | Sequence[Model]) -> Engine:
        return load(model, **asdict(self))


@dataclass(frozen=True)
class Reading:
    layout: Annotated[
        ImageLayout | None, typer.Option(help="Of an input that is a single image.")
    ] = None
    grid: Grid = None
    key: Key = None
    orientation: Annotated[str, typer.Option(help=f"auto, {', '.join(ORIENTATIONS)}.")] = "auto"

    def __post_init__(self) -> None:
        check_orientation(self.orientation)
        self._grid()

    def _grid(self) -> tuple[int, int] | None:
        return parse_pair(self.grid, "--grid", "7x7") if self.grid else None

    def open(self, path: Path) -> Stored:
        return open_views(path, self.layout, self._grid(), self.key)
