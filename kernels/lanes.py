"""Sixteen neighbouring pixels as one Numba value, so that one pixel's code runs as SIMD on a CPU.

LLVM does not vectorise a loop whose reads depend on its data. So `Lanes` gets the arithmetic
operators here, and each function of `primitives.py` gets a form that takes `Lanes`.
"""

import math
import operator

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature
from numba.extending import intrinsic, models, overload, register_model
from numpy import float32

from lfrt.kernels import primitives
from lfrt.kernels.cpu_compiler import FAST_MATH, INLINED
from lfrt.kernels.layers.jobs import LANES
from lfrt.kernels.primitives import SURFACE_PLANES, LumaPair, Seeds, Surface, SurfacePair

INT = ir.IntType(32)
FLOAT = ir.FloatType()
_FLOATS = ir.VectorType(FLOAT, LANES)
_INTEGERS = ir.VectorType(INT, LANES)


class Lanes(types.Type):
    def __init__(self, dtype):
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


FLOATS = Lanes(types.float32)
INTEGERS = Lanes(types.int32)


@register_model(Lanes)
class LanesModel(models.PrimitiveModel):
    def __init__(self, manager, kind):
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, LANES))


def _constants(values):
    return _INTEGERS(list(values))


def spread(builder, value):
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    first = builder.insert_element(empty, value, INT(0))
    return builder.shuffle_vector(first, empty, _constants([0] * LANES))


def call_llvm(builder, name, result, *values):
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _binary(on_floats, on_integers=None, result=None):
    """An operation on two lanes, or on lanes and a plain number."""

    @intrinsic
    def operation(_, a, b):
        kind = a if isinstance(a, Lanes) else b

        def emit(context, builder, call, values):
            operands = [
                value
                if isinstance(value_type, Lanes)
                else spread(builder, context.cast(builder, value, value_type, kind.dtype))
                for value, value_type in zip(values, call.args, strict=True)
            ]
            return (on_floats if kind == FLOATS else on_integers)(builder, *operands)

        return signature(result or kind, a, b), emit

    return operation


def _unary(result, emit):
    @intrinsic
    def operation(_, x):
        return signature(result, x), lambda _, builder, __, values: emit(builder, *values)

    return operation


def _fast(name):
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=sorted(FAST_MATH))


def _choice(sign):
    """The first operand if it compares so, and else the second, also for a NaN."""
    return _binary(
        lambda builder, a, b: builder.select(builder.fcmp_ordered(sign, a, b), a, b),
        lambda builder, a, b: builder.select(builder.icmp_signed(sign, a, b), a, b),
    )


def _every(sign):
    def emit(builder, a, b):
        bits = builder.bitcast(builder.fcmp_ordered(sign, a, b), ir.IntType(LANES))
        return builder.icmp_unsigned("==", bits, bits.type(-1))

    return _binary(emit, result=types.boolean)


def _register(function, operation):
    @overload(function, jit_options=INLINED)
    def on_lanes(a, b):
        if isinstance(a, Lanes) or isinstance(b, Lanes):
            return lambda a, b: operation(a, b)


for _function, _operation in {
    operator.add: _binary(_fast("fadd"), ir.IRBuilder.add),
    operator.sub: _binary(_fast("fsub"), ir.IRBuilder.sub),
    operator.mul: _binary(_fast("fmul"), ir.IRBuilder.mul),
    operator.truediv: _binary(_fast("fdiv")),
    operator.lshift: _binary(None, ir.IRBuilder.shl),
    # A comparison holds if it does in every lane.
    operator.eq: _every("=="),
    operator.lt: _every("<"),
}.items():
    _register(_function, _operation)

_smaller = _choice("<")
_larger = _choice(">")
_truncated = _unary(INTEGERS, lambda builder, x: builder.fptosi(x, _INTEGERS))
_converted = _unary(FLOATS, lambda builder, x: builder.sitofp(x, _FLOATS))
_same_bits = _unary(FLOATS, lambda builder, x: builder.bitcast(x, _FLOATS))
_absolute = _unary(FLOATS, lambda builder, x: call_llvm(builder, "llvm.fabs.v16f32", _FLOATS, x))


@intrinsic
def lane_numbers(_):
    return signature(INTEGERS), lambda *_: _constants(range(LANES))


@intrinsic
def lane(_, x, index):
    return signature(x.dtype, x, index), lambda _, builder, __, v: builder.extract_element(*v)


