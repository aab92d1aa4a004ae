"""The instructions from which the CPU's layer kernels are built, as Numba intrinsics.

A vector is sixteen floats on every CPU, and LLVM splits it to fit AVX2's or Arm's registers.
Memory is reached by byte addresses, so that a kernel can read any arrangement of a tensor.
"""

import functools
from contextlib import contextmanager

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing import signature
from numba.extending import intrinsic

from lfrt.kernels.lanes import (
    FLOAT,
    FLOATS,
    INT,
    INTEGERS,
    call_llvm,
    emit_gather_pairs,
    transposed,
)
from lfrt.kernels.layers.jobs import LANES, REGISTER_BYTES

LONG = ir.IntType(64)
VECTOR = ir.VectorType(FLOAT, LANES)
ADDRESS = types.int64

CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
# The vectors in each row of a block of sums. The block must fit the registers: AVX-512 has room
# for 32 vectors, and AVX2 and Arm for 8.
PRODUCT_VECTORS = 4 if "+avx512f" in CPU_FEATURES else 1


def emit_load(builder, address, kind=VECTOR):
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=4)


def emit_store(builder, address, value):
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=4)


def at(builder, address, index, stride):
    index, stride = (LONG(n) if isinstance(n, int) else n for n in (index, stride))
    return builder.add(address, builder.mul(index, stride))


def or_zeros(builder, address, byte=0):
    """A vector that is filled with that byte stands in for a negative address."""
    name = f"padding.{byte}"
    filled = ir.VectorType(ir.IntType(8), 4 * LANES)([byte] * 4 * LANES)
    zeros = builder.module.globals.get(name) or cgutils.global_constant(builder, name, filled)
    is_padding = builder.icmp_signed("<", address, LONG(0))
    return builder.select(is_padding, builder.ptrtoint(zeros, LONG), address)


def emit_load_or_zero(builder, address):
    return emit_load(builder, or_zeros(builder, address))


def multiply_add(builder, a, b, c):
    return call_llvm(builder, "llvm.fmuladd.v16f32", VECTOR, a, b, c)


def emit_prefetch(builder, address):
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT(0), INT(2), INT(1))


def emit_leaky(builder, x, slopes):
    is_negative = builder.fcmp_ordered("<", x, constant(0))
    return builder.select(is_negative, builder.fmul(x, slopes), x)


def constant(number):
    return VECTOR([float(np.float32(number))] * LANES)


def entry(builder, table, index):
    return emit_load(builder, at(builder, table, index, 8), LONG)


def block_of(builder, table, block):
    """One vector of a table that has a number for each channel."""
    return emit_load(builder, at(builder, table, block, 4 * LANES))


def fields_of(kind):
    """Numba's type for a named tuple of integers."""
    return types.NamedUniTuple(ADDRESS, len(kind._fields), kind)


def _unpacked(builder, value, kind):
    """A named tuple as one of LLVM's values."""
    if not isinstance(kind, types.BaseNamedTuple):
        return value
    return kind.instance_class(*cgutils.unpack_tuple(builder, value))


def operation(result, *parameters):
    """Decorates a function that writes LLVM's instructions, given a builder and its values."""

    def decorate(emit):
        def generate(context, builder, call, values):
            arguments = [_unpacked(builder, *pair) for pair in zip(values, call.args, strict=True)]
            value = emit(builder, *arguments)
            return context.get_dummy_value() if value is None else value

        # Numba reads an intrinsic's parameters from its signature, which this copies.
        @functools.wraps(emit)
        def typed(_, *arguments):
            return signature(result, *parameters), generate

        return intrinsic(typed)

    return decorate


@operation(FLOATS, ADDRESS)
def load(builder, address):
    """A negative address stands for padding, and reads as zeros."""
    return emit_load_or_zero(builder, address)


@operation(types.void, ADDRESS, FLOATS)
def store(builder, address, value):
    emit_store(builder, address, value)


@operation(types.float32, ADDRESS)
def load_one(builder, address):
    return emit_load(builder, address, FLOAT)


@operation(types.void, ADDRESS, types.float32)
def store_one(builder, address, value):
    emit_store(builder, address, value)


@operation(types.void, ADDRESS)
def prefetch(builder, address):
    """Into the second-level cache. Any address is safe."""
    emit_prefetch(builder, address)


@operation(types.int64, ADDRESS)
def count_up(builder, counter):
    """The counter's value before, which no other thread gets."""
    pointer = builder.inttoptr(counter, LONG.as_pointer())
    return builder.atomic_rmw("add", pointer, LONG(1), "acq_rel")


@operation(types.int64, ADDRESS)
def load_shared(builder, counter):
    return builder.load_atomic(builder.inttoptr(counter, LONG.as_pointer()), "acquire", 8)


@operation(types.void, ADDRESS, types.int64)
def store_address(builder, place, address):
    emit_store(builder, place, address)


@contextmanager
def rolled_loop(builder, count):
    """Yields the index of a loop that runs at least once, and is never unrolled.

    A test before it, or a second copy of its body, makes LLVM spill a full set of registers.
    """
    before = builder.block
    body, after = (builder.append_basic_block(name) for name in ("loop", "after"))
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(LONG)
    index.add_incoming(LONG(0), before)
    yield index
    following = builder.add(index, LONG(1))
    index.add_incoming(following, builder.block)
    again = builder.cbranch(builder.icmp_signed("<", following, count), body, after)
    builder.position_at_end(after)

    module = builder.module
    options = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    # LLVM knows a loop's metadata by its first operand, which is the metadata itself.
    identity = ir.MDValue(module, [], name=str(len(module.metadata)))
    identity.operands = identity, options
    again.set_metadata("llvm.loop", identity)


