"""Planes as expressions of other planes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lfrt.kernels.layers.jobs import LANES, PADDING, Operator, Table

# In passes of plain arithmetic. Any other operator costs one.
COSTS = {Operator.SAMPLE: 30, Operator.DIVIDE: 3, Operator.ROOT: 4, Operator.EXP: 5}


@dataclass(frozen=True, eq=False)
class Pixels:
    """The offsets of a plane's rows and columns. Many planes share them."""

    rows: Table
    columns: Table

    @property
    def is_spaced(self) -> bool:
        """Whether other planes' values may lie between its own."""
        return abs(self.tables[2]) > 4

    @cached_property
    def tables(self) -> tuple[Table, Table, int]:
        """The columns in whole vectors, the table of those vectors, and the step within one."""
        spare = np.full(-len(self.columns) % LANES, PADDING)
        vectors = np.concatenate([self.columns, spare]).reshape(-1, LANES)
        is_real = vectors > PADDING
        steps = np.diff(vectors[is_real])
        step = int(np.sort(steps)[len(steps) // 2]) if len(steps) else 4
        firsts = vectors - step * np.arange(LANES)  # as each lane would have it
        first = firsts.max(1, keepdims=True)
        is_regular = ((firsts == first) == is_real).all(1)
        masks = is_real @ (1 << np.arange(LANES)) * is_regular
        return vectors.ravel(), np.column_stack([first, masks]).ravel(), step


@dataclass(eq=False)
class Expression:
    operator: Operator
    operands: tuple["Expression | float", ...] = ()
    start: int = 0  # the provisional address of the plane that it loads, stores or samples
    pixels: Pixels | None = None
    cost: int = field(init=False)  # of working it out from memory, if nothing were shared
    children: list["Expression"] = field(init=False)  # its operands that are no numbers

    def __post_init__(self) -> None:
        self.children = [operand for operand in self.operands if isinstance(operand, Expression)]
        self.cost = COSTS.get(self.operator, 1) + sum(child.cost for child in self.children)

    def become_load(self, start: int, pixels: Pixels) -> None:
        """Once it is stored, whatever reads it need not work it out again."""
        self.operator = Operator.LOAD
        self.operands = ()
        self.children = []
        self.start = start
        self.pixels = pixels
        self.cost = 1


def in_order(roots: Sequence[Expression]) -> Iterator[Expression]:
    """Each after its operands, and depth first, so that few are alive at once."""
    seen: set[Expression] = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        expression, is_ready = pending.pop()
        if is_ready:
            yield expression
        elif expression not in seen:
            seen.add(expression)
            pending.append((expression, True))
            pending += [
                (child, False) for child in sorted(expression.children, key=lambda c: c.cost)
            ]
