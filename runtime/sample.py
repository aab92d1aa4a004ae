"""A frame that looks like a real one, at any size. Compiled stages are checked on it.

Noise would not do: a stage's inputs include coordinates and disparities, and on noise two correct
runners that round differently sample quite different pixels.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.arrays import Array
from lfrt.kernels.pixels import colour_for
from lfrt.model import VIEWS
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.input.cameras import cameras_in
from lfrt.runtime.input.format import PLAIN
from lfrt.runtime.request import Request


def sample_inputs(bundle: Bundle, height: int, width: int) -> dict[str, NDArray[Any]]:
    """The bundle's first reference, repeated to that size."""
    inputs = {}
    for name, image in bundle.references()[0].inputs.items():
        down = 2 if name == VIEWS else 0
        rows = np.arange(height) % image.shape[down]
        columns = np.arange(width) % image.shape[down + 1]
        inputs[name] = image.take(rows, down).take(columns, down + 1)
    return inputs


def sample_request(bundle: Bundle, like: Request, height: int, width: int) -> Request:
    """With those inputs, and no results."""
    images = sample_inputs(bundle, height, width)
    views = images.pop(VIEWS)
    _, stored, _, maps = cameras_in(views, images, bundle.manifest, PLAIN, np.asarray)
    maps = [np.asarray(plane) for plane in maps]
    cameras: list[Array] = [_as_bytes(np.atleast_3d(np.asarray(camera))) for camera in stored]
    colour = colour_for("ycbcr" if cameras[0].shape[2] == 3 else "luma", np.dtype(np.uint8))
    return replace(
        like,
        cameras=cameras,
        maps=maps,
        colour=colour,
        outputs=[],
        streams=set(),
        asynchronous=False,
        raws=[],
    )


def _as_bytes(planes: NDArray[Any]) -> NDArray[np.uint8]:
    levels: NDArray[np.uint8] = np.rint(planes.clip(0, 1) * 255).astype(np.uint8)
    return levels