def call_apart(builder, write, arguments):
    """Calls a function of its own, whose instructions `write` gives from a builder and arguments.

    Within a large function, LLVM would share out the registers badly.
    """
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    function = ir.Function(builder.module, kind, builder.module.get_unique_name("apart"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    inner = ir.IRBuilder(function.append_basic_block())
    write(inner, *function.args)
    inner.ret_void()
    builder.call(function, arguments)


def for_each_case(builder, choice, cases):
    """Writes each case's instructions, of which `choice` picks one at run time."""
    done = builder.append_basic_block("done")
    switch = builder.switch(choice, done)
    for number, write in cases.items():
        block = builder.append_basic_block("case")
        switch.add_case(LONG(number), block)
        builder.position_at_end(block)
        write()
        builder.branch(done)
    builder.position_at_end(done)


@operation(types.int64, ADDRESS)
def load_address(builder, place):
    return emit_load(builder, place, LONG)


@intrinsic
def address_of(_, table):
    def generate(context, builder, call, values):
        return builder.ptrtoint(context.make_array(table)(context, builder, values[0]).data, LONG)

    return signature(ADDRESS, table), generate


@operation(FLOATS, ADDRESS)
def read(builder, address):
    return emit_load(builder, address)


@operation(FLOATS, ADDRESS, ADDRESS)
def read_spaced(builder, address, step):
    vector = VECTOR(ir.Undefined)
    for lane in range(LANES):
        value = emit_load(builder, at(builder, address, lane, step), FLOAT)
        vector = builder.insert_element(vector, value, INT(lane))
    return vector


@operation(types.UniTuple(FLOATS, 2), ADDRESS, INTEGERS)
def gather_pairs(builder, start, offsets):
    """For each lane, the value that many floats from `start`, and the one after that."""
    floats = builder.inttoptr(start, FLOAT.as_pointer())
    return cgutils.pack_array(builder, emit_gather_pairs(builder, floats, offsets, 1))


def _lanes_of(builder, mask):
    bits = builder.trunc(mask, ir.IntType(LANES))
    return builder.bitcast(bits, ir.VectorType(ir.IntType(1), LANES))


def _emit_load_some(builder, address, mask):
    pointer = builder.inttoptr(address, VECTOR.as_pointer())
    arguments = pointer, INT(4), _lanes_of(builder, mask), constant(0)
    return call_llvm(builder, "llvm.masked.load.v16f32.p0", VECTOR, *arguments)


def _emit_store_some(builder, address, mask, values):
    pointer = builder.inttoptr(address, VECTOR.as_pointer())
    arguments = values, pointer, INT(4), _lanes_of(builder, mask)
    call_llvm(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), *arguments)


@operation(FLOATS, ADDRESS, ADDRESS)
def load_some(builder, address, mask):
    """Only the lanes that have a bit in `mask`. The others are zeros, and touch no memory."""
    return _emit_load_some(builder, address, mask)


@operation(types.void, ADDRESS, ADDRESS, FLOATS)
def store_some(builder, address, mask, values):
    _emit_store_some(builder, address, mask, values)


@operation(types.void, *[ADDRESS] * 4)
def load_channels(builder, line, columns, mask, registers):
    """Sixteen pixels' vectors of channels, as each channel's vector of pixels.

    `columns` is a table of the pixels' offsets, and `mask` has a bit for each channel to be read.
    """
    pixels = [_emit_load_some(builder, *place) for place in _masked(builder, line, columns, mask)]
    for channel, vector in enumerate(transposed(builder, pixels)):
        emit_store(builder, at(builder, registers, channel, REGISTER_BYTES), vector)


@operation(types.void, *[ADDRESS] * 4)
def store_channels(builder, line, columns, mask, registers):
    """The inverse of `load_channels`."""
    channels = [emit_load(builder, at(builder, registers, n, REGISTER_BYTES)) for n in range(LANES)]
    places = _masked(builder, line, columns, mask)
    for vector, place in zip(transposed(builder, channels), places, strict=True):
        _emit_store_some(builder, *place, vector)


def _masked(builder, line, columns, mask):
    """Each pixel's address and mask. One of padding has no lanes at all."""
    for pixel in range(LANES):
        address = builder.add(line, entry(builder, columns, pixel))
        yield address, builder.select(builder.icmp_signed("<", address, LONG(0)), LONG(0), mask)


@operation(FLOATS, FLOATS)
def root(builder, x):
    return call_llvm(builder, "llvm.sqrt.v16f32", VECTOR, x)


def _across_lanes(builder, x, combine):
    distance = LANES // 2
    while distance:
        order = ir.VectorType(INT, LANES)([lane ^ distance for lane in range(LANES)])
        x = combine(x, builder.shuffle_vector(x, x, order))
        distance //= 2
    return builder.extract_element(x, INT(0))


@operation(types.float32, FLOATS)
def sum_of_lanes(builder, x):
    return _across_lanes(builder, x, builder.fadd)


@operation(types.float32, FLOATS)
def largest_lane(builder, x):
    return _across_lanes(
        builder, x, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
    )
