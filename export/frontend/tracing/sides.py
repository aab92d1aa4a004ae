"""A frame's sides as symbols: the numbers that are made of them, and what is assumed of them."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._guards import ShapeGuard
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from lfrt.core.limits import MAX_SIDE
from lfrt.runtime.bundle.sizes import FUNCTIONS

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Conditions are judged from this side up. Smaller frames are compared with the module itself.
MIN_SIDE = 8
SOME_SIDES = (*range(MIN_SIDE, 41), 63, 64, 100, 255, 256, 541, 720, 1080, 1920, 4099, MAX_SIDE)


class IrregularError(Exception):
    """The module cannot be stated for every size. The message is the reason."""


class Side(NamedTuple):
    """An axis that follows the frame. It is `factor` times the symbol of that name."""

    name: str
    example: int  # the axis's length as it is traced
    factor: int = 1


SymbolicShape = Sequence[int | Side]


def example_of(number: object) -> Any:
    """A symbolic number's value at the traced size. Asking assumes nothing."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


@dataclass(frozen=True)
class Formula:
    """A number or a condition that follows the sides."""

    expression: sympy.Basic

    @cached_property
    def symbols(self) -> list[sympy.Symbol]:
        return sorted(self.expression.free_symbols, key=str)

    @cached_property
    def text(self) -> str:
        return str(PythonPrinter().doprint(self.expression))

    @cached_property
    def function(self) -> Callable[..., Any]:
        """Of `symbols`, in Python's own arithmetic, as the module computes it."""
        return _compiled(f"lambda {', '.join(map(str, self.symbols))}: {self.text}")

    def at(self, values: Mapping[sympy.Symbol, int]) -> Any:
        return self.function(*(values[symbol] for symbol in self.symbols))


@lru_cache(maxsize=4096)
def _compiled(source: str) -> Callable[..., Any]:
    """The source is sympy's print of an expression, and never a user's text."""
    function: Callable[..., Any] = eval(source, {"math": math, "torch": torch})
    return function


def smaller(first: int, second: int) -> Any:
    """If one of them is the smaller at every usual size, that is assumed. A minimum would stay in
    every later length, and a few dozen of those take sympy minutes."""
    difference = first - second
    if not isinstance(difference, torch.SymInt):
        return first if difference <= 0 else second
    formula = Formula(difference.node.expr)
    corners = itertools.product((MIN_SIDE, MAX_SIDE), repeat=len(formula.symbols))
    differences = [example_of(difference), *itertools.starmap(formula.function, corners)]
    if max(differences) <= 0 and first <= second:
        return first
    if min(differences) >= 0 and first >= second:
        return second
    return torch.sym_min(first, second)


class Assumption(NamedTuple):
    formula: Formula
    line: str  # of the user's code


class Place(NamedTuple):
    """Where a symbol can be read: that axis of that input, over the factor."""

    side: Side
    input: int
    axis: int


class _Guards(list[Any]):
    """PyTorch appends to this whenever code acts on a symbol's value."""

    def __init__(self, line: Callable[[], str]) -> None:
        super().__init__()
        self.assumptions: list[Assumption] = []
        self._line = line

    def append(self, guard: ShapeGuard) -> None:
        super().append(guard)
        self.assumptions.append(Assumption(Formula(guard.expr), self._line()))


