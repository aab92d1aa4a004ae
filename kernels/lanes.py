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
from lfrt.kernels.primitives import SURFACE_PLANES, LumaPair, Seeds, Surface, SurfacePair

WIDTH = 16
INT = ir.IntType(32)
FLOAT = ir.FloatType()
_FLOATS = ir.VectorType(FLOAT, WIDTH)
_INTEGERS = ir.VectorType(INT, WIDTH)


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
        super().__init__(manager, kind, ir.VectorType(element, WIDTH))


def _constants(values):
    return _INTEGERS(list(values))


def _spread(builder, value):
    empty = ir.VectorType(value.type, WIDTH)(ir.Undefined)
    first = builder.insert_element(empty, value, INT(0))
    return builder.shuffle_vector(first, empty, _constants([0] * WIDTH))


def _call(builder, name, result, *values):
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
                else _spread(builder, context.cast(builder, value, value_type, kind.dtype))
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
        bits = builder.bitcast(builder.fcmp_ordered(sign, a, b), ir.IntType(WIDTH))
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
_absolute = _unary(FLOATS, lambda builder, x: _call(builder, "llvm.fabs.v16f32", _FLOATS, x))


@intrinsic
def lane_numbers(_):
    return signature(INTEGERS), lambda *_: _constants(range(WIDTH))


@intrinsic
def lane(_, x, index):
    return signature(x.dtype, x, index), lambda _, builder, __, v: builder.extract_element(*v)


def _addresses(context, builder, kind, array, camera, offsets):
    """Each lane's, in one camera's values, which must number under 2**31."""
    assert (kind.dtype, kind.layout) == (types.float32, "C")
    array = context.make_array(kind)(context, builder, array)
    skipped = builder.mul(camera, builder.extract_value(array.strides, 0))
    start = cgutils.pointer_add(builder, array.data, skipped)
    return [builder.gep(start, [builder.extract_element(offsets, INT(n))]) for n in range(WIDTH)]


@intrinsic
def _gather(_, array, camera, offsets):
    def emit(context, builder, call, values):
        result = _FLOATS(ir.Undefined)
        for lane, address in enumerate(_addresses(context, builder, call.args[0], *values)):
            result = builder.insert_element(result, builder.load(address), INT(lane))
        return result

    return signature(FLOATS, array, types.intp, offsets), emit


def _load_runs(context, builder, call, values, count):
    """`count` consecutive values for each lane, as one vector each."""
    run = ir.VectorType(FLOAT, count)
    return [
        builder.load(builder.bitcast(address, run.as_pointer()), align=4)
        for address in _addresses(context, builder, call.args[0], *values)
    ]


@intrinsic
def _gather_two(_, array, camera, offsets):
    """Two consecutive values for each lane, with one load a lane."""
    result = types.UniTuple(FLOATS, 2)

    def emit(context, builder, call, values):
        parts = _load_runs(context, builder, call, values, 2)
        while len(parts) > 2:
            length = 2 * parts[0].type.count
            order = ir.VectorType(INT, length)(list(range(length)))
            parts = [
                builder.shuffle_vector(a, b, order)
                for a, b in zip(parts[::2], parts[1::2], strict=True)
            ]
        planes = [
            builder.shuffle_vector(*parts, _constants(range(n, 2 * WIDTH, 2))) for n in (0, 1)
        ]
        return context.make_tuple(builder, result, planes)

    return signature(result, array, types.intp, offsets), emit


@intrinsic
def _gather_twelve(_, array, camera, offsets):
    """One load a lane and a transposition are several times as fast as twelve gathers."""
    count = 12
    result = types.UniTuple(FLOATS, count)

    def emit(context, builder, call, values):
        widened = _constants(n % count for n in range(WIDTH))
        rows = [
            builder.shuffle_vector(row, row, widened)
            for row in _load_runs(context, builder, call, values, count)
        ]
        half = WIDTH // 2
        zips = [_constants(s + n // 2 + n % 2 * WIDTH for n in range(WIDTH)) for s in (0, half)]
        for _ in range(4):
            rows = [
                builder.shuffle_vector(rows[n], rows[n + half], order)
                for n in range(half)
                for order in zips
            ]
        return context.make_tuple(builder, result, rows[:count])

    return signature(result, array, types.intp, offsets), emit


def _form_of(function):
    """Decorates what Numba compiles in place of `function`."""

    def register(on_lanes):
        overload(function, jit_options=INLINED, strict=False)(lambda *_: on_lanes)
        return on_lanes

    return register


@overload(abs, jit_options=INLINED)
def _abs(x):
    if isinstance(x, Lanes):
        return lambda x: _absolute(x)


@_form_of(primitives.minimum)
def _minimum(a, b):
    return _smaller(a, b)


@_form_of(primitives.maximum)
def _maximum(a, b):
    return _larger(a, b)


@_form_of(primitives.to_int)
def _to_int(value):
    return _truncated(value)


@_form_of(primitives.to_float)
def _to_float(index):
    return _converted(index)


@_form_of(primitives.exp)
def _exp(value):
    """Within 3e-7 of the result, for sizes under 80."""
    twos = value * float32(1 / math.log(2))
    biased = _truncated(twos + float32(127.5))
    r = (twos - _converted(biased - 127)) * float32(math.log(2))
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * _same_bits(biased << 23)


@_form_of(primitives.read_disparity)
def _read_disparity(scene, camera, row, column):
    pixel = row * scene.surface.shape[2] + column
    return _gather(scene.surface, camera, pixel * SURFACE_PLANES)


@_form_of(primitives.read_seeds)
def _read_seeds(scene, camera, row, column):
    return Seeds(*_gather_two(scene.seeds, camera, (row * scene.seeds.shape[2] + column) * 2))


@_form_of(primitives.read_surface)
def _read_surface(scene, camera, row, column):
    pixel = row * scene.surface.shape[2] + column
    both = _gather_twelve(scene.surface, camera, pixel * SURFACE_PLANES)
    return SurfacePair(Surface(*both[:SURFACE_PLANES]), Surface(*both[SURFACE_PLANES:]))


@_form_of(primitives.read_luma)
def _read_luma(scene, camera, row, column):
    return LumaPair(*_gather_two(scene.luma, camera, row * scene.luma.shape[2] + column))
