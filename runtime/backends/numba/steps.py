"""What a stage becomes: calls of the kernels, and pieces for a library."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lfrt.core.aliases import Arrays
from lfrt.kernels.layers import pointwise
from lfrt.kernels.layers.jobs import LANES, Arithmetic, Ending, Table, Word
from lfrt.runtime.backends.numba.addresses import Addresses, NotInPlaceError
from lfrt.runtime.backends.numba.memory import Buffer, Memory, aligned_zeros
from lfrt.runtime.backends.numba.tables import Blocks, from_the_last, stays_in_one_buffer
from lfrt.runtime.backends.numba.workers import Workers
from lfrt.runtime.fallbacks import Runner


class Machine(NamedTuple):
    """What a step needs in order to run."""

    memory: Memory
    workers: Workers
    library: Callable[["LibraryPiece", Arrays], Runner]


class Step(Protocol):
    def buffers(self, memory: Memory) -> set[int]:
        """The numbers of those that it reads or writes."""

    def bound(self, machine: Machine) -> Runner: ...

    def __str__(self) -> str: ...


def in_lanes(values: NDArray[Any], lanes: Table) -> NDArray[np.float32]:
    """One number for each channel, at that channel's place among the blocks."""
    spread = aligned_zeros((int(lanes.max()) // LANES + 1) * LANES)
    spread[lanes] = values
    return spread


class Packing(NamedTuple):
    """How a tensor's channels are rounded into words."""

    word: Word = Word.FLOAT
    gains: tuple[float, ...] = (1,)


FLOATS = Packing()


class ChannelEnding:
    """The tables of an `Ending`, which must outlive every call that gets their addresses."""

    def __init__(self, slopes: NDArray[Any], lanes: Table, packing: Packing = FLOATS) -> None:
        self._slopes = in_lanes(slopes, lanes)
        self._gains = in_lanes(np.array(packing.gains), lanes)
        self.job = Ending(self._slopes.ctypes.data, int(packing.word), self._gains.ctypes.data)


def buffers_of(memory: Memory, *tensors: Blocks | None) -> set[int]:
    return set().union(*(memory.numbers_in(tensor.blocks) for tensor in tensors if tensor))


@dataclass(frozen=True)
class Combination:
    source: Blocks
    factor: Blocks | None
    addend: Blocks | None
    addend_sign: int
    ending: ChannelEnding
    target: Blocks

    def buffers(self, memory: Memory) -> set[int]:
        return buffers_of(memory, self.source, self.factor, self.addend, self.target)

    def bound(self, machine: Machine) -> Runner:
        tensors = (self.source, self.factor or self.source, self.addend or self.source, self.target)
        sign = self.addend_sign if self.addend else 0
        arithmetic = Arithmetic(self.factor is not None, sign, self.ending.job)
        planes = [tensor.planes(machine.memory) for tensor in tensors]
        return machine.workers.shared(pointwise.combine, (*planes, arithmetic), _size(self.target))

    def __str__(self) -> str:
        return "pointwise"


@dataclass(frozen=True)
class PlaneSums:
    source: Blocks
    weights: NDArray[np.float32]  # (H, W)
    target: Buffer

    def buffers(self, memory: Memory) -> set[int]:
        return buffers_of(memory, self.source) | {self.target.number}

    def bound(self, machine: Machine) -> Runner:
        target = int(machine.memory.real(np.array(self.target.start)))
        source = self.source.planes(machine.memory)
        arguments = source, self.weights.ctypes.data, self.weights.strides, target
        return machine.workers.shared(pointwise.sum_planes, arguments, _size(self.source))

    def __str__(self) -> str:
        return "mean"


def _size(tensor: Blocks) -> int:
    return len(tensor.images) * len(tensor.lanes) * len(tensor.rows) * len(tensor.columns)


class Copy:
    """Between any two arrangements. One that has no small tables raises `NotInPlaceError`."""

    def __init__(self, source: Addresses, target: Addresses) -> None:
        groups = _loops(source, target)
        self._size = math.prod(source.shape)
        self._sides = [_CopyTables.of(tensor, groups) for tensor in (source, target)]

    def buffers(self, memory: Memory) -> set[int]:
        return set().union(*(memory.numbers_in(side.tables[side.absolute]) for side in self._sides))

    def bound(self, machine: Machine) -> Runner:
        arguments = tuple(side.real(machine.memory) for side in self._sides)
        return machine.workers.shared(pointwise.copy_values, arguments, 4 * self._size)

    def __str__(self) -> str:
        return "copy"


class _CopyTables(NamedTuple):
    tables: list[Table]  # for the three loops
    absolute: int  # the one that holds addresses. The others hold offsets from those.

    @classmethod
    def of(cls, tensor: Addresses, groups: Sequence[list[int]]) -> "_CopyTables":
        tables = []
        start = tensor.start
        for axes in groups:
            relative, last = from_the_last(tensor.offsets_along(axes).ravel())
            tables.append(relative)
            start += last
        spanning = [loop for loop, table in enumerate(tables) if not stays_in_one_buffer(table)]
        if len(spanning) > 1:
            raise NotInPlaceError
        absolute = spanning[0] if spanning else 0
        tables[absolute] += start
        return cls(tables, absolute)

    def real(self, memory: Memory) -> tuple[Table, ...]:
        return tuple(
            memory.real(table) if loop == self.absolute else table
            for loop, table in enumerate(self.tables)
        )


def _loops(source: Addresses, target: Addresses) -> list[list[int]]:
    """The axes of the outer, middle and inner loop. Axes that share a term stay together."""
    groups = [{axis} for axis, length in enumerate(source.shape) if length > 1]
    for term in (*source.terms, *target.terms):
        axes = {axis for axis, length in enumerate(term.shape) if length > 1}
        joined = set().union(*(group for group in groups if group & axes))
        groups = [*(group for group in groups if not group & axes), joined]
    # Only one loop may go from buffer to buffer.
    spanning = [
        group
        for group in groups
        if not stays_in_one_buffer(from_the_last(source.offsets_along(sorted(group)))[0])
    ]
    if spanning:
        groups = [*(group for group in groups if group not in spanning), set().union(*spanning)]

    def cache_lines(group: set[int]) -> float:
        """That each step of its loop touches afresh, with a far jump counted for more."""
        steps = (np.diff(t.offsets_along(sorted(group)).ravel()[:64]) for t in (source, target))
        return float(sum(np.log2(4 + np.abs(step)).mean() for step in steps))

    ranked = [sorted(group) for group in sorted(groups, key=cache_lines)]
    ranked += [[], []]
    inner, middle, *outer = ranked
    return [sorted(axis for group in outer for axis in group), middle, inner]


@dataclass(frozen=True)
class LibraryPiece:
    model: bytes
    tensors: Mapping[str, tuple[Buffer, NDArray[Any]]]  # each with one of its shape and type
    operators: Sequence[str]
    inner_bytes: int  # of the largest tensor that never leaves it

    def buffers(self, memory: Memory) -> set[int]:
        return {buffer.number for buffer, _ in self.tensors.values()}

    def bound(self, machine: Machine) -> Runner:
        arrays = {name: machine.memory.array_in(*tensor) for name, tensor in self.tensors.items()}
        return machine.library(self, arrays)

    def __str__(self) -> str:
        return f"library: {', '.join(dict.fromkeys(self.operators))}"
