"""Planes that have an address, but are worked out only once something must read their memory.

Until then, arithmetic on them only builds larger expressions.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.aliases import Size
from lfrt.kernels.layers.jobs import PADDING, VECTOR_BYTES, Operator, Table
from lfrt.runtime.backends.numba.addresses import Addresses, NotInPlaceError
from lfrt.runtime.backends.numba.expressions import Expression, Pixels
from lfrt.runtime.backends.numba.memory import HALF_A_NUMBER, NUMBER_SHIFT, Memory, nearest_number
from lfrt.runtime.backends.numba.programs import PixelwiseStep
from lfrt.runtime.backends.numba.steps import Step
from lfrt.runtime.backends.numba.tables import from_the_last, stays_in_one_buffer

Expressions = NDArray[np.object_]  # one for each plane of a tensor, or else a number

CHEAP = 6  # an expression that costs up to this is worked out again, and not stored


class Split(NamedTuple):
    """A tensor's elements in order, as planes before, between and after the two pixel axes."""

    before: int
    height: int
    between: int
    width: int
    after: int

    @classmethod
    def of_planes(cls, shape: Sequence[int]) -> "Split":
        """The usual one, with the pixels last."""
        return cls(math.prod(shape[:-2]), shape[-2], 1, shape[-1], 1)

    @property
    def planes(self) -> int:
        return self.before * self.between * self.after

    @property
    def size(self) -> Size:
        return self.height, self.width


class _Plane(NamedTuple):
    expression: Expression
    size: Size


