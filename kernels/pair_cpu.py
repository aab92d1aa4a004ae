"""`pair_views.py` on a CPU, with the loops that carry one row's heights to a view."""

import math

import numpy as np
from numba.extending import register_jitable

from lfrt.core.view_weights import BACK_REACH, NOTHING, WIDEST_HOLE
from lfrt.kernels import lanes, pair_views
from lfrt.kernels.cpu_compiler import INLINED, cpu_kernel
from lfrt.kernels.layers import simd
from lfrt.kernels.pair_views import Heights, pair_pixel
from lfrt.kernels.primitives import minimum, to_float
from lfrt.kernels.views_cpu import CpuRenderer, aim_of, register_functions, write_pixels

MARGIN = 2 * lanes.LANES  # spare columns at each end of a row of heights

register_functions(pair_views)


class CpuPairRenderer(CpuRenderer):
    cameras = 2

    def draw_rows(self, scene, *arguments):
        rows = np.empty((3, scene.surface.shape[2] + 2 * MARGIN), np.float32)
        _draw_rows(scene, *arguments, rows)


@register_jitable(**INLINED)
def _carry(seeds, near, offset, landed, heights):
    """The greatest height that lands within a pixel of each pixel."""
    width = len(seeds)
    for column in range(width + 3):
        landed[column] = NOTHING
    side = 0 if near > 0 else 1
    for column in range(width):
        disparity = seeds[column, side]
        place = np.float32(column) + disparity * offset
        # It has spare columns at both ends, for whatever leaves the frame, and for a NaN.
        inside = min(place, np.float32(width)) if place > -2 else np.float32(-2)
        landing = np.uint32(math.floor(inside) + 2)
        landed[landing] = max(landed[landing], disparity * near)
    for column in range(width):
        heights[MARGIN + column] = max(landed[column + 1], landed[column + 2])


@register_jitable(**INLINED)
def _fill_hole(first, second, start, end, width):
    """It takes the farther of the surfaces at its two ends."""
    left = max(first[start - 1], second[start - 1]) if start > MARGIN else -NOTHING
    right = max(first[end], second[end]) if end < MARGIN + width else -NOTHING
    for column in range(start, end):
        farther = min(
            left if column - start < WIDEST_HOLE else -NOTHING,
            right if end - column <= WIDEST_HOLE else -NOTHING,
        )
        first[column] = second[column] = farther if farther < -NOTHING else 0


@register_jitable(**INLINED)
def _fill(first, second, width):
    """Each camera's holes, from the other if it can be. The ends are repeated into the margins."""
    last = MARGIN + width - 1
    for column in range(MARGIN, last + 1):
        a, b = first[column], second[column]
        first[column] = a if a > NOTHING else b
        second[column] = b if b > NOTHING else a
    column = MARGIN
    while column <= last:
        start = column
        while column <= last and first[column] <= NOTHING:
            column += 1
        if column > start:
            _fill_hole(first, second, start, column, width)
        column += 1
    for heights in (first, second):
        for distance in range(1, MARGIN + 1):
            heights[MARGIN - distance] = heights[MARGIN]
            heights[last + distance] = heights[last]


@register_jitable(**INLINED)
def _heights_at(heights, column):
    address = simd.address_of(heights) + 4 * (MARGIN + column)
    front = back = simd.read(address)
    for distance in range(-BACK_REACH, BACK_REACH + 1):
        back = minimum(back, simd.read(address + 4 * distance))
    return Heights(front, back)


@cpu_kernel
def _draw_rows(scene, aims, colouring, picture, disparity, non_finite, top, left, scratch):
    width = scene.surface.shape[2]
    first, second, landed = scratch[0], scratch[1], scratch[2]
    near = np.float32(scene.near)
    for row in range(picture.shape[1]):
        y = to_float(lanes.lane_numbers() * 0 + (top + row))
        for view in range(picture.shape[0]):
            to_first, to_second = aim_of(aims, view, 0), aim_of(aims, view, 1)
            if to_first.nearness == 0:
                continue
            _carry(scene.seeds[0, top + row], near, to_first.right, landed, first)
            _carry(scene.seeds[1, top + row], near, to_second.right, landed, second)
            _fill(first, second, width)
            for column in range(0, picture.shape[2], lanes.LANES):
                x = to_float(minimum(lanes.lane_numbers() + (left + column), width - 1))
                a, b = _heights_at(first, left + column), _heights_at(second, left + column)
                pixel = pair_pixel(scene, y, x, a, b, to_first, to_second)
                write_pixels(pixel, colouring, picture, disparity, non_finite, view, row, column)
