import json
import re

import numpy as np
import pytest
import torch
from torch import nn

import lfrt
from lfrt.catalogue import Spec, open_source
from lfrt.core.errors import Error
from lfrt.core.metrics import psnr
from lfrt.core.scenes.generator import generate
from lfrt.export.build import Options, build_source
from lfrt.export.checks import scenes
from lfrt.runtime.backends.onnxruntime import _sums_bytes_exactly
from tests.support.commands import run_lfrt
from tests.support.networks import Lambda, built, luma, source_of


def network(width=16):
    def forward(x, first, a, b, last):
        return x[:, :1] + 0.02 * last(b(a(first(x).relu()).relu()).relu())

    inner = (nn.Conv2d(width, width, 3, padding=1) for _ in "ab")
    return Lambda(forward, nn.Conv2d(4, width, 1), *inner, nn.Conv2d(width, 49, 1))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Scenes with ground truth and without."""
    folder = tmp_path_factory.mktemp("scenes")
    for seed in range(4):
        scene = generate(seed, 56, 56, max_disparity=0.05)
        lfrt.write(folder / f"scene{seed}", scene[::6, ::6] if seed > 1 else scene)
    return folder


def int8(path, folder, **options):
    settings = Options("int8", [folder], **{"fine_tuning_steps": 0, **options})
    return built(network(), path, settings, layout="stack").built


def test_the_worst_layers_went_back_to_float_and_no_more(small_int8):
    found = small_int8.built.calibration
    flags = [row.int8 for row in found.ranking]
    assert flags == sorted(flags)
    assert 0 < sum(flags) < len(flags)
    assert found.method == min(found.method_errors, key=found.method_errors.get)
    assert all(check.passed for check in small_int8.built.checks["int8"])


def test_scenes_that_calibrate_never_gate(tmp_path, folder):
    checks = int8(tmp_path / "b", folder).checks["int8"]
    report = json.loads((tmp_path / "b/calibration.json").read_text())
    assert report["calibrated_on"] == ["scene1", "scene2"]
    gates = {check.case.split(",")[0]: check.gate for check in checks[3:]}
    assert gates == {
        "scene0": "loss ≤ 0.1 dB",
        "scene3": "≥ 56.0 dB",
        "scene with noise of 4": "loss ≤ 0.1 dB",
        "scene with noise of 10": "loss ≤ 0.1 dB",
    }


@pytest.mark.slow
def test_a_seed_reproduces_the_stages_and_other_data_changes_them(tmp_path, folder):
    runs = [(folder, 0), (folder, 0), (folder, 1), (folder / "scene0", 0)]
    stages = [
        int8(tmp_path / str(index), path, seed=seed).manifest.files["int8_stage0.onnx"]
        for index, (path, seed) in enumerate(runs)
    ]
    assert stages[0] == stages[1]
    assert len(set(stages)) == 3


def test_a_budget_that_cannot_be_met_fails(tmp_path, folder):
    with pytest.raises(Error, match=r"no faster than float.*--max-loss") as refusal:
        int8(tmp_path / "b", folder, max_loss=1e-7, fine_tuning_steps=3)
    assert not list(tmp_path.iterdir())
    advised = float(re.search(r"--max-loss ([\d.]+) would build", str(refusal.value))[1])
    int8(tmp_path / "b", folder, max_loss=advised, fine_tuning_steps=3)


def test_the_amount_read_does_not_grow_with_the_data(folder, monkeypatch):
    opened, open_views = [], scenes.open_views
    monkeypatch.setattr(scenes, "open_views", lambda path: opened.append(path) or open_views(path))
    many = scenes.Scenes(source_of(network(), layout="stack"), [folder / "scene2"] * 5000)
    assert len(many.crops(24)) + len(many.gate_cases(1e6)) == 24 + scenes.GATE_SCENES
    assert len(opened) == scenes.CALIBRATION_SCENES + scenes.GATE_SCENES


def test_a_cpu_that_gets_a_precision_wrong_does_not_use_it(monkeypatch):
    from lfrt.runtime.backends.openvino import OpenVino

    def run(backend, request):
        request.infer()
        for tensor in request.output_tensors:
            tensor.data[...] *= 1.01 if backend.precision.name == "bf16" else 1

    monkeypatch.setattr(OpenVino, "_run", run)
    with lfrt.load("vslfafe-small", device="cpu") as engine:
        assert (engine.backend, engine.precision) == ("openvino", "fp32")


@pytest.mark.slow
def test_guided_in_int8(tmp_path):
    assert build_source(
        open_source(Spec("guided")), tmp_path / "b", Options("int8")
    ).calibration.layers
    for backend in ("openvino", "onnxruntime"):  # each must reproduce the references to start
        lfrt.load(tmp_path / "b", backend=backend, device="cpu").close()


def test_scenes_that_never_reach_white_do_not_darken_a_white_frame(tmp_path, folder):
    checks = int8(tmp_path / "b", folder, seed=1).checks["int8"]
    assert min(check.fidelity_db for check in checks[:2]) > 65


def test_onnx_runtime_gets_its_own_integer_kernel_for_wide_layers(tmp_path, folder):
    options = Options("int8", [folder], fine_tuning_steps=0)
    made, views = (
        built(network(32), tmp_path / "b", options, layout="stack"),
        luma(20, 30) / 4 + 0.3,
    )
    assert (made.path / "int8_unsigned_stage0.onnx").read_bytes().count(b"QLinearConv") == 2
    results = []
    if not _sums_bytes_exactly():
        pytest.skip("needs a CPU with VNNI")
    for backend in ("onnxruntime", "openvino"):
        with lfrt.load(made.path, backend=backend, device="cpu") as engine:
            results.append(engine(views))
    assert 56 < psnr(results[0], made.source(views)) < psnr(results[1], made.source(views))


def test_openvino_gets_a_layer_after_a_concatenation_right(tmp_path, folder):
    def forward(x, first, side, inner, last):
        return x[:, :1] + 0.02 * last(inner(torch.cat([first(x).tanh(), side(x).sin()], 1)).relu())

    layers = nn.Conv2d(4, 12, 1), nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)
    options, views = Options("int8", [folder], fine_tuning_steps=0), luma(20, 30) / 4 + 0.3
    made = built(
        Lambda(forward, *layers, nn.Conv2d(32, 49, 1)), tmp_path / "b", options, layout="stack"
    )
    with lfrt.load(made.path, backend="openvino") as engine:
        assert psnr(engine(views), made.source(views)) > 60


def test_a_frame_that_is_noisier_than_the_calibration_is_reported(capsys, small_int8, tmp_path):
    calm = generate(0, 40, 48)[::6, ::6]
    noisy = np.uint8((calm + np.random.default_rng(0).normal(0, 60, calm.shape)).clip(0, 255))
    for precision, expected in (("int8", 1), ("fp32", 0)):
        with lfrt.load(small_int8.path, device="cpu", precision=precision, tile=24) as engine:
            for frame in (calm, noisy):
                engine(frame, select=[(3, 3)])
            assert engine.stats.out_of_range == expected
    np.save(tmp_path / "noisy.npy", noisy)
    run = "run", tmp_path / "noisy.npy", "-o", tmp_path / "out.npy", "--model", small_int8.path
    assert "what INT8 was calibrated for" in run_lfrt(capsys, *run).err
    assert any("noise" in check.case for check in small_int8.built.checks["int8"])
