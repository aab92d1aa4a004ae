"""Options that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from lfrt.core import terminal
from lfrt.core.errors import Error
from lfrt.runtime.bundle.folder import DEFAULT_MODEL
from lfrt.runtime.engine import Engine
from lfrt.runtime.selection import Position

NUMBER = r"\d+(?:\.\d+)?"

Model = Annotated[
    str | None, typer.Option(help=f"A bundle or a shipped name. Default: {DEFAULT_MODEL}.")
]
Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        help=f"A bundle or a shipped name; several are a chain. Default: {DEFAULT_MODEL}.",
    ),
]
Tiling = Annotated[
    Literal["exact", "paper"],
    typer.Option(help="paper: the published 128-pixel tiles at stride 64."),
]
Select = Annotated[list[str] | None, typer.Option(help="Only these views, as in --select 3,0 3,6.")]
Force = Annotated[
    bool, typer.Option("--force", help="Write the views even if the cameras do not match.")
]
ImageFormat = Annotated[str, typer.Option(help="Of the images written: png, tif, bmp or jpg.")]
Baseline = Annotated[
    str | None,
    typer.Option(
        "--source",
        help="The PyTorch module, as `lfrt build` names it. lfrt finds its own networks.",
    ),
]
Json = terminal.Json


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter that is a dataclass becomes one option for each of its fields."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        each.name: each.annotation for each in own if is_dataclass(each.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def flat(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in fields[name]})
        command(**values)

    listed = [p for each in own for p in fields.get(each.name, {"": each}).values()]
    keywords = [p.replace(kind=p.KEYWORD_ONLY) for p in listed]
    flat.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    flat.__annotations__ = {p.name: p.annotation for p in keywords}
    return flat


def paths_and_positions(
    inputs: list[str], select: list[str] | None
) -> tuple[list[Path], list[Position] | None]:
    """The parser gives an option one value, so the rest of `--select a b` are among the inputs."""
    view = re.compile(rf"\s*\(?({NUMBER}), *({NUMBER})\)?\s*")
    more = [text for text in inputs if select and view.fullmatch(text)]
    wanted = []
    for text in [*(select or []), *more]:
        if not (match := view.fullmatch(text)):
            raise Error(f"--select {text} is not a view. Write ROW,COLUMN, as in --select 3,0 3,6.")
        wanted.append((float(match[1]), float(match[2])))
    if not (paths := [Path(text) for text in inputs if text not in more]):
        raise Error("There is no input. Name a light field.")
    return paths, wanted or None


def describe(engine: Engine) -> dict[str, Any]:
    """What really ran."""
    return {
        "model": engine.manifest.name,
        "random_weights": engine.manifest.random_weights,
        "backend": engine.backend,
        "device": engine.device,
        "precision": engine.precision,
    }
