"""One pixel of one of `live`'s views. It computes what `nets.live.rendering.render` does.

This is the kernel's only statement of that logic. Numba compiles it for a CPU (`views_cpu.py`),
where each `float` is sixteen neighbouring pixels, and `translation.py` turns it into CUDA C
(`cuda/views.cu`). So it keeps to the small part of Python that both take.
"""

from typing import NamedTuple

from lfrt.core.view_weights import FRONT_WEIGHT, MISS_KNEE, MISS_WEIGHT, OUTSIDE_WEIGHT, SCORE_LIMIT
from lfrt.kernels.primitives import (
    Axis,
    Scene,
    Seeds,
    exp,
    maximum,
    minimum,
    nearest,
    read_disparity,
    read_luma,
    read_seeds,
    read_surface,
    saturate,
    to_float,
    to_int,
)

FAR = 4.0  # pixels: a larger miss counts no more
PER_FAR = 1 / FAR


class Aim(NamedTuple):
    """From one camera to the view, in baselines."""

    down: float
    right: float
    distance: float
    nearness: float  # the camera's weight


class Aims(NamedTuple):
    top_left: Aim
    top_right: Aim
    bottom_left: Aim
    bottom_right: Aim


class Tap(NamedTuple):
    """Where a bilinear read falls along one axis."""

    first: int  # of the two pixels around it
    share: float  # of the second


class Shares(NamedTuple):
    """Of the four pixels of a bilinear read."""

    top_left: float
    top_right: float
    bottom_left: float
    bottom_right: float


class Candidate(NamedTuple):
    """What one camera shows at one disparity."""

    weight: float
    luma: float
    blue: float
    red: float
    disparity: float
    strictness: float


class Offer(NamedTuple):
    """A camera's candidates, from the highest and the lowest disparity nearby."""

    high: Candidate
    low: Candidate


class Blend(NamedTuple):
    """A weighted sum of candidates. With a weight of 1, it is a finished pixel."""

    weight: float
    luma: float
    blue: float
    red: float
    disparity: float


def clamp(value: float, low: float, high: float) -> float:
    """A NaN becomes `low`, and so is safe as an index."""
    return minimum(maximum(value, low), high)


def tap_at(place: float, axis: Axis) -> Tap:
    inside = clamp(place, 0.0, axis.before_last)
    first = to_int(inside)
    return Tap(first, inside - to_float(first))


def shares_of(row: Tap, column: Tap) -> Shares:
    bottom_right = row.share * column.share
    top_right = column.share - bottom_right
    return Shares(1.0 - row.share - top_right, top_right, row.share - bottom_right, bottom_right)


def mixed(shares: Shares, a: float, b: float, c: float, d: float) -> float:
    return (
        shares.top_left * a
        + shares.top_right * b
        + shares.bottom_left * c
        + shares.bottom_right * d
    )


def luma_at(scene: Scene, camera: int, y: float, x: float) -> float:
    """Luma is stored at twice the size."""
    row = tap_at(2.0 * y + 0.5, scene.fine_rows)
    column = tap_at(2.0 * x + 0.5, scene.fine_columns)
    top = read_luma(scene, camera, row.first, column.first)
    bottom = read_luma(scene, camera, row.first + 1, column.first)
    return mixed(shares_of(row, column), top.left, top.right, bottom.left, bottom.right)


def outside(place: float, axis: Axis, scale: float) -> float:
    """How far a place lies outside the frame: from 0 at its edge, to 1 at FAR / `scale` pixels."""
    distance = abs(place - clamp(place, 0.0, axis.before_last))
    return saturate(distance * (scale * PER_FAR) - 0.5 * scale * PER_FAR)


def candidate(
    scene: Scene, camera: int, view_y: float, view_x: float, disparity: float, aim: Aim
) -> Candidate:
    y = view_y - disparity * aim.down
    x = view_x - disparity * aim.right
    row = tap_at(y, scene.rows)
    column = tap_at(x, scene.columns)
    shares = shares_of(row, column)
    top = read_surface(scene, camera, row.first, column.first)
    bottom = read_surface(scene, camera, row.first + 1, column.first)
    a = top.left
    b = top.right
    c = bottom.left
    d = bottom.right

    landed = mixed(shares, a.disparity, b.disparity, c.disparity, d.disparity)
    miss = FAR * saturate(abs(landed - disparity) * (aim.distance * PER_FAR))
    beyond = outside(y, scene.rows, scene.inverse_aspect) + outside(x, scene.columns, 1.0)
    bias = mixed(shares, a.bias, b.bias, c.bias, d.bias)
    falloff = mixed(shares, a.falloff, b.falloff, c.falloff, d.falloff)
    score = (
        2.0 * (bias + aim.distance * falloff)
        - MISS_WEIGHT * miss / (1.0 + MISS_KNEE * miss)
        - OUTSIDE_WEIGHT * FAR * beyond
    )
    return Candidate(
        aim.nearness * exp(clamp(score, -SCORE_LIMIT, SCORE_LIMIT)),
        luma_at(scene, camera, y, x),
        mixed(shares, a.blue, b.blue, c.blue, d.blue),
        mixed(shares, a.red, b.red, c.red, d.red),
        disparity,
        6.0 + 12.0 * mixed(shares, a.strictness, b.strictness, c.strictness, d.strictness),
    )


