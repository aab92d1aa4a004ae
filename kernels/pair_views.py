"""One pixel of one of `pair`'s views, once the cameras' heights have been carried to it.

It computes what the second half of `nets.pair.rendering.render` does, and like `views.py` it is
compiled for both devices. Carrying writes to other pixels, so each device has its own loop for it.
"""

from typing import NamedTuple

from lfrt.core.view_weights import (
    HIDING_PIXELS,
    MIN_DISTANCE,
    MIN_SHARE,
    MISSING_PIXELS,
    PAIR_OUTSIDE_WEIGHT,
    SCORE_LIMIT,
)
from lfrt.kernels.primitives import Scene, exp, maximum, minimum, read_surface, to_int
from lfrt.kernels.views import Aim, Blend, clamp, finished, luma_at, tap_at

PER_HIDING_PIXEL = 1 / HIDING_PIXELS
PER_MISSING_PIXEL = 1 / MISSING_PIXELS


class Heights(NamedTuple):
    """What one camera carries to a pixel."""

    front: float
    back: float  # the lowest close by


def between(left: float, right: float, share: float) -> float:
    return left + (right - left) * share


def at_height(
    scene: Scene, camera: int, y: float, view_x: float, height: float, is_back: float, aim: Aim
) -> Blend:
    """What the camera shows of a surface at that height, times its weight."""
    disparity = height * scene.near
    x = view_x - disparity * aim.right
    column = tap_at(x, scene.columns)
    pixels = read_surface(scene, camera, to_int(y), column.first)
    a = pixels.left
    b = pixels.right

    ahead = (between(a.disparity, b.disparity, column.share) - disparity) * scene.near
    moved = maximum(ahead * aim.distance, ahead * MIN_DISTANCE)
    hidden = clamp(moved * PER_HIDING_PIXEL, 0.0, 6.0)
    missed = minimum(ahead, 0.0) * (aim.distance * PER_MISSING_PIXEL)
    beyond = clamp(abs(x - clamp(x, 0.0, scene.columns.last)) - 0.5, 0.0, 2.0)
    learned = between(
        a.bias + a.falloff * aim.distance - a.strictness * is_back,
        b.bias + b.falloff * aim.distance - b.strictness * is_back,
        column.share,
    )
    score = clamp(2.0 * learned - PAIR_OUTSIDE_WEIGHT * beyond, -SCORE_LIMIT, SCORE_LIMIT)
    covered = hidden * hidden
    fit = (1.0 / (1.0 + missed * missed) + MIN_SHARE) / (1.0 + covered * covered)
    weight = exp(score) * aim.nearness * fit
    return Blend(
        weight,
        weight * luma_at(scene, camera, y, x),
        weight * between(a.blue, b.blue, column.share),
        weight * between(a.red, b.red, column.share),
        weight * disparity,
    )


def added(a: Blend, b: Blend) -> Blend:
    return Blend(
        a.weight + b.weight,
        a.luma + b.luma,
        a.blue + b.blue,
        a.red + b.red,
        a.disparity + b.disparity,
    )


def from_camera(scene: Scene, camera: int, y: float, x: float, heights: Heights, aim: Aim) -> Blend:
    return added(
        at_height(scene, camera, y, x, heights.front, 0.0, aim),
        at_height(scene, camera, y, x, heights.back, 1.0, aim),
    )


def pair_pixel(
    scene: Scene, y: float, x: float, first: Heights, second: Heights, to_first: Aim, to_second: Aim
) -> Blend:
    return finished(
        added(
            from_camera(scene, 0, y, x, first, to_first),
            from_camera(scene, 1, y, x, second, to_second),
        )
    )
