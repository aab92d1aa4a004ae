"""Real engines from TensorRT-RTX, which builds with no GPU. Nothing here runs them."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from lfrt.core import cache
from lfrt.core.errors import Error
from lfrt.export.build import Options
from lfrt.export.engines import build_engines, check_targets
from lfrt.runtime.backends import tensorrt_builder as builder
from lfrt.runtime.bundle.folder import ENGINES, open_bundle, shipped_names
from tests.support.commands import CHECKOUT
from tests.support.networks import Lambda, built

pytestmark = pytest.mark.usefixtures("tensorrt_rtx")


def convolution_types(bundle, precision, stage):
    """The input type of each convolution over pixels, from the builder's list of layers."""
    library = builder.library(builder.RTX)
    config = builder.build_config(bundle.manifest, stage, "sm89", True)
    library.build(bundle.stages(precision)[stage], config)
    assert not library.logged("WARNING")
    [layers] = (text for _, text in library.messages if text.startswith("Layers:"))
    first_input = r"Type: (?:correlation|runtime_fusion), .*?Dimensions: (\S+) .*?Datatype: (\w+)"
    return [kind for shape, kind in re.findall(first_input, layers) if "-1]" in shape]


@pytest.mark.parametrize("name", shipped_names())
def test_every_shipped_stage_builds_with_fp16_convolutions(name):
    bundle = open_bundle(name)
    # TensorRT-RTX has no scatter that keeps the largest value, which `pair`'s last graph needs.
    stages = range(len(bundle.manifest.stages) - (name == "pair"))
    types = Counter(kind for i in stages for kind in convolution_types(bundle, "fp16", i))
    assert types["Half"] >= (5 if name == "pair" else 16)
    # A bilinear blend stays in FP32, as do bicubic resizes, and a search with its features.
    # So do `live`'s blurs and local means.
    assert types.total() - types["Half"] <= {"lfttsr-small": 9, "live": 30, "pair": 5}.get(name, 1)


def test_every_convolution_meant_for_int8_is_int8(small_int8):
    bundle = open_bundle(small_int8.path)
    stages = range(len(bundle.manifest.stages))
    types = Counter(kind for i in stages for kind in convolution_types(bundle, "int8_fp16", i))
    assert types["Int8"] == len(small_int8.built.calibration.layers) > 15


def test_a_bf16_engine():
    assert set(convolution_types(open_bundle("vslfafe-small"), "bf16", 1)) <= {"BFloat16", "Float"}


def test_an_fp32_engine_has_no_fp16_in_it(tiny):
    assert set(convolution_types(open_bundle(tiny.path), "fp32", 0)) == {"Float"}


def test_a_bundles_engines_are_the_ones_that_gpu_looks_for(tiny, tmp_path, monkeypatch):
    bundle = open_bundle(shutil.copytree(tiny.path, tmp_path / "bundle"))
    assert "unverified" in build_engines(bundle, ["sm89"])[0]
    rtx = builder.library(builder.RTX)
    monkeypatch.setattr(builder, "library", lambda: rtx)
    for architecture, found in ((89, True), (120, False)):
        gpu = SimpleNamespace(name="Any", architecture=architecture)
        for stage, model in enumerate(bundle.stages("fp16")):
            key = builder.key_for_gpu(bundle.manifest, stage, model, gpu)
            assert bool(cache.lookup(bundle.path / ENGINES, key, builder.SUFFIX)) == found


def test_an_unknown_target_is_refused_with_the_known_ones():
    with pytest.raises(Error, match="sm89"):
        check_targets(["sm61"])


def test_an_operator_that_tensorrt_lacks_is_named_with_its_module(tmp_path):
    network = Lambda(lambda x, layer: x * layer(x), Determinant())
    with pytest.raises(Error, match=r"Det layers\.0"):
        built(
            network, tmp_path / "b", Options("fp32", targets=["sm89"]), layout="stack", views_out=2
        )


class Determinant(torch.nn.Module):
    def forward(self, x):
        return torch.linalg.det(x.permute(0, 2, 3, 1).unflatten(3, (2, 2)))[:, None]


def check_calls(module, environment=None):
    command = [sys.executable, "-m", "tests.runtime.tensorrt_calls", module]
    subprocess.run(command, env=environment, check=True)


def test_our_calls_match_the_bindings_of_rtx():
    check_calls("tensorrt_rtx")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["10.3.*", "10.16.*", "11.*"])
def test_our_calls_match_the_bindings_of_tensorrt(tmp_path, version):
    """The bindings import beside empty libraries, which is enough to read their signatures."""
    package = f"tensorrt-cu12-bindings=={version}"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", tmp_path, package],
        check=True,
    )
    [bindings] = tmp_path.glob("tensorrt_bindings/*.so")
    wanted = subprocess.check_output(["nm", "-uj", bindings], text=True).split()
    source = "".join(
        f"void {s}() {{}}" for s in wanted if re.match("create|get.*(Reg|Ver)|initLib", s)
    )
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        library = tmp_path / f"lib{name}.so.{version[:2]}"
        subprocess.run(
            ["gcc", "-shared", "-xc", "-", "-o", library], input=source, text=True, check=True
        )
    paths = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    check_calls("tensorrt_bindings", {**os.environ, **paths})


SAMPLING_MODES = """
from lfrt.runtime.backends import tensorrt_builder as builder
from lfrt.runtime.bundle.folder import open_bundle
library = builder.library(builder.RTX)
print(library.version)
for name in ("guided", "live"):
    maker = library.trt.Builder(library.logger)
    network, parser = library.parse(maker, open_bundle(name).stages("fp16")[-1])
    print(*sorted(set(library.sampling_modes(network).values())))
"""


@pytest.mark.parametrize("version", [None, pytest.param("1.4", marks=pytest.mark.slow)])
def test_each_warp_is_parsed_in_its_own_mode_down_to_the_oldest_rtx(tmp_path, version):
    if version:
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", tmp_path]
        parts = [f"tensorrt-rtx-cu13{part}=={version}.*" for part in ("", "-bindings", "-libs")]
        subprocess.run([*pip, *parts], check=True)
    paths = os.pathsep.join(map(str, (tmp_path, CHECKOUT)))
    printed = subprocess.check_output(
        [sys.executable, "-c", SAMPLING_MODES], env={**os.environ, "PYTHONPATH": paths}, text=True
    )
    found, *modes = printed.splitlines()
    assert found.startswith(version or "1.")
    assert modes == ["cubic linear", "linear nearest"]
