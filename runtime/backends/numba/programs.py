"""The program that works out some expressions in one pass over their pixels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lfrt.kernels.layers.jobs import (
    INSTRUCTION,
    LANES,
    PADDING,
    REGISTER_BYTES,
    VECTOR_BYTES,
    Operator,
    Table,
)
from lfrt.kernels.layers.pixelwise import PLACES_BYTES, run_program
from lfrt.runtime.backends.numba.expressions import Expression, Pixels, in_order
from lfrt.runtime.backends.numba.memory import Memory, aligned_copy
from lfrt.runtime.backends.numba.steps import Machine
from lfrt.runtime.fallbacks import Runner

MIN_SHARED_PLANES = 3  # of a vector, that repay its transposition
NO_PLANE = (PADDING, 0, 0, 0, 0, 0, 0)


@dataclass
class _Channels:
    """Planes that share their vectors, and so are loaded or stored together."""

    start: int
    mask: int
    unfinished: int
    registers: int | None = None  # the first of their sixteen, while they have some


def _shared_vectors(expressions: Sequence[Expression]) -> dict[Expression, _Channels]:
    groups = defaultdict(list)
    for each in expressions:
        if (
            each.operator in (Operator.LOAD, Operator.STORE)
            and each.pixels
            and each.pixels.is_spaced
        ):
            groups[each.operator, each.start // VECTOR_BYTES, each.pixels].append(each)
    found: dict[Expression, _Channels] = {}
    for (_, vector, _), members in groups.items():
        if len(members) >= MIN_SHARED_PLANES:
            mask = sum({1 << _lane_of(member) for member in members})
            found |= dict.fromkeys(members, _Channels(vector * VECTOR_BYTES, mask, len(members)))
    return found


def _lane_of(expression: Expression) -> int:
    return expression.start % VECTOR_BYTES // 4


class _Registers:
    def __init__(self) -> None:
        self.count = 0
        self._free: dict[int, list[int]] = defaultdict(list)

    def take(self, length: int) -> int:
        """The first of that many in a row."""
        if self._free[length]:
            return self._free[length].pop()
        self.count += length
        return self.count - length

    def give_back(self, first: int, length: int) -> None:
        self._free[length].append(first)


class PixelwiseStep:
    def __init__(self, stores: Sequence[Expression], height: int, width: int) -> None:
        self._size = height, -(-width // LANES)
        self._constants: dict[float, int] = {}
        self._tables: list[Table] = []
        self._table_fields: dict[Pixels, tuple[int, ...]] = {}
        self._written: list[tuple[int, ...]] = []
        self._registers = _Registers()

        expressions = list(in_order(stores))
        shared = _shared_vectors(expressions)
        readers = Counter(child for expression in expressions for child in expression.children)
        held: dict[Expression, int] = {}
        for expression in expressions:
            operands = [
                held[operand] if isinstance(operand, Expression) else self._constant(operand)
                for operand in expression.operands
            ]
            if expression in shared:
                held[expression] = self._transfer_channel(expression, shared[expression], operands)
            else:
                is_store = expression.operator is Operator.STORE
                held[expression] = 0 if is_store else self._registers.take(1)
                fields = self._plane_fields(expression, expression.start)
                self._write(expression.operator, held[expression], operands, fields)
            for child in expression.children:
                readers[child] -= 1
                if readers[child] == 0 and child in shared:
                    self._finish(shared[child])
                elif readers[child] == 0:
                    self._registers.give_back(held[child], 1)
        self._instructions = np.array(self._written, INSTRUCTION)
        self._written.clear()

    def _write(
        self,
        operator: Operator,
        result: int,
        operands: list[int],
        fields: Sequence[int],
        mask: int = 0,
    ) -> None:
        first, second = [*operands, 0, 0][:2]
        self._written.append((operator, result, first, second, *fields, mask))

    def _transfer_channel(
        self, expression: Expression, channels: _Channels, operands: list[int]
    ) -> int:
        """The first to be loaded brings the others, and the last to be stored takes them along."""
        fields = self._plane_fields(expression, channels.start)
        if channels.registers is None:
            channels.registers = self._registers.take(LANES)
            if expression.operator is Operator.LOAD:
                self._write(Operator.LOAD_CHANNELS, channels.registers, [], fields, channels.mask)
        register = channels.registers + _lane_of(expression)
        if expression.operator is Operator.STORE:
            self._write(Operator.MAXIMUM, register, operands * 2, NO_PLANE)  # a copy
            if channels.unfinished == 1:
                self._write(Operator.STORE_CHANNELS, channels.registers, [], fields, channels.mask)
            self._finish(channels)
        return register

    def _finish(self, channels: _Channels) -> None:
        channels.unfinished -= 1
        if channels.unfinished == 0 and channels.registers is not None:
            self._registers.give_back(channels.registers, LANES)

    def _constant(self, number: float) -> int:
        return ~self._constants.setdefault(number, len(self._constants))

    def _plane_fields(self, expression: Expression, start: int) -> tuple[int, ...]:
        pixels = expression.pixels
        if pixels is None:
            return NO_PLANE
        if expression.operator is Operator.SAMPLE:
            step = int(pixels.rows[1] - pixels.rows[0])
            return start, 0, 0, 0, step, len(pixels.rows) - 1, len(pixels.columns) - 1
        if pixels not in self._table_fields:
            columns, vectors, step = pixels.tables
            places = []
            for table in (pixels.rows, columns, vectors):
                places.append(sum(map(len, self._tables)))
                self._tables.append(table)
            self._table_fields[pixels] = (*places, step, 0, 0)
        return start, *self._table_fields[pixels]

    def buffers(self, memory: Memory) -> set[int]:
        return memory.numbers_in(self._instructions["start"])

    def bound(self, machine: Machine) -> Runner:
        instructions = self._instructions.copy()
        instructions["start"] = machine.memory.real(instructions["start"])
        constants = aligned_copy(np.repeat(list(self._constants), LANES))
        tables = np.concatenate(self._tables)
        scratches = machine.workers.scratch(PLACES_BYTES + self._registers.count * REGISTER_BYTES)
        self._kept = constants, tables, scratches
        shared = instructions, tables.ctypes.data, constants.ctypes.data, *self._size
        arguments = [(*shared, scratch.ctypes.data) for scratch in scratches]
        work = len(instructions) * self._size[0] * self._size[1] * LANES // 4
        return machine.workers.apart(run_program, arguments, work)

    def __str__(self) -> str:
        samples = np.count_nonzero(self._instructions["operator"] == Operator.SAMPLE)
        return f"pixelwise: {len(self._instructions)} operations, {samples} of them samples"
