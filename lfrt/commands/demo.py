"""`lfrt demo`: the whole job on a generated scene."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from lfrt.commands import bench
from lfrt.commands.build_summary import print_build
from lfrt.core import terminal
from lfrt.core.colour import from_unit, to_unit
from lfrt.core.crops import luma_of
from lfrt.core.errors import require_exporter
from lfrt.core.io.atomic import refuse_existing, staged
from lfrt.core.io.writing import write
from lfrt.evaluation import timing
from lfrt.evaluation.contenders import usual_engines
from lfrt.evaluation.scoring import Trial, plain_result
from lfrt.report.findings import examine
from lfrt.report.page import render
from lfrt.runtime.bundle.folder import DEFAULT_MODEL, open_bundle
from lfrt.runtime.loading import load

SEED = (1, 7)  # no network was trained on it


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder.")] = Path("demo"),
    model: Annotated[str, typer.Option(help="A shipped name.")] = DEFAULT_MODEL,
    size: Annotated[int, typer.Option(min=64, max=2048, help="Side of each view.")] = 256,
) -> None:
    """Build an engine from shipped weights and reconstruct a generated scene with it.

    It leaves the bundle, the scene, the views, an animation, a table and a report.

    Example: lfrt demo -o demo
    """
    refuse_existing(output)
    require_exporter()
    from lfrt.catalogue import Spec, open_source
    from lfrt.core.scenes.generator import generate
    from lfrt.export.build import build_source

    source = open_source(Spec(model))
    description = source.description
    with staged(output) as folder, terminal.steps() as announce:
        print_build(build_source(source, folder / "bundle", progress=announce))
        size -= size % description.scale
        scene = generate(SEED, size, size, description.grid.scene)
        cameras = from_unit(Trial.of(scene, description, "The scene").cameras, scene.dtype)
        bundle = open_bundle(folder / "bundle")
        engine = load(folder / "bundle")
        dense = engine(cameras)
        others = usual_engines(bundle, engine.device)
        findings = examine(engine, scene, "A generated scene", others, source, announce)
        (folder / "report.html").write_text(render(findings), "utf-8")
        write(folder / "scene", scene)
        write(folder / "views", dense)
        blended = from_unit(plain_result(to_unit(cameras), description), scene.dtype)
        write(folder / "animation.gif", np.concatenate([blended, dense, scene], 3), focus=0)

        announce("Timing PyTorch with the paper's tiling")
        row = bench.measure(engine, bundle, *cameras.shape[2:4])
        reference = timing.paper_protocol(source, luma_of(cameras), engine.device)
        header = bench.HEADER
        lines = bench.speed_table([row], reference)
        facts = findings.facts
        quality = (
            f"Y PSNR at {size}x{size}: {facts['psnr']:.2f} dB, against {facts['plain_psnr']:.2f} "
            f"for a plain {facts['plain'].lower()}."
        )
        table = "".join(
            f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines]
        )
        (folder / "results.md").write_text(
            f"# {model}\n\n{table}\n{bench.CLOSENESS} The report measures it on the scene that it "
            f"shows, so its figure differs.\n\n{quality}\n",
            "utf-8",
        )
    terminal.out.print()
    terminal.print_table(header, lines)
    terminal.out.print(f"{quality}\nOpen {output / 'report.html'} in a browser.")
