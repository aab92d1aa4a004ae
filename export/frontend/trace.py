"""A PyTorch module as an ONNX graph."""

import contextlib
import io
import logging
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.experimental import _config as shape_settings
from torch.overrides import TorchFunctionMode

from lfrt.core.errors import Error, brief
from lfrt.export.frontend.lowering import lower
from lfrt.export.frontend.module_layout import to_module_layout
from lfrt.export.graph import OPSET, Graph, Values, from_proto
from lfrt.runtime.bundle.manifest import POSITIONS, VIEWS, Geometry

Varying = Sequence[Sequence[int]] | None  # for each argument, the axes that stay symbolic


def trace(
    module: nn.Module, geometry: Geometry, inputs: Values, *, any_size: bool
) -> tuple[Graph, Counter[str]]:
    """With `any_size`, the frame's sides stay symbolic. That is slower, and not always possible."""
    arguments = [torch.tensor(to_module_layout(inputs[VIEWS], geometry))]
    if geometry.positional:
        arguments.append(torch.tensor(inputs[POSITIONS]))
    varying = [(2, 3), (0,)][: len(arguments)] if any_size else None
    with _tracing():
        graph = _exported(module, arguments, varying)
    # Lowering takes a second trace, so it is done only where it will help.
    kinds = {(node.operator, node.attributes.get("mode")) for node in graph.nodes}
    if kinds & {("Col2Im", None), ("Resize", "cubic")} and not geometry.positional:
        return trace_lowered(module, arguments, varying)
    return graph, Counter()


def trace_lowered(
    module: nn.Module, arguments: Sequence[Tensor], varying: Varying
) -> tuple[Graph, Counter[str]]:
    with _tracing():
        # Otherwise the trace would assume that no side is 1.
        with shape_settings.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            program = torch.export.export(module, tuple(arguments), dynamic_shapes=_dims(varying))
        traced = program.module(check_guards=False)
        _constants_as_buffers(traced)
        fired = lower(traced, arguments)
        return _exported(traced, arguments, varying), fired


class OperationCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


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


def _dims(varying: Varying) -> tuple[dict[int, object], ...] | None:
    return tuple(dict.fromkeys(a, torch.export.Dim.AUTO) for a in varying) if varying else None


def _exported(module: nn.Module, arguments: Sequence[Tensor], varying: Varying) -> Graph:
    program = torch.onnx.export(
        module,
        tuple(arguments),
        dynamic_shapes=_dims(varying),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    return from_proto(program.model_proto)


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """The exporter reports on its own internals through three channels."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),
            torch.no_grad(),
            _SymbolicLinspace(),
        ):
            yield
    except Error:
        raise
    except Exception as error:  # tracing runs the user's code
        raise Error(
            f"PyTorch cannot trace the network ({brief(error.__cause__ or error)}). "
            "Use tensor operations only, with no branch on a tensor's values."
        ) from error
    finally:
        logging.disable(level)
