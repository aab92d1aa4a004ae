"""`lfrt run`: one light field in, its views out."""

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from lfrt.commands import options, parsing
from lfrt.core import display, terminal
from lfrt.core.crops import Stored
from lfrt.core.errors import Error, brief
from lfrt.core.grid import Grid, shape_text
from lfrt.core.io import animation, images, writing
from lfrt.core.io.atomic import refuse_existing, staged
from lfrt.core.io.files import ImageLayout
from lfrt.reconstruction import check_match, views_of, warn_of
from lfrt.scenes import ModelChoice, scene_of
from lfrt.settings import EngineOptions, InputOptions, ViewOptions


def run(
    inputs: Annotated[
        list[Path],
        typer.Argument(
            help="A folder of views, an image, .npy, .mat or .h5; or each camera's image."
        ),
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A new folder, image, .npy, .mat, .h5, .gif or .mp4."),
    ],
    model: options.Models = None,
    running: EngineOptions = EngineOptions(),
    reading: InputOptions = InputOptions(),
    spread: ViewOptions = ViewOptions(),
    rig: options.RigChoice = "auto",
    image: Annotated[
        list[str] | None,
        typer.Option(help="NAME=FILE, for a model that takes a further image or map."),
    ] = None,
    refocus: Annotated[
        bool, typer.Option("--refocus", help="Write one refocused picture in place of the views.")
    ] = False,
    focus: options.Focus = None,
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
    wanted = list(map(parsing.position, select or ())) or None
    refuse_existing(output)
    if refocus and (wanted or output.suffix.lower() not in images.SUFFIXES):
        raise Error(
            "--refocus makes one picture from all the views. Name an image, and select none."
        )
    is_loop = output.suffix.lower() in animation.SUFFIXES
    display.check_focus(focus)
    if focus is not None and not (refocus or is_loop):
        raise Error("--focus is for --refocus and for loops. Leave it out.")
    if output_layout and (refocus or output.suffix.lower() not in images.SUFFIXES):
        raise Error("--output-layout is for views that are written as one image. Leave it out.")
    if image_format != "png" and writing.is_one_file(output):
        raise Error("--image-format is for a folder of views. Leave it out.")
    reading.refuse_unused(*inputs)
    stored = reading.open(*inputs)
    further = {
        name: _further_input(Path(str(f))) for name, f in map(parsing.assignment, image or ())
    }
    choice = ModelChoice(tuple(model or ()))
    description = choice.description(stored.grid)
    if description.makes_map:
        writing.check_map_output(output)
    one_image = refocus or description.makes_map or description.grid.view_count == 1
    output_layout = "mosaic" if one_image else output_layout
    writing.check_output(output, output_layout, image_format)
    stored, description, cameras, capture = scene_of(
        stored, choice, stored.path, running.bits, rig, reading.orientation
    )
    encoding = capture.encoding
    if stored.grid != cameras.shape[:2]:
        say(_what_is_taken(stored, description.grid))
    with running.load(choice.for_grid(stored.grid), pixels=stored.view_pixels()) as engine:
        say(f"Running {engine}")
        started = time.perf_counter()
        with terminal.progress_bar("Reconstructing", 1) as reach:
            engine.watch(reach)
            result = views_of(engine, cameras, capture, wanted, tiling, further, spread)
        seconds = time.perf_counter() - started
    warn_of(check_match(stored.path, engine, result, force))
    dense = result.views
    unmatched = result.unmatched
    if description.makes_map:
        writing.write_maps(output, dense)
    elif refocus:
        with staged(output) as scratch:
            picture = display.refocus(capture.order.apply(dense), focus)
            images.write_picture(scratch, picture, encoding)
    elif wanted and not writing.is_one_file(output):
        named = dict(zip(wanted, dense[0], strict=True))
        writing.write_folder(output, named, encoding, image_format)
    else:
        if is_loop and wanted:
            focus = focus or 0  # selected views may lie anywhere, so they have no plane in common
        elif is_loop:
            dense = capture.order.apply(dense)
        writing.write_views(output, dense, encoding, output_layout, image_format, focus)
    rows, columns, height, width = dense.shape[:4]
    if as_json:
        made = {"views": rows * columns, "width": width, "height": height, "seconds": seconds}
        terminal.print_json({**options.describe(engine), **made, "unmatched": unmatched})
    what = (
        "a refocused picture"
        if refocus
        else f"{rows * columns} {'map(s)' if description.makes_map else 'views'}"
    )
    say(f"Wrote {what} of {width}x{height} to {output}, made in {seconds:.2f} s.")


def _further_input(path: Path) -> NDArray[Any]:
    """A picture, or a map in a .npy file or a TIFF of floats."""
    if path.suffix.lower() == ".npy":
        try:
            return np.asarray(np.load(path), np.float32)
        except (OSError, ValueError) as error:
            raise Error(f"Cannot read {path} ({brief(error)}). Check the file.") from error
    image = images.read_image(path)
    return image[..., 0] if image.dtype.kind == "f" and image.shape[2:] == (1,) else image


def _what_is_taken(stored: Stored, grid: Grid) -> str:
    which = f"the {shape_text(grid.cameras)} cameras of " if grid.cameras != grid.scene else ""
    if which and grid.cameras == (2, 2) and grid.is_captured[0, 0]:
        which = "the corners of "
    return (
        f"The input has {shape_text(stored.grid)} views: taking {which}its central "
        f"{shape_text(grid.scene)}."
    )
