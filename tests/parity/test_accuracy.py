"""Every back end and precision against the literal PyTorch module."""

from functools import cache

import numpy as np
import pytest
import torch

from lfrt.catalogue import Spec, open_source
from lfrt.core.colour import luma as luma_of
from lfrt.core.grid import CORNERS_OF_7X7
from lfrt.core.metrics import mean_psnr, psnr
from lfrt.core.scenes.generator import generate
from lfrt.evaluation.scoring import Trial
from lfrt.export.checks.cases import generated_views, luma_in
from lfrt.runtime.backends.pytorch import interpreter
from lfrt.runtime.bundle.folder import open_bundle, shipped_names
from tests.runtime.fused_cases import stage_tensors
from tests.support.networks import Lambda, built, error, luma


@cache
def shipped(name, size):
    source = open_source(Spec(name))
    views = luma_in(generated_views(source.description, source.trial(*size)))
    return views, source(views)


@pytest.mark.parametrize("tile", [None, 7, 16, 33])
def test_fp32_at_any_tile_size(load, tiny, tile):
    with load(tiny.path, precision="fp32", tile=tile) as engine:
        for size in ((53, 67), (1, 1), (2, 31)):
            assert error(engine(luma(*size)), tiny.source(luma(*size))) <= 1e-5
        engine(luma(53, 67))
        assert (engine.plan.window == (53, 67)) == (tile is None)


def test_fp32_on_a_large_odd_frame_with_features_recomputed(load, tiny):
    views = luma(337, 543)
    with load(tiny.path, precision="fp32", memory_limit="120MB") as engine:
        assert error(engine(views), tiny.source(views)) <= 1e-5
        assert len(engine.plan.passes[-1].stages) > 1


@pytest.mark.parametrize("name", shipped_names())
def test_the_shipped_models_in_fp32(load, name):
    for size, tile in (((37, 29), None), ((1, 2), None), ((19, 171), 22)):
        views, reference = shipped(name, size)
        with load(name, precision="fp32", tile=tile) as engine:
            result = engine(views)
        if "fp32" in engine.manifest.floors:  # it has an arg-max
            assert psnr(result, reference) >= 80
        else:
            assert np.abs(result - reference).max() <= 1e-4 * max(np.ptp(reference), 0.1)


@pytest.mark.parametrize("name", shipped_names())
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_shipped_models_in_narrow_floats(load, name, precision):
    if precision not in open_bundle(name).manifest.precisions:
        pytest.skip(f"{name} misses the gate of {precision}, and ships without it")
    source = open_source(Spec(name))
    scene = generate((1, 1), 72, 76, source.description.grid.scene)
    trial = Trial.of(luma_of(scene), source.description, name)
    views, reference = trial.given, source(trial.given)
    with load(name, precision=precision) as engine:
        result = engine(views)
    assert psnr(result, reference) >= (63 if precision == "fp16" else 55)
    assert trial.psnr(reference) - trial.psnr(result) <= 0.02


@pytest.fixture(scope="module")
def flipper(tmp_path_factory):
    def forward(x):
        return x.unflatten(1, (2, 2)).flip(1, 2, 3, 4).flatten(1, 2)

    return built(
        Lambda(forward), tmp_path_factory.mktemp("flip") / "b", layout="stack", views_out=2
    )


def test_flips_of_every_axis_are_exact(load, flipper):
    views = np.arange(2 * 2 * 5 * 7, dtype=np.float32).reshape(2, 2, 5, 7)
    with load(flipper.path, precision="fp32") as engine:
        assert np.array_equal(engine(views), views[::-1, ::-1, ::-1, ::-1])


@pytest.mark.parametrize("name", shipped_names())
def test_the_torch_back_end_never_reads_its_device(name):
    """Meta tensors hold no values and mix with no others, so what runs on them can be captured."""
    bundle = open_bundle(name)
    for stage, model in enumerate(bundle.stages("fp16")):
        tensors = stage_tensors(bundle.manifest, stage, (16, 24), "meta")
        with torch.no_grad():
            program = interpreter.Specialised(interpreter.parse(model), tensors)
            program()
        devices = {tensor.device.type for tensor in program.arguments}
        results = program.evaluate(tensors)
        assert devices == {"meta"}
        assert all(results[name].is_meta for name in program.outputs if name in results)


def test_int8(load, small_int8):
    truth = luma_of(generate((1, 3), 80, 90))
    views = truth[::6, ::6]
    ramp = np.tile(np.linspace(0, 1, 256, dtype=np.float32)[:, None], (2, 2, 16, 1, 3))
    with load(small_int8.path, tile=40) as engine, load(small_int8.path, precision="fp32") as exact:
        assert engine.precision == "int8"
        assert (
            mean_psnr(small_int8.source(views), truth, CORNERS_OF_7X7)
            - mean_psnr(engine(views), truth, CORNERS_OF_7X7)
            <= 0.1
        )
        ours, theirs = engine(ramp), exact(ramp)
    assert 0 < abs(ours.mean() - theirs.mean()) <= 1 / 255
    assert abs(ours[3, 3].max() - theirs[3, 3].max()) <= 2 / 255
