"""`lfrt build`, which is also `python -m export.build_engine`."""

import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from lfrt.commands import options, parsing
from lfrt.commands.build_summary import print_build
from lfrt.core import terminal
from lfrt.core.errors import require_exporter
from lfrt.core.io.atomic import refuse_existing
from lfrt.core.units import parse_views

FOUND = "Default: found by a test."


def build(
    model: Annotated[
        str,
        Argument(
            help="A network's name, a checkpoint, an .onnx file, FILE.py:NAME or module:NAME."
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The bundle's folder.")],
    weights: options.Weights = None,
    arguments: options.Arguments = None,
    layout: Annotated[
        str | None,
        Option(help=f'mosaic, macpi, stack, or a pattern such as "b c u v h w". {FOUND}'),
    ] = None,
    views: Annotated[
        str | None, Option(help=f"IN:OUT, as in 2:7 or 1x2:1x5; or each, for one picture. {FOUND}")
    ] = None,
    cameras: Annotated[
        str | None, Option(help=f"Their places on the result's axes, as in 2,5. {FOUND}")
    ] = None,
    scale: Annotated[int | None, Option(help=f"Spatial enlargement. {FOUND}")] = None,
    colour: Annotated[Literal["luma", "rgb"] | None, Option(help=FOUND)] = None,
    white: Annotated[float | None, Option("--range", help=f"The value of white. {FOUND}")] = None,
    result: Annotated[
        Literal["picture", "map"] | None, Option(help=f"A map is never clipped. {FOUND}")
    ] = None,
    result_layout: Annotated[
        str | None, Option(help=f'As --layout. "b (n c) h w" holds the new views alone. {FOUND}')
    ] = None,
    inputs: Annotated[
        list[str] | None,
        Option(
            "--input", help="A further argument of `forward`: NAME=image, NAME=map or NAME=VALUE."
        ),
    ] = None,
    key: Annotated[
        str | None, Option(help=f"The item of a dict or tuple that is the result. {FOUND}")
    ] = None,
    size: Annotated[
        list[str] | None, Option(help="Build for these sizes only, as in 1920x1080.")
    ] = None,
    patch: Annotated[
        int | None, Option(help="Run on overlapping square patches of this side.")
    ] = None,
    precision: Annotated[
        str | None, Option(help="fp32, fp16, bf16 or int8. Default: each float type that passes.")
    ] = None,
    calibration: Annotated[
        list[Path] | None,
        Option(help="Light fields, or folders of them, to calibrate and gate on."),
    ] = None,
    check: options.Check = None,
    max_loss: Annotated[
        float | None, Option(help="Decibels that a reduced precision may lose.")
    ] = None,
    target: Annotated[
        list[str] | None,
        Option(help="GPUs to build engines for now, as in sm86 sm89. Default: this one."),
    ] = None,
    onnx: Annotated[
        Path | None, Option(help="Also write the network as one plain ONNX file.")
    ] = None,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Build an untrained network, for timing.")
    ] = False,
    fine_tune: Annotated[
        int | None,
        Option(min=0, help="Steps of INT8 fine-tuning, if needed. Default: 300 if cheap."),
    ] = None,
    seed: Annotated[int, Option(min=0, help="Of the INT8 calibration.")] = 0,
    search: Annotated[
        str | None,
        Option(help="Of an lfttsr network: global, or a radius. Default: the network's own."),
    ] = None,
    trust_checkpoint: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Trace a network, rewrite it, check it against PyTorch and write a bundle.

    Example: python -m export.build_engine net.py:Net --weights net.pth -o bundle --target sm89
    """
    refuse_existing(output)
    require_exporter()
    from lfrt.catalogue import Spec, open_source
    from lfrt.export.build import Options, build_source
    from lfrt.export.frontend.discovery import AmbiguityError
    from lfrt.export.frontend.hints import Hints

    sizes = list(map(parsing.size, size or ()))
    settings = Options(
        precision,
        calibration or (),
        max_loss,
        target or (),
        fine_tune,
        seed,
        sizes,
        patch,
        check or (),
        onnx,
    )
    hints = Hints(
        layout,
        parse_views(views) if views else None,
        scale,
        colour,
        white,
        result,
        key,
        parsing.places(cameras) if cameras else (),
        result_layout,
        dict(map(parsing.assignment, inputs or ())),
    )
    given = dict(map(parsing.assignment, arguments or ())) | ({"search": search} if search else {})
    with terminal.steps(logged=True) as announce:
        announce("Trying the network")
        spec = Spec(model, weights, hints, random_weights, trust_checkpoint, given, sizes=sizes)
        try:
            source = open_source(spec)
        except AmbiguityError as error:
            typed = sys.argv[1:] if sys.argv[1] == "build" else ["build", *sys.argv[1:]]
            raise error.for_command(shlex.join(["lfrt", *typed])) from None
        built = build_source(source, output, settings, announce)
    if as_json:
        checks = {precision: list(map(asdict, each)) for precision, each in built.checks.items()}
        terminal.print_json({**asdict(built.manifest), "checks": checks, "notes": built.notes})
        return
    print_build(built)
    terminal.out.print(f"Wrote {output}")


def main() -> None:
    app = terminal.new_app()
    app.command(cls=parsing.Command)(build)
    terminal.run(app, "python -m export.build_engine")
