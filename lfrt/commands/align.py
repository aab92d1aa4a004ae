"""`lfrt align`: a rig's corrections, from ordinary frames."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from lfrt.batch.tasks import find_tasks
from lfrt.commands import options
from lfrt.core import terminal
from lfrt.core.crops import cameras_of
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
    layout: options.Layout = None,
    grid: options.Grid = None,
    key: options.Key = None,
    orientation: options.Orientation = "auto",
    as_json: options.Json = False,
) -> None:
    """Find each camera's geometric and colour correction, with no chart.

    Example: lfrt align cam0.mp4 cam1.mp4 cam2.mp4 cam3.mp4 -o rig.json
    """
    refuse_existing(output)
    reading, frames = InputOptions(layout, grid, key, orientation), []
    if not layout and all(path.suffix.lower() in images.SUFFIXES for path in inputs):
        frames.append(cameras_of(reading.open(*inputs), 2, 7))
    else:
        for task in find_tasks(inputs, output, layout is not None):
            frames += (
                Take(task.paths, 2, layout).samples()
                if task.is_take
                else [cameras_of(reading.open(*task.paths), 2, 7)]
            )
    rig = Rig.fit(frames)
    rig = rig if orientation == "auto" else replace(rig, orientation=orientation)
    rig.save(output)
    if as_json:
        terminal.print_json({**rig.report, "orientation": rig.orientation})
    else:
        terminal.out.print(f"{rig}\nWrote {output}. Use it with --rig, or lfrt.load(rig=...).")
