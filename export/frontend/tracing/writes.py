"""A write into a tensor, or into a view of one, as a new value of its base."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lfrt.export.frontend.tracing.shape_rules import within

if TYPE_CHECKING:
    from lfrt.export.frontend.tracing.tape import Operand, Slot, Tape

aten = torch.ops.aten

RESHAPES = ("view", "squeeze", "unsqueeze")
SLICE_DEFAULTS: list[Any] = [0, None, None, 1]
OWN_INVERSES = ("transpose", "t", "alias", "detach", "lift_fresh")

Piece = tuple[Any, Any, "Operand"]  # where along the axis it starts and stops, and its value


class Writes:
    def __init__(self, tape: "Tape") -> None:
        self._tape = tape
        # For each node that is the result of writes along one axis: that axis, the value before
        # them, and the pieces that were written.
        self._spliced: dict[fx.Node, tuple[int, Operand, list[Piece]]] = {}

    def write(self, slot: "Slot", new: "Operand") -> None:
        if slot.parent is None:
            slot.value = new
            slot.version += 1
            return
        self.write(slot.parent, self._into_parent(slot, slot.parent, new))
        slot.value = new
        slot.version = slot.base.version

    def _into_parent(self, slot: "Slot", parent: "Slot", new: "Operand") -> "Operand":
        tape = self._tape
        name = slot.view._opname
        like = parent.tensor
        val = tape.blank(like.shape, like.dtype)
        if name in OWN_INVERSES:
            return tape.emit(slot.view, new, *slot.arguments, val=val)
        if name == "permute":
            inverse = np.argsort([axis % like.ndim for axis in slot.arguments[0]]).tolist()
            return tape.emit(slot.view, new, inverse, val=val)
        if name in RESHAPES:
            return tape.emit(aten.reshape.default, new, list(like.shape), val=val)
        old = tape.current(parent)
        if name == "select":
            axis, index = slot.arguments
            row = tape.emit(aten.unsqueeze.default, new, axis % like.ndim)
            start = index + like.shape[axis] if index < 0 else index
            return self._with_piece(old, val, axis % like.ndim, (start, start + 1, row))
        if name == "slice":
            axis, start, stop, step = [*slot.arguments, *SLICE_DEFAULTS[len(slot.arguments) :]]
            length = like.shape[axis]
            if step == 1:
                ends = within(start, 0, length), within(stop, length, length)
                return self._with_piece(old, val, axis % like.ndim, (*ends, new))
        scatter = getattr(aten, f"{name}_scatter", None)
        if scatter is None:
            raise NotImplementedError(f"a write through {name}")
        return tape.emit(scatter.default, old, new, *slot.arguments, val=val)

    def _with_piece(self, old: "Operand", val: torch.Tensor, axis: int, piece: Piece) -> fx.Node:
        """Successive writes along one axis make one concatenation, which every back end is
        quick at. A scatter would copy the whole tensor for each."""
        start, stop, _ = piece
        original = old
        pieces = [piece]
        is_plain = isinstance(start, int) and isinstance(stop, int)
        if is_plain and isinstance(old, fx.Node) and self._spliced.get(old, [None])[0] == axis:
            _, first, earlier = self._spliced[old]
            apart = [other for other in earlier if other[1] <= start or other[0] >= stop]
            if len(apart) + sum(other[:2] == (start, stop) for other in earlier) == len(earlier):
                original = first
                pieces = sorted([*apart, piece], key=lambda other: other[0])
        parts: list[Operand] = []
        reached: Any = 0
        for begins, ends, value in [*pieces, (val.shape[axis], None, None)]:
            if not statically_known_true(begins == reached):
                parts.append(self._stretch(original, val, axis, reached, begins))
            parts += [] if value is None else [value]
            reached = ends
        node = self._tape.emit(aten.cat.default, parts, axis, val=val)
        if is_plain:
            self._spliced[node] = axis, original, pieces
        return node

    def _stretch(
        self, source: "Operand", like: torch.Tensor, axis: int, start: int, stop: int
    ) -> fx.Node:
        shape = list(like.shape)
        shape[axis] = stop - start
        with self._tape.sides.environment.suppress_guards():
            val = self._tape.blank(shape, like.dtype)
        return self._tape.emit(aten.slice.Tensor, source, axis, start, stop, val=val)
