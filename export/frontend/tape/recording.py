"""A run written down as an ONNX graph. A write into a view becomes a new value of its base."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from lfrt.export.frontend.tape.fitting import Fit, IrregularError, UnsupportedError
from lfrt.export.frontend.tape.operators import END, OPERATORS, Value, Writer, name_of, numpy_type
from lfrt.export.frontend.tape.running import Listener, run_blank, storage_of, written
from lfrt.export.frontend.tape.sites import Key, line_of
from lfrt.export.graph import Graph

RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze")
Fits = Mapping[Key, Sequence[Any] | None]  # of the calls that follow the size; None if no fit is


@dataclass(eq=False)
class _View:
    """A tensor that the graph computes. If it is a view, its value is remade after any write."""

    value: Value
    parent: "_View | None" = None
    operator: str = ""
    arguments: Sequence[Any] = ()
    version: int = 0
    # After writes along one axis: that axis, and the (start, end, name) of each part written.
    writes: "tuple[int, Value, list[tuple[int, int, str]]] | None" = None

    @property
    def base(self) -> "_View":
        return self.parent.base if self.parent else self


def record(
    module: nn.Module,
    shapes: Sequence[Sequence[int]],
    names: tuple[Sequence[str], Sequence[str]],
    fits: Fits,
    forced: Mapping[Key, bool] | None = None,
    frame_of: Callable[[Graph, int], str] | None = None,
) -> tuple[Graph, dict[str, str]]:
    """The graph with these input and output names, and its tensors that hold at this size only.

    Those come with the user's line. `frame_of` gives the frame's height (0) or width (1), where
    they are not the first input's last two sides.
    """
    recorder = _Recorder(Graph(inputs=list(names[0])), fits, frame_of)
    _, results = run_blank(
        module, shapes, forced, budget=2**62 if fits else 0, listen=recorder.start
    )
    graph = recorder.graph
    for name, result in zip(names[1], results, strict=True):
        graph.add("Identity", recorder.value(result).name, into=name)
    graph = graph.part(names[1])
    graph.inputs = list(names[0])
    return graph.with_constants_folded(), recorder.unfitted


class _Recorder:
    def __init__(
        self, graph: Graph, fits: Fits, frame_of: Callable[[Graph, int], str] | None
    ) -> None:
        self.graph, self._fits = graph, fits
        self.unfitted: dict[str, str] = {}
        self._views: dict[tuple[Any, ...], _View] = {}
        self._bases: dict[StorageWeakRef, _View] = {}
        # How constant views were made, in case the picture is written into one later.
        self._origins: dict[tuple[Any, ...], tuple[Tensor, str, Sequence[Any]]] = {}
        self._constants: dict[Any, Value] = {}
        self._modules = [""]

        def side(name: str) -> str:
            if "*" in name:
                return graph.add("Mul", side("height"), side("width"))
            axis = ("height", "width").index(name)
            return (
                frame_of(graph, axis)
                if frame_of
                else graph.add("Shape", graph.inputs[0], start=2 + axis, end=3 + axis)
            )

        self._writer = Writer(graph, side)

    def start(self, module: nn.Module, inputs: Sequence[Tensor], hooks: ExitStack) -> Listener:
        for name, tensor in zip(self.graph.inputs, inputs, strict=True):
            self._note(tensor, _View(Value(name, tuple(tensor.shape), np.float32)))
        for name, child in module.named_modules():
            own = name.removeprefix("module").lstrip(".")
            hooks.enter_context(
                child.register_forward_pre_hook(lambda *_, own=own: self._modules.append(own))
            )
            hooks.enter_context(
                child.register_forward_hook(lambda *_: self._modules.__delitem__(-1))
            )
        return self._listen

    @staticmethod
    def _place(tensor: Tensor) -> tuple[Any, ...]:
        return storage_of(tensor), tensor.storage_offset(), tuple(tensor.shape), tensor.stride()

    def _note(self, tensor: Tensor, view: _View) -> None:
        self._views.setdefault(self._place(tensor), view)
        self._bases.setdefault(storage_of(tensor), view)

    def _view(self, tensor: Tensor) -> _View:
        """A constant joins the graph here, with the views that were taken of it."""
        if (place := self._place(tensor)) not in self._views:
            if place in self._origins:
                parent, operator, arguments = self._origins[place]
                self._note(
                    tensor,
                    _View(_described("", tensor), self._view(parent), operator, arguments, -1),
                )
            elif storage_of(tensor) in self._bases:
                raise UnsupportedError("a view that was taken outside PyTorch's operators")
            else:
                self._note(tensor, _View(self._constant(tensor)))
        return self._views[place]

    def _constant(self, tensor: Tensor) -> Value:
        with torch.utils._mode_utils.no_dispatch():
            array = np.array(
                (tensor.detach().float() if tensor.is_floating_point() else tensor).numpy(),
                numpy_type(tensor.dtype),
                order="C",
            )
        content = array.shape, array.dtype, hashlib.sha1(array.data).digest()
        if content not in self._constants:
            name = self.graph.constant(array, array.dtype)
            self._constants[content] = replace(
                _described(name, tensor), constant=self.graph.constants[name]
            )
        return self._constants[content]

    def value(self, tensor: Tensor) -> Value:
        is_live = storage_of(tensor) in self._bases
        if not is_live and isinstance(tensor, FakeTensor):
            raise UnsupportedError(
                "a second result of an operator, such as the indices of a maximum"
            )
        return self._current(self._view(tensor)) if is_live else self._constant(tensor)

    def _current(self, view: _View) -> Value:
        if view.parent and view.version != view.base.version:
            source = self._current(view.parent)
            self._writer.made = view.value
            name = OPERATORS[view.operator](self._writer, source, *view.arguments)
            view.value, view.version = replace(view.value, name=name), view.base.version
        return view.value

    def _listen(
        self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, key: Key
    ) -> None:
        leaves, structure = pytree.tree_flatten((tuple(args), dict(kwargs)))
        live = any(
            isinstance(leaf, Tensor)
            and (storage_of(leaf) in self._bases or isinstance(leaf, FakeTensor))
            for leaf in leaves
        )
        operator, made = name_of(func), args[0] if written(func) else pytree.tree_leaves(result)[0]
        if not isinstance(made, Tensor):
            return
        if not live and key not in self._fits:
            if func.is_view and self._place(made) != self._place(args[0]):
                self._origins.setdefault(self._place(made), (args[0], operator, args[1:]))
            return
        start, fitted = len(self.graph.nodes), self._fits.get(key)
        try:
            if operator not in OPERATORS or "out" in kwargs:
                raise UnsupportedError(f"the operator {operator}")
            if fitted and operator == "lift_fresh":
                self._literal(made, fitted)
                return
            if fitted:
                leaves = [
                    f if isinstance(f, Fit) else leaf
                    for leaf, f in zip(leaves, fitted, strict=True)
                ]
            args, kwargs = pytree.tree_unflatten(leaves, structure)
            if func.is_view:
                view = _View(_described("", made), self._view(args[0]), operator, args[1:], -1)
                self._note(made, view)
                self._current(self._view(made))
            else:
                if written(func):
                    self._view(made)
                values, options = pytree.tree_map_only(Tensor, self.value, (args, kwargs))
                self._writer.made = _described("", made)
                name = OPERATORS[operator](self._writer, *values, **options)
                value = _described(name, made)
                if written(func):
                    self._write(self._view(made), value)
                elif (
                    operator == "_unsafe_view"
                ):  # it shares memory with a tensor that is then dropped
                    self._note(
                        made,
                        _View(
                            value,
                            self._view(args[0]),
                            "view",
                            args[1:],
                            self._view(args[0]).base.version,
                        ),
                    )
                else:
                    self._note(made, _View(value))
        except TypeError as error:
            raise UnsupportedError(f"this form of {operator}, at {line_of(key)}") from error
        except IrregularError as error:
            raise type(error)(f"{error}, at {line_of(key)}") from error
        finally:
            nodes = self.graph.nodes
            nodes[start:] = [replace(node, module=self._modules[-1]) for node in nodes[start:]]
        if key in self._fits and fitted is None:
            self.unfitted |= dict.fromkeys(
                [self.value(made).name, *(n.output for n in nodes[start:])], line_of(key)
            )

    def _literal(self, made: Tensor, numbers: Sequence[Any]) -> None:
        writer = self._writer
        writer.made = _described("", made)
        parts = [
            writer.node("Unsqueeze", writer.operand(number), writer.ints([0])) for number in numbers
        ]
        name = writer.node(
            "Reshape", writer.node("Concat", *parts, axis=0), writer.ints(list(made.shape))
        )
        self._note(made, _View(_described(name, made)))

    def _write(self, view: _View, new: Value, writes: Any = None) -> None:
        if view.parent is None:
            view.value, view.version, view.writes = new, view.version + 1, writes
            return
        writer, old = self._writer, self._current(view.parent)
        operator, arguments, writer.made, writes = view.operator, view.arguments, old, None
        if operator in ("select", "slice"):
            name, writes = self._spliced(view.parent, old, new, operator, *arguments)
        elif operator == "permute":
            name = writer.node(
                "Transpose", new, perm=np.argsort([a % old.ndim for a in arguments[0]]).tolist()
            )
        elif operator in ("transpose", "t", "alias", "detach"):
            name = OPERATORS[operator](writer, new, *arguments)
        elif operator in RESHAPES:
            name = writer.node("Reshape", new, writer.node("Shape", old))
        else:
            raise UnsupportedError(f"a write through {operator}")
        self._write(view.parent, replace(old, name=name, constant=None), writes)
        view.value, view.version = new, view.base.version

    def _spliced(
        self,
        parent: _View,
        old: Value,
        new: Value,
        operator: str,
        dim: int = 0,
        start: Any = None,
        end: Any = None,
        step: Any = 1,
    ) -> tuple[str, Any]:
        """`old` with a slice replaced. Successive writes along one axis make one concatenation."""
        writer, dim, start, part = self._writer, dim % old.ndim, start or 0, new.name
        end = END if end is None else end
        if operator == "select":
            part = writer.node("Unsqueeze", new, writer.ints([dim]))
            end = (
                replace(start, offset=start.offset + 1)
                if isinstance(start, Fit)
                else start + 1 or END
            )
        if step != 1:
            step = int(step)
            if end != END or old.shape[dim] % step or not 0 <= int(start) < step:
                raise UnsupportedError("a strided write that does not span its axis")
            shape = [
                writer.node("Shape", old, end=dim),
                writer.ints([-1, step]),
                writer.node("Shape", old, start=dim + 1),
            ]
            cells = writer.node("Reshape", old, writer.node("Concat", *shape, axis=0))
            before, after = (
                writer.slice(cells, dim + 1, 0, start),
                writer.slice(cells, dim + 1, start + 1, END),
            )
            parts = (
                [before] * (start > 0)
                + [writer.node("Unsqueeze", part, writer.ints([dim + 1]))]
                + [after] * (start + 1 < step)
            )
            return writer.node(
                "Reshape", writer.node("Concat", *parts, axis=dim + 1), writer.node("Shape", old)
            ), None
        original, pieces = old, [(start, end, part)]
        plain = all(isinstance(n, int) and n >= 0 for n in (start, end))
        if plain and parent.writes and parent.writes[0] == dim:
            _, first, earlier = parent.writes
            apart = [p for p in earlier if p[1] <= start or p[0] >= end]
            if len(apart) + sum(p[:2] == (start, end) for p in earlier) == len(earlier):
                original, pieces = first, sorted([*apart, *pieces])
        parts, reached = [], 0
        for begins, ends, name in pieces:
            parts += [writer.slice(original, dim, reached, begins)] * (begins != reached) + [name]
            reached = ends
        # An end that is a plain number and meets this axis's own is taken to be that of a fixed
        # axis.
        if reached != END and reached != old.shape[dim]:
            parts.append(writer.slice(original, dim, reached, END))
        return writer.node("Concat", *parts, axis=dim), (dim, original, pieces) if plain else None


def _described(name: str, tensor: Tensor) -> Value:
    return Value(name, tuple(tensor.shape), numpy_type(tensor.dtype))
