"""What both command lines share: errors as one line, and text that is never markup."""

import json
import logging
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

import typer
from rich import progress
from rich.console import Console
from rich.table import Table

from lfrt.core.errors import Error

Item = TypeVar("Item")
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
aside = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def new_app(**settings: Any) -> typer.Typer:
    return typer.Typer(
        add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **settings
    )


def _take_over_process() -> None:
    log = logging.getLogger("lfrt")
    log.addHandler(logging.StreamHandler())
    log.propagate = False
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that scratch files are removed


def run(app: typer.Typer, name: str) -> None:
    _take_over_process()
    try:
        app(prog_name=name)
    except Error as error:
        aside.print(f"error: {error}")
        sys.exit(1)
    except MemoryError:
        aside.print("error: Memory ran out. Use a smaller input, or set --memory-limit.")
        sys.exit(1)


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    return progress.track(
        items, description, console=aside, transient=True, disable=not aside.is_terminal
    )


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes how much is done."""
    with progress.Progress(console=aside, transient=True, disable=not aside.is_terminal) as bar:
        task = bar.add_task(description, total=total)
        yield lambda done: bar.update(task, completed=done)


@contextmanager
def steps(first: str = "", *, logged: bool = False) -> Iterator[Callable[[str], None]]:
    """For work of unknown length. Yield a function that names the step under way.

    With `logged`, each step is also a line where there is no terminal.
    """
    columns = progress.BarColumn(), progress.TimeElapsedColumn()
    label = progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(
        *columns, label, console=aside, transient=True, disable=not aside.is_terminal
    ) as bar:
        task = bar.add_task(first, total=None)
        started = time.monotonic()

        def announce(step: str) -> None:
            bar.update(task, description=step)
            if logged and not aside.is_terminal:
                aside.print(f"[{time.monotonic() - started:4.0f} s] {step}")

        yield announce


def print_json(content: Any) -> None:
    """NaN, which JSON lacks, becomes null."""
    print(json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=1))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    width = None if out.is_terminal else 200
    Console(markup=False, highlight=False, emoji=False, width=width).print(table)
