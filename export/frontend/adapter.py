"""A module as the stages see it: planes in and planes out, whatever its own layout and colour."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import einops
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from lfrt.core.colour import RGB_TO_YCBCR, YCBCR_OFFSET
from lfrt.core.errors import Error
from lfrt.core.grid import GridShape
from lfrt.export.frontend.research_code import OnDevice, is_required
from lfrt.model import LAYOUTS, Constant, Description, Port

ONE = (1, 1)
AXES = "bcuvnhw"
IMAGE = "b c h w"  # the usual layout of one picture


def check_layout(layout: str) -> None:
    names = re.findall(r"[^\s()]+", LAYOUTS.get(layout, layout))
    named = [name for name in names if name != "1"]
    if len(set(named)) < len(named) or not {"h", "w"} <= set(named) <= set(AXES):
        raise Error(
            f"{layout!r} is not a layout. Name one of {', '.join(LAYOUTS)}, or give a pattern over "
            'b, c, u, v, h and w, such as "b c u v h w".'
        )


def _sides(port: Port, views: GridShape) -> tuple[str, dict[str, int]]:
    """The stages' own pattern, with the axes that this port's has, and their lengths."""
    lengths = {"b": 1, "u": views[0], "v": views[1], "n": views[1], "c": port.channels}
    named = {axis: n for axis, n in lengths.items() if axis in port.pattern}
    batch = " ".join(axis for axis in "buvn" if axis in named)
    return f"({batch}) {'c' if 'c' in named else '1'} h w", named


def _mixed(x: Tensor, matrix: NDArray[Any], offset: NDArray[Any]) -> Tensor:
    weight, bias = (torch.tensor(a.tolist(), device=x.device) for a in (matrix, offset))
    return functional.conv2d(x, weight[..., None, None], bias)


def to_port(planes: Tensor, port: Port, views: GridShape, scale: int) -> Tensor:
    """(views, planes·scale², H, W) in the port's own layout, colour and range."""
    x = functional.pixel_shuffle(planes, scale) if scale > 1 else planes
    if port.colour == "rgb":
        inverse = np.linalg.inv(RGB_TO_YCBCR) * port.range
        x = _mixed(x, inverse, -inverse @ YCBCR_OFFSET)
    else:
        x = x[:, :1] if x.shape[1] > port.channels else x
        x = x * port.range if port.range != 1 and port.colour != "map" else x
    stage_pattern, lengths = _sides(port, views)
    return (
        x
        if port.layout == "batch"
        else einops.rearrange(x, f"{stage_pattern} -> {port.pattern}", **lengths).contiguous()
    )


def from_port(tensor: Tensor, port: Port, views: GridShape, scale: int) -> Tensor:
    """The inverse of `to_port`."""
    stage_pattern, lengths = _sides(port, views)
    x = (
        tensor
        if port.layout == "batch"
        else einops.rearrange(tensor, f"{port.pattern} -> {stage_pattern}", **lengths)
    )
    x = x.float()
    if port.colour == "rgb":
        x = _mixed(x, RGB_TO_YCBCR / port.range, YCBCR_OFFSET)
    elif port.range != 1 and port.colour != "map":
        x = x / port.range
    return functional.pixel_unshuffle(x, scale) if scale > 1 else x


def item_of(result: object, key: str | int | None) -> Any:
    if key is None:
        return result
    if isinstance(result, Sequence):
        return result[int(key)]
    return result[key] if isinstance(result, Mapping) else getattr(result, str(key))


def output_views(port: Port, description: Description) -> GridShape:
    """How many views an output holds. The new ones alone count as a row."""
    grid = description.grid
    return (1, grid.view_count - grid.camera_count) if "n" in port.pattern else grid.result


def is_info(parameter: inspect.Parameter) -> bool:
    """BasicLFSR's second argument, which gets the views a side as [IN, OUT]."""
    return "info" in parameter.name.lower()


def further_parameters(module: nn.Module) -> list[inspect.Parameter]:
    """Those of `forward` that follow the views."""
    return list(inspect.signature(module.forward).parameters.values())[1:]


class Adapter(nn.Module):
    """Takes the views' planes, and any positions.

    Returns each output's planes, then the watches.
    """

    def __init__(self, module: nn.Module, description: Description) -> None:
        super().__init__()
        self.module = module
        self.description = description

    def arguments(self, planes: Tensor) -> list[Tensor]:
        """One for each input of the description."""
        description = self.description
        first = description.inputs[0]
        grid = description.grid
        start = grid.camera_count
        cameras = planes[:start] if description.further_inputs else planes
        by_name = {first.name: to_port(cameras, first, grid.cameras, 1)}
        for port in description.further_inputs:  # each pixel of its cells came as one more camera
            cells = planes[start : start + port.scale**2].transpose(0, 1).flatten(0, 1)
            by_name[port.name] = to_port(cells[None], port, ONE, port.scale)
            start += port.scale**2
        return [by_name[port.name] for port in description.inputs]

    def call(self, planes: Tensor, *positions: Tensor) -> Any:
        return self.call_with([*self.arguments(planes), *positions], planes.shape[2:])

    def call_with(self, tensors: Sequence[Tensor], size: Sequence[int]) -> Any:
        """Further inputs and constants go by name, if `forward` has a parameter of that name."""
        description = self.description
        grid = self.description.grid
        parameters = further_parameters(self.module)
        names = {parameter.name for parameter in parameters}
        ports = [port.name for port in description.inputs]
        named = {
            name: tensor
            for name, tensor in zip(ports[1:], tensors[1:], strict=False)
            if name in names
        }
        unnamed = [
            tensor
            for n, tensor in enumerate(tensors)
            if not n or n >= len(ports) or ports[n] not in named
        ]
        with OnDevice(tensors[0].device):
            named |= {
                constant.name: _constant(constant, size, tensors[0])
                for constant in description.constants
            }
            for parameter in parameters[len(unnamed) - 1 :]:
                if is_info(parameter) or is_required(parameter):
                    named.setdefault(parameter.name, [grid.cameras[1], grid.result[1]])  # type: ignore[arg-type]
            return self.module(*unnamed, **named)

    def results(self, result: object, planes: Tensor) -> tuple[Tensor, ...]:
        description = self.description
        outputs = []
        for port in description.outputs:
            views = output_views(port, description)
            output = from_port(item_of(result, port.key), port, views, description.scale)
            outputs.append(self._with_cameras(output, planes) if "n" in port.pattern else output)
        return (*outputs, *(item_of(result, watch.key) for watch in description.watches))

    def _with_cameras(self, new: Tensor, planes: Tensor) -> Tensor:
        grid = self.description.grid
        views = torch.cat([new, planes[: grid.camera_count, : new.shape[1]]])
        return views[grid.order_of_new_then_captured]

    def forward(self, planes: Tensor, *positions: Tensor) -> tuple[Tensor, ...]:
        return self.results(self.call(planes, *positions), planes)


def _constant(constant: Constant, size: Sequence[int], like: Tensor) -> Any:
    if constant.form == "plane":
        return like.new_full((1, 1, *size), float(constant.value))
    return like.new_tensor(constant.value) if constant.form == "tensor" else constant.value
