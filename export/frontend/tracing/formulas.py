"""A number that follows the sides, as ONNX nodes that give exactly what Python does.

Python works in doubles, and engines do not. So a formula with floats in it becomes whole-number
arithmetic where that gives the same at every side, and otherwise a table.
"""

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
from numpy.typing import NDArray

from lfrt.core.limits import MAX_SIDE
from lfrt.export.frontend.tracing.sides import Formula, IrregularError, Sides
from lfrt.graphs.graph import Builder

# By the names of sympy's classes and PyTorch's. Sides are never negative, so Div rounds down.
INTEGER_OPERATORS = {
    "Add": "Add",
    "Mul": "Mul",
    "Max": "Max",
    "Min": "Min",
    "Mod": "Mod",
    "PythonMod": "Mod",
}
QUOTIENTS = ("FloorDiv", "CleanDiv")
FLOAT_OPERATORS = {
    **{name: name for name in ("Add", "Mul", "Max", "Min", "Pow")},
    "FloatPow": "Pow",
    "FloatTrueDiv": "Div",
    "IntTrueDiv": "Div",
    "OpaqueUnaryFn_sqrt": "Sqrt",
    "ToFloat": "Identity",
}
LARGEST_DIVISOR = 1024


class FormulaWriter:
    """Its results are scalars, in int64 or float32."""

    def __init__(self, builder: Builder, sides: Sides) -> None:
        self._builder = builder
        self._sides = sides
        self._cached: Callable[[sympy.Basic], ir.Value] = functools.cache(self._write)

    def __call__(self, formula: Formula) -> ir.Value:
        return self._cached(formula.expression)

    def _write(self, expression: sympy.Expr) -> ir.Value:
        value = self._nodes(expression)
        value.dtype = ir.DataType.INT64 if expression.is_integer else ir.DataType.FLOAT
        value.shape = ir.Shape([])
        return value

    def _nodes(self, expression: sympy.Expr) -> ir.Value:
        builder = self._builder
        kind = type(expression).__name__
        if expression.is_number:
            is_integer = expression.is_integer
            return (
                builder.constant(int(expression))
                if is_integer
                else builder.constant(float(expression), "f4")
            )
        if expression.is_Symbol:
            return self._side(expression)
        if all(term.is_integer for term in (expression, *expression.args)):
            operands = list(map(self._cached, expression.args))
            if kind in INTEGER_OPERATORS:
                return functools.reduce(
                    functools.partial(builder.add, INTEGER_OPERATORS[kind]), operands
                )
            if kind in QUOTIENTS:
                dividend, divisor = operands
                return self._floor_division(dividend, divisor, expression.args[0].is_nonnegative)
            if kind in ("Pow", "PowByNatural") and expression.args[1].is_number:
                factors = operands[:1] * int(expression.args[1])
                return functools.reduce(functools.partial(builder.add, "Mul"), factors)
        if len(expression.free_symbols) == 1:
            return self._of_one_side(Formula(expression))
        return self._in_floats(expression, kind)

    def _side(self, symbol: sympy.Symbol) -> ir.Value:
        builder = self._builder
        place = self._sides.places[symbol]
        source = builder.graph.inputs[place.input]
        length = builder.add("Shape", source, start=place.axis, end=place.axis + 1)
        length = builder.add("Squeeze", length, builder.constant([0]))
        factor = place.side.factor
        return length if factor == 1 else builder.add("Div", length, builder.constant(factor))

    def _floor_division(self, dividend: ir.Value, divisor: ir.Value, is_natural: bool) -> ir.Value:
        add = self._builder.add
        if not is_natural:  # ONNX rounds toward zero
            dividend = add("Sub", dividend, add("Mod", dividend, divisor))
        return add("Div", dividend, divisor)

    def _of_one_side(self, formula: Formula) -> ir.Value:
        builder = self._builder
        [symbol] = formula.symbols
        sides = range(MAX_SIDE // self._sides.places[symbol].side.factor + 1)
        table = np.array([_value_or_zero(formula, side) for side in sides])
        side = self._cached(symbol)
        if not formula.expression.is_integer:
            return self._as_one_operation(table, side) or builder.add(
                "Gather", builder.constant(table, np.float32), side
            )
        if not (line := _staircase(table)):
            return builder.add("Gather", builder.constant(table), side)
        slope, offset, divisor = map(builder.constant, line)
        dividend = builder.add("Add", builder.add("Mul", side, slope), offset)
        return self._floor_division(dividend, divisor, line[1] >= -line[0])

    def _as_one_operation(self, table: NDArray[Any], side: ir.Value) -> ir.Value | None:
        """A multiple of the side, or a number over it, if float32 gives that just as the table."""
        sides = np.arange(1, len(table), dtype="f4")
        wanted = table[1:].astype("f4")
        for operator, function in (("Mul", np.multiply), ("Div", np.divide)):
            if np.array_equal(function(wanted[0], sides), wanted):
                as_float = self._builder.add("Cast", side, to=ir.DataType.FLOAT)
                return self._builder.add(
                    operator, self._builder.constant(wanted[0], "f4"), as_float
                )
        return None

    def _in_floats(self, expression: sympy.Expr, kind: str) -> ir.Value:
        """For a formula of both sides, which no table holds."""
        if kind not in FLOAT_OPERATORS or expression.is_integer:
            raise IrregularError(f"it rounds a fraction of both sides, {Formula(expression).text}")
        add = self._builder.add
        first, *others = (
            add("Cast", self._cached(a), to=ir.DataType.FLOAT) for a in expression.args
        )
        if not others:
            return add(FLOAT_OPERATORS[kind], first)
        return functools.reduce(functools.partial(add, FLOAT_OPERATORS[kind]), others, first)


def _value_or_zero(formula: Formula, side: int) -> Any:
    try:
        return formula.function(side)
    except (ArithmeticError, ValueError):  # the module fails at this side too
        return 0


def _staircase(table: NDArray[Any]) -> tuple[int, int, int] | None:
    """(a, b, c) such that the table is (a·side + b) // c from side 1 on."""
    rise = Fraction(int(table[-1] - table[1]), len(table) - 2).limit_denominator(LARGEST_DIVISOR)
    for largest in (8, 64, LARGEST_DIVISOR):
        slope, divisor = rise.limit_denominator(largest).as_integer_ratio()
        products = slope * np.arange(1, len(table))
        offset = int((table[1:] * divisor - products).max())
        if np.array_equal((products + offset) // divisor, table[1:]):
            return slope, offset, divisor
    return None
