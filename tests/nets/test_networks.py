from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from lfrt import catalogue
from lfrt.core.layouts import from_views, to_views
from lfrt.core.scenes import generator as scenes
from lfrt.nets.vslfafe.network import VSLFAFE, Config, ViewSelective
from lfrt.nets.vslfafe.stacked import StackedForward
from lfrt.training.patches import Patches
from tests.support.networks import TINY, error, luma, tiny_vslfafe

VARIANTS = [
    {},
    {"views_in": 3, "over_blend": True},
    {"views_in": 4},
    {"angular_layers": 0},
    {"spatial_layers": 0},
    {"attention": False},
    {"angular": "single"},
]


def test_the_papers_size():
    assert sum(p.numel() for p in VSLFAFE().parameters()) == 2_911_285


@pytest.mark.parametrize("views", [2, 3])
def test_each_branch_is_anchored_at_its_own_view(views):
    block = ViewSelective(Config(views_in=views, channels=1))
    for conv in block.children():
        conv.weight.data, conv.bias.data = torch.tensor([[[[1.0, 0], [0, 0]]]]), torch.zeros(1)
    macpi = torch.rand(1, 1, 4 * views, 5 * views)
    planes, anchors = (torch.pixel_unshuffle(x, views)[0] for x in (block(macpi), macpi))
    assert torch.equal(planes.sort(0).values, anchors.sort(0).values)


@pytest.mark.parametrize("changes", VARIANTS, ids=str)
def test_the_training_forward_is_the_literal_one(changes):
    network = tiny_vslfafe(**changes)
    views = luma(6, 9, network.config.views_in)
    with torch.no_grad():
        literal = network(torch.tensor(from_views(views, "mosaic"))[None, None])[0, 0].numpy()
        stacked = StackedForward(network)(torch.tensor(from_views(views, "stack"))[None])[0].numpy()
    assert error(to_views(stacked, "stack", (7, 7)), to_views(literal, "mosaic", (7, 7))) < 1e-5


@pytest.mark.parametrize(
    "config",
    [
        *(replace(TINY, **changes) for changes in VARIANTS),
        replace(catalogue.NETWORKS["guided"], pixel_channels=8, blend_layers=1),
    ],
)
def test_a_checkpoint_reveals_its_network(tmp_path, config):
    save_file(catalogue.make(config).state_dict(), tmp_path / "w")
    found = catalogue.from_checkpoint(tmp_path / "w").config
    assert found == config or not config.attention  # which leaves no trace of k3


def test_generated_scenes_repeat_and_have_true_parallax():
    assert np.array_equal(scenes.generate(3, 40, 56), scenes.generate(3, 40, 56))
    assert not np.array_equal(scenes.generate(3, 40, 56), scenes.generate(4, 40, 56))
    noise = np.random.default_rng(0).random((40, 40, 3), np.float32)
    layer = scenes.SceneLayer(noise, noise[..., 0], np.eye(3), np.array([0, 0, 2.0]), None, 0)
    centre, moved = (scenes.render([layer], *offset, 40, 40) for offset in ((0, 0), (1, -3)))
    np.testing.assert_allclose(moved[2:, :-6], centre[:-2, 6:], atol=1e-5)


def test_augmentation_keeps_parallax_true():
    u, v, y, x = np.indices((7, 7, 20, 20))
    scene = np.sin(y - u) + np.cos(0.7 * (x - v))  # a disparity of one pixel
    for patch in Patches({"": scene}, 12, 0).batch(0, 32):
        np.testing.assert_allclose(patch[1, 2, 1:, 2:], patch[0, 0, :-1, :-2], atol=1e-6)
