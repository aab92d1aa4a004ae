"""Each speed-up is made to fail on the simulated device. The frame must still come, from there."""

import numpy as np
import pytest
from torch import nn

import lfrt
from lfrt.core.metrics import psnr
from lfrt.core.scenes.generator import generate
from lfrt.kernels import driver, views_gpu
from lfrt.kernels.primitives import axes_of
from lfrt.runtime.backends.pytorch import fused, tuning
from tests.support import networks, simulated_libraries
from tests.support.rig import simulate

SCENE = generate((1, 9), 24, 32)[::6, ::6]
PAIR = [(3, 1), (3, 5)]


def fail(*_):
    raise RuntimeError("a planted fault")


@pytest.fixture
def on_torch(monkeypatch):
    yield simulate(monkeypatch, None, torch_too=True)
    driver.open_gpu.cache_clear()


def assert_runs(engine, model, frame, caplog, speed_up, cause):
    with lfrt.load(model, backend="onnxruntime", device="cpu", precision="fp32") as on_cpu:
        expected = on_cpu(frame, select=PAIR)
    for _ in range(2):
        assert psnr(engine(frame, select=PAIR), expected, 255) > 45
    assert engine.device == "cuda:0"
    (warning,) = [line for line in caplog.messages if "runs without" in line]
    assert speed_up in warning
    assert cause in warning


@pytest.mark.parametrize("backend", ["simulated", "on_torch"])
def test_a_views_kernel_that_does_not_compile(request, backend, monkeypatch, caplog):
    rig = request.getfixturevalue(backend)
    compile_kernel = driver.compile_kernel
    monkeypatch.setattr(
        driver, "compile_kernel", lambda *key: (fail if "views.cu" in key else compile_kernel)(*key)
    )
    with rig.load("live") as engine:
        assert_runs(engine, "live", SCENE, caplog, "its own kernel", "a planted fault")


def test_a_views_kernel_that_fails_in_a_running_engine(simulated, monkeypatch, caplog):
    with simulated.load("live") as engine:
        engine(SCENE)
        monkeypatch.setattr(views_gpu.GpuRenderer, "draw", fail)
        assert_runs(engine, "live", SCENE, caplog, "its own kernel", "a planted fault")


def test_a_views_kernel_that_draws_another_picture(simulated, monkeypatch, caplog):
    monkeypatch.setattr("lfrt.kernels.views_gpu.axes_of", lambda *_: axes_of(4, 4))
    with simulated.load("live") as engine:
        assert_runs(engine, "live", SCENE, caplog, "its own kernel", "does not reproduce")


def test_a_views_kernel_that_numba_cannot_compile(monkeypatch, caplog):
    monkeypatch.setattr("lfrt.kernels.views_cpu._interleave", fail)
    with lfrt.load(device="cpu", backend="onnxruntime") as engine:
        assert np.array_equal(engine(SCENE)[0, 0], SCENE[0, 0])
    assert caplog.text.count("a planted fault") == 1


@pytest.mark.parametrize("call", ["cuStreamBeginCapture", "cuGraphInstantiate", "cuGraphLaunch"])
def test_a_graph_that_tensorrt_cannot_capture_or_replay(simulated, tiny, caplog, call):
    simulated.simulation.refuses = lambda name, arguments: name == call
    with simulated.load(tiny.path) as engine:
        assert_runs(engine, tiny.path, SCENE, caplog, "CUDA graphs", call)


@pytest.mark.parametrize("captured", [fail, lambda *_: fail], ids=["capture", "replay"])
def test_a_graph_that_torch_cannot_capture_or_replay(on_torch, tiny, monkeypatch, caplog, captured):
    monkeypatch.setattr(simulated_libraries.SimulatedTorch, "captured", captured)
    with on_torch.load(tiny.path) as engine:
        assert_runs(engine, tiny.path, SCENE, caplog, "CUDA graphs", "a planted fault")


@pytest.fixture(scope="module")
def convolving(tmp_path_factory):
    network = networks.Lambda(
        lambda x, a, b, c: c(b(a(x).relu()).relu()) / 8 + x.mean(1, keepdim=True),
        nn.Conv2d(4, 8, 1),
        nn.Conv2d(8, 8, 3, padding=1),
        nn.Conv2d(8, 49, 1),
    )
    return networks.built(network, tmp_path_factory.mktemp("conv") / "b", layout="stack").path


def idle(*_):
    """It leaves its results unwritten."""


@pytest.mark.parametrize(
    ("compiled", "run_triton", "speed_up", "cause"),
    [
        (fail, None, "torch.compile", "a planted fault"),
        (lambda program: idle, None, "torch.compile", "another result"),
        (None, fail, "Triton kernels", "a planted fault"),
        (None, lambda launch: launch.arguments[6].zero_(), "Triton kernels", "another result"),
    ],
)
def test_a_compiled_stage_or_a_triton_kernel_that_fails(
    on_torch, convolving, monkeypatch, caplog, compiled, run_triton, speed_up, cause
):
    monkeypatch.setattr(tuning, "compiled", compiled or (lambda program: program))
    monkeypatch.setattr(fused, "run", run_triton or simulated_libraries.compute_triton)
    with on_torch.load(convolving, precision="fp16", compile=True) as engine:
        assert_runs(engine, convolving, networks.pixels(64, 64), caplog, speed_up, cause)
    assert caplog.text.count("Compiling network") == 1
