"""The numba back end on whole bundles, and when `auto` takes it."""

import os
import time

import numpy as np
import pytest

import lfrt
from lfrt.core.metrics import psnr
from lfrt.core.scenes.generator import generate
from lfrt.kernels.layers.jobs import Word
from lfrt.kernels.layers.words import WORDS
from lfrt.runtime.backends.numba import features
from lfrt.runtime.backends.numba.backend import Numba
from lfrt.runtime.backends.numba.workers import Workers
from lfrt.runtime.backends.openvino import OpenVino
from lfrt.settings import EngineOptions
from tests.support import networks
from tests.support.networks import error, luma


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for every kind of narrow product."""
    network = networks.tiny_vslfafe(channels=32, blocks=1)
    return networks.built(network, tmp_path_factory.mktemp("wide") / "bundle")


def steps_of(engine):
    return " ".join(layer.name for _, layers in engine.layer_times() for layer in layers)


def slowed(monkeypatch, kind):
    run = kind._run
    monkeypatch.setattr(kind, "_run", lambda *arguments: (time.sleep(0.2), run(*arguments)))


def test_tiles_give_the_picture_of_pytorch(wide):
    views = luma(53, 70)
    for tile in (None, 24):
        with lfrt.load(wide.path, backend="numba", precision="fp32", tile=tile) as engine:
            assert error(engine(views), wide.source(views)) < 1e-5
            assert "Winograd" in steps_of(engine)


@pytest.mark.skipif(Word.BF16 not in WORDS, reason="needs a CPU with BF16")
def test_bf16_is_at_least_as_close_as_a_librarys(wide):
    views = luma(53, 70)
    with (
        lfrt.load(wide.path, backend="numba", precision="bf16") as ours,
        lfrt.load(wide.path, backend="openvino", precision="bf16") as library,
    ):
        assert psnr(ours(views), wide.source(views)) > psnr(library(views), wide.source(views))
        assert "shorts)" in steps_of(ours)
        assert "bf16)" in steps_of(ours)


@pytest.mark.skipif(Word.BYTES not in WORDS, reason="needs a CPU with VNNI")
def test_int8_is_as_close_as_a_librarys(small_int8):
    views = generate(3, 40, 48)[::6, ::6, :, :, 1] / np.float32(255)
    expected = small_int8.source(views)
    with lfrt.load(small_int8.path, backend="openvino") as library:
        usual = psnr(library(views), expected)
    with lfrt.load(small_int8.path, backend="numba") as engine:
        assert psnr(engine(views), expected) > usual - 0.2
        assert "bytes)" in steps_of(engine)


def test_a_stage_that_cannot_be_lowered_goes_to_a_library(wide, monkeypatch, caplog):
    monkeypatch.setattr(features.FeatureNodes, "combine", lambda *_: 1 / 0)
    views = luma(20, 30)
    with lfrt.load(wide.path, backend="numba", precision="fp32") as engine:
        assert error(engine(views), wide.source(views)) < 1e-5
    assert caplog.text.count("without its own CPU kernels") == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_it_takes_only_the_cores_that_the_process_may_use():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert Workers().count == 1
    finally:
        os.sched_setaffinity(0, allowed)
    assert Workers().count == len(allowed)


@pytest.mark.races
@pytest.mark.parametrize(("slow", "winner"), [(Numba, "openvino"), (OpenVino, "numba")])
def test_auto_takes_the_faster_and_remembers_it(wide, monkeypatch, caplog, slow, winner):
    with monkeypatch.context() as patches:
        slowed(patches, slow)
        lfrt.load(wide.path, device="cpu", precision="fp32").close()
    with lfrt.load(wide.path, device="cpu", precision="fp32") as engine:
        assert engine.backend == winner
    assert caplog.text.count("Compiling and timing") == 1


@pytest.mark.races
def test_a_winner_that_is_wrong_is_passed_over(wide, monkeypatch, caplog):
    monkeypatch.setattr(Numba, "_run", lambda *_: None)
    with lfrt.load(wide.path, device="cpu", precision="fp32") as engine:
        assert engine.backend == "openvino"
    assert "does not reproduce PyTorch" in caplog.text


@pytest.mark.races
def test_a_frame_that_only_a_library_can_fit_goes_to_that(wide, monkeypatch, caplog):
    monkeypatch.setattr("lfrt.runtime.racing.challenger_wins", lambda *_: True)
    monkeypatch.setattr("lfrt.runtime.backends.numba.budget.SLACK", 30)
    settings = {"device": "cpu", "precision": "fp32", "tile": 400, "memory_limit": "1GB"}
    large, small = luma(300, 300), luma(20, 30)
    with lfrt.load(wide.path, **settings) as engine:
        for views in (large, small, large):
            assert error(engine(views), wide.source(views)) < 1e-5
            assert ("Winograd" in steps_of(engine)) == (views is small)
    assert caplog.text.count("goes to openvino") == 1
    named = lfrt.load(wide.path, backend="numba", **settings)
    with named, pytest.raises(lfrt.Error, match="over the memory limit"):
        named(large)


@pytest.mark.races
def test_only_much_work_repays_a_race(wide, tiny, monkeypatch):
    raced = []
    monkeypatch.setattr("lfrt.runtime.racing.challenger_wins", lambda *_: bool(raced.append(1)))
    on_cpu = EngineOptions(device="cpu")
    lfrt.load(tiny.path, device="cpu").close()
    lfrt.load(wide.path, device="cpu", compile=False).close()
    on_cpu.load(wide.path, pixels=64 * 64).close()
    assert not raced
    on_cpu.load(wide.path, pixels=1920 * 1080).close()
    on_cpu.load(wide.path, many_frames=True).close()
    assert len(raced) == 2
