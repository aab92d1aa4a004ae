"""The steps of a convolution on a few tiles, as Numba intrinsics.

They write LLVM's instructions directly, since a tile's vectors must stay in registers, and only an
unrolled loop keeps them there.
"""

import functools

from numba import types
from numba.core import cgutils

from lfrt.kernels.lanes import FLOAT, spread
from lfrt.kernels.layers.jobs import (
    BYTE_ZERO,
    PRODUCT_ROWS,
    VECTOR_BYTES,
    Ending,
    Finish,
    Outlet,
    Runs,
    Word,
)
from lfrt.kernels.layers.simd import (
    ADDRESS,
    LONG,
    PRODUCT_VECTORS,
    VECTOR,
    at,
    block_of,
    call_apart,
    constant,
    emit_leaky,
    emit_load,
    emit_load_or_zero,
    emit_prefetch,
    emit_store,
    entry,
    fields_of,
    for_each_case,
    multiply_add,
    operation,
    or_zeros,
    rolled_loop,
)
from lfrt.kernels.layers.winograd import MAX_POINTS, NUMBERED, ON_BYTES
from lfrt.kernels.layers.words import (
    SHORTS,
    WORDS,
    add_word_products,
    bytes_as_shorts,
    for_each_word,
    packed,
    total_as_floats,
    zero_total,
)

LINE_BYTES = MAX_POINTS * VECTOR_BYTES  # of a tile between its two transforms
AHEAD = LONG(24 * VECTOR_BYTES)  # pixels mostly follow each other, so that one is wanted soon
ENDING, FINISH, OUTLET, RUNS = map(fields_of, (Ending, Finish, Outlet, Runs))


def _matrix_times(builder, matrix, vectors):
    """The rows for two opposite points differ only in the sign of their odd terms, or of their
    even ones. So each half is summed once."""

    def plus(total, vector, factor):
        if vector.type == SHORTS:
            term = builder.mul(vector, SHORTS(round(factor)))
            return term if total is None else builder.add(total, term)
        if total is None:
            return builder.fmul(vector, constant(factor))
        return multiply_add(builder, vector, constant(factor), total)

    @functools.cache
    def weighted_sum(terms):
        total = None
        for index, factor in reversed(terms):
            total = plus(total, vectors[index], factor)
        return total

    for row in matrix:
        result = None
        for parity in (0, 1):
            if indices := [index for index in range(parity, len(row), 2) if row[index]]:
                scale = row[indices[-1]]
                half = weighted_sum(tuple((n, round(row[n] / scale, 9)) for n in indices))
                result = plus(result, half, scale)
        yield result


def _for_each_algorithm(builder, choice, write):
    cases = {
        number: functools.partial(write, algorithm)
        for number, algorithm in enumerate(NUMBERED)
        if algorithm is not ON_BYTES or Word.BYTES in WORDS
    }
    for_each_case(builder, choice, cases)


def _transform_columns(
    builder, matrix, count, source, strides, target, target_strides, kind=VECTOR
):
    """Each pair of strides goes down a column, and from one column to the next."""
    with cgutils.for_range(builder, count) as loop:
        first = at(builder, source, loop.index, strides[1])
        column = [
            emit_load(builder, at(builder, first, y, strides[0]), kind)
            for y in range(matrix.shape[1])
        ]
        into = at(builder, target, loop.index, target_strides[1])
        for y, result in enumerate(_matrix_times(builder, matrix, column)):
            emit_store(builder, at(builder, into, y, target_strides[0]), result)


@operation(types.void, *[ADDRESS] * 6)
def read_rows(builder, choice, count, start, rows, columns, tile):
    """Transforms each row of a tile's pixels, whose offsets are in two tables."""

    def write(algorithm):
        load = bytes_as_shorts if algorithm is ON_BYTES else emit_load_or_zero
        offsets = [entry(builder, columns, x) for x in range(algorithm.points)]
        with cgutils.for_range(builder, count) as loop:
            first = builder.add(start, entry(builder, rows, loop.index))
            pixels = [load(builder, builder.add(first, offset)) for offset in offsets]
            line = at(builder, tile, loop.index, LINE_BYTES)
            for x, result in enumerate(_matrix_times(builder, algorithm.from_pixels, pixels)):
                emit_store(builder, at(builder, line, x, VECTOR_BYTES), result)

    _for_each_algorithm(builder, choice, write)


