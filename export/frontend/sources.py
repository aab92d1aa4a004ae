"""A network with its description: what the exporter traces, and the reference of every check."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lfrt.core.errors import Error, brief
from lfrt.export.frontend.adapter import Adapter
from lfrt.export.frontend.tape.decisions import SizeWatcher
from lfrt.export.frontend.tape.sites import Key, failing_line
from lfrt.export.graph import OPSET, from_proto
from lfrt.export.planes import graph_inputs, graph_outputs, result_names
from lfrt.model import DENSE, VIEWS, Description
from lfrt.runtime.bundle.folder import Arrays

WHOLE_GRID_PIXELS = 128 * 128  # past this, making all the views at once would fill the memory


@dataclass(frozen=True)
class Source:
    name: str
    network: nn.Module
    description: Description
    random_weights: bool = False
    device: str = "cpu"
    size: tuple[int, int] | None = None  # the only view size at which it is run, if so
    # For one of several ways through the module: what its comparisons of sizes are made to give,
    # and what the sides must then be multiples of.
    decisions: Mapping[Key, bool] = field(default_factory=dict)
    granularity: int = 1

    @property
    def adapter(self) -> Adapter:
        return Adapter(self.network, self.description).eval()

    def trial(self, *sides: int) -> tuple[int, ...]:
        """A trial frame's sides. They shrink for a model whose every pixel makes hundreds."""
        made = (self.description.views_out * self.description.scale) ** 2
        shrunk = (-(-side // 3) if made >= 400 else side for side in sides)
        step = self.granularity if self.granularity > self.description.multiple else 1
        return tuple(-(-side // step) * step for side in shrunk)

    def __call__(self, luma: NDArray[Any]) -> NDArray[Any]:
        """Float luma (IN, IN, H, W) to the result's luma (OUT, OUT, H·scale, W·scale)."""
        dense = self.outputs({VIEWS: luma})[DENSE]
        return dense[..., 0] if dense.ndim == 5 else dense

    def outputs(self, inputs: Arrays) -> Arrays:
        description, size = self.description, inputs[VIEWS].shape[2:4]
        planes, *positions = graph_inputs(inputs, description).values()
        if positions and size[0] * size[1] > WHOLE_GRID_PIXELS:
            rows = [
                self._forward(planes, row) for row in np.split(positions[0], description.views_out)
            ]
            results = [np.concatenate(each) for each in zip(*rows, strict=True)]
            results[len(description.outputs) :] = rows[0][len(description.outputs) :]
        else:
            results = self._forward(planes, *positions)
        side = description.views_out
        for port, result in zip(description.outputs, results, strict=False):
            expected = (side**2, port.channels * description.scale**2, *planes.shape[2:])
            if result.shape != expected:
                raise Error(
                    f"From {size[1]}x{size[0]} views, {self.name} does not make {side}x{side} "
                    "views at "
                    f"scale {description.scale}. Set --layout, --views and --scale to what it does."
                )
        return graph_outputs(
            dict(zip(result_names(description), results, strict=True)), description, size
        )

    def _forward(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        adapter = self.adapter.to(self.device)
        tensors = [torch.tensor(array, device=self.device) for array in arrays]
        watcher = SizeWatcher(self.decisions) if self.decisions else nullcontext()
        try:
            with torch.no_grad(), watcher:
                return [result.cpu().numpy() for result in adapter(*tensors)]
        except Error:
            raise
        except Exception as error:  # the user's code may raise anything
            (height, width), port = arrays[0].shape[2:], self.description.inputs[0]
            raise Error(
                f"{self.name} fails on {width}x{height} views as {port.colour} in the layout "
                f"{port.layout!r}{failing_line(error)} ({brief(error)}). Set --layout, --colour "
                "and "
                "--views to what it takes, or --size if it takes one size only."
            ) from error


class OnnxFile(nn.Module):
    """An ONNX file with one input and one output, run by ONNX Runtime."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        try:
            model = onnx.inliner.inline_local_functions(onnx.load(path))
            self.graph = from_proto(onnx.version_converter.convert_version(model, OPSET))
        except Error:
            raise
        except (
            Exception
        ) as error:  # protobuf, the converter and the file system each have their own
            raise Error(
                f"Cannot read {path} ({brief(error)}). Export it again at opset {OPSET}."
            ) from error
        if len(self.graph.inputs) != 1 or len(self.graph.outputs) != 1:
            raise Error(f"{path} must have one input and one output. Export it again that way.")
        described = next(
            i for i in model.graph.input if self.graph.inputs[0].endswith(f".{i.name}")
        )
        self.shape = [axis.dim_value for axis in described.type.tensor_type.shape.dim]

    def forward(self, x: Tensor) -> Tensor:
        if len(self.shape) != x.ndim or any(
            n not in (0, m) for n, m in zip(self.shape, x.shape, strict=True)
        ):
            raise ValueError(f"the file takes {self.shape}")
        return torch.tensor(
            self.graph.run({self.graph.inputs[0]: x.numpy()})[self.graph.outputs[0]]
        )
