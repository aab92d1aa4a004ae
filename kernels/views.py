"""`live`'s views as one kernel, from the cameras' maps to the caller's pixels.

`draw_pixel` is written once. Numba compiles it for a GPU thread, and for a CPU's `lanes`. It
computes what `nets.live.rendering.render` does. Every constant is float32, since a double is slow
on a GPU.
"""

import math
from functools import cache

import numba
import numpy as np
from numba.extending import register_jitable
from numpy import float32 as f32
from numpy import uint32 as u32

from lfrt.core import view_weights
from lfrt.kernels import lanes
from lfrt.kernels.lanes import exp, least, most, read, read_two, real, whole, write
from lfrt.kernels.pixels import gain_for

ZERO, HALF, ONE, TWO, FOUR = map(f32, (0, 0.5, 1, 2, 4))
MISS_WEIGHT, MISS_KNEE = f32(view_weights.MISS_WEIGHT), f32(view_weights.MISS_KNEE)
OUTSIDE_WEIGHT, FRONT_WEIGHT = f32(view_weights.OUTSIDE_WEIGHT), f32(view_weights.FRONT_WEIGHT)
SCORE_LIMIT = f32(view_weights.SCORE_LIMIT)
NEXT = u32(1)
PLANES = 6  # of a map
DISPARITY, BIAS, STRICTNESS, FALLOFF, BLUE, RED = range(PLANES)
HIGH_SEED, LOW_SEED = range(2)
BLOCK = (32, 8)
# A hash of the code from other files. Numba's cache sees only changes to this one.
INLINED = "fc4fd12c"

device_function = register_jitable(**lanes.OPTIONS)
device_function(gain_for)


@device_function
def clamp(value, low, high):
    return least(most(value, low), high)  # a NaN becomes `low`, and so is safe as an index


@device_function
def nearest(maps, camera, y, x, plane):
    row = whole(clamp(y, ZERO, f32(maps.shape[1] - 1)) + HALF)
    column = whole(clamp(x, ZERO, f32(maps.shape[2] - 1)) + HALF)
    return read(maps, camera, row, column, plane)


@device_function
def taps(place, size):
    """The first of the two pixels around a place, and the second one's share."""
    inside = clamp(place, ZERO, f32(size - 1))
    first = whole(least(inside, f32(size - 2)))
    return first, inside - real(first)


@device_function
def between(a, b, c, d, down, right):
    top, bottom = a + (b - a) * right, c + (d - c) * right
    return top + (bottom - top) * down


@device_function
def bilinear(around, plane):
    top, bottom, down, right = around
    return between(
        top[plane], top[PLANES + plane], bottom[plane], bottom[PLANES + plane], down, right
    )


@device_function
def quarter(fine, camera, y, x):
    return read(fine, camera, y >> NEXT, x >> NEXT, ((y & NEXT) << NEXT) + (x & NEXT))


@device_function
def luma_at(fine, camera, y, x):
    top, down = taps(TWO * y + HALF, 2 * fine.shape[1])
    left, right = taps(TWO * x + HALF, 2 * fine.shape[2])
    a, b = quarter(fine, camera, top, left), quarter(fine, camera, top, left + NEXT)
    c, d = quarter(fine, camera, top + NEXT, left), quarter(fine, camera, top + NEXT, left + NEXT)
    return between(a, b, c, d, down, right)


@device_function
def beyond(place, size):
    return most(-HALF - place, place + HALF - f32(size))


@device_function
def candidate(maps, fine, camera, y, x, disparity, aim, aspect):
    """What one camera shows at this disparity: weight, luma, Cb, Cr, disparity and strictness."""
    down, right, distance, nearness = aim
    height, width = maps.shape[1], maps.shape[2]
    y, x = y - disparity * down, x - disparity * right
    (row, lower), (column, across) = taps(y, height), taps(x, width)
    top, bottom = read_two(maps, camera, row, column), read_two(maps, camera, row + NEXT, column)
    around = top, bottom, lower, across
    miss = least(abs(bilinear(around, DISPARITY) - disparity) * distance, FOUR)
    outside = clamp(beyond(y, height) / aspect, ZERO, FOUR) + clamp(beyond(x, width), ZERO, FOUR)
    liking = bilinear(around, BIAS) + distance * bilinear(around, FALLOFF)
    score = TWO * liking - MISS_WEIGHT * miss / (ONE + MISS_KNEE * miss) - OUTSIDE_WEIGHT * outside
    return (
        nearness * exp(clamp(score, -SCORE_LIMIT, SCORE_LIMIT)),
        luma_at(fine, camera, y, x),
        bilinear(around, BLUE),
        bilinear(around, RED),
        disparity,
        f32(6) + f32(12) * bilinear(around, STRICTNESS),
    )


@device_function
def candidates(maps, seeds, fine, camera, y, x, aims, aspect):
    """A camera's two. At most pixels they are the same one, which then counts twice."""
    down, right = aims[camera, 0] * aspect, aims[camera, 1]
    aim = down, right, aims[camera, 2], aims[camera, 3]
    here = read(maps, camera, whole(y), whole(x), DISPARITY)
    high = nearest(seeds, camera, y - here * down, x - here * right, HIGH_SEED)
    low = nearest(seeds, camera, y - here * down, x - here * right, LOW_SEED)
    high_found = nearest(maps, camera, y - high * down, x - high * right, DISPARITY)
    first = candidate(maps, fine, camera, y, x, high_found, aim, aspect)
    if high == low:
        return first, first
    low_found = nearest(maps, camera, y - low * down, x - low * right, DISPARITY)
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
def draw_pixel(scene, aims, mixing, constants, y, x, target, place, flag):
    """`mixing` has a row for each channel: the shares of luma, Cb, Cr and disparity, and an
    offset."""
    (maps, seeds, fine), (view, row, column) = scene, place
    aspect, near, dimming, largest = constants
    luma, blue, red, disparity = blend(maps, seeds, fine, y, x, aims[view], aspect, near)
    if not abs(luma) < f32(math.inf):
        flag[0] = 1
    for channel in range(target.shape[3]):
        mix = mixing[channel]
        value = mix[0] * luma + mix[1] * blue + mix[2] * red + mix[3] * disparity + mix[4]
        value = clamp(value * dimming, ZERO, largest) + HALF if largest else value * dimming
        write(target, view, row, column, channel, value)


@numba.njit(nogil=True, cache=True, fastmath=lanes.FAST, error_model="numpy", _nrt=False)
def draw_rows(maps, seeds, fine, unit, near, peak, aims, mixing, levels, target, flag, top, left):
    """Row by row through all the views, so that the rows that they read stay in the cache."""
    scene, constants = (maps, seeds, fine), frame_constants(maps, unit, near, peak, levels)
    for row in range(target.shape[1]):
        y = real(lanes.lane_numbers() * 0 + (top + row))
        for view in range(target.shape[0]):
            for column in range(0, target.shape[2] if aims[view, 0, 3] > 0 else 0, lanes.WIDTH):
                x = real(least(lanes.lane_numbers() + (left + column), maps.shape[2] - 1))
                draw_pixel(scene, aims, mixing, constants, y, x, target, (view, row, column), flag)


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
            scene, constants = (maps, seeds, fine), frame_constants(maps, unit, near, peak, levels)
            y, x = f32(top + row), f32(left + column)
            draw_pixel(scene, aims, mixing, constants, y, x, target, (view, row, column), flag)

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
