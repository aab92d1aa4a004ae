import numpy as np
import pytest

from lfrt.core import metrics
from lfrt.core.colour import luma
from lfrt.core.grid import CORNERS_OF_7X7
from lfrt.core.paper_tiling import run_paper_tiles


def test_luma_is_matlabs():
    colours = np.uint8([[0, 0, 0], [255, 255, 255], [255, 0, 0]])
    assert luma(colours) * 255 == pytest.approx([16, 235, 81.481], abs=1e-3)


def test_captured_views_and_the_border_are_not_scored():
    truth = np.full((7, 7, 50, 60), 0.5)
    result = truth + 0.01
    result[::6, ::6] = result[:, :, :22] = result[..., -22:] = 0
    assert metrics.mean_psnr(result, truth, CORNERS_OF_7X7) == pytest.approx(40)


def test_ssim_against_its_definition():
    x, y = np.random.default_rng(0).random((2, 11, 11))
    weights = np.exp(-(np.arange(-5, 6) ** 2) / 4.5)
    weights = np.outer(weights, weights).ravel()
    (vx, cxy), (_, vy) = np.cov(x.ravel(), y.ravel(), aweights=weights, bias=True)
    mx, my = (np.average(a.ravel(), weights=weights) for a in (x, y))
    expected = (2 * mx * my + 1e-4) * (2 * cxy + 9e-4) / (mx**2 + my**2 + 1e-4) / (vx + vy + 9e-4)
    assert metrics.ssim(x, y, [1]) == pytest.approx([expected])


def test_the_papers_tiles():
    views, seen = np.random.default_rng(0).random((2, 2, 70, 130)) + 1, []

    def network(tile):
        seen.append(tile)
        return tile.repeat(2, 2).repeat(2, 3)

    assert np.array_equal(run_paper_tiles(network, views, 2), views.repeat(2, 2).repeat(2, 3))
    assert [tile.shape[2:] for tile in seen] == [(128, 128)] * 6
    assert np.array_equal(seen[0][:, :, 31, 32:], views[:, :, 0, :96])  # mirrored, edge repeated
    assert seen[-1][:, :, 69, :66].all()
    assert not seen[-1][:, :, 70:].any()
