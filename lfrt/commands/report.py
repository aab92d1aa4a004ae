"""`lfrt report`: one page that shows what a model makes of a scene."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer
from numpy.typing import NDArray

from lfrt.commands import options
from lfrt.core import terminal
from lfrt.core.crops import truth_of
from lfrt.core.display.views import Size
from lfrt.core.grid import holds_shape
from lfrt.core.io.atomic import refuse_existing, staged
from lfrt.core.ordering import AUTO, in_order
from lfrt.evaluation.contenders import own_source, source_of, usual_engines
from lfrt.model import Description
from lfrt.reconstruction import Result, check_match, warn_of
from lfrt.report.findings import examine
from lfrt.report.page import render
from lfrt.runtime.bundle.folder import open_bundle
from lfrt.scenes import ModelChoice, Scene, scene_of
from lfrt.settings import EngineOptions, InputOptions

LONGEST_SIDE = 1024  # of the views from a rig, since the page shows them no larger


def report(
    scene: Annotated[Path, typer.Argument(help="A dense light field, or the cameras' views.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new file.")] = Path(
        "report.html"
    ),
    model: options.Model = None,
    running: EngineOptions = EngineOptions(),
    reading: InputOptions = InputOptions(),
    source: options.Baseline = None,
    weights: options.Weights = None,
    compare: Annotated[
        bool, typer.Option(help="Run PyTorch and every other back end and precision too.")
    ] = True,
    trust_checkpoint: options.Trust = False,
) -> None:
    """Write one HTML page that works offline: the views, refocus, errors, slices and speed.

    Example: lfrt report scene/ -o report.html
    """
    refuse_existing(output)
    stored = reading.open(scene)
    choice = ModelChoice((model,) if model else ())
    grid = choice.description(stored.grid).grid
    if holds_shape(stored.grid, grid.scene):
        views = in_order(truth_of(stored, grid.scene), stored, running.bits, reading.orientation)
    else:
        found = scene_of(
            stored, choice, scene, running.bits, AUTO, reading.orientation, _shrink_for
        )
        stored = found.stored
        views = _corrected_cameras(found)
    bundle = open_bundle(*choice.for_grid(stored.grid))
    named = source or (own_source(bundle) if compare else None)
    module = source_of(bundle, named, weights, trust_checkpoint) if named else None
    # A comparison compiles every back end anyway, so the one that is shown may be the fastest.
    pixels = math.prod(views.shape[2:4])
    with (
        staged(output) as scratch,
        running.load(choice.for_grid(stored.grid), many_frames=compare, pixels=pixels) as engine,
        terminal.steps() as announce,
    ):
        others = usual_engines(bundle, engine.device) if compare else []
        name = scene.resolve().name
        findings = examine(engine, views, name, others, module, announce)
        warn_of(check_match(scene, engine, Result(views, engine.stats.unmatched), force=True))
        announce("Compressing the pictures")
        scratch.write_text(render(findings), "utf-8")
    terminal.out.print(f"Wrote {output}. Open it in a browser.")


def _shrink_for(description: Description, size: Size) -> float:
    return min(1, LONGEST_SIDE / (max(size) * description.scale))


def _corrected_cameras(scene: Scene) -> NDArray[Any]:
    """Of more cameras than the model takes, the outer ones. PyTorch's module knows no others."""
    capture = scene.capture
    cameras = scene.cameras
    if capture.rig:
        cameras = capture.rig.apply(cameras, bits=capture.encoding.bits)
    cameras = capture.encoding.normalised(capture.order.arranged(cameras))
    if not scene.description.spans(scene.stored.grid):
        return cameras
    rows, columns = (max(1, side - 1) for side in scene.stored.grid)
    return cameras[::rows, ::columns]
