"""From a tensor's addresses to the tables that a kernel reads."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lfrt.kernels.layers.jobs import LANES, PADDING, VECTOR_BYTES, Planes, Table, Word
from lfrt.runtime.backends.numba.addresses import Addresses, NotInPlaceError
from lfrt.runtime.backends.numba.memory import HALF_A_NUMBER, Memory, blocks_for


def from_the_last(offsets: Table) -> tuple[Table, int]:
    """Offsets counted from the largest, and that one. Padding then stays negative in any sum."""
    last = int(offsets.max())
    relative = offsets - last
    return np.where(relative < PADDING // 2, PADDING, relative), last


def stays_in_one_buffer(relative: Table) -> bool:
    return bool(((relative == PADDING) | (relative > -HALF_A_NUMBER)).all())


@dataclass(frozen=True)
class Blocks:
    """An (N, C, H, W) tensor that can be read a vector of channels at a time."""

    images: Table
    blocks: Table  # with provisional addresses
    rows: Table
    columns: Table
    lanes: Table  # each channel's place among the blocks, or -1 for one that is all padding

    @classmethod
    def of(cls, tensor: Addresses, memory: Memory) -> Self | None:
        """None if it must first be copied."""
        try:
            tables = [tensor.offsets_along([axis]) for axis in (2, 3, 0)]
            channels = tensor.offsets_along([1])
        except NotInPlaceError:
            return None
        if any(
            table.size != tensor.shape[axis] for table, axis in zip(tables[:2], (2, 3), strict=True)
        ):
            return None
        if channels.shape[0] > 1:  # it holds the images' offsets too
            tables[2] = np.zeros(tensor.shape[0], np.int64)
        (rows, last_row), (columns, last_column), (images, last_image) = (
            from_the_last(table.ravel()) for table in tables
        )
        addresses = channels[:, :, 0, 0] + tensor.start + last_row + last_column
        if stays_in_one_buffer(images):
            addresses += last_image
        else:
            addresses = addresses + tables[2].reshape(-1, 1)
            images = np.zeros_like(images)
        steps_whole_vectors = not any(
            (table % VECTOR_BYTES).any() for table in (rows, columns, images)
        )
        if not (steps_whole_vectors and stays_in_one_buffer(rows) and stays_in_one_buffer(columns)):
            return None

        is_real = addresses >= 0
        within = np.where(is_real, addresses % VECTOR_BYTES, 0).max(0)
        starts = np.where(is_real, addresses - within, PADDING)
        if (starts % VECTOR_BYTES).any() or not memory.holds_vectors_at(starts):
            return None
        used = is_real.any(0)
        if not used.any():
            return None
        blocks, numbers = _distinct_columns(starts[:, used])
        lanes = np.full(tensor.shape[1], -1)
        lanes[used] = numbers * LANES + within[used] // 4
        return cls(images, blocks, rows, columns, lanes)

    @property
    def lengths(self) -> Table:
        """How far into each block its channels reach."""
        lengths = np.zeros(self.blocks.shape[1], np.int64)
        blocks, within = np.divmod(self.lanes[self.lanes >= 0], LANES)
        np.maximum.at(lengths, blocks, within + 1)
        return lengths

    def as_channels(self, word: Word, count: int) -> Self:
        """Of a tensor of words: where each block of its `count` channels is to be stored."""
        vectors, shares = np.divmod(np.arange(blocks_for(count)), word.channels)
        blocks = self.blocks[:, vectors] + shares * (VECTOR_BYTES // word.channels)
        return replace(self, blocks=blocks, lanes=np.arange(count))

    def in_halves(self) -> Self:
        """Of bytes that `fills_halves`. Each half-vector is a whole block once it is shorts."""
        vectors, halves = np.divmod(np.arange(len(self.lanes) // (LANES // 2)), 2)
        blocks = self.blocks[:, vectors] + halves * (VECTOR_BYTES // 2)
        return replace(self, blocks=blocks, lanes=np.arange(2 * len(self.lanes)))

    @property
    def fills_halves(self) -> bool:
        count = len(self.lanes)
        return count % (LANES // 2) == 0 and np.array_equal(self.lanes, np.arange(count))

    def in_tiles(self, rows: Table, columns: Table) -> Self:
        """Each is (tiles, the indices that each takes). Those beyond the picture are padding."""
        return replace(self, rows=_taken(self.rows, rows), columns=_taken(self.columns, columns))

    def planes(self, memory: Memory) -> Planes:
        rows, columns = (table.reshape(len(table), -1) for table in (self.rows, self.columns))
        return Planes(self.images, np.ascontiguousarray(memory.real(self.blocks)), rows, columns)


def _taken(offsets: Table, indices: Table) -> Table:
    inside = indices.clip(0, len(offsets) - 1)
    return np.where(inside == indices, offsets[inside], PADDING)


def _distinct_columns(table: Table) -> tuple[Table, Table]:
    """In the order of their first appearance, with each column's number among them."""
    numbers: dict[bytes, int] = {}
    found = np.array([numbers.setdefault(column.tobytes(), len(numbers)) for column in table.T])
    return table[:, np.unique(found, return_index=True)[1]], found
