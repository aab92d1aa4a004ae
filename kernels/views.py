"""`live`'s views as one kernel, from the cameras' maps to the caller's pixels.

`draw_pixel` is written once, and Numba compiles it for the CPU and for a GPU. It computes what
`nets.live.rendering.render` does. Every constant is float32, since a double is slow on a GPU.
"""

import math
from functools import cache

import numba
import numpy as np
from numba.extending import register_jitable
from numpy import float32 as f32
from numpy import uint32 as u32

from lfrt.core import view_weights
from lfrt.kernels.pixels import gain_for

ZERO, HALF, ONE, TWO, FOUR = map(f32, (0, 0.5, 1, 2, 4))
MISS_WEIGHT, MISS_KNEE = f32(view_weights.MISS_WEIGHT), f32(view_weights.MISS_KNEE)
OUTSIDE_WEIGHT, FRONT_WEIGHT = f32(view_weights.OUTSIDE_WEIGHT), f32(view_weights.FRONT_WEIGHT)
SCORE_LIMIT = f32(view_weights.SCORE_LIMIT)
DISPARITY, BIAS, STRICTNESS, FALLOFF, BLUE, RED = range(6)  # planes of a map
HIGH_SEED, LOW_SEED = range(2)
# All but the assumption that numbers are finite, which would hide a NaN from the caller.
FAST = {"arcp", "contract", "afn", "reassoc", "nsz"}
BLOCK = (32, 8)

device_function = register_jitable(fastmath=FAST, forceinline=True, error_model="numpy")
device_function(gain_for)


@device_function
def clamp(value, low, high):
    value = value if value > low else low  # a NaN becomes `low`, and so is safe as an index
    return value if value < high else high


@device_function
def nearest(maps, camera, y, x, plane):
    row = u32(clamp(y, ZERO, f32(maps.shape[1] - 1)) + HALF)
    column = u32(clamp(x, ZERO, f32(maps.shape[2] - 1)) + HALF)
    return f32(maps[camera, row, column, plane])


@device_function
def taps(place, size):
    """The two pixels around a place, and the second one's share."""
    inside = clamp(place, ZERO, f32(size - 1))
    first = u32(inside)
    return first, u32(min(first + 1, size - 1)), inside - f32(first)


@device_function
def between(a, b, c, d, down, right):
    top, bottom = f32(a) + (f32(b) - f32(a)) * right, f32(c) + (f32(d) - f32(c)) * right
    return top + (bottom - top) * down


@device_function
def bilinear(maps, camera, rows, columns, plane):
    (top, bottom, down), (left, right, across) = rows, columns
    a, b = maps[camera, top, left, plane], maps[camera, top, right, plane]
    c, d = maps[camera, bottom, left, plane], maps[camera, bottom, right, plane]
    return between(a, b, c, d, down, across)


@device_function
def quarter(fine, camera, y, x):
    return fine[camera, y >> u32(1), x >> u32(1), u32((y & u32(1)) * u32(2) + (x & u32(1)))]


@device_function
def candidate(maps, fine, camera, y, x, disparity, aim, aspect):
    """What one camera shows at this disparity: weight, luma, Cb, Cr, disparity and strictness."""
    down, right, distance, nearness = aim
    height, width = maps.shape[1], maps.shape[2]
    y, x = y - disparity * down, x - disparity * right
    rows, columns = taps(y, height), taps(x, width)
    miss = min(abs(bilinear(maps, camera, rows, columns, DISPARITY) - disparity) * distance, FOUR)
    outside = clamp(max(-HALF - y, y + HALF - f32(height)) / aspect, ZERO, FOUR) + clamp(
        max(-HALF - x, x + HALF - f32(width)), ZERO, FOUR
    )
    liking = bilinear(maps, camera, rows, columns, BIAS) + distance * bilinear(
        maps, camera, rows, columns, FALLOFF
    )
    score = TWO * liking - MISS_WEIGHT * miss / (ONE + MISS_KNEE * miss) - OUTSIDE_WEIGHT * outside
    (top, bottom, lower), (left, right, across) = (
        taps(TWO * y + HALF, 2 * height),
        taps(TWO * x + HALF, 2 * width),
    )
    a, b = quarter(fine, camera, top, left), quarter(fine, camera, top, right)
    c, d = quarter(fine, camera, bottom, left), quarter(fine, camera, bottom, right)
    return (
        nearness * f32(math.exp(clamp(score, -SCORE_LIMIT, SCORE_LIMIT))),
        between(a, b, c, d, lower, across),
        bilinear(maps, camera, rows, columns, BLUE),
        bilinear(maps, camera, rows, columns, RED),
        disparity,
        f32(6) + f32(12) * bilinear(maps, camera, rows, columns, STRICTNESS),
    )


@device_function
def candidates(maps, seeds, fine, camera, y, x, aims, aspect):
    """A camera's two. At most pixels they are the same one, which then counts twice."""
    down, right = aims[camera, 0] * aspect, aims[camera, 1]
    aim = down, right, aims[camera, 2], aims[camera, 3]
    here = f32(maps[camera, u32(y), u32(x), DISPARITY])
    high = nearest(seeds, camera, y - here * down, x - here * right, HIGH_SEED)
    low = nearest(seeds, camera, y - here * down, x - here * right, LOW_SEED)
    high_found = nearest(maps, camera, y - high * down, x - high * right, DISPARITY)
    low_found = nearest(maps, camera, y - low * down, x - low * right, DISPARITY)
    first = candidate(maps, fine, camera, y, x, high_found, aim, aspect)
    if high_found == low_found:
        return first, first
    return first, candidate(maps, fine, camera, y, x, low_found, aim, aspect)


