"""Options that take several values, as in `--select 3,0 3,6`, and the parsers of their values."""

import ast
from collections.abc import Callable
from typing import Any

from typer.core import TyperCommand

from lfrt.core.errors import Error
from lfrt.core.orientation import Position
from lfrt.core.units import parse_pair


def position(text: str) -> Position:
    try:
        row, column = map(float, text.strip(" ()").split(","))
    except ValueError:
        raise Error(
            f"--select {text} is not a view. Write ROW,COLUMN, as in --select 3,0 3,6."
        ) from None
    return row, column


def positions(texts: list[str] | None) -> tuple[Position, ...] | None:
    return tuple(dict.fromkeys(map(position, texts))) if texts else None


def size(text: str) -> tuple[int, int]:
    """WIDTHxHEIGHT as (height, width)."""
    return parse_pair(text, "--size", "1920x1080")[::-1]


def assignment(text: str) -> tuple[str, Any]:
    """A value is a Python literal, or else text."""
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise Error(f"{text} is not NAME=VALUE. Write it as in --arg channels=32.")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def places(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise Error(f"--cameras {text} is not a list of places. Write it as in 2,5.") from None


def target(text: str) -> str:
    if not text.removeprefix("sm").isdigit():
        raise Error(f"--target {text} is not a GPU architecture. Write it as in sm89.")
    return text


# Each goes on taking words for as long as its parser does. None takes any path.
SEVERAL: dict[str, Callable[[str], object] | None] = {
    "--select": position,
    "--size": size,
    "--arg": assignment,
    "--input": assignment,
    "--target": target,
    "--calibration": None,
    "--check": None,
}


class Command(TyperCommand):
    """The library gives an option one value, so `--size a b` becomes `--size a --size b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: dict[str, Any] = {
            name: p for p in self.params for name in p.opts if name[0] == "-"
        }
        words: list[str] = []
        current = ""
        has_argument = False
        for word in args:
            is_value = bool(words) and words[-1] in options and not options[words[-1]].is_flag
            if not is_value and word.startswith("-"):
                current = word.partition("=")[0]
            elif not is_value:
                if (
                    current in SEVERAL
                    and current in options
                    and options[current].multiple
                    and _takes(current, word, has_argument)
                ):
                    words.append(current)
                else:
                    current = ""
                    has_argument = True
            words.append(word)
        return super().parse_args(ctx, words)


def _takes(option: str, word: str, has_argument: bool) -> bool:
    if (parser := SEVERAL[option]) is None:
        return has_argument  # before the command's own argument, a path may be that
    try:
        parser(word)
    except Error:
        return False
    return True
