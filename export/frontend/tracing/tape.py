"""The operators that a module runs, written down as a graph with no writes in place.

PyTorch's `make_fx` does a like job. The tape differs in three ways that research code needs: it
works out constants, so code may read their values; it follows loops over pixels; and it keeps the
sides symbolic where PyTorch's own rules would fix them.
"""

import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lfrt.export.frontend.sites import current_line
from lfrt.export.frontend.tracing.shape_rules import SHAPE_RULES
from lfrt.export.frontend.tracing.sides import SYMBOLIC, Formula, Sides, SymbolicShape, example_of
from lfrt.export.frontend.tracing.writes import Writes

aten = torch.ops.aten

MAX_OPERATIONS = 100_000
# No engine computes in these. Widening a float changes nothing that a gate could see.
WIDENED = {
    **dict.fromkeys((torch.float64, torch.float16, torch.bfloat16), torch.float32),
    **dict.fromkeys((torch.int32, torch.int16, torch.int8, torch.uint8), torch.int64),
}

Operand = fx.Node | Tensor  # a tensor in a node's arguments is a constant


class UnsupportedError(Exception):
    """The module does something that no graph states. The message names it."""


class ValuesNeededError(Exception):
    """The module reads a tensor's values in Python, or lets them decide a shape."""


@dataclass(eq=False)
class Slot:
    """What one of the module's tensors holds. A view's value is made again after any write."""

    tensor: Tensor
    value: Operand | None = None  # None while the tensor is a constant that holds itself
    parent: "Slot | None" = None
    view: Any = None  # the operator that made it from its parent
    arguments: Sequence[Any] = ()
    version: int = 0  # of its base, when `value` was right
    is_unrolled: bool = False  # it was made in a loop over pixels, and has plain sides

    @property
    def base(self) -> "Slot":
        return self.parent.base if self.parent else self


