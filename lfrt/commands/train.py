"""`lfrt train`: weights from a user's scenes or from generated ones."""

import signal
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray
from rich.progress import MofNCompleteColumn, Progress

from lfrt.core import terminal
from lfrt.core.colour import ycbcr
from lfrt.core.crops import luma_of, truth_of
from lfrt.core.encoding import Encoding
from lfrt.core.errors import Error, require_exporter
from lfrt.core.io import images
from lfrt.core.io.atomic import refuse_existing
from lfrt.core.io.files import scenes_in, visible
from lfrt.core.ordering import in_order
from lfrt.core.scenes.generator import generate, generate_fine
from lfrt.settings import InputOptions
from lfrt.training.patches import Patches
from lfrt.training.recipes import RECIPES

if TYPE_CHECKING:
    from lfrt.training.loop import Trainer

STATE = "state.pt"
WEIGHTS = "weights.safetensors"
GENERATED_SIDE = 96
SAVE_SECONDS = 30


def train(
    output: Annotated[Path, typer.Option("--output", "-o", help="The run's folder.")] = Path(
        "trained"
    ),
    scenes: Annotated[
        list[Path] | None, typer.Argument(help="Dense light fields. Default: generated ones.")
    ] = None,
    network: Annotated[
        str | None, typer.Option(help="The network to train from nothing. Default: vslfafe.")
    ] = None,
    start_from: Annotated[
        str | None, typer.Option("--from", help="Fine-tune a shipped model or a checkpoint.")
    ] = None,
    recipe: Annotated[
        str | None, typer.Option(help=f"{', '.join(RECIPES)}. Default: the network's own.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="In place of the recipe's length.")
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1)] = None,
    patch: Annotated[int | None, typer.Option(min=8, help="Side of a training patch.")] = None,
    learning_rate: Annotated[float | None, typer.Option(min=0)] = None,
    generated: Annotated[int, typer.Option(min=1, help="How many scenes to generate.")] = 1000,
    photos: Annotated[
        Path | None,
        typer.Option(help="A folder of photographs, as textures for `live` and `pair`."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads. Default: all.")] = None,
    reading: InputOptions = InputOptions(),
) -> None:
    """Train a network. The same command resumes a run exactly where it stopped.

    Example: lfrt train my_scenes/* -o runs/mine --network vslfafe-small
    """
    if not (output / STATE).is_file():
        refuse_existing(output)
    require_exporter()
    import torch

    from lfrt.nets.lfttsr.network import LFTTSR
    from lfrt.nets.lfttsr.resizing import SCALE
    from lfrt.nets.live.network import Live
    from lfrt.nets.pair.network import Pair
    from lfrt.training import loop as training
    from lfrt.training import starting
    from lfrt.training.live import GeneratedRigs
    from lfrt.training.pair import GeneratedPairs

    if threads:
        torch.set_num_threads(threads)
    module, settings = starting.starting_point(network, start_from, recipe, seed)
    given = {"steps": steps, "batch": batch, "patch": patch}
    settings = replace(settings, **{name: value for name, value in given.items() if value})  # type: ignore[arg-type]
    if learning_rate:
        settings = settings.at_rate(learning_rate)
    place = training.checked_device(device)
    views = module.config.views_out
    fine = isinstance(module, LFTTSR)
    if fine and settings.patch % SCALE:
        raise Error(f"This network shrinks its patches, so --patch is a multiple of {SCALE}.")
    planes = _ycbcr if isinstance(module, LFTTSR) and module.config.planes == 3 else luma_of
    samples: Patches | GeneratedRigs
    if isinstance(module, Pair) and scenes:
        raise Error("pair learns from generated scenes only. Give your pictures as --photos.")
    if isinstance(module, Live | Pair) and not scenes:
        files = (
            [file for file in visible(photos) if file.suffix.lower() in images.SUFFIXES]
            if photos and photos.is_dir()
            else []
        )
        if photos and not files:
            raise Error(f"{photos} holds no pictures. Name a folder of photographs.")
        kind = GeneratedPairs if isinstance(module, Pair) else GeneratedRigs
        samples = kind(settings.patch, seed, list(map(_photograph, files)))
    else:
        found = (
            _read(scenes, views, reading)
            if scenes
            else _generate(generated, max(GENERATED_SIDE, settings.patch), views, seed, fine)
        )
        # Float16 halves the memory, and its steps are an eighth of an 8-bit one.
        samples = Patches(
            {name: planes(scene).astype(np.float16) for name, scene in found}, settings.patch, seed
        )
    trainer = training.Trainer(module, settings, samples, place)
    if (output / STATE).is_file():
        trainer.resume(output / STATE)
        terminal.out.print(f"Resuming at step {trainer.step} of {trainer.total_steps}.")
    _advance_to_end(trainer, output / STATE)
    trainer.export(output / WEIGHTS)
    terminal.out.print(f"Wrote {output / WEIGHTS}. Next: lfrt build {output / WEIGHTS} -o BUNDLE")


Named = Iterator[tuple[str, NDArray[Any]]]


def _read(paths: list[Path], views: int, reading: InputOptions) -> Named:
    for path in terminal.track([s for p in paths for s in scenes_in(p)], "Reading scenes"):
        stored = reading.open(path)
        yield (
            str(path),
            in_order(truth_of(stored, (views, views)), stored, named=reading.orientation),
        )


def _photograph(file: Path) -> NDArray[np.uint8]:
    pixels = images.read_image(file)
    encoding = Encoding.of(pixels, facts=images.image_facts(file))
    return encoding.as_srgb_bytes(pixels) * np.ones(3, np.uint8)


def _generate(count: int, side: int, views: int, seed: int, fine: bool) -> Named:
    for index in terminal.track(range(count), "Generating scenes"):
        own = (seed, index)
        scene = generate_fine(own, side, views) if fine else generate(own, side, side, views)
        yield f"generated scene {index}", scene


def _ycbcr(views: NDArray[Any]) -> NDArray[Any]:
    if views.ndim == 4:
        raise Error("This network learns from colour, and a scene holds only luma. Leave it out.")
    return ycbcr(views)


def _advance_to_end(trainer: "Trainer", state: Path) -> None:
    losses: deque[float] = deque(maxlen=200)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with (
        _deferred_interrupts() as interrupts,
        Progress(*columns, console=terminal.aside) as progress,
    ):
        task = progress.add_task("Training", total=trainer.total_steps, completed=trainer.step)
        saved = time.monotonic()
        while trainer.step < trainer.total_steps and not interrupts:
            losses.append(trainer.advance())
            summary = f"loss {fmean(losses):.5f}"
            progress.update(task, completed=trainer.step, description=summary)
            if time.monotonic() - saved > SAVE_SECONDS:
                trainer.save(state)
                saved = time.monotonic()
                if not terminal.aside.is_terminal:
                    terminal.aside.print(f"step {trainer.step} of {trainer.total_steps}, {summary}")
        trainer.save(state)
    if interrupts:
        raise Error(
            f"Stopped at step {trainer.step}, which is saved. Repeat the command to resume."
        )


@contextmanager
def _deferred_interrupts() -> Iterator[list[int]]:
    """A step that is cut in half could not be resumed exactly."""
    received: list[int] = []
    kinds = (signal.SIGINT, signal.SIGTERM)
    handlers = [signal.signal(kind, lambda number, _: received.append(number)) for kind in kinds]
    try:
        yield received
    finally:
        for kind, handler in zip(kinds, handlers, strict=True):
            signal.signal(kind, handler)
