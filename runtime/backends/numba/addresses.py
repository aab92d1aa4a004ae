"""Where each element of a tensor lies in memory, through any chain of data movement."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from lfrt.kernels.layers.jobs import PADDING, Table

MAX_TABLE = 2**22  # offsets in one term


class NotInPlaceError(Exception):
    """The result would need a table nearly as large as the tensor itself."""


@dataclass(frozen=True)
class Addresses:
    """An element's address is `start` plus its offset in each term.

    A term broadcasts to the shape, and no two vary along the same axis. Most vary along only one.
    """

    shape: tuple[int, ...]
    start: int
    terms: tuple[Table, ...]

    @classmethod
    def of(cls, shape: Sequence[int], start: int, terms: Iterable[Table]) -> Self:
        """Each term is split into as many independent ones as it can be."""
        kept: list[Table] = []
        for term in terms:
            first = int(term.flat[0])
            start += first
            kept += _independent_parts(term - first)
        return cls(tuple(shape), start, tuple(kept))

    @classmethod
    def strided(cls, shape: Sequence[int], start: int, strides: Sequence[int]) -> Self:
        steps = (np.arange(length) * stride for length, stride in zip(shape, strides, strict=True))
        return cls.of(shape, start, np.ix_(*steps))

    @classmethod
    def dense(cls, shape: Sequence[int], start: int) -> Self:
        """Of floats in C's order, with no gaps."""
        strides = [4 * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cls.strided(shape, start, strides)

    def offsets_along(self, axes: Sequence[int]) -> Table:
        """The sum of the terms that vary along these axes, at their full lengths."""
        lengths = [length if axis in axes else 1 for axis, length in enumerate(self.shape)]
        terms = [term for term in self.terms if _varies(term, axes)]
        if math.prod(np.broadcast_shapes(lengths, *(term.shape for term in terms))) > MAX_TABLE:
            raise NotInPlaceError
        return sum(terms, np.zeros(lengths, np.int64))

    def _other_terms(self, axes: Sequence[int]) -> list[Table]:
        return [term for term in self.terms if not _varies(term, axes)]

    def transposed(self, order: Sequence[int]) -> Self:
        shape = tuple(self.shape[axis] for axis in order)
        return type(self)(shape, self.start, tuple(term.transpose(order) for term in self.terms))

    def broadcast(self, shape: Sequence[int]) -> Self:
        new_axes = (None,) * (len(shape) - len(self.shape))
        return type(self)(tuple(shape), self.start, tuple(term[new_axes] for term in self.terms))

    def reshaped(self, shape: Sequence[int]) -> Self:
        if self.shape == tuple(shape):
            return self
        terms = list(self.terms)
        spans = _common_spans(self.shape, tuple(shape))
        for old_axes, _ in spans:
            if len(old_axes) > 1 and any(_varies(term, old_axes) for term in terms):
                partial = type(self)(self.shape, 0, tuple(terms))
                terms = [*partial._other_terms(old_axes), partial.offsets_along(old_axes)]
        reshaped = []
        for term in terms:
            lengths = [1] * len(shape)
            for old_axes, new_axes in spans:
                for axis in new_axes if _varies(term, old_axes) else ():
                    lengths[axis] = shape[axis]
            reshaped.append(term.reshape(lengths))
        return self.of(shape, self.start, reshaped)

    def taken(self, axis: int, indices: Table, is_padding: Table | bool = False) -> Self:
        """Like `np.take` with a list of indices. Those that are padding read as zeros."""
        spread = [-1] + [1] * (len(self.shape) - 1 - axis)
        offsets = self.offsets_along([axis]).take(indices, axis)
        offsets += PADDING * np.reshape(is_padding, spread)
        shape = [len(indices) if n == axis else length for n, length in enumerate(self.shape)]
        return self.of(shape, self.start, [*self._other_terms([axis]), offsets])

    def zero_padded(self, axis: int, indices: Table) -> Self:
        """Indices beyond either end are padding."""
        inside = indices.clip(0, self.shape[axis] - 1)
        return self.taken(axis, inside, inside != indices)

    def agrees_along(self, other: "Addresses", axis: int) -> bool:
        """Whether both step through this axis alike, whatever the other indices are."""
        ours, theirs = self.offsets_along([axis]), other.offsets_along([axis])
        return ours.size == self.shape[axis] and np.array_equal(ours, theirs)


def concatenated(parts: Sequence[Addresses], axis: int) -> Addresses:
    first = parts[0]
    joint = [
        other
        for other in range(len(first.shape))
        if other == axis or not all(first.agrees_along(part, other) for part in parts)
    ]
    offsets = np.concatenate([part.offsets_along(joint) + part.start for part in parts], axis)
    shape = [offsets.shape[axis] if n == axis else length for n, length in enumerate(first.shape)]
    return Addresses.of(shape, 0, [*first._other_terms(joint), offsets])


def _varies(term: Table, axes: Sequence[int]) -> bool:
    return any(term.shape[axis] > 1 for axis in axes)


def _independent_parts(term: Table) -> Iterator[Table]:
    """`term` begins with 0, and so does each part."""
    if term.size == max(term.shape, default=1):  # the usual case, for speed
        if term.any():
            yield term
        return
    for axis in np.flatnonzero(np.array(term.shape) > 1):
        line = term[tuple(slice(None if other == axis else 1) for other in range(term.ndim))]
        rest = term.take([0], axis)
        if (rest + line == term).all():
            term = rest
            if line.any():
                yield line
    if term.size > 1:
        yield term


@functools.lru_cache(maxsize=1024)
def _common_spans(old: tuple[int, ...], new: tuple[int, ...]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes of two shapes that hold the same elements."""
    old_ends, new_ends = (np.cumprod(shape, dtype=np.int64) for shape in (old, new))
    ends = sorted({1, *np.intersect1d(old_ends, new_ends).tolist()})
    return [
        (
            np.flatnonzero((begin < old_ends) & (old_ends <= end)).tolist(),
            np.flatnonzero((begin < new_ends) & (new_ends <= end)).tolist(),
        )
        for begin, end in itertools.pairwise(ends)
    ]