class Tape(TorchDispatchMode):
    def __init__(
        self, shapes: Sequence[SymbolicShape], decompose: Callable[["Tape", OpOverload], Any]
    ) -> None:
        """`decompose` gives a function that states an operator through others, or None."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._outermost = sys._getframe(1)
        self._decompose = decompose
        self.sides = Sides(shapes, self.line)
        self.fake = FakeTensorMode(shape_env=self.sides.environment, allow_fallback_kernels=False)
        self.graph = fx.Graph()
        self.modules = [""]  # the names of those that are running
        self.fired = Counter[str]()
        self._slots: dict[int, Slot] = {}
        self._constants: dict[tuple[int, int], Tensor] = {}
        self._writes = Writes(self)
        self._loops: list[str] = []  # the lines of those over pixels that are running
        self._operations = 0
        self.inputs = []
        for index, shape in enumerate(self.sides.shapes):
            node = self.graph.placeholder(f"input_{index}")
            node.meta["val"] = self.blank(shape)
            self.inputs.append(self.tensor_for(node))

    def line(self) -> str:
        return current_line(self._outermost)

    def blank(self, shape: Sequence[Any], dtype: torch.dtype = torch.float32) -> Tensor:
        with _disable_current_modes(), self.fake:
            return torch.empty(shape, dtype=dtype)

    @contextmanager
    def looping(self, count: int) -> Iterator[int]:
        """A loop over pixels is unrolled at the traced size, and the rewrites must remove it."""
        if not self.sides.grows_with_every_pixel(count):
            yield int(count)
            return
        self._loops.append(self.line())
        try:
            with self.sides.environment.suppress_guards():
                yield example_of(count)
        finally:
            self._loops.pop()

    def slot(self, tensor: Tensor) -> Slot:
        if id(tensor) not in self._slots:
            if isinstance(tensor, FakeTensor):
                raise UnsupportedError("a tensor that was made outside PyTorch's operators")
            self._slots[id(tensor)] = Slot(tensor)
        return self._slots[id(tensor)]

    def tensor_for(self, node: fx.Node, **view: Any) -> Tensor:
        """A tensor for the module, which holds this node's value."""
        tensor: Tensor = node.meta["val"]
        if id(tensor) in self._slots:
            tensor = self.blank(tensor.shape, tensor.dtype)
        is_unrolled = "unrolled" in node.meta and not _has_symbols(tensor)
        self._slots[id(tensor)] = Slot(tensor, node, is_unrolled=is_unrolled, **view)
        return tensor

    def operand(self, tensor: Tensor) -> Operand:
        return self.current(self.slot(tensor))

    def current(self, slot: Slot) -> Operand:
        base = slot.base
        if base.value is None:
            return self._snapshot(slot)
        if slot.parent and (slot.value is None or slot.version != base.version):
            slot.value = self.emit(slot.view, self.current(slot.parent), *slot.arguments)
            slot.version = base.version
        assert slot.value is not None
        return slot.value

    def _snapshot(self, slot: Slot) -> Tensor:
        """A constant as it is now, since the module may change it later."""
        key = id(slot.tensor), slot.base.version
        if key not in self._constants:
            with no_dispatch():
                plain = slot.tensor.detach()
                self._constants[key] = plain.to(WIDENED.get(plain.dtype, plain.dtype), copy=True)
        return self._constants[key]

    def varies(self, argument: object) -> bool:
        """Whether it depends on the picture or on the size."""
        if isinstance(argument, Tensor):
            return self.slot(argument).base.value is not None
        return isinstance(argument, SYMBOLIC)

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or func._opname.startswith(("sym_", "is_")):
            return func(*args, **kwargs)  # a question about a tensor's device or shape
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise UnsupportedError(f"over {MAX_OPERATIONS:,} tensor operations in Python")
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func._opname:
            raise UnsupportedError(f"randomness ({func._opname})")
        if not any(map(self.varies, pytree.arg_tree_leaves(*args, **kwargs))):
            return self._on_constants(func, args, kwargs)
        if self._needs_values(func, args):
            raise ValuesNeededError
        if kwargs.get("dtype") in WIDENED:
            kwargs = kwargs | {"dtype": WIDENED[kwargs["dtype"]]}
        if "out" in kwargs:
            out = kwargs.pop("out")
            with self:
                return out.copy_(func.overloadpacket(*args, **kwargs))
        if _is_in_place(func):
            return self._in_place(func, args, kwargs)
        if replacement := self._decompose(self, func):
            with self:
                result = replacement(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return self.record(func, *args, **kwargs)

    def _needs_values(self, func: OpOverload, args: Sequence[Any]) -> bool:
        if func is aten.index.Tensor:
            return any(map(_is_mask, filter(self.varies, args[1])))
        return not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.isdisjoint(
            func.tags
        )

    def _on_constants(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if _is_in_place(func):
            self.slot(args[0]).base.version += 1
        elif func.is_view and isinstance(result, Tensor) and result is not args[0]:
            self._slots[id(result)] = Slot(result, None, self.slot(args[0]), func, args[1:])
        elif func.is_view and isinstance(result, list | tuple):
            with self:
                return self._decompose(self, func)(*args, **kwargs)
        return result

    def _in_place(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        target: Tensor = args[0]
        if torch.Tag.inplace_view in func.tags:  # such as unsqueeze_
            slot = self.slot(target)
            view = self.record(_twin(func), *args, **kwargs)
            with self.fake:
                func(target, *args[1:], **kwargs)
            self._slots[id(target)] = replace(self.slot(view), tensor=target)
            slot.tensor = view
            return target
        with self:
            new = args[1] if func is aten.copy_.default else _twin(func)(*args, **kwargs)
            new = new.to(WIDENED.get(target.dtype, target.dtype))
            if pytree.tree_map(example_of, list(new.shape)) != list(map(example_of, target.shape)):
                new = new.expand(target.shape)
        self._writes.write(self.slot(target), self.operand(new))
        return target

    def record(self, func: OpOverload, *args: Any, val: Tensor | None = None, **kwargs: Any) -> Any:
        """Write an operator down as it is. `val` stands in for its result, if it is known."""
        slots = [
            self.slot(t) for t in pytree.arg_tree_leaves(*args, **kwargs) if torch.is_tensor(t)
        ]
        operands, options = pytree.tree_map_only(Tensor, self.operand, (args, kwargs))
        looped = next((slot.value for slot in slots if slot.is_unrolled), None)
        line = looped.meta.get("unrolled") if isinstance(looped, fx.Node) else None
        node = self.emit(func, *operands, val=val, unrolled=line, **options)
        if isinstance(node.meta["val"], Tensor):
            if not (func.is_view and self.varies(args[0])):
                return self.tensor_for(node)
            parent = slots[0]
            view = {"parent": parent, "view": func, "arguments": args[1:]}
            return self.tensor_for(node, version=parent.base.version, **view)
        results = []
        for index, result in enumerate(node.meta["val"]):
            item = self.graph.call_function(operator.getitem, (node, index))
            item.meta = node.meta | {"val": result}
            results.append(result if result is None else self.tensor_for(item))
        return tuple(results)

    def emit(
        self,
        func: OpOverload,
        *args: Any,
        val: Tensor | None = None,
        unrolled: str | None = None,
        **kwargs: Any,
    ) -> fx.Node:
        """A node on other nodes and constants. `unrolled` is the line of a loop that it follows."""
        unrolled = self._loops[-1] if self._loops else unrolled
        if val is None:
            val = self._result(func, args, kwargs, is_plain=unrolled is not None)
        if unrolled is not None and not self._loops and isinstance(val, Tensor):
            shape = None if _has_symbols(val) else self.sides.symbolic(val.shape)
            val = val if shape is None else self.blank(shape, val.dtype)
        args, kwargs = pytree.tree_map_only(SYMBOLIC, _as_formula, (args, kwargs))
        node = self.graph.create_node(
            "call_function", func, args, kwargs, f"n{len(self.graph.nodes)}"
        )
        node.meta = {"val": val, "module": self.modules[-1], "line": self.line()}
        if unrolled is not None:
            node.meta["unrolled"] = unrolled
        return node

    def _result(
        self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], is_plain: bool
    ) -> Any:
        """With no pixels. If `is_plain`, its sides are the numbers of the traced size."""

        def faked(argument: object) -> Any:
            tensor = value_of(argument) if isinstance(argument, Operand) else None
            if tensor is None:
                return example_of(argument) if is_plain else argument
            if isinstance(tensor, FakeTensor) and not (is_plain and _has_symbols(tensor)):
                return tensor
            shape, strides = (list(map(example_of, n)) for n in (tensor.shape, tensor.stride()))
            return torch.empty_strided(shape, strides, dtype=tensor.dtype)

        with _disable_current_modes(), self.fake:
            args, kwargs = pytree.tree_map(faked, (args, kwargs))
            return SHAPE_RULES.get(func, func)(*args, **kwargs)


def value_of(operand: Operand) -> Any:
    """A tensor of its shape and type."""
    return operand.meta["val"] if isinstance(operand, fx.Node) else operand


def _as_formula(number: torch.SymInt | torch.SymFloat) -> Any:
    expression = number.node.expr
    return Formula(expression) if expression.free_symbols else example_of(number)


def _has_symbols(tensor: Tensor) -> bool:
    return any(isinstance(length, torch.SymInt) for length in tensor.shape)


def _is_mask(index: Tensor) -> bool:
    return index.dtype == torch.bool


def _is_in_place(func: OpOverload) -> bool:
    first = func._schema.arguments[0].alias_info if func._schema.arguments else None
    return bool(first and first.is_write)


@cache
def _twin(func: OpOverload) -> Any:
    """The operator that returns what an in-place one writes."""
    return getattr(aten, func._opname.removesuffix("_"))
