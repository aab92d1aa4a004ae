"""`python -m export.build_engine`, which is also `lfrt build`."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lfrt.core import terminal
from lfrt.core.errors import Error, require
from lfrt.core.io.atomic import refuse_existing
from lfrt.core.units import parse_pair
from lfrt.runtime.bundle.gates import CHECK_COLUMNS

if TYPE_CHECKING:
    from lfrt.calibration.search import Calibration
    from lfrt.export.build import Built

EXPORTER_MODULES = ("torch", "onnx", "onnxscript", "safetensors")

Weights = Annotated[Path | None, typer.Option(help="The checkpoint for FILE.py:NAME.")]
Trust = Annotated[
    bool,
    typer.Option("--trust-checkpoint", help="Unpickle the checkpoint fully. That can run code."),
]


def require_exporter() -> None:
    for module in EXPORTER_MODULES:
        require(module, "export", "This command")


def build_engine(
    model: Annotated[
        str,
        typer.Argument(
            help="A network's name, a checkpoint, an .onnx file, FILE.py:NAME or module:NAME."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The bundle's folder.")],
    more: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
    weights: Weights = None,
    layout: Annotated[
        str | None, typer.Option(help="mosaic (the default), macpi or stack.")
    ] = None,
    views: Annotated[
        str | None, typer.Option(help="Views a side, as IN:OUT. Default: 2:7.")
    ] = None,
    scale: Annotated[int | None, typer.Option(help="Spatial enlargement. Default: 1.")] = None,
    precision: Annotated[
        str | None,
        typer.Option(help="fp32, fp16, bf16 or int8. Default: each float type that passes."),
    ] = None,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(help="Light fields, or folders of them, to calibrate and gate on."),
    ] = None,
    max_loss: Annotated[
        float | None, typer.Option(help="Decibels that a reduced precision may lose.")
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(help="GPUs to build engines for now, as in sm86 sm89. Default: this one."),
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Build an untrained network, for timing.")
    ] = False,
    fine_tune: Annotated[
        int | None,
        typer.Option(min=0, help="Steps of INT8 fine-tuning, if needed. Default: 300 if cheap."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the INT8 calibration.")] = 0,
    search: Annotated[
        str | None,
        typer.Option(help="Of an lfttsr network: global, or a radius. Default: the network's own."),
    ] = None,
    trust_checkpoint: Trust = False,
    as_json: terminal.Json = False,
) -> None:
    """Trace a network, rewrite it, check it against PyTorch and write a bundle.

    Example: python -m export.build_engine net.py:Net --weights net.pth -o bundle --target sm89
    """
    refuse_existing(output)
    targets, scenes = _with_further_values(target or [], calibration or [], more or [])
    require_exporter()
    from lfrt.export.build import Options, build
    from lfrt.export.frontend.sources import Spec, open_source

    options = Options(precision, scenes, max_loss, targets, fine_tune, seed)
    grids = parse_pair(views, "--views", "2:7") if views else None
    source = open_source(
        Spec(model, weights, layout, grids, scale, random_weights, trust_checkpoint, search)
    )
    with terminal.steps() as announce:
        built = build(source, output, options, announce)
    if as_json:
        checks = {precision: list(map(asdict, each)) for precision, each in built.checks.items()}
        terminal.print_json({**asdict(built.manifest), "checks": checks, "notes": built.notes})
        return
    print_build(built)
    terminal.out.print(f"Wrote {output}")


def _with_further_values(
    targets: list[str], scenes: list[Path], more: list[str]
) -> tuple[list[str], list[Path]]:
    """The parser gives an option one value. The rest of `--target a b` arrive as arguments."""
    for value in more:
        if targets and re.fullmatch(r"sm\d+", value):
            targets.append(value)
        elif scenes:
            scenes.append(Path(value))
        else:
            raise Error(f"{value} is one argument too many. Name one model.")
    return targets, scenes


def print_build(built: "Built") -> None:
    manifest = built.manifest
    terminal.out.print(f"{manifest.label}\n")
    terminal.print_table(("times", "rewrite"), [(n, rule) for rule, n in manifest.rewrites.items()])
    reach = " + ".join(
        "all" if stage.reach is None else str(stage.reach) for stage in manifest.stages
    )
    tiling = f"reach {reach} pixels" if manifest.tileable else "not tiled"
    terminal.out.print(
        f"\n{len(manifest.stages)} stage(s), {tiling}, "
        f"{manifest.flops() / 1e6:.2f} MFLOP for each pixel position\n"
    )
    if built.calibration:
        print_calibration(built.calibration)
    rows = [
        (precision, *check.row()) for precision, checks in built.checks.items() for check in checks
    ]
    terminal.print_table(("precision", *CHECK_COLUMNS), rows)
    for note in built.notes:
        terminal.out.print(note)


def print_calibration(found: "Calibration") -> None:
    rows = [
        (
            row.module or row.layer,
            f"{row.harm:.1%}",
            f"{row.saving:.1%}",
            "INT8" if row.int8 else "float",
        )
        for row in found.ranking
    ]
    terminal.print_table(("layer", "share of the harm", "share of the work", "runs in"), rows)
    terminal.out.print(
        f"\n{found.share:.0%} of the multiply-adds run in INT8, with ranges by {found.method} "
        f"and {found.fine_tuning_steps} steps of fine-tuning\n"
    )


if __name__ == "__main__":
    app = terminal.new_app()
    app.command()(build_engine)
    terminal.run(app, "python -m export.build_engine")
