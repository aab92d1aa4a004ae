"""The comparisons that a module makes of its tensors' sides, noted and, if wanted, overruled."""

import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lfrt.export.frontend.tape.sites import Key, Sites, is_users

ARITHMETIC = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
LONGEST_FORMULA = 2000  # a sum that grows in a loop stops being followed


class Decision(NamedTuple):
    formula: str  # `{3}` stands for the fourth side that was read
    outcome: bool


class SizeWatcher(TorchFunctionMode):
    """The user's code gets its sides as numbers that remember how they were made."""

    def __init__(self, forced: Mapping[Key, bool] | None = None) -> None:
        super().__init__()
        self.sides: dict[Key, int] = {}
        self.decisions: dict[Key, Decision] = {}
        self._forced, self._sites = forced or {}, Sites()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _READ_SIDES and _called_by_user():
            return (
                torch.Size(map(self._side, result))
                if isinstance(result, tuple)
                else self._side(result)
            )
        return result

    def _side(self, value: int) -> int:
        self.sides[self._sites.key("side")] = value
        side: int = _traced(value, f"{{{len(self.sides) - 1}}}", self)
        return side

    def decide(self, formula: str, outcome: bool) -> bool:
        if not is_users(sys._getframe(2).f_code.co_filename):
            return outcome
        key = self._sites.key("decision")
        self.decisions[key] = Decision(formula, self._forced.get(key, outcome))
        return self.decisions[key].outcome


_READ_SIDES = (Tensor.shape.__get__, Tensor.size, Tensor.numel, torch.numel)  # type: ignore[attr-defined]


def _called_by_user() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name == "__torch_function__":  # of other modes
        frame = frame.f_back
    return is_users(frame.f_code.co_filename)


class _Int(int):
    __hash__ = int.__hash__


class _Float(float):
    __hash__ = float.__hash__


def _traced(value: Any, formula: str, watcher: SizeWatcher) -> Any:
    if type(value) not in (int, float) or len(formula) > LONGEST_FORMULA:
        return value
    number: Any = (_Int if type(value) is int else _Float)(value)
    number.formula, number.watcher, number.plain = formula, watcher, value
    return number


def _binary(name: str, sign: str, swapped: bool) -> Callable[[Any, Any], Any]:
    def method(own: Any, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        ours = getattr(other, "watcher", None) is own.watcher
        plain = getattr(other, "plain", other)
        pair = [
            (own.plain, own.formula),
            (plain, vars(other)["formula"] if ours else f"({plain + 0:.17g})"),
        ]
        (left, first), (right, second) = pair[::-1] if swapped else pair
        value, formula = getattr(operator, name)(left, right), f"({first} {sign} {second})"
        if name in COMPARISONS:
            return own.watcher.decide(formula, bool(value))
        return _traced(value, formula, own.watcher)

    return method


for _kind in (_Int, _Float):
    for _name, _sign in (ARITHMETIC | COMPARISONS).items():
        setattr(_kind, f"__{_name}__", _binary(_name, _sign, False))
    for _name, _sign in ARITHMETIC.items():
        setattr(_kind, f"__r{_name}__", _binary(_name, _sign, True))
    for _name, _method in {
        "__bool__": lambda n: n.watcher.decide(f"({n.formula} != 0)", bool(n.plain)),
        "__neg__": lambda n: _traced(-n.plain, f"(-{n.formula})", n.watcher),
        "__abs__": lambda n: _traced(abs(n.plain), f"abs({n.formula})", n.watcher),
        "__ceil__": lambda n: _traced(n.plain.__ceil__(), f"ceil({n.formula})", n.watcher),
        "__floor__": lambda n: _traced(n.plain.__floor__(), f"floor({n.formula})", n.watcher),
        "__reduce_ex__": lambda n, _: (type(n.plain), (n.plain,)),
    }.items():
        setattr(_kind, _name, _method)
