"""The frame sizes for which a graph is right, as a condition on `height` and `width`."""

import ast
import math
import operator
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: all,
    ast.Or: any,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (abs, float, int, max, min, round, math.ceil, math.floor, math.sqrt, math.trunc)
}


def exactly(sizes: Iterable[tuple[int, int]]) -> str:
    return " or ".join(f"(width == {width} and height == {height})" for height, width in sizes)


@lru_cache(maxsize=1024)
def holds(condition: str | None, height: int, width: int) -> bool:
    """A bundle holds no code, so only arithmetic and comparisons are understood."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name):
                return {"height": height, "width": width}[name]
            case ast.UnaryOp(kind, operand):
                return OPERATORS[type(kind)](value(operand))
            case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
                return OPERATORS[type(kind)](value(left), value(right))
            case ast.BoolOp(kind, parts):
                return OPERATORS[type(kind)](map(value, parts))
            case ast.Call(ast.Name(name), arguments, []):
                return FUNCTIONS[name](*map(value, arguments))
        raise ValueError(f"{ast.unparse(node)} is not arithmetic on the sides")

    try:
        return condition is None or bool(value(ast.parse(condition, mode="eval").body))
    except ArithmeticError:
        return False
