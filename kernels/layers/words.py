"""BF16 and INT8 on a CPU. Several channels share a word, and one instruction multiplies them all.

So the matrix kernel treats a word as it does a float, and has a half or a quarter as many.
"""

import functools

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lfrt.kernels.lanes import FLOAT, FLOATS, INT, call_llvm, spread
from lfrt.kernels.layers.jobs import BYTE_ZERO, LANES, Ending, Word
from lfrt.kernels.layers.simd import (
    ADDRESS,
    CPU_FEATURES,
    VECTOR,
    at,
    block_of,
    constant,
    emit_leaky,
    emit_load,
    emit_store,
    fields_of,
    for_each_case,
    multiply_add,
    operation,
    or_zeros,
)

WHOLE_NUMBERS = ir.VectorType(INT, LANES)
SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
SMALLEST_PEAK = 1e-30  # so that a black tile has a unit too
ROUNDING_SHIFT = 1.5 * 2**23  # added to a float, it leaves the nearest integer in the low bits

_NEEDED_FEATURES = {Word.BF16: "+avx512bf16", Word.SHORTS: "+avx512vnni", Word.BYTES: "+avx512vnni"}
# Those that this CPU can multiply.
WORDS = (Word.FLOAT, *(word for word, name in _NEEDED_FEATURES.items() if name in CPU_FEATURES))


def add_word_products(builder, word, pixels, weights, total):
    if word is Word.FLOAT:
        return multiply_add(builder, pixels, weights, total)
    factors = [builder.bitcast(words, WHOLE_NUMBERS) for words in (pixels, weights)]
    if word is Word.BF16:
        return call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, total, *factors)
    name = "vpdpbusd" if word is Word.BYTES else "vpdpwssd"
    return call_llvm(builder, f"llvm.x86.avx512.{name}.512", WHOLE_NUMBERS, total, *factors)


def zero_total(word):
    return WHOLE_NUMBERS(0) if word in (Word.SHORTS, Word.BYTES) else constant(0)


def total_as_floats(builder, total):
    return builder.sitofp(total, VECTOR) if total.type == WHOLE_NUMBERS else total


def packed(builder, word, values, gains):
    """Sixteen channels, each rounded to its share of a word."""
    if word is Word.BF16:
        bits = builder.add(builder.bitcast(values, WHOLE_NUMBERS), WHOLE_NUMBERS(0x8000))
        return builder.trunc(builder.lshr(bits, WHOLE_NUMBERS(16)), _integers(16))
    if word is Word.BYTES:
        levels = multiply_add(builder, values, gains, constant(BYTE_ZERO))
        for comparison, limit in ((">", constant(0)), ("<", constant(255))):
            levels = builder.select(builder.fcmp_ordered(comparison, levels, limit), levels, limit)
        rounded = call_llvm(builder, "llvm.rint.v16f32", VECTOR, levels)
        return builder.trunc(builder.fptosi(rounded, WHOLE_NUMBERS), _integers(8))
    return values


def _integers(bits):
    return ir.VectorType(ir.IntType(bits), LANES)


def bytes_as_shorts(builder, address):
    """Half a vector of bytes, which then fill a whole one. Padding reads as their zero."""
    half = ir.VectorType(ir.IntType(8), SHORTS.count)
    return builder.zext(emit_load(builder, or_zeros(builder, address, BYTE_ZERO), half), SHORTS)


def for_each_word(builder, choice, write, words=(Word.FLOAT, Word.BF16, Word.BYTES)):
    """By default, those in which a tensor may be stored."""
    cases = {int(word): functools.partial(write, word) for word in words if word in WORDS}
    for_each_case(builder, choice, cases)


@operation(types.float32, *[ADDRESS] * 8)
def round_to_shorts(
    builder, points, vectors, floats, float_stride, gains, largest, shorts, short_stride
):
    """One tile's points, each of that many vectors. Returns what a short's unit is worth.

    Each tile has a unit of its own, so a bright lamp coarsens no other part of the picture.
    """

    def for_each_vector(write):
        with (
            cgutils.for_range(builder, points) as point,
            cgutils.for_range(builder, vectors) as vector,
        ):
            values = block_of(builder, at(builder, floats, point.index, float_stride), vector.index)
            factors = block_of(builder, gains, at(builder, vector.index, point.index, vectors))
            line = at(builder, shorts, point.index, short_stride)
            write(builder.fmul(values, factors), at(builder, line, vector.index, 2 * LANES))

    # As integers, the bits of positive floats are in order, and a NaN's are the largest.
    peaks = cgutils.alloca_once_value(
        builder, builder.bitcast(constant(SMALLEST_PEAK), WHOLE_NUMBERS)
    )

    def measure(values, _):
        bits = builder.and_(builder.bitcast(values, WHOLE_NUMBERS), WHOLE_NUMBERS(0x7FFFFFFF))
        larger = call_llvm(builder, "llvm.smax.v16i32", WHOLE_NUMBERS, bits, builder.load(peaks))
        builder.store(larger, peaks)

    for_each_vector(measure)
    peak = call_llvm(builder, "llvm.vector.reduce.smax.v16i32", INT, builder.load(peaks))
    unit = builder.fdiv(builder.bitcast(peak, FLOAT), builder.sitofp(largest, FLOAT))
    inverse = spread(builder, builder.fdiv(FLOAT(1), unit))

    def store(values, address):
        shifted = multiply_add(builder, values, inverse, constant(ROUNDING_SHIFT))
        emit_store(
            builder, address, builder.trunc(builder.bitcast(shifted, WHOLE_NUMBERS), _integers(16))
        )

    for_each_vector(store)
    return unit


@operation(types.void, ADDRESS, FLOATS, fields_of(Ending), ADDRESS)
def store_activated(builder, address, values, ending, block):
    activated = emit_leaky(builder, values, block_of(builder, ending.slopes, block))

    def write(word):
        gains = block_of(builder, ending.gains, block)
        emit_store(builder, address, packed(builder, word, activated, gains))

    for_each_word(builder, ending.word, write)
