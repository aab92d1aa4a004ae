"""A textured wall with a disc and a post before it, from a row or a grid of cameras."""

from functools import cache

import numpy as np

from lfrt.core.colour import from_unit
from lfrt.core.scenes.generator import SceneLayer, render
from lfrt.core.scenes.textures import noise

FAR, NEAR = 1, 4  # pixels by which a point moves left from one view to the next


def _layers(height, width):
    rng = np.random.default_rng(3)
    rows, columns = np.indices((width, width))
    in_front = np.hypot(rows - 0.6 * height, columns - 0.35 * width) < 0.3 * height
    in_front |= abs(columns - 0.75 * width) < 0.04 * width
    for opacity, disparity, tint in (
        (rows >= 0, FAR, (0.3, 0.4, 0.5)),
        (in_front, NEAR, (0.8, 0.6, 0.4)),
    ):
        colour = np.add(tint, 0.07 * noise(rng, width, 0.8)[..., None]).clip(0, 1).astype("f4")
        yield SceneLayer(
            colour, opacity.astype("f4"), np.eye(3), np.array([0, 0, -disparity]), None, 0
        )


@cache
def row_of_views(height=96, width=160):
    layers = list(_layers(height, width))
    return from_unit(
        np.stack([render(layers, 0, v - 3, height, width) for v in range(7)]), np.dtype("u1")
    )


def grid_of_views(side=64):
    layers = list(_layers(side, side))
    views = [
        [render(layers, (u - 3) / 3, (v - 3) / 3, side, side) for v in range(7)] for u in range(7)
    ]
    return from_unit(np.array(views), np.dtype("u1"))
