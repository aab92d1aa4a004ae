import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from lfrt import catalogue
from lfrt.core import resizing
from lfrt.core.colour import luma
from lfrt.core.metrics import psnr
from lfrt.core.scenes.generator import generate_fine
from lfrt.nets.lfttsr.blending import across_views
from lfrt.nets.lfttsr.network import Config
from lfrt.nets.lfttsr.resizing import Bicubic
from lfrt.nets.lfttsr.texture_search import search_everywhere, search_nearby, transfer
from lfrt.training import objectives, starting
from lfrt.training.loop import Trainer
from lfrt.training.patches import Patches
from lfrt.training.recipes import Recipe
from tests.support.networks import lively


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def full():
    return catalogue.make(catalogue.NETWORKS["lfttsr"])


def test_the_full_size_has_the_published_counts_keys_and_shapes(full):
    parts = full.ahqrg, full.ttsr.MainNet, full.ttsr.LTE, full.lfrefine
    counts = [sum(p.numel() for p in part.parameters() if p.requires_grad) for part in parts]
    assert counts == [712_112, 6_174_275, 555_328, 712_689]
    shapes = {key: tuple(value.shape) for key, value in full.ttsr.state_dict().items()}
    assert len(shapes) == 316
    assert (
        shapes.items()
        >= {
            "LTE.sub_mean.weight": (3, 3, 1, 1),
            "LTE.slice1.0.weight": (64, 3, 3, 3),
            "LTE.slice2.5.weight": (128, 64, 3, 3),
            "LTE.slice3.10.weight": (256, 128, 3, 3),
            "MainNet.SFE.RBs.15.conv2.bias": (64,),
            "MainNet.conv11_head.weight": (64, 320, 3, 3),
            "MainNet.conv22_head.weight": (64, 192, 3, 3),
            "MainNet.RB22.7.conv1.weight": (64, 64, 3, 3),
            "MainNet.ex12.conv12.weight": (64, 64, 1, 1),
            "MainNet.ex123.conv31_2.weight": (64, 64, 3, 3),
            "MainNet.ex123.conv_merge3.weight": (64, 192, 3, 3),
            "MainNet.merge_tail.conv_tail2.weight": (3, 32, 1, 1),
        }.items()
    )


def test_a_published_ttsr_checkpoint_loads_between_stages_that_pass_on(full, tmp_path):
    published = {k: v + 1 for k, v in full.ttsr.state_dict().items()}
    torch.save({**published, "LTE_copy.slice1.0.bias": torch.ones(64)}, tmp_path / "TTSR.pt")
    loaded = catalogue.from_checkpoint(tmp_path / "TTSR.pt")
    assert all(torch.equal(v, published[k]) for k, v in loaded.ttsr.state_dict().items())
    drafts = noise(49, 3, 4, 4)
    assert torch.equal(loaded.refined(drafts), drafts)


@pytest.mark.parametrize("name", ["lfttsr-slim", "lfttsr-small"])
def test_a_checkpoint_tells_its_sizes(name, tmp_path):
    save_file(catalogue.make(catalogue.NETWORKS[name]).state_dict(), tmp_path / "w")
    assert catalogue.from_checkpoint(tmp_path / "w").config == catalogue.NETWORKS[name]


def matlab_matrix(length, scale):
    """From the definition, one output pixel at a time."""
    matrix, stretch = np.zeros((round(length * scale), length)), min(scale, 1)
    for row, weights in enumerate(matrix):
        for tap in range(-20, length + 20):
            t = abs(((row + 0.5) / scale - 0.5 - tap) * stretch)
            place = min(tap % (2 * length), -(tap + 1) % (2 * length))
            near, far = 1.5 * t**3 - 2.5 * t**2 + 1, -0.5 * t**3 + 2.5 * t**2 - 4 * t + 2
            weights[place] += near if t <= 1 else far * (t <= 2)
    return matrix / matrix.sum(1, keepdims=True)


@pytest.mark.parametrize("size", [(4, 4), (12, 24)])
def test_both_resizers_are_matlabs(size):
    x, bicubic = noise(1, 1, *size), Bicubic(1)
    for scale, in_torch, in_numpy in (
        (4, bicubic.enlarge, resizing.enlarge),
        (0.25, bicubic.shrink, resizing.shrink),
    ):
        expected = matlab_matrix(size[0], scale) @ x.numpy() @ matlab_matrix(size[1], scale).T
        np.testing.assert_allclose(in_torch(x), expected, atol=1e-5)
        np.testing.assert_allclose(in_numpy(x.numpy(), 4), expected, atol=1e-5)


def test_shrinking_by_an_odd_factor():
    x = noise(1, 1, 9, 15).numpy()
    expected = matlab_matrix(9, 1 / 3) @ x @ matlab_matrix(15, 1 / 3).T
    np.testing.assert_allclose(resizing.shrink(x, 3), expected, atol=1e-5)


