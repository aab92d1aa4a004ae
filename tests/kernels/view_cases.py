"""Random maps for the views kernel, and what its source gives for them as plain Python."""

import numpy as np
import torch

from lfrt.kernels import views
from lfrt.kernels.primitives import Scene, axes_of
from lfrt.kernels.view_jobs import DISPARITY_SCALE, ViewMaps, aims_at
from lfrt.nets.live.geometry import SamplingGrid, places_of, unit_of
from lfrt.nets.pair.rendering import render

POSITIONS = np.float32([(2.5, 3), (6, 1.25)])
PAIR_POSITIONS = np.float32([(0, column) for column in (-3, 0.7, 2.9, 5, 7.3)])
HEIGHT, WIDTH, ASPECT = 9, 40, 0.8


def geometry():
    rng = np.random.default_rng(0)
    surface, seeds, fine = (
        rng.uniform(-1, 1, (4, n, HEIGHT, WIDTH)).astype("f4") for n in (6, 2, 4)
    )
    surface[:, 0] *= 9
    seeds[:, 1, :, :18] = seeds[:, 0, :, :18]
    return ViewMaps(
        surface, seeds, fine, np.float32([2 / WIDTH, 2 * ASPECT / HEIGHT]), np.ones(1, "f4")
    )


def pixel_by_pixel(geometry, positions):
    """(views, H, W, 4): YCbCr and disparity."""
    luma = geometry.fine.reshape(4, 2, 2, HEIGHT, WIDTH).transpose(0, 3, 1, 4, 2)
    scene = Scene(
        geometry.surface.transpose(0, 2, 3, 1),
        geometry.seeds.transpose(0, 2, 3, 1),
        luma.reshape(4, 2 * HEIGHT, 2 * WIDTH, 1),
        *axes_of(HEIGHT, WIDTH),
        ASPECT,
        1 / ASPECT,
        1.0,
    )
    result = np.zeros((len(positions), HEIGHT, WIDTH, 4))
    for view, fields in enumerate(aims_at(positions).tolist()):
        aims = views.Aims(*(views.Aim(*camera) for camera in fields))
        for y, x in np.ndindex(HEIGHT, WIDTH):
            result[view, y, x] = views.view_pixel(scene, aims, y, x)[1:]
    return result * (1, 1, 1, DISPARITY_SCALE)


def pair_geometry(near=-1):
    """With steps of disparity, so that there are holes and hidden surfaces."""
    surface, _, fine, unit, _ = geometry()
    steps = np.random.default_rng(1).uniform(-9, 9, (2, HEIGHT, WIDTH // 8)).repeat(8, 2)
    surface[:2, 0] = steps + surface[:2, 0] / 30
    seeds = surface[:2, :1] + np.float32([0.1, -0.1])[:, None, None]
    return ViewMaps(surface[:2], seeds, fine[:2], unit, np.float32([near]))


def by_pairs_renderer(geometry, positions):
    surface, seeds, fine, _, near = map(torch.from_numpy, geometry)
    sampling = SamplingGrid(places_of(surface), unit_of(surface))
    wanted = torch.from_numpy(positions)[None]
    made = render(surface, seeds, fine, wanted, near.view(1, 1, 1, 1), sampling)
    return torch.cat(made, 1).permute(0, 2, 3, 1).numpy()


def assert_same(result, expected):
    assert expected.std() > 0.1
    assert np.median(np.abs(result - expected)) < 2e-6
    assert np.mean(np.abs(result - expected) > 1e-3) < 0.01  # a nearest pixel may tip either way
