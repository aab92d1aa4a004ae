"""A number that varies with the frame, as a function of its sides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

Size = tuple[int, int]

SIDES = ("height", "width", "height * width")


class IrregularError(Exception):
    """The quick tracer cannot state this for every size. The message is the reason."""


class UnsupportedError(IrregularError):
    """The quick tracer lacks an operator."""


@dataclass(frozen=True)
class Fit:
    """slope·side + offset or, if `inverse`, one over that."""

    side: str
    slope: Fraction | float
    offset: int | float
    inverse: bool = False

    @property
    def is_integer(self) -> bool:
        return isinstance(self.slope, Fraction)

    def at(self, size: Size) -> Any:
        value = self.slope * _side(self.side, size) + self.offset
        return (1 / value if value else math.inf) if self.inverse else value

    def gives(self, value: Any, size: Size) -> bool:
        return (
            bool(value == self.at(size))
            if self.is_integer
            else math.isclose(value, self.at(size), rel_tol=1e-6, abs_tol=1e-12)
        )

    def __str__(self) -> str:
        term = self.side if self.slope == 1 else f"{self.slope} * {self.side}"
        if isinstance(self.slope, Fraction) and self.slope.denominator > 1:
            term = f"{self.slope.numerator} * {self.side} // {self.slope.denominator}"
        return f"({term} + {self.offset})" if self.offset else f"({term})"

    def __index__(self) -> int:
        raise UnsupportedError("a setting that ONNX holds fixed follows the frame's size")

    __int__ = __index__


def _side(name: str, size: Size) -> int:
    return (*size, size[0] * size[1])[SIDES.index(name)]


def fit(values: Sequence[Any], sizes: Sequence[Size]) -> Any:
    """The value itself if it is the same at every size, else a `Fit`, else None."""
    if all(value == values[0] or (value != value and values[0] != values[0]) for value in values):
        return values[0]
    if not all(type(value) in (int, float) for value in values):
        return None
    whole = all(type(value) is int for value in values)
    for inverse in (False, True) if all(values) and not whole else (False,):
        first, second = (1 / value if inverse else value for value in values[:2])
        for side in SIDES:
            start, step = _side(side, sizes[0]), _side(side, sizes[1]) - _side(side, sizes[0])
            slope = Fraction(second - first, step) if whole else (second - first) / step
            offset = first - slope * start
            if whole and offset % 1:
                continue
            found = Fit(side, slope, int(offset) if whole else float(offset), inverse)
            if all(map(found.gives, values, sizes)):
                return found
    return None


def agrees(fitted: Any, value: Any, size: Size) -> bool:
    return (
        fitted.gives(value, size) if isinstance(fitted, Fit) else fitted == value or value != value
    )
