"""What the back end would launch on a GPU, counted with no device and no arithmetic.

It is what would run: the same fusion and the same trace, handed to Inductor with
Triton's scheduling. Compilation stops as soon as the kernels are decided.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch._inductor.compile_fx import compile_fx
from torch._inductor.ir import IRNode
from torch._inductor.scheduler import (
    BaseSchedulerNode,
    ExternKernelSchedulerNode,
    NopKernelSchedulerNode,
)
from torch.fx import map_arg

from lfrt.runtime.backends.pytorch import fused, fusion
from lfrt.runtime.backends.pytorch.compiling import options_for, traced
from lfrt.runtime.backends.pytorch.inductor_costs import estimated_instructions
from lfrt.runtime.backends.pytorch.interpreter import Specialised, parse
from lfrt.runtime.backends.pytorch.operators import COUNTING
from lfrt.runtime.backends.pytorch.tuning import prepared_for_gpu

MAX_NAMED = 4


class Work(NamedTuple):
    """One launch."""

    name: str
    bytes: int  # each tensor that it reads or writes, once
    l2_bytes: int  # with what it reads again
    flops: float = 0  # in matrix products and convolutions
    half: bool = True  # whether those run on 16-bit tensor cores
    instructions: float = 0  # of all its threads together


# It gets a kernel's launch as a function of its tuning.
TritonCounter = Callable[[Callable[[fused.Tuning], fused.TritonLaunch]], Work]


class _Scheduled(BaseException):
    """Not an Exception, which Inductor would report as its own failure."""


def schedule(
    model: bytes, tensors: Mapping[str, torch.Tensor], visit: Callable[[BaseSchedulerNode], object]
) -> None:
    """`visit` gets each of Inductor's nodes. The tensors' memory is never touched."""

    def stop(nodes: Sequence[BaseSchedulerNode]) -> NoReturn:
        for node in nodes:
            is_result = type(node.node).__name__ == "MultiOutput"
            if not is_result and not isinstance(node, NopKernelSchedulerNode):
                visit(node)
        raise _Scheduled

    graph = prepared_for_gpu(parse(model), partial(fusion.always, fused.TUNINGS[0]))
    settings = {
        "cpu_backend": "triton",
        "_post_fusion_custom_pass": stop,
        "fx_graph_cache": False,
        "compile_threads": 1,
    }
    token = COUNTING.set(True)
    try:
        with torch.no_grad():
            runner = Specialised(graph, tensors)
            module = traced(runner)
            inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
            compile_fx(module, inputs, config_patches=options_for(runner) | settings)
    except _Scheduled:
        pass
    finally:
        COUNTING.reset(token)


def count_launches(
    model: bytes, tensors: Mapping[str, torch.Tensor], triton_work: TritonCounter
) -> list[Work]:
    launches: list[Work] = []
    schedule(model, tensors, lambda node: launches.append(_work_of(node, triton_work)))
    return launches


def _work_of(node: BaseSchedulerNode, triton_work: TritonCounter) -> Work:
    if not isinstance(node, ExternKernelSchedulerNode):
        return fused_work(node)
    kernel: Any = node.node
    library, name = str(kernel.op_overload or kernel.python_kernel_name).split(".")[:2]
    if library == "lfrt":
        call = kernel.fx_node.normalized_arguments(None, normalize_to_only_use_kwargs=True).kwargs
        arguments = map_arg(call, lambda argument: argument.meta["val"])
        return triton_work(lambda tuning: fused.LAUNCHES[name](**{**arguments, "tuning": tuning}))
    inputs = [buffer for buffer in kernel.inputs if hasattr(buffer, "get_size")]
    results = getattr(kernel, "outputs", None) or [kernel]
    moved = sum(map(_bytes, (*inputs, *results)))
    values = math.prod(map(int, results[0].get_size()))
    half = inputs[0].get_dtype().itemsize == 2
    if name == "convolution":
        outputs, channels, *sides = map(int, inputs[1].get_size())
        label = f"convolution {channels} to {outputs}, {'x'.join(map(str, sides))}"
        rereads = (math.prod(sides) - 1) * _bytes(inputs[0])  # once for each tap
        return Work(label, moved, moved + rereads, 2.0 * values * channels * math.prod(sides), half)
    flops = 2.0 * values * int(inputs[-1].get_size()[-2]) if name.endswith("mm") else 0
    return Work(name, moved, moved, flops, half)


def _bytes(buffer: IRNode) -> int:
    return int(math.prod(map(int, buffer.get_size())) * buffer.get_dtype().itemsize)


def fused_work(node: BaseSchedulerNode) -> Work:
    parts: Sequence[Any] = node.get_nodes()
    origins = (origin.target for part in parts for origin in part.node.get_origins())
    names = sorted({getattr(target, "_opname", "") for target in origins} - {"", "convolution"})
    shown = ", ".join(names[:MAX_NAMED]) + (", ..." if len(names) > MAX_NAMED else "")
    moved = int(node.get_read_write_buffers_sizes())
    instructions = estimated_instructions(parts)
    return Work(f"fused: {shown or 'copy'}", moved, moved, instructions=instructions)
