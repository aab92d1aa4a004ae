"""A module as the stages see it: planes in and planes out, whatever its own layout and colour."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import einops
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lfrt.core.colour import RGB_TO_YCBCR, YCBCR_OFFSET
from lfrt.core.errors import Error
from lfrt.export.frontend.research_code import OnDevice, is_required
from lfrt.model import LAYOUTS, Description, Port

AXES = "bcuvhw"
IMAGE = "b c h w"  # the usual layout of one picture


def check_layout(layout: str) -> None:
    names = re.findall(r"[^\s()]+", LAYOUTS.get(layout, layout))
    named = [name for name in names if name != "1"]
    if len(set(named)) < len(named) or not {"h", "w"} <= set(named) <= set(AXES):
        raise Error(
            f"{layout!r} is not a layout. Name one of {', '.join(LAYOUTS)}, or give a pattern over "
            'b, c, u, v, h and w, such as "b c u v h w".'
        )


def _sides(port: Port, side: int) -> tuple[str, dict[str, int]]:
    """The stages' own pattern, with the axes that this port's has, and their lengths."""
    lengths = {"b": 1, "u": side, "v": side, "c": port.channels}
    named = {axis: n for axis, n in lengths.items() if axis in port.pattern}
    batch = " ".join(axis for axis in "buv" if axis in named)
    return f"({batch}) {'c' if 'c' in named else '1'} h w", named


def _mixed(x: Tensor, matrix: Any, offset: Any) -> Tensor:
    weight, bias = (torch.tensor(a.tolist(), device=x.device) for a in (matrix, offset))
    return functional.conv2d(x, weight[..., None, None], bias)


def to_port(planes: Tensor, port: Port, side: int, scale: int) -> Tensor:
    """(side², planes·scale², H, W) in the port's own layout, colour and range."""
    x = functional.pixel_shuffle(planes, scale) if scale > 1 else planes
    if port.colour == "rgb":
        inverse = np.linalg.inv(RGB_TO_YCBCR) * port.range
        x = _mixed(x, inverse, -inverse @ YCBCR_OFFSET)
    else:
        x = x[:, :1] if x.shape[1] > port.channels else x
        x = x * port.range if port.range != 1 and port.colour != "map" else x
    own, lengths = _sides(port, side)
    return (
        x
        if port.layout == "batch"
        else einops.rearrange(x, f"{own} -> {port.pattern}", **lengths).contiguous()
    )


def from_port(tensor: Tensor, port: Port, side: int, scale: int) -> Tensor:
    """The inverse of `to_port`."""
    own, lengths = _sides(port, side)
    x = (
        tensor
        if port.layout == "batch"
        else einops.rearrange(tensor, f"{port.pattern} -> {own}", **lengths)
    )
    x = x.float()
    if port.colour == "rgb":
        x = _mixed(x, RGB_TO_YCBCR / port.range, YCBCR_OFFSET)
    elif port.range != 1 and port.colour != "map":
        x = x / port.range
    return functional.pixel_unshuffle(x, scale) if scale > 1 else x


def item_of(result: Any, key: Any) -> Any:
    return (
        result
        if key is None
        else result[key]
        if isinstance(result, Mapping | Sequence)
        else getattr(result, str(key))
    )


class Adapter(nn.Module):
    """Takes the views' planes, and any positions.

    Returns each output's planes, then the watches.
    """

    def __init__(self, module: nn.Module, description: Description) -> None:
        super().__init__()
        self.module, self.description = module, description

    def arguments(self, views: Tensor) -> list[Tensor]:
        (first, *images), side = self.description.inputs, self.description.views_in
        given, start = [to_port(views[: side**2] if images else views, first, side, 1)], side**2
        for port in images:  # each pixel of its cells came as one more camera
            cells = views[start : (start := start + port.scale**2)].transpose(0, 1).flatten(0, 1)
            given.append(to_port(cells[None], port, 1, port.scale))
        return given

    def call(self, views: Tensor, *positions: Tensor) -> Any:
        return self.call_with([*self.arguments(views), *positions])

    def call_with(self, given: Sequence[Tensor]) -> Any:
        """A parameter for BasicLFSR's `info`, or any other that is left over, gets [IN, OUT]."""
        parameters = list(inspect.signature(self.module.forward).parameters.values())[len(given) :]
        info = [self.description.views_in, self.description.views_out]
        extra = {p.name: info for p in parameters if is_required(p) or "info" in p.name.lower()}
        with OnDevice(given[0].device):
            return self.module(*given, **extra)

    def results(self, result: Any) -> tuple[Tensor, ...]:
        description = self.description
        outputs = (
            from_port(item_of(result, port.key), port, description.views_out, description.scale)
            for port in description.outputs
        )
        return (*outputs, *(item_of(result, watch.key) for watch in description.watches))

    def forward(self, views: Tensor, *positions: Tensor) -> tuple[Tensor, ...]:
        return self.results(self.call(views, *positions))


class Function(nn.Module):
    """A function of tensors as a module, for the tracers. It always returns a tuple."""

    def __init__(self, function: Any, module: nn.Module | None = None) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        result = self.function(*tensors)
        return (result,) if isinstance(result, Tensor) else tuple(result)