@device_function
def weighed(one, luma, disparity, near):
    """Weight, then weighted luma, Cb, Cr and disparity, after comparing with the first blend."""
    spread, ahead = (one[1] - luma) * one[5], (one[4] - disparity) * near
    in_front = ONE + FRONT_WEIGHT * (clamp(ahead, f32(-2.5), f32(2.5)) - clamp(ahead, -HALF, HALF))
    penalty = ONE + spread * spread
    return scaled(one, one[0] * in_front / (penalty * penalty))


@device_function
def scaled(one, weight):
    return weight, weight * one[1], weight * one[2], weight * one[3], weight * one[4]


@device_function
def plus(a, b):
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3], a[4] + b[4]


@device_function
def first_sums(pair):
    return plus(scaled(pair[0], pair[0][0]), scaled(pair[1], pair[1][0]))


@device_function
def second_sums(pair, luma, disparity, near):
    return plus(weighed(pair[0], luma, disparity, near), weighed(pair[1], luma, disparity, near))


@device_function
def blend(maps, seeds, fine, y, x, aims, aspect, near):
    """Luma, Cb, Cr and disparity of one pixel of one view."""
    a, b = (
        candidates(maps, seeds, fine, 0, y, x, aims, aspect),
        candidates(maps, seeds, fine, 1, y, x, aims, aspect),
    )
    c, d = (
        candidates(maps, seeds, fine, 2, y, x, aims, aspect),
        candidates(maps, seeds, fine, 3, y, x, aims, aspect),
    )
    sums = plus(plus(first_sums(a), first_sums(b)), plus(first_sums(c), first_sums(d)))
    luma, disparity = sums[1] / sums[0], sums[4] / sums[0]
    sums = plus(
        plus(second_sums(a, luma, disparity, near), second_sums(b, luma, disparity, near)),
        plus(second_sums(c, luma, disparity, near), second_sums(d, luma, disparity, near)),
    )
    share = ONE / sums[0]
    return sums[1] * share, sums[2] * share, sums[3] * share, sums[4] * share


@device_function
def frame_constants(maps, unit, near, peak, levels):
    """The ratio of the baselines, the near sign, one over the gain, and the largest integer."""
    aspect = f32(unit[1]) * f32(maps.shape[1]) / (f32(unit[0]) * f32(maps.shape[2]))
    gain = f32(gain_for(peak[0], levels[0], levels[1], levels[2], levels[3]))
    return aspect, f32(near[0]), ONE / gain, f32(math.floor(levels[4] / max(gain, ONE)))


@device_function
def draw_pixel(
    maps, seeds, fine, aims, mixing, constants, target, flag, top, left, view, row, column
):
    """`mixing` has a row for each channel: the shares of luma, Cb, Cr and disparity, and an
    offset."""
    aspect, near, dimming, largest = constants
    luma, blue, red, disparity = blend(
        maps, seeds, fine, f32(top + row), f32(left + column), aims[view], aspect, near
    )
    if not abs(luma) < math.inf:
        flag[0] = 1
    for channel in range(target.shape[3]):
        mix = mixing[channel]
        value = (
            mix[0] * luma + mix[1] * blue + mix[2] * red + mix[3] * disparity + mix[4]
        ) * dimming
        target[view, row, column, channel] = (
            clamp(value, ZERO, largest) + HALF if largest else value
        )


@numba.njit(nogil=True, cache=True, fastmath=FAST, error_model="numpy", _nrt=False)
def draw_rows(maps, seeds, fine, unit, near, peak, aims, mixing, levels, target, flag, top, left):
    """Row by row through all the views, so that the rows that they read stay in the cache."""
    constants = frame_constants(maps, unit, near, peak, levels)
    for row in range(target.shape[1]):
        for view in range(target.shape[0]):
            if aims[view, 0, 3] > 0:
                for column in range(target.shape[2]):
                    draw_pixel(
                        maps,
                        seeds,
                        fine,
                        aims,
                        mixing,
                        constants,
                        target,
                        flag,
                        top,
                        left,
                        view,
                        row,
                        column,
                    )


@cache
def gpu_function():
    """Blocks that follow each other make the same pixels of other views, and so share their
    reads."""
    from numba import cuda

    def draw(maps, seeds, fine, unit, near, peak, aims, mixing, levels, target, flag, top, left):
        view = cuda.blockIdx.x
        column = cuda.blockIdx.y * BLOCK[0] + cuda.threadIdx.x
        row = cuda.blockIdx.z * BLOCK[1] + cuda.threadIdx.y
        if row < target.shape[1] and column < target.shape[2] and aims[view, 0, 3] > 0:
            constants = frame_constants(maps, unit, near, peak, levels)
            draw_pixel(
                maps,
                seeds,
                fine,
                aims,
                mixing,
                constants,
                target,
                flag,
                top,
                left,
                view,
                row,
                column,
            )

    return draw


@cache
def gpu_kernel():
    from numba import cuda

    return cuda.jit(gpu_function(), fastmath=True, cache=True)


def aims_at(positions: np.ndarray) -> np.ndarray:
    """(views, 4, 4): from each camera, the step down and right, the distance, and its weight."""
    offsets = positions[:, None] / view_weights.LAST - np.array([(0, 0), (0, 1), (1, 0), (1, 1)])
    nearness = (
        np.prod(1 - np.abs(offsets), -1) + view_weights.LEAST_NEARNESS
    ) ** view_weights.NEARNESS_POWER
    return np.dstack([offsets, np.abs(offsets).max(-1), nearness]).astype(np.float32)