def test_a_window_over_the_whole_frame_is_the_global_search():
    query, key = noise(2, 5, 4, 6), noise(1, 5, 4, 6, seed=1)
    (near, near_match), (far, far_match) = (
        search_nearby(query, key, 5),
        search_everywhere(query, key),
    )
    assert torch.equal(near_match, far_match)
    torch.testing.assert_close(near, far)


def test_the_transfer_brings_a_shifted_reference_into_place():
    key, value = noise(1, 6, 12, 12), noise(1, 2, 48, 48, seed=1)
    confidence, match = search_nearby(key.roll((2, -1), (2, 3)), key, 2)
    moved, inner = transfer(value, match, key.shape[2:], 4), np.s_[..., 16:-16, 16:-16]
    torch.testing.assert_close(moved[inner], value.roll((8, -4), (2, 3))[inner])
    assert confidence[..., 4:-4, 4:-4].min() > 0.999


def test_both_forms_of_the_angular_layer_mix_each_pixels_grid():
    conv, x = torch.nn.Conv2d(3, 3, 3, padding=1), noise(98, 3, 2, 5)
    expected = conv(x[49:, :, 1, 4].T.reshape(1, 3, 7, 7)).reshape(3, 49).T
    for training in (False, True):
        torch.testing.assert_close(across_views(conv.train(training), x)[49:, :, 1, 4], expected)


@pytest.mark.parametrize(
    "config",
    [catalogue.NETWORKS["lfttsr-small"], Config((4, 4, 4), (2, 2), (1, 1, 1, 1), radius=2)],
)
def test_no_network_looks_past_its_stated_reach(config):
    network, planes = lively(catalogue.make(config)), config.planes
    views, reference, drafts = (
        (0.5 + 0.1 * noise(n, planes, side, 60 * side)).requires_grad_()
        for n, side in ((49, 1), (1, 4), (49, 4))
    )

    def reach(result, source):
        [gradient] = torch.autograd.grad(result[..., :4].sum(), source)
        return (
            functional.adaptive_max_pool2d(gradient.abs().sum((0, 1))[None], (1, 60))
            .nonzero()
            .max()
        )

    parts = network.description.parts
    (first, own, last), shared = (part.reach for part in parts), parts[1].shared_reach
    assert reach(network.reference(views), views) == first
    assert 0 < reach(network.draft(views[:1], reference), views) <= own
    assert 0 < reach(network.draft(views[:1], reference), reference) <= shared + own
    assert reach(network.refined(drafts), drafts) == last


def test_the_epi_loss_sees_views_that_disagree_and_not_a_common_offset():
    offset, flicker = torch.ones(1, 7, 7, 4, 4), torch.zeros(1, 7, 7, 4, 4)
    flicker[:, ::2] = 1
    assert objectives.epi_penalty(offset, "l1") == 0
    assert objectives.epi_penalty(flicker, "l1") == 1


@pytest.mark.parametrize(("name", "planes"), [("lfttsr-small", ()), ("lfttsr-slim", (3,))])
def test_the_stages_train_in_order_and_resume_exactly(name, planes, tmp_path):
    scenes = {"a": np.random.default_rng(0).random((7, 7, 18, 21, *planes)).astype(np.float16)}
    recipe = Recipe(1, 12, "charbonnier", schedule="linear", steps=7, muon_rate=0.01)

    def trainer():
        network = starting.starting_point(name, None, None, 0)[0]
        return Trainer(network, recipe, Patches(scenes, 12, 0), "cpu")

    def weights(run):
        return {key: value.clone() for key, value in run.network.state_dict().items()}

    straight, trained = trainer(), []
    while straight.step < 7:
        before = weights(straight)
        straight.advance()
        trained += {k.split(".")[0] for k, v in weights(straight).items() if not v.equal(before[k])}
        if straight.step == 4:
            straight.save(tmp_path / "state.pt")
    assert trained == ["ahqrg"] * 2 + ["ttsr"] + ["lfrefine"] * 4
    resumed = trainer()
    resumed.resume(tmp_path / "state.pt")
    while resumed.step < 7:
        resumed.advance()
    assert all(value.equal(weights(straight)[key]) for key, value in weights(resumed).items())


@torch.no_grad()
def test_each_stage_of_the_shipped_model_does_real_work():
    network = catalogue.from_checkpoint(catalogue.shipped_weights("lfttsr-small"))
    truth = torch.tensor(luma(generate_fine((1, 2), 96, 7))).view(49, 1, 96, 96)
    small = network.bicubic.shrink(truth)
    reference = network.reference(small)
    drafts = network.draft(small, reference)
    blanked = network.draft(small, torch.full_like(reference, 0.5))
    results = network.bicubic.enlarge(small), blanked, drafts, network.refined(drafts)
    bicubic, blank, alone, whole = (psnr(result.numpy(), truth.numpy()) for result in results)
    assert whole > alone + 0.3 > blank + 0.5
    assert whole > bicubic + 1.5
