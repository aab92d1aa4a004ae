"""`lfrt run`: one light field in, its views out."""

import re
import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from lfcore import terminal
from lfcore.atomic import refuse_existing
from lfcore.crops import cameras_of
from lfcore.errors import Error
from lfcore.files import write_as
from lfcore.paper_tiling import run_paper_tiles
from lfrt.commands import options
from runtime.engine import Engine
from runtime.loading import load
from runtime.selection import Position
from runtime.stats import Stats

CONFIDENT_MISMATCH = 0.4


def run(
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A folder of views, an image or a .npy.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder, or a .npy file.")],
    more: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
    model: options.Model = None,
    backend: options.Backend = "auto",
    device: options.Device = None,
    precision: options.Precision = None,
    tile: options.Tile = None,
    memory_limit: options.MemoryLimit = None,
    tiling: options.Tiling = "exact",
    select: Annotated[
        list[str] | None, typer.Option(help="Only these views, as in --select 3,0 3,6.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Write the views even if the cameras do not match.")
    ] = False,
    layout: options.Layout = None,
    grid: options.Grid = None,
) -> None:
    """Make the dense grid of views from the cameras' views.

    Example: lfrt run scene/ -o out/
    """
    if more and not select:
        raise Error(f"{more[0]} is one argument too many. Name one input.")
    wanted = [_position(text) for text in [*select, *(more or [])]] if select else None
    refuse_existing(output)
    stored = options.open_input(source, layout, grid)
    with load(
        model,
        backend=backend,
        device=device,
        precision=precision,
        tile=tile,
        memory_limit=memory_limit,
    ) as engine:
        geometry = engine.manifest.geometry
        cameras = cameras_of(stored, geometry.views_in, geometry.views_out)
        if stored.grid != cameras.shape[:2]:
            which = (
                "corners"
                if geometry.views_in == 2
                else f"{geometry.views_in}x{geometry.views_in} views"
            )
            terminal.out.print(
                f"The input has {stored.grid[0]}x{stored.grid[1]} views: taking the {which} of its "
                f"central {geometry.views_out}x{geometry.views_out}."
            )
        terminal.out.print(f"Running {engine}")
        started = time.perf_counter()
        with terminal.aside.status("Reconstructing"):
            dense = reconstruct(engine, cameras, tiling, wanted)
        seconds = time.perf_counter() - started
    if tiling == "exact":
        _check_match(source, engine.stats, force)
    positions = wanted or list(np.ndindex(dense.shape[:2]))
    views = dict(
        zip(positions, dense if wanted else dense.reshape(-1, *dense.shape[2:]), strict=True)
    )
    write_as(output, dense, views)
    height, width = next(iter(views.values())).shape[:2]
    terminal.out.print(
        f"Wrote {len(views)} views of {width}x{height} to {output} ({seconds:.2f} s to make them)."
    )


def _check_match(source: Path, stats: Stats, force: bool) -> None:
    if not stats.out_of_range or stats.unmatched is None:
        return
    finding = (
        f"On {stats.unmatched:.0%} of the frame, the views of {source} match at no disparity that "
        "the model covers, which makes ghosts. Shrink the views if the parallax is large, and "
        "check that they are rectified, equally exposed and in row-major order."
    )
    if stats.unmatched > CONFIDENT_MISMATCH and not force:
        raise Error(f"{finding} --force writes them anyway.")
    terminal.aside.print(f"warning: {finding}")


def reconstruct(
    engine: Engine, cameras: NDArray[Any], tiling: str, select: list[Position] | None = None
) -> NDArray[Any]:
    network = partial(engine, select=select)
    if tiling == "paper":
        return run_paper_tiles(network, cameras, engine.manifest.geometry.scale)
    dense: NDArray[Any] = network(cameras)
    return dense


def _position(text: str) -> Position:
    match = re.fullmatch(r"\(?(\d+(?:\.\d+)?), *(\d+(?:\.\d+)?)\)?", text.strip())
    if not match:
        raise Error(f"--select {text} is not a view. Write ROW,COLUMN, as in --select 3,0 3,6.")
    return float(match[1]), float(match[2])
