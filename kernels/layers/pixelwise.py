"""Arithmetic on whole planes, for a CPU. A short strip of pixels goes through a whole program,
so that no intermediate plane ever reaches memory."""

import operator

from numba.extending import register_jitable
from numpy import float32

from lfrt.kernels.cpu_compiler import INLINED, cpu_kernel
from lfrt.kernels.layers import simd
from lfrt.kernels.layers.jobs import (
    ALL_LANES,
    LANES,
    PADDING,
    REGISTER_BYTES,
    STRIP_VECTORS,
    VECTOR_BYTES,
    Operator,
)
from lfrt.kernels.layers.sharing import take_task
from lfrt.kernels.primitives import exp, maximum, minimum, to_float, to_int

PLACES_BYTES = 16 * STRIP_VECTORS  # the row and the vector at which each of a strip's lies
VECTORS_A_TASK = 4 * STRIP_VECTORS
EXP_LIMIT = 87.0  # within float32


@register_jitable(**INLINED)
def _operand(number, registers, constants):
    """Its address, and the step to its next vector."""
    if number >= 0:
        return registers + number * REGISTER_BYTES, VECTOR_BYTES
    return constants + ~number * VECTOR_BYTES, 0


@register_jitable(**INLINED)
def _apply(function, result, first, second):
    for index in range(STRIP_VECTORS):
        a = simd.read(first[0] + index * first[1])
        b = simd.read(second[0] + index * second[1])
        simd.store(result + index * VECTOR_BYTES, function(a, b))


@register_jitable(**INLINED)
def _smaller(a, b):
    return minimum(b, a)  # a NaN in `a` is kept


@register_jitable(**INLINED)
def _larger(a, b):
    return maximum(b, a)


@register_jitable(**INLINED)
def _absolute(a, _):
    return abs(a)


@register_jitable(**INLINED)
def _root(a, _):
    return simd.root(a)


@register_jitable(**INLINED)
def _exponential(a, _):
    return exp(minimum(EXP_LIMIT, maximum(-EXP_LIMIT, a)))


@register_jitable(**INLINED)
def _sample(plane, count, result, xs, ys):
    last_x, last_y = float32(plane.last_column), float32(plane.last_row)
    for index in range(count):
        # A NaN becomes 0, and so is safe as an index.
        x = minimum(maximum(simd.read(xs[0] + index * xs[1]), 0.0), last_x)
        y = minimum(maximum(simd.read(ys[0] + index * ys[1]), 0.0), last_y)
        left = minimum(to_int(x), plane.last_column - 1)
        top = minimum(to_int(y), plane.last_row - 1)
        offsets = top * (plane.step // 4) + left
        a, b = simd.gather_pairs(plane.start, offsets)
        c, d = simd.gather_pairs(plane.start + plane.step, offsets)
        across = x - to_float(left)
        upper = a + (b - a) * across
        lower = c + (d - c) * across
        simd.store(result + index * VECTOR_BYTES, upper + (lower - upper) * (y - to_float(top)))


@register_jitable(**INLINED)
def _place(plane, tables, places, index):
    """The address of a strip's vector's row, and that vector's number within the row."""
    row = simd.load_address(places + 16 * index)
    line = plane.start + simd.load_address(tables + 8 * (plane.rows + row))
    return line, simd.load_address(places + 16 * index + 8)


@register_jitable(**INLINED)
def _transfer_lane_by_lane(is_load, line, columns, lanes):
    for lane in range(LANES):
        address = line + simd.load_address(columns + 8 * lane)
        if is_load:
            simd.store_one(lanes + 4 * lane, simd.load_one(address) if address >= 0 else float32(0))
        elif address >= 0:
            simd.store_one(address, simd.load_one(lanes + 4 * lane))


@register_jitable(**INLINED)
def _transfer(plane, is_load, tables, places, count, register):
    step = plane.step
    vectors = tables + 8 * plane.vectors
    for index in range(count):
        line, vector = _place(plane, tables, places, index)
        address = line + simd.load_address(vectors + 16 * vector)
        mask = simd.load_address(vectors + 16 * vector + 8)
        lanes = register + index * VECTOR_BYTES
        simd.prefetch(address + STRIP_VECTORS * LANES * step)
        if step == 4 and mask:
            mask = mask if address >= 0 else 0
            if is_load:
                simd.store(lanes, simd.load_some(address, mask))
            else:
                simd.store_some(address, mask, simd.read(lanes))
        elif not is_load or mask != ALL_LANES or address < 0:
            columns = tables + 8 * (plane.columns + LANES * vector)
            _transfer_lane_by_lane(is_load, line, columns, lanes)
        elif step == 0:
            simd.store(lanes, simd.load(PADDING) + simd.load_one(address))
        else:
            simd.store(lanes, simd.read_spaced(address, step))


@register_jitable(**INLINED)
def _transfer_channels(planes, is_load, tables, places, count, registers):
    for index in range(count):
        line, vector = _place(planes, tables, places, index)
        columns = tables + 8 * (planes.columns + LANES * vector)
        for lane in range(LANES):  # for the next strip
            pixel = line + simd.load_address(columns + 8 * lane)
            simd.prefetch(pixel + STRIP_VECTORS * LANES * planes.step)
        if is_load:
            simd.load_channels(line, columns, planes.channels, registers + index * VECTOR_BYTES)
        else:
            simd.store_channels(line, columns, planes.channels, registers + index * VECTOR_BYTES)


@cpu_kernel
def run_program(instructions, tables, constants, height, vectors_a_row, scratch, seat):
    total = height * vectors_a_row
    registers = scratch + PLACES_BYTES
    while True:
        task = take_task(seat, -(-total // VECTORS_A_TASK)) * VECTORS_A_TASK
        if task >= total:
            return
        for start in range(task, min(total, task + VECTORS_A_TASK), STRIP_VECTORS):
            count = min(STRIP_VECTORS, total - start)
            for index in range(count):
                row, vector = divmod(start + index, vectors_a_row)
                simd.store_address(scratch + 16 * index, row)
                simd.store_address(scratch + 16 * index + 8, vector)
            for number in range(len(instructions)):
                instruction = instructions[number]
                kind = instruction.operator
                result = registers + instruction.result * REGISTER_BYTES
                a = _operand(instruction.first, registers, constants)
                b = _operand(instruction.second, registers, constants)
                if kind == Operator.LOAD:
                    _transfer(instruction, True, tables, scratch, count, result)
                elif kind == Operator.STORE:
                    _transfer(instruction, False, tables, scratch, count, a[0])
                elif kind == Operator.LOAD_CHANNELS:
                    _transfer_channels(instruction, True, tables, scratch, count, result)
                elif kind == Operator.STORE_CHANNELS:
                    _transfer_channels(instruction, False, tables, scratch, count, result)
                elif kind == Operator.SAMPLE:
                    _sample(instruction, count, result, a, b)
                elif kind == Operator.ADD:
                    _apply(operator.add, result, a, b)
                elif kind == Operator.SUBTRACT:
                    _apply(operator.sub, result, a, b)
                elif kind == Operator.MULTIPLY:
                    _apply(operator.mul, result, a, b)
                elif kind == Operator.DIVIDE:
                    _apply(operator.truediv, result, a, b)
                elif kind == Operator.MINIMUM:
                    _apply(_smaller, result, a, b)
                elif kind == Operator.MAXIMUM:
                    _apply(_larger, result, a, b)
                elif kind == Operator.ABSOLUTE:
                    _apply(_absolute, result, a, b)
                elif kind == Operator.ROOT:
                    _apply(_root, result, a, b)
                else:
                    _apply(_exponential, result, a, b)
