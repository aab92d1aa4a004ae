"""Sixteen neighbouring pixels as one Numba value, so that one pixel's code runs as SIMD on a CPU.

LLVM does not vectorise a loop whose reads depend on its data. So `Lanes` gets the arithmetic
operators, and each function under "Either kind" takes `Lanes` or, as on a GPU, plain numbers.
"""

import math
import operator

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature
from numba.extending import intrinsic, models, overload, register_model
from numpy import float32, uint32

WIDTH = 16
# All but the assumption that numbers are finite, which would hide a NaN from the caller.
FAST = {"arcp", "contract", "afn", "reassoc", "nsz"}
OPTIONS = {"fastmath": FAST, "forceinline": True, "error_model": "numpy"}
INT, FLOAT = ir.IntType(32), ir.FloatType()
_FLOATS, _INTEGERS = ir.VectorType(FLOAT, WIDTH), ir.VectorType(INT, WIDTH)


class Lanes(types.Type):
    def __init__(self, dtype):
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


FLOATS, INTEGERS = Lanes(types.float32), Lanes(types.int32)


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
                if isinstance(given, Lanes)
                else _spread(builder, context.cast(builder, value, given, kind.dtype))
                for value, given in zip(values, call.args, strict=True)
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
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=sorted(FAST))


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
    @overload(function, jit_options=OPTIONS)
    def on_lanes(a, b):
        if isinstance(a, Lanes) or isinstance(b, Lanes):
            return lambda a, b: operation(a, b)


for _function, _operation in {
    operator.add: _binary(_fast("fadd"), ir.IRBuilder.add),
    operator.sub: _binary(_fast("fsub"), ir.IRBuilder.sub),
    operator.mul: _binary(_fast("fmul"), ir.IRBuilder.mul),
    operator.truediv: _binary(_fast("fdiv")),
    operator.and_: _binary(None, ir.IRBuilder.and_),
    operator.lshift: _binary(None, ir.IRBuilder.shl),
    operator.rshift: _binary(None, ir.IRBuilder.lshr),
    # A comparison holds if it does in every lane.
    operator.eq: _every("=="),
    operator.lt: _every("<"),
}.items():
    _register(_function, _operation)

_smaller, _larger = _choice("<"), _choice(">")
_truncated = _unary(INTEGERS, lambda builder, x: builder.fptosi(x, _INTEGERS))
_converted = _unary(FLOATS, lambda builder, x: builder.sitofp(x, _FLOATS))
_same_bits = _unary(FLOATS, lambda builder, x: builder.bitcast(x, _FLOATS))
_absolute = _unary(FLOATS, lambda builder, x: _call(builder, "llvm.fabs.v16f32", _FLOATS, x))


@intrinsic
def lane_numbers(_):
    return signature(INTEGERS), lambda *_: _constants(range(WIDTH))


@intrinsic
def _lane(_, x, index):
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


@intrinsic
def _runs(_, array, camera, offsets):
    """Twelve consecutive values for each lane. One load a lane and a transposition are several
    times as fast as twelve gathers."""
    count = 12
    result = types.UniTuple(FLOATS, count)

    def emit(context, builder, call, values):
        run, widened = ir.VectorType(FLOAT, count), _constants(n % count for n in range(WIDTH))
        rows = [
            builder.load(builder.bitcast(address, run.as_pointer()), align=4)
            for address in _addresses(context, builder, call.args[0], *values)
        ]
        rows = [builder.shuffle_vector(row, row, widened) for row in rows]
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


@overload(abs, jit_options=OPTIONS)
def _abs(x):
    if isinstance(x, Lanes):
        return lambda x: _absolute(x)


# Either kind


def _either(plain):
    """Decorates the form for lanes, which is used when any argument is `Lanes`."""

    def decorate(on_lanes):
        @overload(on_lanes, jit_options=OPTIONS, strict=False)
        def choose(*kinds):
            return on_lanes if any(isinstance(kind, Lanes) for kind in kinds) else plain

        return on_lanes

    return decorate


@_either(lambda a, b: a if a < b else b)
def least(a, b):
    return _smaller(a, b)


@_either(lambda a, b: a if a > b else b)
def most(a, b):
    return _larger(a, b)


@_either(lambda x: uint32(x))
def whole(x):
    """Of a number that is not negative."""
    return _truncated(x)


@_either(lambda x: float32(x))
def real(x):
    return _converted(x)


@_either(lambda x: float32(math.exp(x)))
def exp(x):
    """Within 3e-7 of the result, for sizes under 80."""
    twos = x * float32(1 / math.log(2))
    biased = _truncated(twos + float32(127.5))
    r = (twos - _converted(biased - 127)) * float32(math.log(2))
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * _same_bits(biased << 23)


@_either(lambda maps, camera, row, column, plane: float32(maps[camera, row, column, plane]))
def read(maps, camera, row, column, plane):
    """From contiguous float32 (cameras, rows, columns, planes)."""
    return _gather(maps, camera, (row * maps.shape[2] + column) * maps.shape[3] + plane)


def _read_two(maps, camera, row, column):
    a, b, f = maps[camera, row, column], maps[camera, row, column + uint32(1)], float32
    first = f(a[0]), f(a[1]), f(a[2]), f(a[3]), f(a[4]), f(a[5])
    return *first, f(b[0]), f(b[1]), f(b[2]), f(b[3]), f(b[4]), f(b[5])


@_either(_read_two)
def read_two(maps, camera, row, column):
    """The six planes of a pixel, and then those of the pixel on its right."""
    return _runs(maps, camera, (row * maps.shape[2] + column) * 6)


def _write(target, view, row, column, channel, value):
    target[view, row, column, channel] = value


@_either(_write)
def write(target, view, row, column, channel, value):
    """From this column on, leaving out any lanes past the row's end."""
    for lane in range(min(WIDTH, target.shape[2] - column)):
        target[view, row, column + lane, channel] = _lane(value, lane)
