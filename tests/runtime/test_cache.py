import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

import lfrt
from lfrt.core import cache
from lfrt.export import engines
from lfrt.export.engines import build_engines
from lfrt.kernels import driver
from lfrt.runtime.backends import tensorrt_builder
from lfrt.runtime.bundle.folder import open_bundle

STAGES = 3


def builds_on_load(rig, path, **settings):
    before = rig.trt.builds
    driver.open_gpu.cache_clear()
    rig.load(path, backend="tensorrt", **settings).close()
    return rig.trt.builds - before


@pytest.mark.parametrize(
    "change",
    [
        lambda rig: setattr(rig.trt, "__version__", "11.4.0"),
        lambda rig: setattr(rig.simulation, "name", "Another GPU"),
        lambda rig: setattr(rig.simulation, "capability", (12, 0)),
        lambda rig: [p.write_bytes(b"torn") for p in cache.cache_folder().glob("*.engine")],
        lambda rig: [p.write_text("{") for p in cache.cache_folder().glob("*.engine.json")],
        lambda rig: [
            p.write_text(json.dumps({**json.loads(p.read_text()), "version": "10.0.1"}))
            for p in cache.cache_folder().glob("*.engine.json")
        ],
    ],
    ids=["version", "model of GPU", "capability", "engine", "record", "recorded version"],
)
def test_a_foreign_or_damaged_engine_is_rebuilt(simulated, tiny, change):
    assert [builds_on_load(simulated, tiny.path) for _ in range(2)] == [STAGES, 0]
    change(simulated)
    assert builds_on_load(simulated, tiny.path) == STAGES


def test_the_key_covers_the_weights_and_the_whole_configuration(simulated, tiny, tmp_path):
    bundle, library = open_bundle(tiny.path), tensorrt_builder.library()
    model, config = (
        bundle.stages("fp32")[0],
        tensorrt_builder.build_config(bundle.manifest, 0, None, False),
    )
    middle = len(model) // 2
    variants = [
        (model, config),
        (model[:middle] + bytes([model[middle] ^ 1]) + model[middle + 1 :], config),
        (bundle.stages("fp16")[0], config),
        (model, replace(config, shapes={})),
        (model, replace(config, tf32=True)),
    ]
    paths = {cache.entry_path(tmp_path, library.key(*each, "GPU"), "") for each in variants}
    assert len(paths) == len(variants)


def test_engines_built_into_a_bundle_are_used(simulated, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "gpu_count", lambda: 1)
    bundle = open_bundle(shutil.copytree(tiny.path, tmp_path / "bundle"))
    assert "Simulated GPU" in build_engines(bundle, [])[0]
    assert (simulated.trt.builds, builds_on_load(simulated, bundle.path, precision=None)) == (3, 0)


def test_an_engine_that_does_not_reproduce_pytorch_is_refused(simulated, tiny):
    before = simulated.simulation.alive()
    simulated.trt.distortion = 0.01
    with pytest.raises(lfrt.Error, match="does not reproduce PyTorch"):
        simulated.load(tiny.path, backend="tensorrt")
    assert simulated.simulation.alive() == before


def test_processes_that_want_one_entry_build_it_once(tmp_path):
    program = f"""
import time
from lfrt.core.cache import cached
def make():
    with open({str(tmp_path / "builds")!r}, "a") as log:
        log.write("x")
    time.sleep(0.5)
    return b"engine"
assert cached({{"graph": 1}}, ".engine", make) == b"engine"
"""
    processes = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert (tmp_path / "builds").read_text() == "x"


def test_an_unusable_cache_only_costs_time(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LFRT_CACHE", str(tmp_path / "file/cache"))
    assert cache.cached({}, ".engine", lambda: b"engine") == b"engine"
    assert "LFRT_CACHE" in caplog.text
