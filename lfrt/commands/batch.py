"""`lfrt batch`: a folder of scenes, or a camera rig's videos."""

from collections import Counter
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from lfrt.batch.cluster import run_on_ray
from lfrt.batch.job import BatchJob, Outcome
from lfrt.batch.ledger import Ledger
from lfrt.batch.tasks import Task, find_tasks, left_out
from lfrt.batch.worker import Worker
from lfrt.commands import options, parsing
from lfrt.core import terminal
from lfrt.core.errors import Error
from lfrt.core.rig import Rig
from lfrt.outputs.form import Form, Kind
from lfrt.runtime.bundle.folder import open_bundle, shipped_names
from lfrt.scenes import ModelChoice
from lfrt.settings import DisplayOptions, EngineOptions, InputOptions, ViewOptions


def batch(
    inputs: Annotated[
        list[Path],
        typer.Argument(
            help="Scenes, folders of them, folders of a rig's videos, or each camera's file."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for all outputs.")],
    to: Annotated[Kind, typer.Option(help="What to write for each input.")] = "views",
    model: options.Models = None,
    running: EngineOptions = EngineOptions(),
    reading: InputOptions = InputOptions(),
    spread: ViewOptions = ViewOptions(),
    wishes: DisplayOptions = DisplayOptions(),
    rig: options.RigChoice = "auto",
    select: options.Select = None,
    force: options.Force = False,
    image_format: options.ImageFormat = "png",
    segment: Annotated[
        int | None, typer.Option(min=1, help="Cut each take into outputs of this many frames.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="On Ray. Default: one for each GPU, or machine.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Process many light fields. Run it again, and it does only what is missing or out of date.

    Example: lfrt batch cam0.mp4 cam1.mp4 cam2.mp4 cam3.mp4 -o out/ --to quilt
    """
    form = Form(to, image_format, parsing.positions(select), spread, wishes)
    if workers and not ray:
        raise Error("--workers goes with --ray. One process already uses every core.")
    if rig not in ("auto", "none"):
        Rig.load(rig)  # refuse a bad one at once
    job = BatchJob(
        ModelChoice(tuple(map(_as_workers_find_it, model or ()))),
        form,
        running,
        reading,
        force,
        rig if rig in ("auto", "none") else str(Path(rig).resolve()),
        Ledger(output.resolve()),
    )
    tasks = find_tasks(inputs, output, reading.layout is not None)
    has_takes = any(task.is_take for task in tasks)
    if segment and not has_takes:
        raise Error("--segment cuts takes, and these inputs hold none. Leave it out.")
    if has_takes:
        form.check_for_takes()
    if unused := left_out(inputs, tasks):
        terminal.aside.print(f"Not light fields, and so not used: {', '.join(map(str, unused))}")
    outcomes: list[Outcome] = []
    with job.ledger.claimed():
        tasks = list(job.named(tasks, segment))
        with (
            terminal.progress_bar("Processing", len(tasks)) as reach,
            closing(_outcomes(job, tasks, ray, workers, reach)) as results,
        ):
            for outcome in results:
                outcomes.append(outcome)
                if outcome.state == "failed":
                    terminal.aside.print(f"failed: {outcome.name}: {outcome.detail}")
                for note in outcome.notes:
                    terminal.aside.print(f"warning: {outcome.name}: {note}")
        failed = {outcome.name for outcome in outcomes if outcome.state == "failed"}
        for line in job.remove_stale_segments(tasks, failed):
            terminal.aside.print(line)
    counts = Counter(outcome.state for outcome in outcomes)
    if as_json:
        terminal.print_json({"outputs": [outcome._asdict() for outcome in sorted(outcomes)]})
    else:
        for outcome in outcomes:
            if outcome.state == "made" and outcome.detail:
                terminal.out.print(f"Wrote {output / outcome.detail}")
        terminal.out.print(
            f"Made {counts['made']} in {output}; {counts['skipped']} were up to date."
        )
    if counts["failed"]:
        raise Error(
            f"{counts['failed']} of {len(tasks)} failed, as named above. Mend those and rerun."
        )


def _as_workers_find_it(model: str) -> str | Path:
    path = open_bundle(model).path
    return model if model in shipped_names() and path != Path(model) else path.resolve()


def _outcomes(
    job: BatchJob,
    tasks: list[Task],
    ray: str | None,
    workers: int | None,
    reach: Callable[[float], None],
) -> Generator[Outcome, None, None]:
    settled = {task: job.settled(task) for task in tasks}
    yield from filter(None, settled.values())
    if not (pending := [task for task in tasks if not settled[task]]):
        return
    done = float(len(tasks) - len(pending))

    def advanced(share: float) -> None:
        nonlocal done
        reach(done := done + share)

    with ExitStack() as resources:
        if ray:
            results = run_on_ray(job, pending, ray, workers)
        else:
            worker = resources.enter_context(closing(Worker(job)))
            results = worker.run(pending, advanced)
        for count, outcome in enumerate(resources.enter_context(closing(results)), 1):
            advanced(len(tasks) - len(pending) + count - done)
            yield outcome
