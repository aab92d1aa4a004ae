"""A stage through `torch.compile`, which fuses all that lies between its convolutions and our
kernels."""

from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from lfrt.runtime.backends.base import Program
from lfrt.runtime.backends.pytorch.interpreter import Specialised

# A sampling grid is cheap to compute again and large to store, but Inductor would store it.
OPTIONS: dict[str, Any] = {
    "realize_reads_threshold": 16,
    "realize_acc_reads_threshold": 16,
    "realize_opcount_threshold": 150,
}


def traced(program: Specialised) -> GraphModule:
    """Its ATen calls, as a function of its tensors and weights."""

    def stage(*arguments: torch.Tensor) -> tuple[()]:
        program.run(arguments)
        return ()

    return make_fx(stage, tracing_mode="fake", _allow_non_fake_inputs=True)(*program.arguments)


def compiled(program: Specialised) -> Program:
    """Inductor caches the result on disk. The weights are arguments, so they are not in its key."""
    function = torch.compile(
        traced(program).forward, fullgraph=True, dynamic=False, options=OPTIONS
    )
    return partial(function, *program.arguments)
