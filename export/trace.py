"""A PyTorch module as an ONNX graph."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

import torch
from torch import nn

from export.graph import OPSET, Graph, Values, from_proto
from export.module_layout import to_module_layout
from lfcore.errors import Error, brief
from runtime.manifest import POSITIONS, VIEWS, Geometry


def trace(module: nn.Module, geometry: Geometry, inputs: Values, *, any_size: bool) -> Graph:
    """With `any_size`, the frame's sides stay symbolic. That is slower, and not always possible."""
    arguments = [torch.tensor(to_module_layout(inputs[VIEWS], geometry))]
    varying: list[dict[int, object]] = [dict.fromkeys((2, 3), torch.export.Dim.AUTO)]
    if geometry.positional:
        arguments.append(torch.tensor(inputs[POSITIONS]))
        varying.append({0: torch.export.Dim.AUTO})
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                module,
                tuple(arguments),
                dynamic_shapes=tuple(varying) if any_size else None,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:  # tracing runs the user's code
        raise Error(
            f"PyTorch cannot trace the network ({brief(error.__cause__ or error)}). "
            "Use tensor operations only, with no branch on a tensor's values."
        ) from error
    assert program is not None
    return from_proto(program.model_proto)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own internals through three channels."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