def stretched(aim: Aim, aspect: float) -> Aim:
    return Aim(aim.down * aspect, aim.right, aim.distance, aim.nearness)


def seeds_for(scene: Scene, camera: int, y: float, x: float, aim: Aim) -> Seeds:
    here = read_disparity(scene, camera, to_int(y), to_int(x))
    row = nearest(y - here * aim.down, scene.rows)
    return read_seeds(scene, camera, row, nearest(x - here * aim.right, scene.columns))


def followed(scene: Scene, camera: int, y: float, x: float, seed: float, aim: Aim) -> float:
    """The disparity that the camera has where `seed` points."""
    row = nearest(y - seed * aim.down, scene.rows)
    return read_disparity(scene, camera, row, nearest(x - seed * aim.right, scene.columns))


def offer(
    scene: Scene, camera: int, y: float, x: float, seeds: Seeds, from_high: float, aim: Aim
) -> Offer:
    """At most pixels the two candidates are the same one, which then counts twice."""
    high = candidate(scene, camera, y, x, from_high, aim)
    if seeds.high == seeds.low:
        return Offer(high, high)
    from_low = followed(scene, camera, y, x, seeds.low, aim)
    return Offer(high, candidate(scene, camera, y, x, from_low, aim))


def weighted(one: Candidate, weight: float) -> Blend:
    return Blend(
        weight, weight * one.luma, weight * one.blue, weight * one.red, weight * one.disparity
    )


def plus(sums: Blend, one: Candidate, weight: float) -> Blend:
    return Blend(
        sums.weight + weight,
        sums.luma + weight * one.luma,
        sums.blue + weight * one.blue,
        sums.red + weight * one.red,
        sums.disparity + weight * one.disparity,
    )


def finished(sums: Blend) -> Blend:
    share = 1.0 / sums.weight
    return Blend(
        sums.weight * share,
        sums.luma * share,
        sums.blue * share,
        sums.red * share,
        sums.disparity * share,
    )


def plus_offer(sums: Blend, both: Offer) -> Blend:
    return plus(plus(sums, both.high, both.high.weight), both.low, both.low.weight)


def final_weight(one: Candidate, draft: Blend, near: float) -> float:
    """A candidate gains if it lies in front of the draft, and loses if it looks otherwise."""
    spread = (one.luma - draft.luma) * one.strictness
    ahead = (one.disparity - draft.disparity) * near
    # Nothing within half a pixel, and the most from two and a half on.
    lead = saturate(0.5 * ahead - 0.25) - saturate(-0.5 * ahead - 0.25)
    in_front = 1.0 + 2.0 * FRONT_WEIGHT * lead
    penalty = 1.0 + spread * spread
    return one.weight * in_front / (penalty * penalty)


def plus_reweighted(sums: Blend, both: Offer, draft: Blend, near: float) -> Blend:
    with_high = plus(sums, both.high, final_weight(both.high, draft, near))
    return plus(with_high, both.low, final_weight(both.low, draft, near))


def view_pixel(scene: Scene, aims: Aims, y: float, x: float) -> Blend:
    aim_a = stretched(aims.top_left, scene.aspect)
    aim_b = stretched(aims.top_right, scene.aspect)
    aim_c = stretched(aims.bottom_left, scene.aspect)
    aim_d = stretched(aims.bottom_right, scene.aspect)

    # Each read waits for the one before, so the cameras take every step side by side.
    seeds_a = seeds_for(scene, 0, y, x, aim_a)
    seeds_b = seeds_for(scene, 1, y, x, aim_b)
    seeds_c = seeds_for(scene, 2, y, x, aim_c)
    seeds_d = seeds_for(scene, 3, y, x, aim_d)

    high_a = followed(scene, 0, y, x, seeds_a.high, aim_a)
    high_b = followed(scene, 1, y, x, seeds_b.high, aim_b)
    high_c = followed(scene, 2, y, x, seeds_c.high, aim_c)
    high_d = followed(scene, 3, y, x, seeds_d.high, aim_d)

    a = offer(scene, 0, y, x, seeds_a, high_a, aim_a)
    b = offer(scene, 1, y, x, seeds_b, high_b, aim_b)
    c = offer(scene, 2, y, x, seeds_c, high_c, aim_c)
    d = offer(scene, 3, y, x, seeds_d, high_d, aim_d)

    sums = plus(weighted(a.high, a.high.weight), a.low, a.low.weight)
    draft = finished(plus_offer(plus_offer(plus_offer(sums, b), c), d))

    sums = weighted(a.high, final_weight(a.high, draft, scene.near))
    sums = plus(sums, a.low, final_weight(a.low, draft, scene.near))
    sums = plus_reweighted(sums, b, draft, scene.near)
    sums = plus_reweighted(sums, c, draft, scene.near)
    sums = plus_reweighted(sums, d, draft, scene.near)
    return finished(sums)


def aspect_of(unit_across: float, unit_down: float, rows: Axis, columns: Axis) -> float:
    """The vertical baseline over the horizontal one, from the model's sampling `unit`."""
    return unit_down * (rows.last + 1.0) / (unit_across * (columns.last + 1.0))
