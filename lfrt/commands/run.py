"""`lfrt run`: one light field in, its views out."""

import time
from pathlib import Path
from typing import Annotated

import typer

from lfrt.commands import options
from lfrt.core import terminal
from lfrt.core.crops import cameras_of
from lfrt.core.intake import orientation_of
from lfrt.core.io import animation, writing
from lfrt.core.io.atomic import refuse_existing, staged
from lfrt.core.io.files import ImageLayout, open_listed
from lfrt.core.io.video import pyav
from lfrt.reconstruction import check_match, in_stored_order
from lfrt.settings import Reading, Running


@options.grouped
def run(
    inputs: Annotated[
        list[str],
        typer.Argument(
            help="A folder of views, an image, .npy, .mat or .h5; or each camera's image."
        ),
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A new folder, image, .npy, .mat, .h5, .gif or .mp4."),
    ],
    model: options.Models = None,
    *,
    running: Running,
    reading: Reading,
    tiling: options.Tiling = "exact",
    select: options.Select = None,
    force: options.Force = False,
    output_layout: Annotated[
        ImageLayout | None, typer.Option(help="Of an output that is a single image.")
    ] = None,
    image_format: options.ImageFormat = "png",
    as_json: options.Json = False,
) -> None:
    """Make more views, or larger ones, from a light field.

    Example: lfrt run scene/ -o out/
    """
    say = (terminal.aside if as_json else terminal.out).print
    paths, wanted = options.paths_and_positions(inputs, select)
    refuse_existing(output)
    writing.check_output(output, output_layout, image_format)
    if output.suffix.lower() == ".mp4":
        pyav()
    stored = reading.open(paths[0]) if len(paths) == 1 else open_listed(paths)
    with running.load(model) as engine:
        geometry = engine.manifest.geometry
        cameras = cameras_of(stored, geometry.views_in, geometry.views_out)
        if stored.grid != cameras.shape[:2]:
            side, centre = geometry.views_in, f"{geometry.views_out}x{geometry.views_out}"
            which = "the corners of " if side == 2 else f"the {side}x{side} views of "
            say(
                f"The input has {stored.grid[0]}x{stored.grid[1]} views: taking "
                f"{which if side < geometry.views_out else ''}its central {centre}."
            )
        order = orientation_of(cameras, stored.path, reading.orientation)
        say(f"Running {engine}")
        started = time.perf_counter()
        with terminal.progress_bar("Reconstructing", 1) as reach:
            engine.watch(reach)
            dense = in_stored_order(engine, cameras, order, wanted, tiling)
        seconds = time.perf_counter() - started
    if tiling == "exact":
        check_match(stored.path, engine.stats, force)
    if output.suffix.lower() in animation.SUFFIXES:
        with staged(output) as scratch:
            animation.write_animation(scratch, dense)
    elif wanted and not writing.is_one_file(output):
        writing.write_folder(output, dict(zip(wanted, dense[0], strict=True)), image_format)
    else:
        writing.write(output, dense, layout=output_layout, image_format=image_format)
    rows, columns, height, width = dense.shape[:4]
    if as_json:
        made = {"views": rows * columns, "width": width, "height": height, "seconds": seconds}
        terminal.print_json(
            {**options.describe(engine), **made, "unmatched": engine.stats.unmatched}
        )
    say(f"Wrote {rows * columns} views of {width}x{height} to {output}, made in {seconds:.2f} s.")
