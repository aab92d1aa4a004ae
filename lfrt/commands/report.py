"""`lfrt report`: one page that shows what a model makes of a scene."""

from pathlib import Path
from typing import Annotated

import typer

from lfrt.commands import options
from lfrt.core import terminal
from lfrt.core.crops import cameras_of, truth_of
from lfrt.core.intake import in_order
from lfrt.core.io.atomic import refuse_existing, staged
from lfrt.evaluation.contenders import every_engine, own_source, source_of
from lfrt.export.build_engine import Trust, Weights
from lfrt.reconstruction import check_match
from lfrt.report.findings import examine
from lfrt.report.page import render
from lfrt.runtime.bundle.folder import open_bundle
from lfrt.settings import Reading, Running


@options.grouped
def report(
    scene: Annotated[Path, typer.Argument(help="A dense light field, or the cameras' views.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new file.")] = Path(
        "report.html"
    ),
    model: options.Model = None,
    *,
    running: Running,
    reading: Reading,
    source: options.Baseline = None,
    weights: Weights = None,
    compare: Annotated[
        bool, typer.Option(help="Run PyTorch and every other back end and precision too.")
    ] = True,
    trust_checkpoint: Trust = False,
) -> None:
    """Write one HTML page that works offline: the views, refocus, errors, slices and speed.

    Example: lfrt report scene/ -o report.html
    """
    refuse_existing(output)
    bundle, stored = open_bundle(model), reading.open(scene)
    side_in, side_out = bundle.manifest.geometry.views_in, bundle.manifest.geometry.views_out
    is_dense = min(stored.grid) >= side_out
    views = truth_of(stored, side_out) if is_dense else cameras_of(stored, side_in, side_out)
    views = in_order(views, scene, reading.orientation)
    named = source or (own_source(bundle) if compare else None)
    module = source_of(bundle, named, weights, trust_checkpoint) if named else None
    with (
        staged(output) as scratch,
        running.load(model) as engine,
        terminal.steps() as announce,
    ):
        others = every_engine(bundle, None, engine.device.split()[0], None) if compare else []
        name = scene.resolve().name
        findings = examine(engine, views, name, others, module, announce)
        check_match(scene, engine.stats, force=True)
        announce("Compressing the pictures")
        scratch.write_text(render(findings), "utf-8")
    terminal.out.print(f"Wrote {output}. Open it in a browser.")
