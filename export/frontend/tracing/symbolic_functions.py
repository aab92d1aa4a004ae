"""PyTorch's functions that would turn a side into a plain number before the tape saw it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lfrt.export.frontend.tracing import resampling
from lfrt.export.frontend.tracing.decompositions import Decomposition, affine_grid, linspace
from lfrt.export.frontend.tracing.tape import Tape


class SymbolicFunctions(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape
        self._replacements: dict[Any, Decomposition] = {
            functional.affine_grid: affine_grid,
            functional.avg_pool2d: partial(resampling.pooled_whole, torch.mean),
            functional.interpolate: partial(resampling.interpolate, tape),
            functional.max_pool2d: partial(resampling.pooled_whole, torch.amax),
            torch.linspace: linspace,
            torch.as_tensor: _literal,
            torch.tensor: _literal,
            Tensor.new_tensor: lambda x, numbers, **kind: _literal(
                numbers, **{"dtype": x.dtype} | kind
            ),
        }

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in self._replacements:
            leaves = torch.utils._pytree.arg_tree_leaves(*args, **kwargs)
            flat = [
                n for leaf in leaves for n in (leaf if isinstance(leaf, torch.Size) else [leaf])
            ]
            if any(map(self._tape.varies, flat)):
                result = self._replacements[func](*args, **kwargs)
                if result is not NotImplemented:
                    return result
        return func(*args, **kwargs)


def _literal(
    numbers: float | Sequence[Any] | Tensor, dtype: torch.dtype | None = None, **placing: object
) -> Any:
    """`torch.tensor`, of numbers that follow the sides."""
    if isinstance(numbers, Tensor):
        return NotImplemented

    def stacked(item: float | Sequence[Any]) -> Tensor:
        if isinstance(item, Sequence):
            return torch.stack(list(map(stacked, item)))
        is_integer = isinstance(item, int | torch.SymInt)
        return torch.add(torch.zeros((), dtype=torch.int64 if is_integer else torch.float32), item)

    return stacked(numbers).to(dtype) if dtype else stacked(numbers)
