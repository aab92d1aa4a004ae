"""What the back end would launch on a GPU, counted with no device and no arithmetic.

The program is the one that runs: the same fusion and the same trace, handed to Inductor with
Triton's scheduling. Compilation stops as soon as the kernels are decided.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.scheduler import ExternKernelSchedulerNode, NopKernelSchedulerNode
from torch.fx import map_arg

from lfrt.runtime.backends.pytorch import fused
from lfrt.runtime.backends.pytorch.compiling import OPTIONS, traced
from lfrt.runtime.backends.pytorch.interpreter import Specialised, parse
from lfrt.runtime.backends.pytorch.operators import AS_ON_A_GPU
from lfrt.runtime.backends.pytorch.tuning import with_kernels

MOST_NAMED = 4


class Launch(NamedTuple):
    name: str
    bytes: int  # each tensor that it reads or writes, once
    flops: float = 0  # in matrix products and convolutions
    half: bool = True  # whether those run on 16-bit tensor cores


class _Scheduled(BaseException):
    """Not an Exception, which Inductor would report as its own failure."""


def count_launches(model: bytes, tensors: Mapping[str, torch.Tensor]) -> list[Launch]:
    """The tensors are never read or written, so their memory need not be touched."""
    launches: list[Launch] = []

    def collect(nodes: Sequence[Any]) -> Any:
        launches.extend(filter(None, map(_launch, nodes)))
        raise _Scheduled

    graph = with_kernels(model, fused.TUNINGS[0]) or parse(model)
    settings = {
        "cpu_backend": "triton",
        "_post_fusion_custom_pass": collect,
        "fx_graph_cache": False,
    }
    token = AS_ON_A_GPU.set(True)
    try:
        with torch.no_grad(), config.patch(settings | OPTIONS):
            module = traced(Specialised(graph, tensors))
            compile_fx(module, [n.meta["val"] for n in module.graph.find_nodes(op="placeholder")])
    except _Scheduled:
        pass
    finally:
        AS_ON_A_GPU.reset(token)
    return launches


def _launch(node: Any) -> Launch | None:
    if isinstance(node, NopKernelSchedulerNode) or type(node.node).__name__ == "MultiOutput":
        return None
    if not isinstance(node, ExternKernelSchedulerNode):
        origins = (o.target for each in node.get_nodes() for o in each.node.get_origins())
        names = sorted({getattr(target, "_opname", "") for target in origins} - {"", "convolution"})
        shown = ", ".join(names[:MOST_NAMED]) + (", ..." if len(names) > MOST_NAMED else "")
        return Launch(f"fused: {shown or 'copy'}", int(node.get_read_write_buffers_sizes()))
    kernel: Any = node.node
    name = str(kernel.op_overload or kernel.python_kernel_name).split(".")
    inputs = [each for each in kernel.inputs if hasattr(each, "get_size")]
    shapes = [[int(side) for side in each.get_size()] for each in inputs]
    if name[0] == "lfrt":
        call = kernel.fx_node.normalized_arguments(None, normalize_to_only_use_kwargs=True).kwargs
        moved, flops = fused.COSTS[name[1]](map_arg(call, lambda n: n.meta["val"]))
        return Launch(f"lfrt {name[1]}", moved, flops)
    results = getattr(kernel, "outputs", None) or [kernel]
    moved = sum(
        math.prod(map(int, e.get_size())) * e.get_dtype().itemsize for e in (*inputs, *results)
    )
    made, half = math.prod(map(int, results[0].get_size())), inputs[0].get_dtype().itemsize == 2
    if name[1] == "convolution":
        label = f"convolution {shapes[1][1]} to {shapes[1][0]}, {'x'.join(map(str, shapes[1][2:]))}"
        return Launch(label, moved, 2.0 * made * math.prod(shapes[1][1:]), half)
    return Launch(
        name[1], moved, 2.0 * made * shapes[-1][-2] if name[1].endswith("mm") else 0, half
    )
