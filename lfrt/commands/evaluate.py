"""`lfrt eval`: PSNR and SSIM by the papers' protocols."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from lfrt.commands import options
from lfrt.core import terminal
from lfrt.core.crops import truth_of
from lfrt.core.io.files import scenes_in
from lfrt.core.ordering import in_order
from lfrt.core.units import parse_bytes
from lfrt.evaluation.diagonal_figure import check_figure, draw_diagonals
from lfrt.evaluation.scoring import Trial
from lfrt.reconstruction import Asked, reconstruct
from lfrt.runtime.bundle.folder import open_bundle
from lfrt.runtime.choosing import choose_engine
from lfrt.runtime.engine import Engine
from lfrt.scenes import ModelChoice
from lfrt.settings import EngineOptions, InputOptions

COLUMNS = {
    "psnr": ("Y PSNR", ".2f"),
    "ssim": ("SSIM", ".4f"),
    "ssim_range_2": ("SSIM (range 2)", ".4f"),
    "blend_psnr": ("bilinear blend", ".2f"),
    "bicubic_psnr": ("bicubic", ".2f"),
}


def evaluate(
    scenes: Annotated[list[Path], typer.Argument(help="Dense light fields, or folders of them.")],
    model: options.Models = None,
    running: EngineOptions = EngineOptions(),
    reading: InputOptions = InputOptions(),
    tiling: options.Tiling = "exact",
    figure: Annotated[
        Path | None, typer.Option(help="Draw PSNR along the diagonal views: .png, .svg or .pdf.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Rebuild each scene from its cameras' views, or from itself shrunk, and score it on luma.

    Example: lfrt eval scenes/* --model lfttsr-small --figure diagonals.png
    """
    if figure:
        check_figure(figure)
    stored = [reading.open(path) for given in scenes for path in _scenes_named(given)]
    with ExitStack() as engines:
        models = ModelChoice(tuple(model or ())).for_grid(stored[0].grid)
        pixels = len(stored) * stored[0].view_pixels()
        engine = engines.enter_context(running.load(models, pixels=pixels))
        description = engine.manifest.description
        unrefined = None
        if model and len(model) == 1 and description.preview:
            unrefined = engines.enter_context(_unrefined(model[0], engine, running))
        rows = []
        for scene in terminal.track(stored, "Scoring"):
            fitted = description.on(scene.grid)
            views = in_order(
                truth_of(scene, fitted.grid.scene), scene, running.bits, reading.orientation
            )
            scores = _scores(Trial.of(views, fitted, scene.path), engine, unrefined, tiling)
            rows.append({"scene": scene.path.resolve().name, **scores})
    mean = {name: float(np.mean([r[name] for r in rows])) for name in COLUMNS if name in rows[0]}
    if figure:
        draw_diagonals(figure, [(row["scene"], row["diagonal"]) for row in rows])
    if as_json:
        terminal.print_json(
            {**options.describe(engine), "tiling": tiling, "scenes": rows, "mean": mean}
        )
        return
    terminal.out.print(str(engine))
    terminal.print_table(
        ("scene", *(COLUMNS[name][0] for name in mean)),
        [
            (row["scene"], *(format(row[name], COLUMNS[name][1]) for name in mean))
            for row in [*rows, {"scene": "mean", **mean}]
        ],
    )
    if description.scale > 1:
        _print_diagonal([row["diagonal"] for row in rows])


def _scenes_named(path: Path) -> list[Path]:
    """A scene's own folder may also hold its depth maps, which are not scenes."""
    found = scenes_in(path)
    return [path] if path in found else found


def _unrefined(model: str, like: Engine, running: EngineOptions) -> Engine:
    bundle = open_bundle(model)
    limit = running.memory_limit and parse_bytes(running.memory_limit)
    shortened = replace(bundle, manifest=bundle.manifest.unrefined())
    place = like.backend, like.device, like.precision
    return choose_engine(shortened, *place, tile=running.tile, memory_limit=limit, checked=False)


def _scores(trial: Trial, engine: Engine, unrefined: Engine | None, tiling: str) -> dict[str, Any]:
    plain = "bicubic" if trial.description.scale > 1 else "blend"
    baseline = trial.baseline()
    result = reconstruct(engine, trial.given, Asked(tiling=tiling, images=trial.images)).views
    curves = {plain: baseline}
    if unrefined:
        curves["TTSR alone"] = reconstruct(unrefined, trial.given, Asked(tiling=tiling)).views
    curves["whole pipeline" if unrefined else "lfrt"] = result
    similarity = trial.ssim(result)
    return {
        "psnr": trial.psnr(result),
        "ssim": float(similarity[0]),
        "ssim_range_2": float(similarity[1]),
        f"{plain}_psnr": trial.psnr(baseline),
        "diagonal": {
            n: trial.psnr_of_each(views).diagonal().tolist() for n, views in curves.items()
        },
    }


def _print_diagonal(scenes: list[dict[str, list[float]]]) -> None:
    side = min(len(curve) for scene in scenes for curve in scene.values())
    terminal.out.print()
    terminal.print_table(
        ("mean Y PSNR of view", *(f"{n},{n}" for n in range(side))),
        [
            (
                name,
                *(f"{score:.2f}" for score in np.mean([each[name][:side] for each in scenes], 0)),
            )
            for name in scenes[0]
        ],
    )
