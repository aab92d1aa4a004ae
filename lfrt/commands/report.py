"""`lfrt report`: one page that shows what a model makes of a scene."""

from pathlib import Path
from typing import Annotated

import typer

from lfrt.commands import options
from lfrt.core import terminal
from lfrt.core.crops import cameras_of, truth_of
from lfrt.core.grid import holds_shape
from lfrt.core.io.atomic import refuse_existing, staged
from lfrt.core.ordering import in_order
from lfrt.evaluation.contenders import own_source, source_of, usual_engines
from lfrt.reconstruction import Result, check_match, warn_of
from lfrt.report.findings import examine
from lfrt.report.page import render
from lfrt.runtime.bundle.folder import open_bundle
from lfrt.settings import EngineOptions, InputOptions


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
    bundle = open_bundle(model)
    stored = reading.open(scene)
    layout_of_views = bundle.manifest.description.on(stored.grid).grid
    if holds_shape(stored.grid, layout_of_views.scene):
        views = truth_of(stored, layout_of_views.scene)
    else:
        views = cameras_of(stored, layout_of_views)
    views = in_order(views, stored, running.bits, reading.orientation)
    named = source or (own_source(bundle) if compare else None)
    module = source_of(bundle, named, weights, trust_checkpoint) if named else None
    with (
        staged(output) as scratch,
        running.load(model, pixels=stored.view_pixels()) as engine,
        terminal.steps() as announce,
    ):
        others = usual_engines(bundle, engine.device) if compare else []
        name = scene.resolve().name
        findings = examine(engine, views, name, others, module, announce)
        warn_of(check_match(scene, engine, Result(views, engine.stats.unmatched), force=True))
        announce("Compressing the pictures")
        scratch.write_text(render(findings), "utf-8")
    terminal.out.print(f"Wrote {output}. Open it in a browser.")
