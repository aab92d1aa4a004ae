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


def sample_request(bundle: Bundle, like: Request) -> Request:
    """The bundle's first reference, repeated to the size of `like`. It has no results."""
    images = dict(bundle.references()[0].inputs)
    views = images.pop(VIEWS)
    _, stored, _, maps = cameras_in(views, images, bundle.manifest, PLAIN, np.asarray)
    maps = [_tiled(np.asarray(plane), *like.size) for plane in maps]
    cameras: list[Array] = [
        _repeated(np.atleast_3d(np.asarray(camera)), *like.size) for camera in stored
    ]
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


def _repeated(planes: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    return _tiled(np.rint(planes.clip(0, 1) * 255).astype(np.uint8), height, width)


def _tiled(planes: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    copies = -(-height // len(planes)), -(-width // planes.shape[1]), 1
    return np.tile(planes, copies)[:height, :width]
