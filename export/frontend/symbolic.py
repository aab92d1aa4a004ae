"""PyTorch's own exporter, for what the quick tracer cannot state. It runs in a child process,
since it can crash or go on for hours."""

import contextlib
import io
import logging
import multiprocessing
import os
import signal
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from multiprocessing.connection import Connection
from operator import attrgetter
from typing import Any, cast

import onnx
import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.experimental import _config as shape_settings
from torch.overrides import TorchFunctionMode

from lfrt.core.errors import Error, brief
from lfrt.export.frontend.lowering import lower
from lfrt.export.frontend.tape.sites import failing_line
from lfrt.export.graph import OPSET, Graph, from_proto

Varying = Sequence[Sequence[int]] | None  # for each argument, the axes that stay symbolic


def trace(
    module: nn.Module, arguments: Sequence[Tensor], varying: Varying, seconds: float | None = None
) -> tuple[Graph, Counter[str]]:
    """The graph, and the lowerings that fired. With no `varying`, it holds at this size only."""
    _warm_up()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(
        target=_in_child, args=(sender, module, arguments, varying), daemon=True
    )
    with warnings.catch_warnings(action="ignore"):  # the child uses none of this process's threads
        child.start()
    sender.close()
    try:
        if not receiver.poll(seconds):
            raise Error(f"PyTorch's exporter had not finished after {seconds:.0f} seconds.")
        outcome = receiver.recv()
    except EOFError:
        child.join()
        code = child.exitcode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        raise Error(
            f"PyTorch's exporter crashed ({cause}). Do not change weights inside `forward`."
        ) from None
    finally:
        child.kill()
        child.join()
        receiver.close()
    if isinstance(outcome, str):
        raise Error(outcome)
    return from_proto(onnx.load_model_from_string(outcome[0])), outcome[1]


@cache
def _warm_up() -> None:
    """The exporter's first run takes seconds to import and set up, which each child then
    inherits."""
    with _quiet():
        torch.onnx.export(nn.ReLU().eval(), (torch.zeros(1),), dynamo=True, verbose=False)


def _in_child(
    sender: Connection, module: nn.Module, arguments: Sequence[Tensor], varying: Varying
) -> None:
    torch.set_num_threads(1)  # the parent's thread pool did not survive the fork
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        with _quiet(), torch.no_grad(), _SymbolicLinspace():
            # Otherwise the trace would assume that no side is 1.
            with shape_settings.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
                program = torch.export.export(
                    module, tuple(arguments), dynamic_shapes=_dims(varying)
                )
            traced = program.module(check_guards=False)
            _constants_as_buffers(traced)
            fired = lower(traced, arguments)
            model = torch.onnx.export(
                traced if fired else program,
                tuple(arguments),
                dynamic_shapes=_flat_dims(varying) if fired else None,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        assert model is not None
        sender.send((model.model_proto.SerializeToString(), fired))
    except Exception as error:  # tracing runs the user's code
        cause = error.__cause__ or error
        sender.send(
            f"PyTorch cannot trace it{failing_line(cause) or failing_line(error)} ({brief(cause)})."
        )


class _SymbolicLinspace(TorchFunctionMode):
    """PyTorch's own turns a symbolic side into a plain number. Grids and positions use it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_linspace if func is torch.linspace else func)(*args, **(kwargs or {}))


def _linspace(start: Any, end: Any, steps: Any, **kind: Any) -> Tensor:
    if not isinstance(steps, torch.SymInt):
        return torch.linspace(start, end, steps, **kind)
    numbers = torch.arange(cast(int, steps), dtype=torch.float32)
    values: Tensor = start + numbers * (end - start) / numbers.max().clamp(min=1)
    return values.to(kind.get("dtype") or torch.float32)


def _constants_as_buffers(traced: GraphModule) -> None:
    """A second trace would give its own constants the names that these have."""
    for node in traced.graph.find_nodes(op="get_attr"):
        if isinstance(node.target, str) and "lifted_tensor" in node.target:
            traced.register_buffer(f"held_{node.name}", attrgetter(node.target)(traced))
            node.target = f"held_{node.name}"


def _flat_dims(varying: Varying) -> tuple[dict[int, object], ...] | None:
    return tuple(dict.fromkeys(a, torch.export.Dim.AUTO) for a in varying) if varying else None


def _dims(varying: Varying) -> Any:
    """The modules here take their tensors as *args."""
    return varying and (_flat_dims(varying),)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own internals through three channels."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)
