import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pytest

import lfrt
from lfrt.kernels.driver import gpu_count
from lfrt.runtime.bundle.folder import open_bundle
from lfrt.runtime.starting import reference_checks


def edit_manifest(change):
    def edit(path):
        content = json.loads((path / "manifest.json").read_text())
        change(content)
        (path / "manifest.json").write_text(json.dumps(content))

    return edit


def point_outside(path):
    manifest = replace(open_bundle(path).manifest, files={"../secret": ""})
    (path / "manifest.json").write_text(manifest.to_json())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: (p / "manifest.json").unlink(), "is not a bundle"),
        (lambda p: (p / "manifest.json").write_text('{"format": 1'), "damaged"),
        (lambda p: (p / "manifest.json").write_text("[]"), "damaged"),
        (lambda p: (p / "fp32_stage1.onnx").unlink(), "Cannot read"),
        (lambda p: (p / "fp32_stage1.onnx").write_bytes(b"torn"), "torn or changed"),
        (edit_manifest(lambda m: m["stages"][0].update(reach=1)), "damaged or edited"),
        (edit_manifest(lambda m: m.update(format=99)), "Upgrade lfrt"),
        (point_outside, "outside the bundle"),
    ],
)
def test_a_damaged_bundle(tiny, tmp_path, damage, message):
    damage(shutil.copytree(tiny.path, tmp_path / "bundle"))
    with pytest.raises(lfrt.Error, match=message):
        lfrt.load(tmp_path / "bundle")


def test_a_bundle_of_format_2_still_opens_whole():
    """A tiny 4x pipeline with a per-view stage. It must never be rebuilt."""
    bundle = open_bundle(Path(__file__).parent / "format2")
    assert bundle.manifest.stages[2].per_view_tensors == {"view": "views", "draft": "drafts"}
    with lfrt.load(bundle.path, tile=2) as engine:
        assert [check.passed for check in reference_checks(engine, bundle)] == [True] * 3


def test_a_bundle_of_format_3_still_opens_whole():
    """A map from 3x3 views and a second image, with a branch. It must never be rebuilt."""
    bundle = open_bundle(Path(__file__).parent / "format3")
    assert (bundle.manifest.description.grid.result, len(bundle.graphs())) == ((1, 1), 2)
    for precision in ("fp32", "fp16"):
        with lfrt.load(bundle.path, backend="onnxruntime", precision=precision) as engine:
            assert [check.passed for check in reference_checks(engine, bundle)] == [True] * 6


def test_a_manifest_survives_other_line_endings(tiny, tmp_path):
    manifest = shutil.copytree(tiny.path, tmp_path / "bundle") / "manifest.json"
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes().replace(b"\n", b"\r\n"))
    assert open_bundle(manifest.parent).manifest == open_bundle(tiny.path).manifest


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "fast"}, "no back end 'fast'"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"device": "cuda:99"}, "cuda:99 is not there"),
        ({"backend": "tensorrt", "device": "cpu"}, "does not run on cpu"),
        ({"backend": "openvino", "device": "cuda"}, "does not run on cuda"),
        ({"precision": "fp8"}, "not fp8"),
        ({"tile": 0}, "positive"),
        ({"memory_limit": "lots"}, "amount of memory"),
        ({"channel_order": "gbr"}, "channel_order"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(lfrt.Error, match=message):
        lfrt.load(**settings)


@pytest.mark.skipif(gpu_count() > 0, reason="needs a machine with no GPU")
@pytest.mark.parametrize("settings", [{"device": "cuda"}, {"backend": "tensorrt"}])
def test_a_named_gpu_never_falls_to_the_cpu(settings):
    with pytest.raises(lfrt.Error, match="no NVIDIA driver"):
        lfrt.load(**settings)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnxruntimes_own_fall_to_the_cpu_is_caught(simulated, tiny, monkeypatch):
    with pytest.raises(lfrt.Error, match="onnxruntime-gpu"):
        simulated.load(tiny.path, backend="onnxruntime")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    with pytest.raises(lfrt.Error, match="did not start"):
        simulated.load(tiny.path, backend="onnxruntime")


def test_auto_takes_the_fastest_and_says_when_it_cannot(simulated, caplog):
    with lfrt.load("vslfafe-small") as engine:
        assert (engine.backend, engine.precision) == ("tensorrt", "fp16")
    simulated.trt.__version__ = "8.5.2"
    with lfrt.load("vslfafe-small") as engine:
        assert (engine.device, engine.precision) in (("cpu", "fp32"), ("cpu", "bf16"))
    assert "8.5.2 is not supported. Install 10.3 or later, up to 11.x" in caplog.text


def test_a_missing_library_names_its_extra():
    program = (
        "import sys, lfrt; sys.modules['torch'] = None; lfrt.load(backend='torch', device='cpu')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install '.[torch]'" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("backend", ["numba", "onnxruntime", "openvino"])
def test_a_forked_child_gets_a_result_or_an_error_and_never_hangs(backend):
    program = f"""
import os, numpy, lfrt
engine = lfrt.load("vslfafe-small", backend="{backend}")
engine(numpy.zeros((2, 2, 9, 9), "f4"))
if not os.fork():
    for attempt in (lambda: engine, lambda: lfrt.load("vslfafe-small", backend="{backend}")):
        try:
            print(attempt()(numpy.zeros((2, 2, 20, 30), "f4")).shape, flush=True)
        except lfrt.Error as error:
            print(error, flush=True)
    engine.close()
    os._exit(0)
os.wait()
"""
    first, second = subprocess.check_output(
        [sys.executable, "-c", program], text=True, timeout=40
    ).splitlines()
    assert "forked" in first
    assert "forked" in second or second == "(7, 7, 20, 30)"
