"""`lfrt eval`: PSNR and SSIM by the papers' protocol."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from lfcore import metrics, terminal
from lfcore.crops import Stored, luma_of, truth_of
from lfcore.errors import Error
from lfcore.intake import in_order
from lfcore.layouts import blend_weights, captured
from lfrt.commands import options
from lfrt.commands.run import reconstruct
from runtime.engine import Engine
from runtime.loading import load

COLUMNS = {
    "psnr": ("Y PSNR", ".2f"),
    "ssim": ("SSIM", ".4f"),
    "ssim_range_2": ("SSIM (range 2)", ".4f"),
    "blend_psnr": ("bilinear blend", ".2f"),
}


def evaluate(
    scenes: Annotated[list[Path], typer.Argument(help="Dense light fields.")],
    model: options.Model = None,
    backend: options.Backend = "auto",
    device: options.Device = None,
    precision: options.Precision = None,
    tile: options.Tile = None,
    memory_limit: options.MemoryLimit = None,
    tiling: options.Tiling = "exact",
    layout: options.Layout = None,
    grid: options.Grid = None,
    key: options.Key = None,
    orientation: options.Orientation = "auto",
    accept_tiling_error: options.Inexact = False,
    as_json: options.Json = False,
) -> None:
    """Rebuild each scene from its cameras' views, and score the new views on luma.

    A border of 22 pixels is left out. Example: lfrt eval scenes/* --json
    """
    stored = [options.open_input(path, layout, grid, key) for path in scenes]
    with load(
        model,
        backend=backend,
        device=device,
        precision=precision,
        tile=tile,
        memory_limit=memory_limit,
        accept_tiling_error=accept_tiling_error,
    ) as engine:
        rows = [
            score(engine, scene, tiling, orientation) for scene in terminal.track(stored, "Scoring")
        ]
    mean = {name: float(np.mean([row[name] for row in rows])) for name in COLUMNS}
    if as_json:
        options.print_json(
            {**options.describe(engine), "tiling": tiling, "scenes": rows, "mean": mean}
        )
        return
    terminal.out.print(str(engine))
    terminal.print_table(
        ("scene", *(title for title, _ in COLUMNS.values())),
        [
            (row["scene"], *(format(row[name], form) for name, (_, form) in COLUMNS.items()))
            for row in [*rows, {"scene": "mean", **mean}]
        ],
    )


def score(engine: Engine, stored: Stored, tiling: str, orientation: str) -> dict[str, Any]:
    geometry = engine.manifest.geometry
    if geometry.scale > 1 or geometry.views_in == geometry.views_out:
        raise Error("`lfrt eval` scores only models that add views at one size. Use `lfrt verify`.")
    truth = luma_of(in_order(truth_of(stored, geometry.views_out), stored.path, orientation))
    least = 2 * metrics.BORDER + metrics.SSIM_WINDOW
    if min(truth.shape[2:]) < least:
        raise Error(
            f"{stored.path} has {truth.shape[3]}x{truth.shape[2]} views, and scoring leaves out a "
            f"border of {metrics.BORDER}. Use views of at least {least} pixels a side."
        )
    cameras = captured(truth, geometry.views_in)
    pairs = metrics.scored_views(reconstruct(engine, cameras, tiling), truth, geometry.views_in)
    similarity = np.mean([metrics.ssim(*pair, data_ranges=(1, 2)) for pair in pairs], 0)
    return {
        "scene": stored.path.resolve().name,
        "psnr": float(np.mean([metrics.psnr(*pair) for pair in pairs])),
        "ssim": float(similarity[0]),
        "ssim_range_2": float(similarity[1]),
        "blend_psnr": metrics.mean_psnr(
            blend(cameras, geometry.views_out), truth, geometry.views_in
        ),
    }


def blend(cameras: NDArray[Any], side: int) -> NDArray[Any]:
    flat = cameras.reshape(len(cameras) ** 2, -1)
    return np.reshape(blend_weights(len(cameras), side) @ flat, (side, side, *cameras.shape[2:]))
