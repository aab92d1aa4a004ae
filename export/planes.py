"""Between light fields, as a `Reference` holds them, and the planes that a graph takes and
makes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.aliases import Arrays
from lfrt.core.colour import rgb_of
from lfrt.core.stereo import match
from lfrt.graphs.evaluation import blank
from lfrt.kernels import twins
from lfrt.kernels.pixels import Frame, colour_for
from lfrt.model import MATCHES, POSITIONS, VIEWS, Description


def matches_of(views: NDArray[Any], description: Description) -> Arrays:
    """What the runtime would find for these cameras, if the model takes that."""
    if not description.is_matched:
        return {}
    pair = rgb_of(views[0]) if views.ndim == 5 else views[0]
    return dict(zip(MATCHES, match(pair[0], pair[1]).planes(), strict=True))


def graph_inputs(inputs: Arrays, description: Description, wanted: int | None = None) -> Arrays:
    """What the runtime would feed the whole graph. `wanted` thins out the views."""
    views = inputs[VIEWS]
    if inputs.keys().isdisjoint(MATCHES):
        inputs = inputs | matches_of(views, description)
    cameras = list(views.reshape(-1, *views.shape[2:]))
    for port in description.further_inputs:
        step = port.scale
        cameras += [inputs[port.name][y::step, x::step] for y, x in np.ndindex(step, step)]
    size = map(description.padded, views.shape[2:4])
    planes = np.empty((len(cameras), description.planes, *size), np.float32)
    for camera, target in zip(cameras, planes, strict=True):
        colour = colour_for("luma" if camera.ndim == 2 else "ycbcr", camera.dtype)
        twins.gather(Frame([np.atleast_3d(camera)], colour), target[None], np.zeros(1, int))
    return {VIEWS: planes} | positions_input(description, wanted)


def blank_inputs(description: Description, size: Sequence[int], wanted: int | None) -> Arrays:
    """A graph's inputs for views of this size, with no values in them."""
    shape = (description.cameras, description.planes, *map(description.padded, size))
    return {VIEWS: blank(shape)} | positions_input(description, wanted)


def positions_input(description: Description, wanted: int | None) -> Arrays:
    if not description.takes_positions:
        return {}
    grid = np.array(list(np.ndindex(description.grid.result)), np.float32)
    return {POSITIONS: grid[np.linspace(1, len(grid) - 2, wanted, dtype=int)] if wanted else grid}


def graph_outputs(values: Arrays, description: Description, size: Sequence[int]) -> Arrays:
    """A graph's results for views of this size, as `Engine.raw` returns them."""
    shape = description.grid.result
    scale = description.scale
    outputs = {}
    for port in description.outputs:
        rows, columns = values[port.name].shape[2:]
        split = values[port.name].reshape(*shape, port.channels, scale, scale, rows, columns)
        views = split.transpose(0, 1, 5, 3, 6, 4, 2).reshape(
            *shape, rows * scale, columns * scale, -1
        )
        cropped = views[:, :, : size[0] * scale, : size[1] * scale]
        outputs[port.name] = np.ascontiguousarray(cropped if port.channels > 1 else cropped[..., 0])
    return outputs | {
        watch.name: values[watch.name].reshape(1, 1, 1, 1) for watch in description.watches
    }


def result_names(description: Description) -> list[str]:
    return [port.name for port in description.outputs] + [w.name for w in description.watches]