def _start(context, builder, kind, array, plane):
    """Of one plane along the first axis, whose values must number under 2**31."""
    assert (kind.dtype, kind.layout) == (types.float32, "C")
    array = context.make_array(kind)(context, builder, array)
    skipped = builder.mul(plane, builder.extract_value(array.strides, 0))
    return cgutils.pointer_add(builder, array.data, skipped)


def _load(builder, start, offset, count):
    """That many consecutive values, as one vector."""
    run = ir.VectorType(FLOAT, count)
    return builder.load(builder.bitcast(builder.gep(start, [offset]), run.as_pointer()), align=4)


def _runs(builder, start, offsets, count):
    """`count` consecutive values for each lane."""
    return [_load(builder, start, _lane(builder, offsets, n), count) for n in range(LANES)]


def _lane(builder, vector, index):
    return builder.extract_element(vector, INT(index))


def _by_spacing(builder, offsets, step, if_even, otherwise):
    """The vectors of the one function or of the other.

    Where a picture is smooth, neighbouring lanes read neighbouring pixels. A few whole loads then
    replace one for each lane.
    """
    steps = _constants(range(0, step * LANES, step))
    even = builder.add(spread(builder, _lane(builder, offsets, 0)), steps)
    matches = builder.bitcast(builder.icmp_signed("==", offsets, even), ir.IntType(LANES))
    found = []
    with builder.if_else(builder.icmp_unsigned("==", matches, matches.type(-1))) as branches:
        for branch, read in zip(branches, (if_even, otherwise), strict=True):
            with branch:
                found.append((read(), builder.block))
    results = [builder.phi(_FLOATS) for _ in found[0][0]]
    for vectors, block in found:
        for result, vector in zip(results, vectors, strict=True):
            result.add_incoming(vector, block)
    return results


def _unzipped(builder, parts):
    """Pairs of values, as a vector of the first ones and one of the second ones."""
    while len(parts) > 2:
        length = 2 * parts[0].type.count
        order = ir.VectorType(INT, length)(list(range(length)))
        parts = [
            builder.shuffle_vector(a, b, order)
            for a, b in zip(parts[::2], parts[1::2], strict=True)
        ]
    return [builder.shuffle_vector(*parts, _constants(range(n, 2 * LANES, 2))) for n in (0, 1)]


