"""A stage through Inductor, which fuses all that lies between its convolutions and our kernels."""

from functools import partial
from typing import Any

import torch._inductor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from lfrt.core.cache import COMPILER_CACHES, without_caches
from lfrt.runtime.backends.pytorch.interpreter import Specialised
from lfrt.runtime.fallbacks import Runner, is_out_of_memory

OPTIONS: dict[str, Any] = {
    # A sampling grid is cheap to compute again and large to store, but Inductor would store it.
    "realize_reads_threshold": 8,
    "realize_acc_reads_threshold": 16,
    "realize_opcount_threshold": 60,
    "pattern_matcher": False,  # it would restate a softmax with twice the passes
    "cpp_cache_precompile_headers": False,  # those would go to a folder of Inductor's own
    "layout_optimization": False,  # the operators choose their layouts
}
UNCLAMPED_INDICES = {"GatherND", "ScatterND"}


def options_for(runner: Specialised) -> dict[str, Any]:
    return OPTIONS | {"assert_indirect_indexing": bool(runner.operators & UNCLAMPED_INDICES)}


def traced(runner: Specialised) -> GraphModule:
    """Its ATen calls, as a function of its tensors and weights."""

    def stage(*arguments: torch.Tensor) -> tuple[()]:
        runner.run(arguments)
        return ()

    return make_fx(stage, tracing_mode="fake", _allow_non_fake_inputs=True)(*runner.arguments)


def compiled(runner: Specialised) -> Runner:
    """Inductor caches the result on disk. The weights are arguments, so they are not in its key.

    `torch.compile` would only have Dynamo trace the same graph once more.
    """
    module = traced(runner)
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    try:
        function = torch._inductor.compile(module, inputs, options_for(runner))
    except Exception as error:  # a damaged or full cache shows in many ways
        if is_out_of_memory(error):
            raise
        with without_caches(COMPILER_CACHES):
            function = torch._inductor.compile(traced(runner), inputs, options_for(runner))
    return partial(function, *runner.arguments)
