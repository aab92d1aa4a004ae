"""One pixel of a large frame's view, from a *sketch*: that view as the shrunk cameras gave it.

A camera's detail is what it shows beyond its shrunk copy. The sketch's disparity says where to read
that, and a camera counts as far as its shrunk copy looks like the sketch there. So a camera that
sees another surface adds nothing.

Like `views.py`, this is compiled by Numba (`detail_cpu.py`) and translated to CUDA C
(`cuda/detail.cu`).
"""

from typing import NamedTuple

from lfrt.kernels.primitives import Axis, Colour, Image, read_colour, read_value
from lfrt.kernels.views import Aim, Aims, mixed, outside, shares_of, tap_at

LEAST_NEARNESS = 0.002  # a camera that counts for less is not read
LIKENESS_KNEE = 0.06  # the relative difference at which a camera counts for a quarter
DOUBT = 0.01  # where all cameras together count for less than this share, the detail fades
TINY = 1e-20


class Source(NamedTuple):
    """One camera."""

    full: Image
    shrunk: Image


class Sources(NamedTuple):
    top_left: Source
    top_right: Source
    bottom_left: Source
    bottom_right: Source


class Sketch(NamedTuple):
    """A box of one view."""

    picture: Image
    disparity: Image
    top: float
    left: float
    zoom: float  # of the full cameras, against the shrunk ones
    aspect: float  # the vertical baseline over the horizontal one


class Spot(NamedTuple):
    """A pixel of the result, by its place in the sketch's frame."""

    y: float
    x: float
    colour: Colour
    disparity: float


class Detail(NamedTuple):
    """A weighted sum over the cameras."""

    weight: float
    colour: Colour


def colour_at(image: Image, y: float, x: float) -> Colour:
    row = tap_at(y, image.rows)
    column = tap_at(x, image.columns)
    shares = shares_of(row, column)
    a = read_colour(image, row.first, column.first)
    b = read_colour(image, row.first, column.first + 1)
    c = read_colour(image, row.first + 1, column.first)
    d = read_colour(image, row.first + 1, column.first + 1)
    return Colour(
        mixed(shares, a.first, b.first, c.first, d.first),
        mixed(shares, a.second, b.second, c.second, d.second),
        mixed(shares, a.third, b.third, c.third, d.third),
    )


def value_at(image: Image, y: float, x: float) -> float:
    row = tap_at(y, image.rows)
    column = tap_at(x, image.columns)
    return mixed(
        shares_of(row, column),
        read_value(image, row.first, column.first),
        read_value(image, row.first, column.first + 1),
        read_value(image, row.first + 1, column.first),
        read_value(image, row.first + 1, column.first + 1),
    )


def plus_times(start: Colour, colour: Colour, factor: float) -> Colour:
    return Colour(
        start.first + factor * colour.first,
        start.second + factor * colour.second,
        start.third + factor * colour.third,
    )


def size_of(colour: Colour) -> float:
    return abs(colour.first) + abs(colour.second) + abs(colour.third)


def softening(place: float, axis: Axis) -> float:
    """About the share of the detail that a bilinear read there loses."""
    share = tap_at(place, axis).share
    return share * (1.0 - share)


def plus_camera(sums: Detail, source: Source, aim: Aim, sketch: Sketch, spot: Spot) -> Detail:
    if aim.nearness < LEAST_NEARNESS:
        return sums
    y = spot.y - spot.disparity * aim.down * sketch.aspect
    x = spot.x - spot.disparity * aim.right
    shrunk = colour_at(source.shrunk, y, x)
    full_y = (y + 0.5) * sketch.zoom - 0.5
    full_x = (x + 0.5) * sketch.zoom - 0.5
    full = colour_at(source.full, full_y, full_x)
    gain = 1.0 + softening(full_y, source.full.rows) + softening(full_x, source.full.columns)

    level = size_of(shrunk) + size_of(spot.colour) + TINY
    unlike = size_of(plus_times(shrunk, spot.colour, -1.0)) / (LIKENESS_KNEE * level)
    beyond = outside(y, source.shrunk.rows, 1.0) + outside(x, source.shrunk.columns, 1.0)
    penalty = 1.0 + unlike * unlike + 20.0 * beyond
    weight = aim.nearness / (penalty * penalty)
    detail = plus_times(full, shrunk, -1.0)
    return Detail(sums.weight + weight, plus_times(sums.colour, detail, weight * gain))


def detailed_pixel(sources: Sources, aims: Aims, sketch: Sketch, row: float, column: float) -> Spot:
    """`row` and `column` count the full frame's pixels. The disparity stays the sketch's."""
    y = (row + 0.5) / sketch.zoom - 0.5
    x = (column + 0.5) / sketch.zoom - 0.5
    colour = colour_at(sketch.picture, y - sketch.top, x - sketch.left)
    disparity = value_at(sketch.disparity, y - sketch.top, x - sketch.left)
    spot = Spot(y, x, colour, disparity)

    above = aims.top_left.nearness + aims.top_right.nearness
    below = aims.bottom_left.nearness + aims.bottom_right.nearness
    zero = 0.0 * x  # on a CPU, this has sixteen lanes like every other term
    sums = Detail(zero + DOUBT * (above + below), Colour(zero, zero, zero))
    sums = plus_camera(sums, sources.top_left, aims.top_left, sketch, spot)
    sums = plus_camera(sums, sources.top_right, aims.top_right, sketch, spot)
    sums = plus_camera(sums, sources.bottom_left, aims.bottom_left, sketch, spot)
    sums = plus_camera(sums, sources.bottom_right, aims.bottom_right, sketch, spot)
    return Spot(y, x, plus_times(colour, sums.colour, 1.0 / sums.weight), disparity)
