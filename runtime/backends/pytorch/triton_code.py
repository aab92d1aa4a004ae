"""A launch of one of our Triton kernels, compiled for a GPU that need not be there."""

from functools import cache

from torch import Tensor

from lfrt.core.errors import require
from lfrt.kernels.machine_code import MachineCode, disassembled
from lfrt.runtime.backends.pytorch.fused import TritonLaunch

WARP = 32
ALIGNMENT = 16


def machine_code(launch: TritonLaunch, architecture: int) -> tuple[MachineCode, int]:
    """With its bytes of shared memory. It is specialised as Triton does at a launch: pointers are
    aligned, as are multiples of 16."""
    triton = require("triton", "estimate", "Reading machine code")
    from triton.backends.compiler import GPUTarget

    from lfrt.kernels import triton_kernels

    kernel = getattr(triton_kernels, launch.kernel)
    aligned: list[tuple[int, ...]] = []

    def type_of(argument: object, place: tuple[int, ...]) -> object:
        if isinstance(argument, tuple):
            return tuple(type_of(item, (*place, index)) for index, item in enumerate(argument))
        if isinstance(argument, Tensor):
            aligned.append(place)
            return f"*fp{8 * argument.itemsize}"
        if isinstance(argument, float):
            return "fp32"
        assert isinstance(argument, int)
        if argument % ALIGNMENT == 0 and not kernel.params[place[0]].do_not_specialize:
            aligned.append(place)
        return "i32"

    types = [type_of(argument, (index,)) for index, argument in enumerate(launch.arguments)]
    signature = dict(zip(kernel.arg_names, types, strict=False))
    signature |= dict.fromkeys(launch.constants, "constexpr")
    hints = {place: [["tt.divisibility", ALIGNMENT]] for place in aligned}
    source = triton.compiler.ASTSource(kernel, signature, launch.constants, hints)
    kernel = triton.compile(source, GPUTarget("cuda", architecture, WARP), launch.tuning.options)
    return _disassembled(kernel.asm["cubin"], launch.kernel), kernel.metadata.shared


_disassembled = cache(disassembled)
