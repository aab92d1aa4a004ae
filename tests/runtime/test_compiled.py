"""The stages as a GPU compiles them."""

import logging
from functools import partial

import pytest
import torch
from torch.nn import functional

import lfrt
from lfrt.core.metrics import psnr
from lfrt.core.scenes.generator import generate
from lfrt.kernels import driver
from lfrt.runtime.backends.pytorch import fusion, gpu_forms, operators, tuning
from lfrt.runtime.bundle.folder import open_bundle, shipped_names
from tests.support import simulated_libraries
from tests.support.rig import Rig, simulate
from tests.support.stereo import row_of_views

SHIPPED = [
    (name, precision)
    for name in shipped_names()
    for precision in open_bundle(name).manifest.precisions
]


@pytest.mark.parametrize("corners", [0, 1])
def test_sampling(corners):
    torch.manual_seed(0)
    x, grid = torch.rand(2, 3, 7, 9), 3 * torch.rand(2, 5, 11, 2) - 1.5
    expected = operators.grid_sample(x, grid, "linear", "border", corners)
    torch.testing.assert_close(gpu_forms.sample_bilinear(x, grid, corners), expected)
    grid[0, 0, 0] = torch.nan
    assert gpu_forms.sample_bilinear(x, grid, corners).isnan().sum() == 3


@pytest.mark.parametrize(
    ("weight", "groups"),
    [
        (torch.full((3, 1, 5, 7), 0.1), 3),
        (torch.arange(9.0).view(1, 1, 3, 3).expand(3, -1, -1, -1), 3),
        (torch.arange(100.0).view(4, 1, 5, 5).sin(), 1),
    ],
)
def test_filters_as_sums(weight, groups):
    x, bias = torch.arange(2.0 * groups * 80).view(2, groups, 8, 10).cos(), weight[:, 0, 0, 0]
    expected = functional.conv2d(functional.pad(x, (2, 0, 1, 3)), weight, bias, groups=groups)
    filters = weight[: len(weight) // groups, 0].numpy()
    result = gpu_forms.filter_planes(x, weight, bias, filters=filters, pads=[1, 2, 3, 0])
    torch.testing.assert_close(result, expected)


def frame_for(name):
    views = generate((1, 9), 64, 136)
    return views if open_bundle(name).manifest.description.views_in == 7 else views[::6, ::6]


def assert_every_stage_is_accepted(rig, name, precision, caplog, least_db=45):
    frame, select = frame_for(name), [(3, 2)]
    if name == "pair":
        frame, select = row_of_views()[None, 1:6:4], [(0, 2)]
    with lfrt.load(name, device="cpu", precision="fp32") as on_cpu:
        expected = on_cpu(frame, select=select)
    caplog.set_level(logging.INFO, "lfrt")
    with rig.load(name, backend="torch", precision=precision, compile=True) as engine:
        assert psnr(engine(frame, select=select), expected, 255) > least_db
    assert "runs without" not in caplog.text
    assert "runs compiled" in caplog.text


@pytest.fixture
def on_torch(monkeypatch):
    yield simulate(monkeypatch, None, torch_too=True)
    driver.open_gpu.cache_clear()


def with_inductors_rounding(program):
    """Between fused operators, Inductor keeps FP32 where the interpreter rounds."""
    for index, call in enumerate(program._calls):
        if call.node.op_type in ("Add", "Sub", "Mul", "LeakyRelu"):
            widened = partial(call_widened, call.function)
            program._calls[index] = call._replace(function=widened)
        elif call.node.op_type in ("Conv", "Conv3x3", "Concat"):
            narrowed = partial(call_narrowed, call.function, program.shapes, call.arguments)
            program._calls[index] = call._replace(function=narrowed)
    return program


def call_widened(function, *arguments):
    return function(*(each.float() for each in arguments))


def call_narrowed(function, shapes, names, *arguments, **options):
    typed = [a.to(shapes[n].dtype) if n else a for a, n in zip(arguments, names, strict=True)]
    return function(*typed, **options)


def test_lives_stages_pass_their_trial_in_fp16(on_torch, monkeypatch, caplog):
    """On noise, the other rounding alone would have its heaviest stage refused."""
    monkeypatch.setattr(tuning, "compiled", with_inductors_rounding)
    monkeypatch.setattr(tuning._KernelTuner, "_fastest", lambda *_: 0)
    monkeypatch.setattr(fusion.fused, "run", simulated_libraries.compute_triton)
    assert_every_stage_is_accepted(on_torch, "live", "fp16", caplog)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "precision"), SHIPPED)
def test_every_shipped_stage_is_accepted(on_torch, name, precision, caplog):
    assert_every_stage_is_accepted(on_torch, name, precision, caplog)


@pytest.mark.gpu
def test_a_compiled_model_on_a_gpu(rehearsal, caplog):
    assert_every_stage_is_accepted(rehearsal or Rig(), "vslfafe-small", "fp16", caplog)
