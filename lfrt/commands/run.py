"""`lfrt run`: one light field in, its views out."""

import math
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from lfrt.batch.job import SingleJob
from lfrt.batch.tasks import Task, find_tasks
from lfrt.batch.worker import Worker
from lfrt.commands import destination, options, parsing
from lfrt.core import terminal
from lfrt.core.crops import Stored
from lfrt.core.errors import Error, brief
from lfrt.core.grid import Grid, shape_text
from lfrt.core.io import images, writing
from lfrt.core.io.atomic import refuse_existing
from lfrt.core.io.files import ImageLayout
from lfrt.outputs.displays import Quilt
from lfrt.outputs.form import Form, Kind
from lfrt.outputs.presenter import Presenter
from lfrt.reconstruction import check_match, warn_of
from lfrt.scenes import ModelChoice, scene_of
from lfrt.settings import DisplayOptions, EngineOptions, InputOptions, ViewOptions


def run(
    inputs: Annotated[
        list[Path],
        typer.Argument(help="A light field or a stereo file, or each camera's image or video."),
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A new folder, image, .npy, .mat, .h5, .gif or .mp4."),
    ],
    to: Annotated[
        Kind | None, typer.Option(help="What to write. Default: what the output's name says.")
    ] = None,
    model: options.Models = None,
    running: EngineOptions = EngineOptions(),
    reading: InputOptions = InputOptions(),
    spread: ViewOptions = ViewOptions(),
    wishes: DisplayOptions = DisplayOptions(),
    rig: options.RigChoice = "auto",
    image: Annotated[
        list[str] | None,
        typer.Option(help="NAME=FILE, for a model that takes a further image or map."),
    ] = None,
    refocus: Annotated[bool, typer.Option("--refocus", help="Short for --to refocus.")] = False,
    tiling: options.Tiling = "exact",
    select: options.Select = None,
    force: options.Force = False,
    output_layout: Annotated[
        ImageLayout | None, typer.Option(help="Of an output that is a single image.")
    ] = None,
    image_format: options.ImageFormat = "png",
    as_json: options.Json = False,
) -> None:
    """Make more views or larger ones, or a loop, a quilt, depth or a refocused picture.

    Example: lfrt run photo.mpo -o loop.gif
    """
    refuse_existing(output)
    if refocus and to not in (None, "refocus"):
        raise Error("--refocus and --to both say what to write. Give one.")
    wanted = parsing.positions(select)
    choice = ModelChoice(tuple(model or ()))

    def job_for(is_take: bool, is_one_view: bool) -> SingleJob:
        kind = destination.kind_of(output, "refocus" if refocus else to, output_layout, is_one_view)
        form = Form(kind, image_format, wanted, spread, wishes)
        destination.check_file(output, form, is_take)
        return SingleJob(choice, form, running, reading, force, rig, output)

    tasks = find_tasks(inputs, output, single_images=False)
    if len(tasks) == 1 and tasks[0].is_take:
        if image or tiling != "exact":
            raise Error(
                "--image and --tiling are for one scene, and not for a take. Leave them out."
            )
        _run_take(job_for(is_take=True, is_one_view=False), tasks[0], as_json)
        return

    reading.refuse_unused(*inputs)
    stored = reading.open(*inputs)
    further = {
        name: _further_input(Path(str(f))) for name, f in map(parsing.assignment, image or ())
    }
    description = choice.description(stored.grid)
    if description.makes_map:
        writing.check_map_output(output)
    count = len(wanted) if wanted else math.prod(spread.result(description))
    job = job_for(is_take=False, is_one_view=description.makes_map or count == 1)
    _run_scene(job, stored, tiling, further, as_json)


def _run_scene(
    job: SingleJob, stored: Stored, tiling: str, further: dict[str, NDArray[Any]], as_json: bool
) -> None:
    say = (terminal.aside if as_json else terminal.out).print
    form = job.form
    if tiling == "paper" and form.kind in ("depth", "rgbd"):
        raise Error("The paper's tiling gives no disparity. Leave --tiling out.")
    settings = job.running.bits, job.rig, job.reading.orientation
    scene = scene_of(
        stored, job.models, stored.path, *settings, partial(form.shrink, is_take=False)
    )
    if further and scene.capture.shrink < 1:
        raise Error("--image must match the views, which would be shrunk. Shrink both beforehand.")
    presenter = Presenter.of(form, scene, tiling)
    if scene.stored.grid != scene.cameras.shape[:2]:
        say(_what_is_taken(scene.stored, scene.description.grid))
    pixels = math.prod(scene.cameras.shape[2:4])
    with job.running.load(job.models.for_grid(scene.stored.grid), pixels=pixels) as engine:
        say(f"Running {engine}")
        started = time.perf_counter()
        with terminal.progress_bar("Reconstructing", 1) as reach:
            engine.watch(reach)
            result = presenter.views(engine, scene.cameras, scene.capture, further)
        seconds = time.perf_counter() - started
    notes = check_match(stored.path, engine, result, job.force)
    named = stored.path.resolve()
    path = job.path_for(presenter.name(named.name if named.is_dir() else named.stem), is_take=False)
    presenter.write_scene(path, result, stored.path, notes)
    warn_of(notes)

    rows, columns, height, width = result.views.shape[:4]
    if as_json:
        made = {"views": rows * columns, "width": width, "height": height, "seconds": seconds}
        terminal.print_json({**options.describe(engine), **made, "unmatched": result.unmatched})
    what = f"{rows * columns} {'map' if scene.description.makes_map else 'view'}"
    what += f"{'s' * (rows * columns > 1)} of {width}x{height}"
    if presenter.display:
        say(f"Wrote {path} from {what}, made in {seconds:.2f} s.")
    else:
        say(f"Wrote {what} to {path}, made in {seconds:.2f} s.")
    if isinstance(presenter.display, Quilt) and presenter.display.layout.ending not in path.name:
        ending = f"{presenter.display.layout.ending}{path.suffix}"
        say(f"A display's software finds its layout if the name ends in {ending}.")


def _run_take(job: SingleJob, task: Task, as_json: bool) -> None:
    job.form.check_for_takes()
    with closing(Worker(job)) as worker, terminal.progress_bar("Processing", 1) as reach:
        done = 0.0

        def advanced(share: float) -> None:
            nonlocal done
            reach(done := done + share)

        [outcome] = worker.run([task], advanced)
    if outcome.state == "failed":
        raise Error(outcome.detail)
    warn_of(list(outcome.notes))
    path = job.path_for(outcome.detail, is_take=True)
    if as_json:
        terminal.print_json({"output": str(path), "notes": list(outcome.notes)})
    else:
        terminal.out.print(f"Wrote {path}.")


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
