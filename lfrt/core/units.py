"""Sizes as people write them."""

import re
from typing import Literal

from lfrt.core.errors import Error

PREFIXES = "KMGT"


def parse_bytes(size: int | str) -> int:
    """2GB is 2·10⁹ bytes and 2GiB is 2³¹. A bare number is bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if not match or not float(match[1]):
        raise Error(f"{size!r} is not an amount of memory. Write it as in 2GB or 512MiB.")
    power = PREFIXES.index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def format_bytes(count: float) -> str:
    power = min(max(len(str(int(count))) - 1, 0) // 3, len(PREFIXES))
    return f"{count / 1000**power:.4g}{['', *PREFIXES][power]}B"


def parse_views(text: str) -> tuple[tuple[int, int], tuple[int, int]] | Literal["each"]:
    """The rows and columns that go in and come out, as in 1x2:1x5. One number is a square."""
    if text == "each":
        return "each"
    grid = r"([1-9]\d*)(?:x([1-9]\d*))?"
    if not (match := re.fullmatch(f"{grid}:{grid}", text.strip().lower())):
        raise Error(f"--views {text} is not IN:OUT. Write it as in 2:7 or 1x2:1x5, or as `each`.")
    taken, made = ((int(match[n]), int(match[n + 1] or match[n])) for n in (1, 3))
    return taken, made


def parse_pair(text: str, option: str, example: str) -> tuple[int, int]:
    """Two positive whole numbers, as in 7x7 or 2:7."""
    match = re.fullmatch(r"([1-9]\d*)[x:]([1-9]\d*)", text.strip().lower())
    if not match:
        raise Error(f"{option} {text} is not two positive numbers. Write it as in {example}.")
    return int(match[1]), int(match[2])
