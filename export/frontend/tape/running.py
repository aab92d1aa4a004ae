"""One run of a module on tensors with no pixels, and what it called."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from lfrt.export.frontend.tape.decisions import Decision, SizeWatcher
from lfrt.export.frontend.tape.decompositions import decomposed
from lfrt.export.frontend.tape.fitting import IrregularError
from lfrt.export.frontend.tape.sites import Key, Sites, line_of

aten = torch.ops.aten
# It would print a traceback for every size that a module refuses.
logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)

LONGEST_LITERAL = 8  # a longer tensor of Python numbers is compared, but not fitted
LARGEST_CONSTANT = 2**18  # in a survey, a larger one gets no values either
# Takes an operator, its arguments with the tensors, its results, and its key.
Listener = Callable[[Any, Sequence[Any], Mapping[str, Any], Any, Key], None]


class TooLongError(IrregularError):
    """The run passed its budget of operations."""


@dataclass
class Run:
    calls: dict[Key, tuple[Any, ...]] = field(default_factory=dict)  # each one's plain arguments
    counts: Mapping[Any, int] = field(default_factory=dict)  # of calls at each site
    sides: dict[Key, int] = field(default_factory=dict)
    decisions: dict[Key, Decision] = field(default_factory=dict)


def storage_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def written(func: Any) -> bool:
    """Whether it is an in-place operator."""
    first = func._schema.arguments[0].alias_info if func._schema.arguments else None
    return bool(first and first.is_write)


class _Mode(TorchDispatchMode):
    def __init__(self, sites: Sites, listener: Listener | None, budget: int, survey: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fake = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.calls: dict[Key, tuple[Any, ...]] = {}
        self._sites, self._listener, self._budget, self._survey = sites, listener, budget, survey
        self._hold_pixels: set[StorageWeakRef] = (
            set()
        )  # real tensors that the picture was written to

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # questions about a tensor, such as its device
            return func(*args, **kwargs)
        leaves = pytree.arg_tree_leaves(*args, **kwargs)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        blank = any(
            isinstance(t, FakeTensor) or storage_of(t) in self._hold_pixels for t in tensors
        )
        if blank and (replacement := decomposed(func)):
            with self:
                if (result := replacement(*args, **kwargs)) is not NotImplemented:
                    return result
        key = self._sites.key(str(func)) if self._budget else ((), "", 0)
        if self._budget:
            self.calls[key] = _plain_arguments(func, leaves)
            if len(self.calls) > self._budget:
                raise TooLongError(
                    f"it makes over {self._budget:,} tensor operations in Python, as at "
                    f"{line_of(key)}"
                )
        if self._survey and not tensors and args and isinstance(args[0], list):
            blank = torch.Size(args[0]).numel() > LARGEST_CONSTANT
        elif self._survey and not blank and func is aten.expand.default:
            blank = abs(torch.Size(args[1]).numel()) > LARGEST_CONSTANT
        if self._listener and written(func):
            self._listener(func, args, kwargs, None, key)  # while the old values are still there
        result = self._blank(func, args, kwargs) if blank else func(*args, **kwargs)
        if self._listener and not written(func):
            self._listener(func, args, kwargs, result, key)
        return result

    def _blank(self, func: Any, args: Any, kwargs: Any) -> Any:
        real_first = args and isinstance(args[0], Tensor) and not isinstance(args[0], FakeTensor)
        if real_first and func.is_view and storage_of(args[0]) in self._hold_pixels:
            return func(*args, **kwargs)
        with self.fake:
            faked = pytree.tree_map_only(Tensor, self._faked, (args, kwargs))
            result = func(*faked[0], **faked[1])
        if real_first and written(func):
            self._hold_pixels.add(storage_of(args[0]))
            return args[0]
        return result

    def _faked(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


def _plain_arguments(func: Any, leaves: Sequence[Any]) -> tuple[Any, ...]:
    if func is aten.lift_fresh.default:  # torch.tensor(...), or an array from NumPy
        literal = leaves[0]
        small = literal.numel() <= LONGEST_LITERAL
        with torch.utils._mode_utils.no_dispatch():
            return (
                tuple(literal.flatten().tolist())
                if small
                else (str(hash(literal.numpy().tobytes())),)
            )
    return tuple(None if isinstance(leaf, Tensor) else leaf for leaf in leaves)


def run_blank(
    module: nn.Module,
    shapes: Sequence[Sequence[int]],
    forced: Mapping[Key, bool] | None = None,
    *,
    budget: int = 0,
    survey: bool = False,
    listen: Callable[[nn.Module, Sequence[Tensor], ExitStack], Listener] | None = None,
) -> tuple[Run, Any]:
    """With no `budget`, calls are not noted. `listen` gets the module's copy and its inputs."""
    # A copy that shares the weights, since a module may keep what it was given.
    shared = {id(each): each for each in (*module.parameters(), *module.buffers())}
    module, watcher = copy.deepcopy(module, shared), SizeWatcher(forced)
    mode = _Mode(Sites(), None, budget, survey)
    with mode.fake:
        inputs = [torch.empty(tuple(shape)) for shape in shapes]
    with torch.no_grad(), ExitStack() as hooks:
        mode._listener = listen and listen(module, inputs, hooks)
        with watcher, mode:
            results = module(*inputs)
    return Run(mode.calls, mode._sites.counts, watcher.sides, watcher.decisions), results