@operation(types.void, *[ADDRESS] * 5)
def spread_to_points(builder, choice, count, tile, points, stride):
    """Transforms each column of that tile, into points that are `stride` apart."""
    strides = builder.mul(count, stride), stride

    def write(algorithm):
        matrix = algorithm.from_pixels
        kind = SHORTS if algorithm is ON_BYTES else VECTOR
        _transform_columns(
            builder, matrix, count, tile, (LINE_BYTES, VECTOR_BYTES), points, strides, kind
        )

    _for_each_algorithm(builder, choice, write)


@operation(types.void, *[ADDRESS] * 5)
def gather_from_points(builder, choice, count, points, stride, tile):
    """Transforms each column of a tile's products."""
    strides = builder.mul(count, stride), stride

    def write(algorithm):
        matrix = algorithm.to_results
        _transform_columns(
            builder, matrix, count, points, strides, tile, (LINE_BYTES, VECTOR_BYTES)
        )

    _for_each_algorithm(builder, choice, write)


def _result_writer(builder, word, block, finish, ending, unit=None):
    """A function that finishes a vector of one block's sums, and stores it."""
    tables = finish.scales, finish.biases, ending.slopes, ending.gains
    scales, biases, slopes, gains = (block_of(builder, table, block) for table in tables)
    if unit is not None:
        scales = builder.fmul(scales, spread(builder, unit))
    adds_last = builder.icmp_signed("!=", finish.adds_last, LONG(0))
    last = spread(builder, builder.uitofp(adds_last, FLOAT))
    first = builder.fsub(constant(1), last)

    def write(sums, target, residual):
        """A negative `target` lies beyond the picture, and a negative `residual` is none."""
        with builder.if_then(builder.icmp_signed(">=", target, LONG(0)), likely=True):
            term = emit_load_or_zero(builder, residual)
            value = multiply_add(builder, sums, scales, biases)
            value = emit_leaky(builder, multiply_add(builder, term, first, value), slopes)
            value = multiply_add(builder, term, last, value)
            emit_store(builder, target, packed(builder, word, value, gains))

    return write


def _line_of(builder, outlet, index):
    return builder.add(outlet.start, entry(builder, outlet.outer, index))


@operation(types.void, *[ADDRESS] * 3, types.float32, ADDRESS, FINISH, ENDING, OUTLET, OUTLET)
def write_rows(builder, choice, count, tile, unit, block, finish, ending, target, residual):
    """Transforms each row of that tile, and stores the results."""

    def write_words(algorithm, word):
        write_result = _result_writer(builder, word, block, finish, ending, unit)
        with cgutils.for_range(builder, count) as loop:
            line = at(builder, tile, loop.index, LINE_BYTES)
            points = [block_of(builder, line, x) for x in range(algorithm.points)]
            target_row = _line_of(builder, target, loop.index)
            residual_row = _line_of(builder, residual, loop.index)
            results = list(_matrix_times(builder, algorithm.to_results, points))
            for x, result in enumerate(results):
                into = builder.add(target_row, entry(builder, target.inner, x))
                added = builder.add(residual_row, entry(builder, residual.inner, x))
                write_result(result, into, added)

    def write(algorithm):
        words = (Word.FLOAT, Word.BYTES) if algorithm is ON_BYTES else (Word.FLOAT,)
        for_each_word(builder, ending.word, functools.partial(write_words, algorithm), words)

    _for_each_algorithm(builder, choice, write)


