"""`lfrt align`: a rig's corrections, from ordinary frames."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from lfrt.batch.tasks import Task, find_tasks
from lfrt.commands import options
from lfrt.core import terminal
from lfrt.core.crops import cameras_of
from lfrt.core.encoding import Encoding, FileFacts
from lfrt.core.errors import Error
from lfrt.core.fitting import SQUARE
from lfrt.core.grid import CORNERS_OF_7X7, Grid, holds_shape
from lfrt.core.io import images
from lfrt.core.io.atomic import refuse_existing
from lfrt.core.io.takes import Take
from lfrt.core.rig import Rig
from lfrt.settings import InputOptions


def align(
    inputs: Annotated[
        list[Path],
        typer.Argument(help="Frames or takes of one rig, in any form that `batch` reads."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new .json file.")],
    bits: options.Bits = None,
    reading: InputOptions = InputOptions(),
    as_json: options.Json = False,
) -> None:
    """Find each camera's geometric and colour correction, with no chart.

    Example: lfrt align cam0.mp4 cam1.mp4 cam2.mp4 cam3.mp4 -o rig.json
    """
    refuse_existing(output)
    if not reading.layout and all(path.suffix.lower() in images.SUFFIXES for path in inputs):
        tasks = [Task("images", tuple(inputs))]
    else:
        tasks = find_tasks(inputs, output, reading.layout is not None)
    frames = []
    facts = FileFacts()
    for task in tasks:
        if task.is_take:
            take = Take(
                task.paths, reading.sides() or (SQUARE if reading.layout else None), reading.layout
            )
            frames += take.samples()
            facts = take.facts
        else:
            stored = reading.open(*task.paths)
            is_dense = holds_shape(stored.grid, CORNERS_OF_7X7.scene)
            own = Grid.of(stored.grid, stored.grid)
            frames.append(cameras_of(stored, CORNERS_OF_7X7 if is_dense else own))
            facts = stored.facts()
    if len({(frame.shape, frame.dtype) for frame in frames}) > 1:
        raise Error("The inputs differ in size or depth. Name those of one rig.")
    rig = Rig.fit_views(frames, Encoding.of(frames[0], bits, facts), "these inputs")
    rig = rig if reading.orientation == "auto" else replace(rig, orientation=reading.orientation)
    rig.save(output)
    if as_json:
        terminal.print_json({**rig.report, "orientation": rig.orientation})
    else:
        terminal.out.print(f"{rig}\nWrote {output}. Use it with --rig, or lfrt.load(rig=...).")
