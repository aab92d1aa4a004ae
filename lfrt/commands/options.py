"""Options that several commands share."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from export.build_engine import require_exporter
from lfcore import terminal
from lfcore.crops import Stored
from lfcore.errors import Error
from lfcore.files import ImageLayout, open_views
from lfcore.orientation import ORIENTATIONS
from lfcore.units import parse_pair
from runtime.bundle import DEFAULT_MODEL, Bundle
from runtime.engine import Engine
from runtime.selection import Position

if TYPE_CHECKING:
    from export.sources import Source

NUMBER = r"\d+(?:\.\d+)?"

Model = Annotated[
    str | None, typer.Option(help=f"A bundle or a shipped name. Default: {DEFAULT_MODEL}.")
]
Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        help=f"A bundle or a shipped name; several are a chain. Default: {DEFAULT_MODEL}.",
    ),
]
Backend = Annotated[str, typer.Option(help="auto, tensorrt, torch, openvino or onnxruntime.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: the fastest.")]
Precision = Annotated[
    str | None,
    typer.Option(help="fp32, fp16, bf16 or int8. Default: the fastest that passed its gate."),
]
Tile = Annotated[
    int | None, typer.Option(help="Side of a tile's interior. It never changes the picture.")
]
MemoryLimit = Annotated[
    str | None, typer.Option(help="As in 2GB. It covers all but the input and the result.")
]
Tiling = Annotated[
    Literal["exact", "paper"],
    typer.Option(help="paper: the published 128-pixel tiles at stride 64."),
]
Layout = Annotated[ImageLayout | None, typer.Option(help="Of an input that is a single image.")]
Grid = Annotated[str | None, typer.Option(help="Views of the input, as ROWSxCOLUMNS.")]
Key = Annotated[str | None, typer.Option(help="Which array of a .mat or .h5 file.")]
Orientation = Annotated[str, typer.Option(help=f"auto, {', '.join(ORIENTATIONS)}.")]
Inexact = Annotated[
    bool, typer.Option("--accept-tiling-error", help="Tile a network that cannot be tiled exactly.")
]
Select = Annotated[list[str] | None, typer.Option(help="Only these views, as in --select 3,0 3,6.")]
Force = Annotated[
    bool, typer.Option("--force", help="Write the views even if the cameras do not match.")
]
ImageFormat = Annotated[str, typer.Option(help="Of the images written: png, tif, bmp or jpg.")]
Baseline = Annotated[
    str | None,
    typer.Option(
        "--source",
        help="The PyTorch module, as `lfrt build` names it. lfrt finds its own networks.",
    ),
]
Json = terminal.Json


def is_position(text: str) -> bool:
    return bool(re.fullmatch(rf"\(?{NUMBER}, *{NUMBER}\)?", text.strip()))


def positions(texts: list[str]) -> list[Position]:
    if wrong := [text for text in texts if not is_position(text)]:
        raise Error(f"--select {wrong[0]} is not a view. Write ROW,COLUMN, as in --select 3,0 3,6.")
    return [(float(u), float(v)) for u, v in (re.findall(NUMBER, text) for text in texts)]


def open_input(path: Path, layout: str | None, grid: str | None, key: str | None) -> Stored:
    return open_views(path, layout, parse_pair(grid, "--grid", "7x7") if grid else None, key)


def describe(engine: Engine) -> dict[str, Any]:
    """What really ran."""
    return {
        "model": engine.manifest.name,
        "random_weights": engine.manifest.random_weights,
        "backend": engine.backend,
        "device": engine.device,
        "precision": engine.precision,
    }


def source_of(
    bundle: Bundle, model: str, weights: Path | None = None, trusted: bool = False
) -> "Source":
    """The named module, taken to have the bundle's layout, views and scale."""
    require_exporter()
    from export.sources import Spec, open_source

    geometry, untrained = bundle.manifest.geometry, bundle.manifest.random_weights
    views = geometry.views_in, geometry.views_out
    search = bundle.manifest.search
    source = open_source(
        Spec(model, weights, geometry.layout, views, geometry.scale, untrained, trusted, search)
    )
    return replace(source, geometry=replace(source.geometry, multiple=geometry.multiple))