class _Sums:
    """The matrix kernel: a block of PRODUCT_ROWS by a few vectors, which stays in registers."""

    def __init__(self, builder, word, width, weights):
        self._builder = builder
        self._word = word
        self._width = width
        self._weights = cgutils.alloca_once_value(builder, weights)
        self._totals = [
            [cgutils.alloca_once_value(builder, zero_total(word)) for _ in range(width)]
            for _ in range(PRODUCT_ROWS)
        ]

    def add_products(self, rows, length):
        """Of `length` words at each row's address, with the weights that come next."""
        builder = self._builder
        line_bytes = self._width * VECTOR_BYTES
        weights = builder.load(self._weights)
        with rolled_loop(builder, length) as index:
            line = at(builder, weights, index, line_bytes)
            factors = [block_of(builder, line, n) for n in range(self._width)]
            for row, totals in zip(rows, self._totals, strict=True):
                pixel = spread(builder, emit_load(builder, at(builder, row, index, 4), FLOAT))
                for factor, total in zip(factors, totals, strict=True):
                    before = builder.load(total)
                    after = add_word_products(builder, self._word, pixel, factor, before)
                    builder.store(after, total)
        builder.store(at(builder, weights, length, line_bytes), self._weights)

    def store(self, start, row_stride, scales=None):
        builder = self._builder
        for row, totals in enumerate(self._totals):
            line = at(builder, start, row, row_stride)
            for vector, total in enumerate(totals):
                values = total_as_floats(builder, builder.load(total))
                if scales is not None:
                    values = builder.fmul(values, block_of(builder, scales, vector))
                emit_store(builder, at(builder, line, vector, VECTOR_BYTES), values)


def _for_each_block_shape(builder, word, words, vectors, write, arguments):
    """`write` takes one of those `words`, a number of vectors, a builder and the `arguments`."""

    def call(word, width):
        call_apart(builder, functools.partial(write, word, width), arguments)

    def write_widths(word):
        widths = range(1, PRODUCT_VECTORS + 1)
        for_each_case(builder, vectors, {n: functools.partial(call, word, n) for n in widths})

    for_each_word(builder, word, write_widths, words)


def _point_products(word, width, builder, pixels, depth, weights, scales, products, stride):
    sums = _Sums(builder, word, width, weights)
    row_bytes = builder.mul(depth, LONG(4))
    sums.add_products([at(builder, pixels, row, row_bytes) for row in range(PRODUCT_ROWS)], depth)
    sums.store(products, stride, scales if word is Word.SHORTS else None)


@operation(types.void, *[ADDRESS] * 8)
def multiply_points(builder, word, vectors, pixels, depth, weights, scales, products, stride):
    """(PRODUCT_ROWS, depth) words of transformed pixels, times (depth, `vectors`) vectors."""
    arguments = pixels, depth, weights, scales, products, stride
    words = Word.FLOAT, Word.SHORTS
    _for_each_block_shape(builder, word, words, vectors, _point_products, arguments)


def _pixel_products(word, width, builder, weights, products, *fields):
    runs = Runs(*fields)
    sums = _Sums(builder, word, width, weights)
    zero = BYTE_ZERO if word is Word.BYTES else 0
    with rolled_loop(builder, runs.taps) as tap, rolled_loop(builder, runs.block_count) as run:
        pixels = at(builder, runs.pixels, tap, 8 * PRODUCT_ROWS)
        start = entry(builder, runs.blocks, run)
        rows = [builder.add(start, entry(builder, pixels, row)) for row in range(PRODUCT_ROWS)]
        for row in rows:
            emit_prefetch(builder, builder.add(row, AHEAD))
        length = entry(builder, runs.lengths, run)
        sums.add_products([or_zeros(builder, row, zero) for row in rows], length)
    sums.store(products, PRODUCT_VECTORS * VECTOR_BYTES)


@operation(types.void, ADDRESS, RUNS, ADDRESS, ADDRESS)
def multiply_in_place(builder, vectors, runs, weights, products):
    """The sums of a direct convolution for PRODUCT_ROWS pixels, straight from their source."""
    arguments = weights, products, *runs
    words = Word.FLOAT, Word.BF16, Word.BYTES
    _for_each_block_shape(builder, runs.word, words, vectors, _pixel_products, arguments)


@operation(types.void, ADDRESS, ADDRESS, FINISH, ENDING, OUTLET, OUTLET)
def write_pixels(builder, products, block, finish, ending, target, residual):
    """Stores one block of those sums. An outlet's tables are of the blocks and of the pixels."""
    target_plane = _line_of(builder, target, block)
    residual_plane = _line_of(builder, residual, block)

    def write(word):
        write_result = _result_writer(builder, word, block, finish, ending)
        for row in range(PRODUCT_ROWS):
            into = builder.add(target_plane, entry(builder, target.inner, row))
            added = builder.add(residual_plane, entry(builder, residual.inner, row))
            for address in (into, added):
                emit_prefetch(builder, builder.add(address, AHEAD))
            write_result(block_of(builder, products, row * PRODUCT_VECTORS), into, added)

    for_each_word(builder, ending.word, write)
