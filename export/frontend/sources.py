"""A network with its description: what the exporter traces, and the reference of every check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lfrt.core.aliases import Arrays
from lfrt.core.errors import Error, brief
from lfrt.core.grid import shape_text
from lfrt.export.frontend.adapter import Adapter
from lfrt.export.frontend.borrowing import attributes_restored
from lfrt.export.frontend.sites import failing_line
from lfrt.export.planes import graph_inputs, graph_outputs, result_names
from lfrt.model import DENSE, VIEWS, Description
from lfrt.runtime.bundle.sizes import holds

WHOLE_GRID_PIXELS = 128 * 128  # past this, making all the views at once would fill the memory


class Branch(NamedTuple):
    """One of several ways through a module. On frames that would take another, as the small
    references may, PyTorch runs its trace in place of the module."""

    condition: str
    trace: Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Source:
    name: str
    network: nn.Module
    description: Description
    random_weights: bool = False
    device: str = "cpu"
    size: tuple[int, int] | None = None  # the only view size at which it is run, if so
    branch: Branch | None = None
    granularity: int = 1  # what the sides must be multiples of on that branch

    @property
    def adapter(self) -> Adapter:
        return Adapter(self.network, self.description).eval()

    def trial(self, *sides: int) -> tuple[int, ...]:
        """A trial frame's sides. They shrink for a model whose every pixel makes hundreds."""
        results_per_pixel = self.description.grid.view_count * self.description.scale**2
        shrunk = (-(-side // 3) if results_per_pixel >= 400 else side for side in sides)
        step = self.granularity if self.granularity > self.description.multiple else 1
        return tuple(-(-side // step) * step for side in shrunk)

    def __call__(self, luma: NDArray[Any]) -> NDArray[Any]:
        """Float luma (U, V, H, W) to the result's luma in the same form."""
        dense = self.outputs({VIEWS: luma})[DENSE]
        return dense[..., 0] if dense.ndim == 5 else dense

    def outputs(self, inputs: Arrays) -> Arrays:
        description = self.description
        size = inputs[VIEWS].shape[2:4]
        planes, *positions = graph_inputs(inputs, description).values()
        grid = description.grid
        if positions and size[0] * size[1] > WHOLE_GRID_PIXELS:
            rows = [self.run(planes, row) for row in np.split(positions[0], grid.result[0])]
            results = [np.concatenate(parts) for parts in zip(*rows, strict=True)]
            results[len(description.outputs) :] = rows[0][len(description.outputs) :]
        else:
            results = self.run(planes, *positions)
        for port, result in zip(description.outputs, results, strict=False):
            expected = (grid.view_count, port.channels * description.scale**2, *planes.shape[2:])
            if result.shape != expected:
                raise Error(
                    f"From {size[1]}x{size[0]} views, {self.name} does not make "
                    f"{shape_text(grid.result)} views at scale "
                    f"{description.scale}. Set --layout, --views and --scale to what it does."
                )
        return graph_outputs(
            dict(zip(result_names(description), results, strict=True)), description, size
        )

    def run(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        """From a graph's inputs to its outputs."""
        run: Callable[..., Sequence[Tensor]] = self.adapter.to(self.device)
        if self.branch and not holds(self.branch.condition, *arrays[0].shape[2:]):
            run = self.branch.trace
        tensors = [torch.tensor(array, device=self.device) for array in arrays]
        try:
            with torch.no_grad(), attributes_restored(self.network):
                return [result.cpu().numpy() for result in run(*tensors)]
        except Error:
            raise
        except Exception as error:  # the user's code may raise anything
            (height, width) = arrays[0].shape[2:]
            port = self.description.inputs[0]
            raise Error(
                f"{self.name} fails on {width}x{height} views as {port.colour} in the layout "
                f"{port.layout!r}{failing_line(error)} ({brief(error)}). Set --layout, --colour "
                "and --views to what it takes, or --size if it takes one size only."
            ) from error