class Sides:
    """The symbols of one trace."""

    def __init__(self, shapes: Sequence[SymbolicShape], line: Callable[[], str]) -> None:
        self.environment = ShapeEnv(duck_shape=False, specialize_zero_one=False)
        self.environment.guards = self._guards = _Guards(line)
        self.places: dict[sympy.Symbol, Place] = {}
        self._last_places: dict[sympy.Symbol, Place] = {}
        self._numbers: dict[str, Any] = {}
        self.shapes = [
            [self._length(side, index, axis) for axis, side in enumerate(shape)]
            for index, shape in enumerate(shapes)
        ]

    def _length(self, side: int | Side, index: int, axis: int) -> Any:
        if isinstance(side, int):
            return side
        if side.name not in self._numbers:
            value = side.example // side.factor
            source = ConstantSource(side.name)
            symbol: Any = self.environment.create_symbol(value, source, DimDynamic.DYNAMIC)
            self.environment.constrain_symbol_range(symbol, 1, MAX_SIDE)
            self._numbers[side.name] = self.environment.create_symintnode(symbol, hint=value)
            self.places[symbol] = Place(side, index, axis)
        self._last_places[self._numbers[side.name].node._expr] = Place(side, index, axis)
        return self._numbers[side.name] * side.factor

    def read_from_the_last_input(self) -> None:
        """Of those that have a symbol, in place of the first."""
        self.places = self._last_places

    def values_in(self, shapes: Sequence[Sequence[int]]) -> dict[sympy.Symbol, int]:
        return {s: shapes[p.input][p.axis] // p.side.factor for s, p in self.places.items()}

    def grows_with_every_pixel(self, count: int) -> bool:
        """Whether a count grows with every pixel, as that of a loop over rows does."""
        if not isinstance(count, torch.SymInt) or not (formula := Formula(count.node.expr)).symbols:
            return False
        counts = [formula.function(*[n] * len(formula.symbols)) for n in range(MIN_SIDE, 64)]
        return all(a < b for a, b in itertools.pairwise(counts))

    def symbolic(self, shape: Sequence[int]) -> list[Any] | None:
        """A shape that holds the traced height and width once each, in terms of their symbols.

        This is a guess, which rests on the two being primes. The result is tested at other sizes.
        """
        lengths: list[Any] = list(shape)
        for name in ("height", "width"):
            number = self._numbers.get(name)
            axes = [n for n, length in enumerate(shape) if length % example_of(number or 1) == 0]
            if number is None or len(axes) != 1:
                return None
            lengths[axes[0]] = lengths[axes[0]] // example_of(number) * number
        return lengths

    def assumptions(self) -> list[Assumption]:
        """Those that some frame would break, apart from the very smallest."""
        distinct = {
            assumption.formula: assumption for assumption in reversed(self._guards.assumptions)
        }
        return [
            assumption
            for assumption in reversed(distinct.values())
            if not all(self._outcomes(assumption))
        ]

    def _outcomes(self, assumption: Assumption) -> list[bool]:
        """At every side for one symbol. For more, at some, and around each number in it."""
        formula = assumption.formula
        near = {int(n) + step for n in re.findall(r"\b\d+\b", formula.text) for step in (-1, 0, 1)}
        sides = sorted({*SOME_SIDES, *(n for n in near if MIN_SIDE <= n <= MAX_SIDE)})
        lines = []
        for symbol in formula.symbols:
            factor = self.places[symbol].side.factor
            tried_sides = range(MIN_SIDE, MAX_SIDE + 1) if len(formula.symbols) == 1 else sides
            lines.append(sorted({max(2, -(-side // factor)) for side in tried_sides}))
        if len(lines) > 2:
            lines = [line[::5] for line in lines]
        return [_holds(formula, values) for values in itertools.product(*lines)]

    def pinned(self) -> Assumption | None:
        """An assumption that leaves almost no other size, as when a side became a plain number."""
        for assumption in self.assumptions():
            is_equation = isinstance(assumption.formula.expression, sympy.Eq)
            if is_equation and sum(outcomes := self._outcomes(assumption)) < len(outcomes) / 200:
                return assumption
        return None

    def condition(self) -> str | None:
        """In the words of a bundle. None if the trace holds for any frame."""

        def in_pixels(found: re.Match[str]) -> str:
            side = next(p.side for symbol, p in self.places.items() if str(symbol) == found[0])
            return side.name if side.factor == 1 else f"({side.name} // {side.factor})"

        terms = []
        for assumption in self.assumptions():
            text = re.sub(r"\bs\d+\b", in_pixels, assumption.formula.text)
            text = re.sub(r"\b(math\.|torch\._?sym_)", "", text)
            if unknown := set(re.findall(r"(\w+)\(", text)) - FUNCTIONS.keys():
                raise IrregularError(f"it branches on the {min(unknown)} of a side")
            terms.append(f"({text})" if " or " in text else text)
        return " and ".join(terms) or None


def _holds(formula: Formula, values: Sequence[int]) -> bool:
    try:
        return bool(formula.function(*values))
    except ArithmeticError:
        return False
