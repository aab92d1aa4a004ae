"""Options that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Annotated, Any, Literal

import typer

from lfcore import terminal
from lfcore.errors import Error
from runtime.bundle import DEFAULT_MODEL
from runtime.engine import Engine
from runtime.selection import Position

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


def is_position(text: str) -> bool:
    return bool(re.fullmatch(rf"\(?{NUMBER}, *{NUMBER}\)?", text.strip()))


def positions(texts: list[str]) -> list[Position]:
    if wrong := [text for text in texts if not is_position(text)]:
        raise Error(f"--select {wrong[0]} is not a view. Write ROW,COLUMN, as in --select 3,0 3,6.")
    return [(float(u), float(v)) for u, v in (re.findall(NUMBER, text) for text in texts)]


def describe(engine: Engine) -> dict[str, Any]:
    """What really ran."""
    return {
        "model": engine.manifest.name,
        "random_weights": engine.manifest.random_weights,
        "backend": engine.backend,
        "device": engine.device,
        "precision": engine.precision,
    }
