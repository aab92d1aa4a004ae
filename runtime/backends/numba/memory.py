"""A stage's buffers. Steps name them by number, and they get real addresses only at the end, so
that those which are never alive together can share memory."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lfrt.kernels.layers.jobs import LANES, PADDING, VECTOR_BYTES, Table
from lfrt.runtime.backends.numba.addresses import Addresses

MIN_CHANNELS = 8  # fewer leave most of a vector empty
NUMBER_SHIFT = 40  # a provisional address has its buffer's number above this many bits
HALF_A_NUMBER = 1 << NUMBER_SHIFT - 1  # no offset within a buffer comes near it


def aligned_zeros(count: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """It begins on a cache line, so that no vector lies across two."""
    size = count * np.dtype(dtype).itemsize
    memory = np.zeros(size + VECTOR_BYTES, np.uint8)
    start = -memory.ctypes.data % VECTOR_BYTES
    return memory[start : start + size].view(dtype)


def aligned_copy(values: NDArray[Any]) -> NDArray[np.float32]:
    copy = aligned_zeros(values.size)
    copy[:] = values.ravel()
    return copy


def nearest_number(addresses: Table) -> Table:
    """The buffer of each provisional address or, of a difference, how many buffers it spans."""
    return (addresses + HALF_A_NUMBER) >> NUMBER_SHIFT


def blocks_for(channels: int) -> int:
    return -(-channels // LANES)


@dataclass(eq=False)
class Buffer:
    number: int
    size: int  # bytes
    array: NDArray[Any] | None = None  # if the memory is not the stage's own
    is_constant: bool = False
    offset: int = 0  # in the arena, if it is the stage's own

    @property
    def constant(self) -> NDArray[Any] | None:
        return self.array if self.is_constant else None

    @property
    def start(self) -> int:
        return self.number << NUMBER_SHIFT


class Memory:
    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self._arena = np.zeros(0, np.uint8)
        self._addresses = np.zeros(0, np.int64)

    def new(self, size: int) -> Buffer:
        self.buffers.append(Buffer(len(self.buffers), size + -size % VECTOR_BYTES))
        return self.buffers[-1]

    def around(self, array: NDArray[Any], is_constant: bool = False) -> Buffer:
        self.buffers.append(Buffer(len(self.buffers), array.nbytes, array, is_constant))
        return self.buffers[-1]

    def new_planes(self, images: int, lanes: Table, height: int, width: int) -> Addresses:
        """`lanes` numbers each channel's place among the blocks."""
        down, across = pixel_strides(width)
        plane = height * down + VECTOR_BYTES
        blocks, within = np.divmod(lanes, LANES)
        image = (int(blocks.max()) + 1) * plane
        offsets = np.ix_(
            np.arange(images) * image,
            blocks * plane + 4 * within,
            np.arange(height) * down,
            np.arange(width) * across,
        )
        start = self.new(images * image).start
        return Addresses.of((images, len(lanes), height, width), start, offsets)

    def numbers_in(self, addresses: Table) -> set[int]:
        return set(np.unique(addresses[addresses >= 0] >> NUMBER_SHIFT).tolist())

    def holds_vectors_at(self, addresses: Table) -> bool:
        """Whether a whole vector can be read at each, without leaving its buffer."""
        numbers, offsets = np.divmod(addresses[addresses >= 0], 1 << NUMBER_SHIFT)
        distinct, places = np.unique(numbers, return_inverse=True)
        sizes = np.array([self.buffers[number].size for number in distinct])
        return bool((offsets + VECTOR_BYTES <= sizes[places]).all())

    def lay_out(self, uses: Sequence[Iterable[int]], heirs: Mapping[int, tuple[int, int]]) -> int:
        """`uses` has the numbers of each step's buffers. `heirs` has, for some steps, a buffer and
        another that may take its place there. Returns the arena's size."""
        lives: dict[int, range] = {}
        for step, numbers in enumerate(uses):
            for number in numbers:
                if self.buffers[number].array is None:
                    lives[number] = range(lives.get(number, range(step, step)).start, step + 1)
        successions = []
        for old, new in dict.fromkeys(heirs.values()):
            if old not in lives or new not in lives or lives[old].start >= lives[new].start:
                continue
            both_alive = range(lives[new].start, lives[old].stop)
            is_handed_over = all(heirs.get(step) == (old, new) for step in both_alive)
            if is_handed_over and self.buffers[old].size <= self.buffers[new].size:
                lives[new] = range(lives.pop(old).start, lives[new].stop)
                successions.append((old, new))
        size = self._place(lives)
        for old, new in reversed(successions):
            self.buffers[old].offset = self.buffers[new].offset
        return size

    def _place(self, lives: Mapping[int, range]) -> int:
        """The largest first, each in the first gap that is free for all of its life."""
        ours = [self.buffers[number] for number in lives]
        placed: list[Buffer] = []
        for buffer in sorted(ours, key=lambda buffer: -buffer.size):
            life = lives[buffer.number]
            rivals = [
                other
                for other in placed
                if lives[other.number].start < life.stop and life.start < lives[other.number].stop
            ]
            for rival in sorted(rivals, key=lambda rival: rival.offset):
                if buffer.offset + buffer.size <= rival.offset:
                    break
                buffer.offset = max(buffer.offset, rival.offset + rival.size)
            placed.append(buffer)
        return max((buffer.offset + buffer.size for buffer in ours), default=0)

    def settle_in(self, arena: NDArray[np.uint8]) -> None:
        self._arena = arena
        self._addresses = np.array(
            [
                arena.ctypes.data + buffer.offset
                if buffer.array is None
                else buffer.array.ctypes.data
                for buffer in self.buffers
            ]
        )

    def real(self, provisional: Table) -> Table:
        numbers, offsets = np.divmod(np.maximum(provisional, 0), 1 << NUMBER_SHIFT)
        return np.where(provisional < 0, PADDING, self._addresses[numbers] + offsets)

    def array_in(self, buffer: Buffer, like: NDArray[Any]) -> NDArray[Any]:
        if buffer.array is not None:
            return buffer.array
        size = math.prod(like.shape) * like.itemsize
        return self._arena[buffer.offset :][:size].view(like.dtype).reshape(like.shape)


def pixel_strides(width: int) -> tuple[int, int]:
    """Down and across a block's plane. An odd length keeps a tile's rows apart in the cache."""
    return (width | 1) * VECTOR_BYTES, VECTOR_BYTES