class LazyPlanes:
    def __init__(
        self, memory: Memory, steps: list[Step], still_needed: Callable[[], Iterable[Addresses]]
    ) -> None:
        self._memory = memory
        self._steps = steps
        self._still_needed = still_needed
        self._planes: dict[int, _Plane] = {}  # by their buffers' numbers
        self._unstored: set[int] = set()
        self._pixels: dict[tuple[bytes, bytes], Pixels] = {}
        self._wholes: dict[Size, tuple[int, Pixels]] = {}
        self._loads: dict[tuple[int, Pixels], Expression] = {}

    def put(self, expressions: Expressions, split: Split, shape: Sequence[int]) -> Addresses:
        starts = []
        for expression in expressions.flat:
            buffer = self._memory.new(4 * split.height * split.width + VECTOR_BYTES)
            self._planes[buffer.number] = _Plane(_as_expression(expression), split.size)
            self._unstored.add(buffer.number)
            starts.append(buffer.start)
        pixels = Addresses.strided(split, 0, [0, 4 * split.width, 0, 4, 0])
        planes = np.reshape(starts, [split.before, 1, split.between, 1, split.after])
        return Addresses.of(split, 0, [planes, *pixels.terms]).reshaped(shape)

    def split_of(self, tensor: Addresses) -> Split | None:
        """If it is made of whole planes of these."""
        plane = self._planes.get(tensor.start >> NUMBER_SHIFT)
        if plane is None or tensor.start % (1 << NUMBER_SHIFT):
            return None
        height, width = plane.size
        down, across = (_elements_until(tensor, offset) for offset in (4 * width, 4))
        total = math.prod(tensor.shape)
        if not (down and across) or down % (width * across) or total % (height * down):
            return None
        return Split(total // (height * down), height, down // (width * across), width, across)

    def _starts(self, tensor: Addresses, split: Split) -> tuple[Table, Pixels]:
        """The address of each plane's last pixel, and the offsets of its pixels from that."""
        tensor = tensor.reshaped(split)
        start = tensor.start
        tables = []
        for axis in (1, 3):
            offsets, last = from_the_last(tensor.offsets_along([axis]).ravel())
            if len(offsets) != split[axis] or not stays_in_one_buffer(offsets):
                raise NotInPlaceError
            tables.append(offsets)
            start += last
        rows, columns = tables
        pixels = self._pixels.setdefault((rows.tobytes(), columns.tobytes()), Pixels(rows, columns))
        return np.maximum(tensor.offsets_along([0, 2, 4]).ravel() + start, PADDING), pixels

    def _whole(self, size: Size) -> tuple[int, Pixels]:
        """What `_starts` gives for all of a plane that begins at 0."""
        if size not in self._wholes:
            split = Split.of_planes(size)
            [last], pixels = self._starts(Addresses.strided(size, 0, [4 * size[1], 4]), split)
            self._wholes[size] = int(last), pixels
        return self._wholes[size]

    def expressions(self, tensor: Addresses, split: Split) -> Expressions:
        starts, pixels = self._starts(tensor, split)
        whole = self._whole(split.size)
        is_uniform = not (pixels.rows.any() or pixels.columns.any())
        found: list[Any] = []
        for start in starts.tolist():
            number, offset = divmod(start, 1 << NUMBER_SHIFT)
            plane = self._planes.get(number)
            if start < 0:
                found.append(0.0)
            elif plane and plane.size == split.size and (offset, pixels) == whole:
                found.append(plane.expression)
            elif is_uniform and (constant := self._memory.buffers[number].constant) is not None:
                found.append(constant.flat[offset // 4].item())
            else:
                if number in self._unstored:
                    self.store(tensor)
                found.append(
                    self._loads.setdefault(
                        (start, pixels), Expression(Operator.LOAD, (), start, pixels)
                    )
                )
        return np.array(found, object)

    def sampled(self, source: Addresses) -> tuple[Addresses, Pixels]:
        """The first pixel of each plane of an (N, C, H, W) tensor, which must have dense rows."""
        height, width = source.shape[2:]
        _, pixels = self._starts(source, Split.of_planes(source.shape))
        row_steps = np.diff(pixels.rows)
        is_dense = (np.diff(pixels.columns) == 4).all() and (row_steps == row_steps[:1]).all()
        if min(height, width) < 2 or not is_dense or not 0 < int(row_steps[0]) * height < 2**31:
            raise NotInPlaceError
        self.store(source)
        first = np.zeros(1, np.int64)
        return source.taken(2, first).taken(3, first), pixels

    def _unstored_in(self, tensor: Addresses) -> set[int]:
        if not self._unstored:
            return set()
        numbers = nearest_number(np.array([tensor.start]))
        for term in tensor.terms:
            if max(term.max(), -term.min()) >= HALF_A_NUMBER:  # it leaves the buffer
                numbers = np.add.outer(numbers, np.unique(nearest_number(term))).ravel()
        return self._unstored.intersection(numbers.tolist())

    def holds(self, tensor: Addresses) -> bool:
        return bool(self._unstored_in(tensor))

    def store(self, tensor: Addresses) -> None:
        """So that its memory can be read."""
        while numbers := self._unstored_in(tensor):
            size = self._planes[min(numbers)].size
            self._run([], size, {n for n in numbers if self._planes[n].size == size})

    def copy(self, source: Addresses, target: Addresses, split: Split) -> None:
        starts, pixels = self._starts(target, split)
        stores = []
        for start, expression in zip(starts.tolist(), self.expressions(source, split), strict=True):
            stores.append(Expression(Operator.STORE, (_as_expression(expression),), start, pixels))
        self._run(stores, split.size, set())

    def _run(self, stores: list[Expression], size: Size, numbers: set[int]) -> None:
        """Any dear plane that is wanted later is stored now, since it may share this work."""
        needed = set().union(*map(self._unstored_in, self._still_needed()))
        numbers |= {
            n
            for n in needed
            if self._planes[n].size == size and self._planes[n].expression.cost > CHEAP
        }
        last, pixels = self._whole(size)
        kept = [
            Expression(
                Operator.STORE, (self._planes[n].expression,), (n << NUMBER_SHIFT) + last, pixels
            )
            for n in sorted(numbers)
        ]
        self._steps.append(PixelwiseStep([*stores, *kept], *size))
        self._unstored -= numbers
        for store in kept:
            store.children[0].become_load(store.start, pixels)


def _as_expression(plane: Any) -> Expression:
    """Of an expression, or of a number that fills a plane."""
    return plane if isinstance(plane, Expression) else Expression(Operator.ADD, (plane, 0.0))


def _elements_until(tensor: Addresses, offset: int) -> int:
    """How many elements lie before the first one at that offset, or 0 if there is none."""
    for term in tensor.terms:
        if (term == offset).any():
            return int(np.ravel_multi_index(np.argwhere(term == offset)[0], tensor.shape))
    return 0
