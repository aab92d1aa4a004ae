"""Python's built-ins, made to keep a side symbolic while the user's code is traced.

`int(h / 5)` would otherwise make a plain number, and the trace would hold for one size only.
"""

import builtins
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lfrt.export.frontend.sites import is_users
from lfrt.export.frontend.tracing.sides import SYMBOLIC

# It takes a loop's count, and gives that as a plain number for the length of the loop.
Looping = Callable[[Any], AbstractContextManager[int]]


class _StandIn(type):
    """Its classes convert as `convert` does, and pass for the type that they derive from."""

    convert: Callable[[Any], Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], SYMBOLIC):
            return cls.convert(args[0])
        return cls.__mro__[1](*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        symbolic = torch.SymInt if cls.__mro__[1] is int else torch.SymFloat
        return isinstance(instance, (cls.__mro__[1], symbolic))

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__mro__[1]

    def __hash__(cls) -> int:
        return hash(cls.__mro__[1])


class _Int(int, metaclass=_StandIn):
    dtype = np.dtype(int)  # so that NumPy takes it as one
    convert = staticmethod(torch.sym_int)


class _Float(float, metaclass=_StandIn):
    dtype = np.dtype(float)
    convert = staticmethod(torch.sym_float)


def _extreme(plain: Callable[..., Any], symbolic: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        numbers = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
        if kwargs or not any(isinstance(number, SYMBOLIC) for number in numbers):
            return plain(*args, **kwargs)
        return functools.reduce(symbolic, numbers)

    return extreme


def _length(container: Any) -> int:
    return (
        container.shape[0] if isinstance(container, Tensor) and container.ndim else len(container)
    )


class _Range:
    """A range that ends at a symbol."""

    def __init__(self, looping: Looping, start: int, stop: int, step: int) -> None:
        self._looping = looping
        self._start = start
        self._step = step
        self._count = (stop - start + step - (1 if step > 0 else -1)) // step

    def _numbers(self, count: int) -> range:
        return range(self._start, self._start + count * self._step, self._step)

    def __iter__(self) -> Iterator[int]:
        with self._looping(self._count) as count:
            yield from self._numbers(count)

    def __reversed__(self) -> Iterator[int]:
        with self._looping(self._count) as count:
            yield from reversed(self._numbers(count))

    def __len__(self) -> int:
        return int(self._count)

    def __getitem__(self, index: int) -> Any:
        return self._numbers(len(self))[index]


def _range(looping: Looping, *ends: int) -> Any:
    if not any(isinstance(end, torch.SymInt) for end in ends):
        return range(*ends)
    start, stop, step = (0, ends[0], 1) if len(ends) == 1 else (*ends, 1)[:3]
    if isinstance(start, torch.SymInt) or isinstance(step, torch.SymInt):
        # As in range(0, 5 * h, h), whose count is plain and whose numbers are not.
        count = (stop - start + step - (1 if step > 0 else -1)) // step
        return (start + n * step for n in _Range(looping, 0, count, 1))
    return _Range(looping, start, stop, step)


def _users_globals(network: nn.Module) -> list[dict[str, Any]]:
    """Of the network's classes, and of every loaded file that is not an installed package's."""
    network_modules = {type(module).__module__ for module in network.modules()}
    found = []
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not is_users(file):
            continue
        is_lfrts = name.split(".")[0] == "lfrt" and not name.startswith("lfrt.nets")
        if name in network_modules or not (is_lfrts or "-packages" in file):
            found.append(vars(module))
    return found


@contextmanager
def symbolic_builtins(network: nn.Module, looping: Looping, *, types: bool) -> Iterator[None]:
    """`types` says whether `int` and `float` are among them."""
    stand_ins = {
        "len": _length,
        "max": _extreme(builtins.max, torch.sym_max),
        "min": _extreme(builtins.min, torch.sym_min),
        "range": functools.partial(_range, looping),
    }
    if types:
        stand_ins |= {"int": _Int, "float": _Float}
    with ExitStack() as restore:
        for names in _users_globals(network):
            for name in stand_ins.keys() - names.keys():
                names[name] = stand_ins[name]
                restore.callback(names.pop, name, None)
        yield
