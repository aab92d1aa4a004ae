"""Attention on a CPU. A few queries go through both products and the softmax at once, so that
their scores never leave the cache."""

import math

from numba.extending import register_jitable
from numpy import float32

from lfrt.kernels.cpu_compiler import INLINED, cpu_kernel
from lfrt.kernels.layers import simd
from lfrt.kernels.layers.convolution import multiply_by_panels
from lfrt.kernels.layers.jobs import ALL_LANES, LANES, PADDING, PRODUCT_ROWS, VECTOR_BYTES, Word
from lfrt.kernels.layers.sharing import take_task
from lfrt.kernels.layers.simd import PRODUCT_VECTORS
from lfrt.kernels.primitives import exp, maximum

QUERIES_A_TASK = 32 * PRODUCT_ROWS
# Below the best score. Any lower one counts as this, which keeps the products from denormals.
LOWEST_SCORE = -60.0


@register_jitable(**INLINED)
def vectors_for(count):
    return -(-count // LANES)


@register_jitable(**INLINED)
def scratch_parts(layer):
    """The bytes of the keys' and the values' panels, of the scores, and of the results."""
    across, channels = vectors_for(layer.keys), vectors_for(layer.channels)
    return (
        layer.depth * across * VECTOR_BYTES,
        across * LANES * channels * VECTOR_BYTES,
        PRODUCT_ROWS * across * VECTOR_BYTES,
        PRODUCT_ROWS * channels * VECTOR_BYTES,
    )


@register_jitable(**INLINED)
def _lanes_within(count, vector):
    return ALL_LANES >> max(0, (vector + 1) * LANES - count)


@register_jitable(**INLINED)
def _copy_as_panels(matrix, rows, columns, padded_rows, panels):
    """In the order in which the matrix kernel reads its weights, with zeros around."""
    vectors = vectors_for(columns)
    for first in range(0, vectors, PRODUCT_VECTORS):
        for row in range(padded_rows):
            for vector in range(first, min(vectors, first + PRODUCT_VECTORS)):
                mask = _lanes_within(columns, vector) if row < rows else 0
                address = matrix + 4 * (row * columns + vector * LANES)
                simd.store(panels, simd.load_some(address, mask))
                panels += VECTOR_BYTES


@register_jitable(**INLINED)
def _multiply(rows, depth, panels, vectors, products):
    multiply_by_panels(Word.FLOAT.value, rows, PRODUCT_ROWS, depth, panels, 0, vectors, products)


@register_jitable(**INLINED)
def _to_odds(scores, keys, scale, biases):
    """A softmax in place, but for its division. Returns the sum. The biases fill whole vectors,
    with minus infinity past the last key."""
    vectors = vectors_for(keys)
    best = simd.load(PADDING) - math.inf
    for offset in range(0, vectors * VECTOR_BYTES, VECTOR_BYTES):
        score = simd.read(scores + offset) * scale + simd.read(biases + offset)
        simd.store(scores + offset, score)
        best = maximum(score, best)
    largest = simd.largest_lane(best)
    total = simd.load(PADDING)
    for offset in range(0, vectors * VECTOR_BYTES, VECTOR_BYTES):
        odds = exp(maximum(LOWEST_SCORE, simd.read(scores + offset) - largest))
        simd.store(scores + offset, odds)
        total = total + odds
    return simd.sum_of_lanes(total)


@cpu_kernel
def attend(layer, scale, bias_starts, scratch, seat):
    """`bias_starts` has an address for each head. There are at least PRODUCT_ROWS queries."""
    across, channels = vectors_for(layer.keys), vectors_for(layer.channels)
    key_bytes, value_bytes, score_bytes, _ = scratch_parts(layer)
    values = scratch + key_bytes
    scores = values + value_bytes
    results = scores + score_bytes
    totals = scratch + sum(scratch_parts(layer))
    tasks_a_head = -(-layer.queries // QUERIES_A_TASK)
    while True:
        head, part = divmod(take_task(seat, len(bias_starts) * tasks_a_head), tasks_a_head)
        if head >= len(bias_starts):
            return
        own_keys = layer.keys_at + 4 * head * layer.depth * layer.keys
        own_values = layer.values_at + 4 * head * layer.keys * layer.channels
        _copy_as_panels(own_keys, layer.depth, layer.keys, layer.depth, scratch)
        _copy_as_panels(own_values, layer.keys, layer.channels, across * LANES, values)
        end = min(layer.queries, (part + 1) * QUERIES_A_TASK)
        for wanted in range(part * QUERIES_A_TASK, end, PRODUCT_ROWS):
            first = min(wanted, layer.queries - PRODUCT_ROWS)  # the last few slide back
            number = head * layer.queries + first
            queries = layer.queries_at + 4 * number * layer.depth
            _multiply(queries, layer.depth, scratch, across, scores)
            for row in range(PRODUCT_ROWS):
                biases = bias_starts[head] + (first + row) * layer.bias_step
                total = _to_odds(scores + row * across * VECTOR_BYTES, layer.keys, scale, biases)
                simd.store_one(totals + 4 * row, total)
            _multiply(scores, across * LANES, values, channels, results)
            for row in range(wanted - first, PRODUCT_ROWS):
                share = float32(1) / simd.load_one(totals + 4 * row)
                target = layer.results_at + 4 * (number + row) * layer.channels
                for vector in range(channels):
                    sums = simd.read(results + (row * channels + vector) * VECTOR_BYTES)
                    mask = _lanes_within(layer.channels, vector)
                    simd.store_some(target + vector * VECTOR_BYTES, mask, sums * share)