def transposed(builder, rows):
    half = LANES // 2
    zips = [_constants(s + n // 2 + n % 2 * LANES for n in range(LANES)) for s in (0, half)]
    for _ in range(4):
        rows = [
            builder.shuffle_vector(rows[n], rows[n + half], order)
            for n in range(half)
            for order in zips
        ]
    return rows


def emit_gather_pairs(builder, start, offsets, usual_step):
    """For each lane, the value at its offset and the next one. `usual_step` is 1 or 2."""

    def whole():
        first = _lane(builder, offsets, 0)
        skipped = INT(1 if usual_step == 1 else LANES)
        both = [_load(builder, start, at, LANES) for at in (first, builder.add(first, skipped))]
        return both if usual_step == 1 else _unzipped(builder, both)

    def lane_by_lane():
        return _unzipped(builder, _runs(builder, start, offsets, 2))

    return _by_spacing(builder, offsets, usual_step, whole, lane_by_lane)


@intrinsic
def _gather(_, array, plane, offsets):
    def emit(context, builder, call, values):
        start = _start(context, builder, array, *values[:2])
        offsets = values[2]

        def whole():
            return [_load(builder, start, _lane(builder, offsets, 0), LANES)]

        def lane_by_lane():
            result = _FLOATS(ir.Undefined)
            for lane in range(LANES):
                value = builder.load(builder.gep(start, [_lane(builder, offsets, lane)]))
                result = builder.insert_element(result, value, INT(lane))
            return [result]

        return _by_spacing(builder, offsets, 1, whole, lane_by_lane)[0]

    return signature(FLOATS, array, types.intp, offsets), emit


@intrinsic
def _gather_two(_, array, camera, offsets):
    """Two consecutive values for each lane, from a map that has two for each pixel."""
    result = types.UniTuple(FLOATS, 2)

    def emit(context, builder, call, values):
        start = _start(context, builder, array, *values[:2])
        return context.make_tuple(builder, result, emit_gather_pairs(builder, start, values[2], 2))

    return signature(result, array, types.intp, offsets), emit


@intrinsic
def _gather_surfaces(_, planes, surface, camera, pixels):
    """Of each lane's pixel and the next one. Both arrays hold the same values."""
    count = 2 * SURFACE_PLANES
    result = types.UniTuple(FLOATS, count)

    def emit(context, builder, call, values):
        planar, interleaved, camera, pixels = values

        def whole():
            first = builder.mul(camera, camera.type(SURFACE_PLANES))
            numbers = (builder.add(first, first.type(n)) for n in range(SURFACE_PLANES))
            starts = [_start(context, builder, planes, planar, number) for number in numbers]
            left = _lane(builder, pixels, 0)
            both = left, builder.add(left, INT(1))
            return [_load(builder, start, pixel, LANES) for pixel in both for start in starts]

        def lane_by_lane():
            """One load a lane and a transposition are several times as fast as twelve gathers."""
            start = _start(context, builder, surface, interleaved, camera)
            runs = _runs(builder, start, builder.mul(pixels, _INTEGERS(SURFACE_PLANES)), count)
            widened = _constants(n % count for n in range(LANES))
            return transposed(builder, [builder.shuffle_vector(r, r, widened) for r in runs])[
                :count
            ]

        vectors = _by_spacing(builder, pixels, 1, whole, lane_by_lane)
        return context.make_tuple(builder, result, vectors)

    return signature(result, planes, surface, types.intp, pixels), emit


@intrinsic
def store_interleaved(_, row, column, channels):
    """Three channels of sixteen pixels, into a row (W, 3) that has no gaps."""

    def emit(context, builder, call, values):
        array = context.make_array(row)(context, builder, values[0])
        first, second, third = cgutils.unpack_tuple(builder, values[2])
        both = ir.VectorType(INT, 2 * LANES)(list(range(2 * LANES)))
        pairs = [builder.shuffle_vector(a, b, both) for a, b in ((first, second), (third, third))]
        order = [n // 3 + n % 3 * LANES for n in range(3 * LANES)]
        pixels = builder.shuffle_vector(*pairs, ir.VectorType(INT, len(order))(order))
        stored = ir.VectorType(context.get_data_type(row.dtype), len(order))
        if isinstance(row.dtype, types.Integer):
            pixels = builder.trunc(builder.fptosi(pixels, ir.VectorType(INT, len(order))), stored)
        else:
            pixels = builder.fpext(pixels, stored)
        start = builder.gep(array.data, [builder.mul(values[1], values[1].type(3))])
        builder.store(pixels, builder.bitcast(start, stored.as_pointer()), align=1)
        return context.get_dummy_value()

    return signature(types.void, row, types.intp, channels), emit


def form_of(function):
    """Decorates what Numba compiles in place of `function`."""

    def register(on_lanes):
        overload(function, jit_options=INLINED, strict=False)(lambda *_: on_lanes)
        return on_lanes

    return register


@overload(abs, jit_options=INLINED)
def _abs(x):
    if isinstance(x, Lanes):
        return lambda x: _absolute(x)


@form_of(primitives.minimum)
def _minimum(a, b):
    return _smaller(a, b)


@form_of(primitives.maximum)
def _maximum(a, b):
    return _larger(a, b)


@form_of(primitives.to_int)
def _to_int(value):
    return _truncated(value)


@form_of(primitives.to_float)
def _to_float(index):
    return _converted(index)


@form_of(primitives.exp)
def _exp(value):
    """Within 3e-7 of the result, for sizes under 80."""
    twos = value * float32(1 / math.log(2))
    biased = _truncated(twos + float32(127.5))
    r = (twos - _converted(biased - 127)) * float32(math.log(2))
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * _same_bits(biased << 23)


@form_of(primitives.read_disparity)
def _read_disparity(scene, camera, row, column):
    pixel = row * scene.surface.shape[2] + column
    return _gather(scene.planes, camera * SURFACE_PLANES, pixel)


@form_of(primitives.read_seeds)
def _read_seeds(scene, camera, row, column):
    return Seeds(*_gather_two(scene.seeds, camera, (row * scene.seeds.shape[2] + column) * 2))


@form_of(primitives.read_surface)
def _read_surface(scene, camera, row, column):
    pixel = row * scene.surface.shape[2] + column
    both = _gather_surfaces(scene.planes, scene.surface, camera, pixel)
    return SurfacePair(Surface(*both[:SURFACE_PLANES]), Surface(*both[SURFACE_PLANES:]))


@form_of(primitives.read_luma)
def _read_luma(scene, camera, row, column):
    return LumaPair(*_gather_two(scene.luma, camera, row * scene.luma.shape[2] + column))
