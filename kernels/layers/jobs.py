"""What the CPU's layer kernels are given. Addresses and offsets are in bytes."""

from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LANES = 16  # channels in a block, which is one vector
VECTOR_BYTES = 4 * LANES
PRODUCT_ROWS = 6  # tiles that one block of sums covers
# Added to an address, it makes that negative, which stands for a zero of padding. A few of them
# together do not overflow.
PADDING = -(2**58)

Table = NDArray[np.int64]


class Word(IntEnum):
    """What four bytes of a matrix product's factor hold."""

    FLOAT = auto()
    BF16 = auto()
    SHORTS = auto()  # 16-bit integers, for the points of Winograd's algorithms
    BYTES = auto()  # a pixel's are unsigned, with zero at BYTE_ZERO. A weight's are signed.

    @property
    def channels(self) -> int:
        return {Word.FLOAT: 1, Word.BYTES: 4}.get(self, 2)


BYTE_ZERO = 128


class Planes(NamedTuple):
    """A tensor in place. A block of one pixel's channels lies at the sum of four offsets.

    So views, slices, concatenations, dilation and padding are all only other tables.
    """

    images: Table  # (images,)
    blocks: Table  # (images, blocks), or a single row if every image has the same
    rows: Table  # (tiles down, the rows that each tile takes)
    columns: Table  # (tiles across, the columns that each tile takes)


class Axis(NamedTuple):
    """How a convolution works along its rows, or its columns."""

    algorithm: int  # an index of `winograd.NUMBERED`
    points: int
    results: int  # in one tile
    parts: int  # of the filter, each with the algorithm's taps. The matrix product sums them.


class Ending(NamedTuple):
    """How results are stored. Each table has a number for each channel."""

    slopes: int  # of the activation's negative side
    word: int
    gains: int  # that bring a result into the range of a byte


class Finish(NamedTuple):
    """From a convolution's sum: activation(sum · scale + bias + residual) or, if `adds_last`,
    activation(sum · scale + bias) + residual."""

    scales: int
    biases: int
    adds_last: int


class Convolution(NamedTuple):
    down: Axis
    across: Axis
    depth: int  # of the matrix product: the filter's parts times the channels
    # For each point, and each run of `PRODUCT_VECTORS` output blocks: (depth, their channels).
    weights: int
    word: int  # of the matrix product's factors
    # If those are shorts: tables of (points, depth) gains before it, and (points, outputs) after.
    point_gains: int
    point_scales: int
    largest_short: int  # of a tile's points, or 0 if those need no rounding
    finish: Finish
    ending: Ending
    tiles_at_once: int  # a multiple of PRODUCT_ROWS


class Runs(NamedTuple):
    """What a direct convolution reads for PRODUCT_ROWS results."""

    pixels: int  # a table (taps, PRODUCT_ROWS) of offsets
    taps: int
    blocks: int  # a table of addresses
    lengths: int  # a table of the words in each block
    block_count: int
    word: int


class Outlet(NamedTuple):
    """Where results go, or where their residuals come from: at `start`, plus an offset from each of
    two tables."""

    start: int
    outer: int
    inner: int


class Arithmetic(NamedTuple):
    multiplies: bool
    addend_sign: int  # 0 if there is no addend
    ending: Ending


class Attention(NamedTuple):
    """Each tensor has one matrix for each head, and no gaps."""

    queries_at: int  # (queries, depth)
    keys_at: int  # (depth, keys)
    values_at: int  # (keys, channels)
    results_at: int  # (queries, channels)
    queries: int
    depth: int
    keys: int
    channels: int
    bias_step: int  # from one query's biases to the next one's


class Operator(IntEnum):
    """Of a pixelwise program."""

    LOAD = auto()
    STORE = auto()
    # Up to sixteen planes that share their vectors, to or from as many registers in a row.
    LOAD_CHANNELS = auto()
    STORE_CHANNELS = auto()
    SAMPLE = auto()  # bilinearly, at x and y, with the border repeated
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    ABSOLUTE = auto()
    ROOT = auto()
    EXP = auto()


STRIP_VECTORS = 32  # of neighbouring pixels, which each instruction works on at a time
REGISTER_BYTES = (STRIP_VECTORS + 1) * VECTOR_BYTES  # the spare one spreads them over the cache
ALL_LANES = 2**LANES - 1

# A register's number, or below zero the complement of a constant's number.
INSTRUCTION = np.dtype(
    [
        ("operator", "i8"),
        ("result", "i8"),
        ("first", "i8"),
        ("second", "i8"),
        ("start", "i8"),  # the address of the plane that it loads, stores or samples
        # Where that plane's tables begin: of its rows, of its columns, and of its vectors.
        # A vector has its first lane's offset, and a mask of the lanes that are no padding. That is
        # 0 if they are not `step` apart.
        ("rows", "i8"),
        ("columns", "i8"),
        ("vectors", "i8"),
        ("step", "i8"),  # between neighbours in a row or, for a sample, in a column
        ("last_row", "i8"),
        ("last_column", "i8"),
        ("channels", "i8"),  # a bit for each one that it loads or stores
    ]
)
