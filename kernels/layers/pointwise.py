"""The CPU's kernels for what lies between convolutions. Threads share the work by `seat`."""

from numpy import float32

from lfrt.kernels.cpu_compiler import cpu_kernel
from lfrt.kernels.layers import simd
from lfrt.kernels.layers.convolution import block_address
from lfrt.kernels.layers.jobs import PADDING, VECTOR_BYTES
from lfrt.kernels.layers.sharing import take_task
from lfrt.kernels.layers.words import store_activated

VALUES_A_TASK = 16384


@cpu_kernel
def combine(source, factor, addend, target, arithmetic, seat):
    """The activation of source · factor ± addend."""
    blocks, height, width = target.blocks.shape[1], len(target.rows), len(target.columns)
    total = len(target.images) * blocks * height
    step = 1 + VALUES_A_TASK // (16 * width)
    while True:
        first = take_task(seat, -(-total // step)) * step
        if first >= total:
            return
        for line in range(first, min(total, first + step)):
            row, block = divmod(line, blocks)  # a pixel's blocks may share their pages
            image, y = divmod(row, height)
            values = block_address(source, image, block) + source.rows[y, 0]
            factors = block_address(factor, image, block) + factor.rows[y, 0]
            addends = block_address(addend, image, block) + addend.rows[y, 0]
            results = block_address(target, image, block) + target.rows[y, 0]
            for x in range(width):
                value = simd.load(values + source.columns[x, 0])
                if arithmetic.multiplies:
                    value = value * simd.load(factors + factor.columns[x, 0])
                if arithmetic.addend_sign:
                    term = simd.load(addends + addend.columns[x, 0])
                    value = value + term * float32(arithmetic.addend_sign)
                store_activated(results + target.columns[x, 0], value, arithmetic.ending, block)


@cpu_kernel
def sum_planes(source, weights, weight_strides, target, seat):
    """Each plane's weighted sum, as (images, blocks) vectors. Rows are summed first, for
    accuracy."""
    blocks = source.blocks.shape[1]
    while True:
        plane = take_task(seat, len(source.images) * blocks)
        if plane >= len(source.images) * blocks:
            return
        start = block_address(source, plane // blocks, plane % blocks)
        total = simd.load(PADDING)
        for y in range(len(source.rows)):
            row_total = simd.load(PADDING)
            for x in range(len(source.columns)):
                weight = simd.load_one(weights + y * weight_strides[0] + x * weight_strides[1])
                value = simd.load(start + source.rows[y, 0] + source.columns[x, 0])
                row_total = row_total + value * weight
            total = total + row_total
        simd.store(target + plane * VECTOR_BYTES, total)


@cpu_kernel
def copy_values(source, target, seat):
    """One number at a time, between any two arrangements. Each is three tables of offsets."""
    outer, middle, inner = source
    step = 1 + VALUES_A_TASK // (len(middle) * len(inner))
    while True:
        first = take_task(seat, -(-len(outer) // step)) * step
        if first >= len(outer):
            return
        for i in range(first, min(len(outer), first + step)):
            for j in range(len(middle)):
                start = outer[i] + middle[j]
                into = target[0][i] + target[1][j]
                for k in range(len(inner)):
                    address = start + inner[k]
                    value = simd.load_one(address) if address >= 0 else float32(0)
                    simd.store_one(into + target[2][k], value)
