from dataclasses import replace

import numpy as np
import pytest
import torch

from lfrt import catalogue
from lfrt.core.colour import luma
from lfrt.core.errors import Error
from lfrt.core.scenes.generator import generate
from lfrt.nets.autocast import in_bfloat16
from lfrt.nets.guided import network as guided
from lfrt.training.loop import Trainer
from lfrt.training.patches import Patches
from lfrt.training.recipes import RECIPES
from lfrt.training.starting import initialised
from tests.support.networks import TINY

SCENES = {str(seed): luma(generate(seed, 32, 32)) for seed in range(2)}
NARROW = guided.Config(4, 3, 4, 1, 4, 1, 1, 4, 1, 1)


def trainer(recipe, seed=0, device="cpu", **changes):
    network = catalogue.make(NARROW) if recipe == "guided" else initialised(TINY, 0)
    settings = replace(RECIPES[recipe], **{"patch": 16, "batch": 2, "bfloat16": False, **changes})
    return Trainer(network, settings, Patches(SCENES, settings.patch, seed), device)


@pytest.mark.parametrize("recipe", ["paper", "quick", "guided"])
def test_a_resumed_run_is_the_same_run(tmp_path, recipe):
    straight, resumed = trainer(recipe), trainer(recipe)
    for _ in range(3):
        straight.advance()
    straight.save(tmp_path / "state.pt")
    resumed.resume(tmp_path / "state.pt")
    assert [straight.advance() for _ in range(3)] == [resumed.advance() for _ in range(3)]
    torch.testing.assert_close(
        *(t.network.state_dict() for t in (straight, resumed)), rtol=0, atol=0
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("recipe", ["paper", "quick", "guided"])
def test_the_loss_falls(recipe, device):
    run = trainer(recipe, device=device, steps=40, patch=32, views=6)
    run.patches.batch = lambda step, size: np.stack(list(SCENES.values()))
    losses = [run.advance() for _ in range(40)]
    assert np.mean(losses[-10:]) < 0.98 * np.mean(losses[:10])


def test_the_papers_schedule():
    factors = [RECIPES["paper"].rate_factor(epoch * 100, 4000, 100) for epoch in (0, 9, 10, 39)]
    assert factors == pytest.approx([1, 1, 0.65, 0.65**3])
    assert RECIPES["paper"].total_steps(100) == 4000


def test_another_runs_state_is_refused(tmp_path):
    trainer("paper").save(tmp_path / "state.pt")
    with pytest.raises(Error, match="differs in its recipe and seed"):
        trainer("paper", seed=1, batch=3).resume(tmp_path / "state.pt")


@pytest.mark.parametrize("native", [False, True])
def test_a_cpu_trains_in_bf16_only_with_its_instructions(monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    with in_bfloat16(torch.device("cpu"), wanted=True):
        product = torch.ones(2, 2) @ torch.ones(2, 2)
    assert product.dtype == (torch.bfloat16 if native else torch.float32)
