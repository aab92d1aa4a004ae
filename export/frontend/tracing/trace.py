"""One run of the tracer, and what comes of it."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor, fx, nn
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental import _config as shape_settings

from lfrt.export.frontend.borrowing import attributes_restored
from lfrt.export.frontend.tracing.decompositions import decomposition
from lfrt.export.frontend.tracing.lowering import lower
from lfrt.export.frontend.tracing.python_numbers import symbolic_builtins
from lfrt.export.frontend.tracing.replay import Replay
from lfrt.export.frontend.tracing.sides import Sides, SymbolicShape
from lfrt.export.frontend.tracing.symbolic_functions import SymbolicFunctions
from lfrt.export.frontend.tracing.tape import Tape
from lfrt.export.frontend.tracing.translation import translated

# It would print a traceback for every size that a module refuses.
logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)

Function = Callable[..., Tensor | Sequence[Tensor]]


@dataclass(frozen=True)
class Trace:
    operators: fx.Graph
    sides: Sides
    fired: Counter[str]  # the rules that were applied on the way

    def to_onnx(self, inputs: Sequence[str], outputs: Sequence[str]) -> ir.Graph:
        return translated(self.operators, self.sides, inputs, outputs)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """The same way through the module, whatever the size of these inputs."""
        return Replay(self.operators, self.sides, inputs).results()


def trace(function: Function, network: nn.Module, shapes: Sequence[SymbolicShape]) -> Trace:
    """`function` takes float tensors of these shapes, and runs the user's own `network`."""
    try:
        return _trace(function, network, shapes, symbolic_types=True)
    except TypeError:  # PyTorch takes `float` as a dtype, but not a stand-in for it
        return _trace(function, network, shapes, symbolic_types=False)


def _trace(
    function: Function, network: nn.Module, shapes: Sequence[SymbolicShape], symbolic_types: bool
) -> Trace:
    with ExitStack() as running:
        # Otherwise the trace would assume that no side is 1, and that no slice is cut short.
        running.enter_context(shape_settings.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
        tape = Tape(shapes, decomposition)
        running.enter_context(attributes_restored(network))
        running.enter_context(_modules_named(network, tape.modules))
        if tape.sides.places:
            running.enter_context(symbolic_builtins(network, tape.looping, types=symbolic_types))
        for mode in (torch.no_grad(), enable_python_dispatcher(), tape):
            running.enter_context(mode)
        with SymbolicFunctions(tape):
            results = function(*tape.inputs)
        tensors = [results] if isinstance(results, Tensor) else results
        tape.graph.output(list(map(tape.operand, tensors)))
        lower(tape)
    for node in reversed(tape.graph.nodes):
        if node.op == "call_function" and not node.users:
            tape.graph.erase_node(node)
    return Trace(tape.graph, tape.sides, tape.fired)


@contextmanager
def _modules_named(network: nn.Module, running: list[str]) -> Iterator[None]:
    def leave(*_: object) -> None:
        running.pop()

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            enter = module.register_forward_pre_hook(
                lambda *_, module_name=name: running.append(module_name)
            )
            hooks.enter_context(enter)
            hooks.enter_context(module.register_forward_hook(leave))
        yield
