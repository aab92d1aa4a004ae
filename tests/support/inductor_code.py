"""Inductor's own kernels for a stage, compiled to an H100's machine code with no GPU."""

import math
import re
import runpy
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import triton
from torch._inductor.runtime import triton_heuristics
from torch._inductor.virtualized import V
from triton.backends.compiler import GPUTarget

from lfrt.kernels.machine_code import disassembled

WARPS = 4
THREADS = 32 * WARPS
ELEMENTS_A_BLOCK = 512  # one of the two sizes that Inductor tries
DECORATORS = ("pointwise", "reduction", "persistent_reduction")


def _loaded(source):
    """The Triton function and its signature, without the autotuner, which needs a device."""

    def undecorated(**settings):
        return lambda function: SimpleNamespace(function=function, meta=settings["triton_meta"])

    source = re.sub(r"(?m)^triton_helpers.set_driver.*$", "", source)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(triton_heuristics, **dict.fromkeys(DECORATORS, undecorated)),
    ):
        Path(folder, "kernel.py").write_text(source)
        return runpy.run_path(f"{folder}/kernel.py")["triton_"]


def source_of(node):
    with (
        V.graph.set_current_device(node.get_device()),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value="no driver"),
    ):
        backend = node.scheduler.get_backend(node.get_device())
        return backend.generate_kernel_code_from_nodes(node.get_nodes())


def executed_instructions(node):
    """Of all the threads of one of the scheduler's fused nodes."""
    source = source_of(node)
    kernel = _loaded(source)
    sizes = {name: int(size) for name, size in re.findall(r"(\w+)numel = (\d+)", source)}
    reduced = sizes.pop("r0_", 1)
    blocks, room = {}, ELEMENTS_A_BLOCK
    if reduced > 1:
        blocks["R0_BLOCK"] = triton.next_power_of_2(reduced)
        if "R0_BLOCK" in kernel.function.arg_names:
            blocks["R0_BLOCK"] = min(blocks["R0_BLOCK"], 1 if reduced < 64 else room)
        room = max(1, room // blocks["R0_BLOCK"])
    for axis in sizes:
        side = room if len(sizes) == 1 else 32
        blocks[f"{axis.upper()}BLOCK"] = min(side, triton.next_power_of_2(sizes[axis]))
    constants = {name: size for name, size in blocks.items() if name in kernel.function.arg_names}
    compiled = triton.compile(
        triton.compiler.ASTSource(
            kernel.function,
            kernel.meta["signature"],
            kernel.meta["constants"] | constants,
            kernel.meta["configs"][0],
        ),
        GPUTarget("cuda", 90, 32),
        {"num_warps": WARPS, "enable_fp_fusion": True},
    )
    code = disassembled(compiled.asm["cubin"], compiled.name)
    programs = math.prod(-(-size // blocks[f"{axis.upper()}BLOCK"]) for axis, size in sizes.items())
    trips = [-(-reduced // blocks["R0_BLOCK"])] if reduced > 1 else []
    return programs * THREADS * code.executed(trips)
