"""The literal three networks, with the global search, and the shipped model's windowed one."""

import numpy as np
import onnx
import pytest
import torch

import lfrt
from lfrt.catalogue import Spec, open_source
from lfrt.core.colour import ycbcr
from lfrt.core.metrics import psnr
from lfrt.export.build import Options, build_source
from lfrt.export.frontend.tracing.forms import CHUNKS
from lfrt.runtime.backends import tensorrt_builder as builder
from lfrt.runtime.backends.table import ON_CPU
from lfrt.runtime.bundle.folder import open_bundle
from lfrt.runtime.tiling.planner import Workload, plan_tiles
from tests.support.networks import Result, lively, luma, pixels


@pytest.fixture(scope="module")
def slim(tmp_path_factory):
    source = open_source(Spec("lfttsr-slim", random_weights=True))
    for part in ("ahqrg", "ttsr.MainNet", "ttsr.LTE.slice2", "ttsr.LTE.slice3", "lfrefine"):
        lively(source.network.get_submodule(part))
    with torch.no_grad():  # or the result would be all clipped
        source.network.ttsr.MainNet.merge_tail.conv_tail2.weight *= 0.02
    path = tmp_path_factory.mktemp("slim") / "bundle"
    return Result(path, source, build_source(source, path, Options("fp16")))


def operators(path, stage):
    return [n.op_type for n in onnx.load(path / f"fp32_stage{stage}.onnx").graph.node]


def test_the_reference_is_encoded_once_and_the_search_is_in_chunks(slim):
    manifest = slim.built.manifest
    assert [bool(stage.per_view_tensors) for stage in manifest.stages] == [
        False,
        False,
        True,
        False,
    ]
    assert [operators(slim.path, i).count("MaxPool") for i in (1, 2)] == [4, 2]
    assert 9 * 32 in [manifest.tensors[name].channels for name in manifest.stages[1].outputs]
    assert operators(slim.path, 2).count("MatMul") == CHUNKS
    assert manifest.stages[2].pair_values == pytest.approx(2 / CHUNKS, 0.03)
    assert not {"Col2Im", "Resize"} & {op for i in range(4) for op in operators(slim.path, i)}


@pytest.mark.parametrize("backend", ON_CPU)
def test_the_outer_networks_tile_around_the_whole_search(slim, backend):
    views = luma(5, 34, side=7)
    with lfrt.load(slim.path, backend=backend, device="cpu", precision="fp32", tile=6) as engine:
        assert psnr(engine(views), slim.source(views)) >= 80
        assert [len(each.tiles) > 1 for each in engine.plan.passes] == [True, True, False, True]


def test_colour_goes_through_the_networks(slim):
    frame = pixels(6, 7, "float32", side=7)
    planes = torch.tensor(ycbcr(frame)).flatten(0, 1).permute(0, 3, 1, 2)
    with lfrt.load(slim.path, precision="fp32") as engine, torch.no_grad():
        expected = slim.source.network(planes).permute(0, 2, 3, 1).numpy()
        assert psnr(ycbcr(engine(frame)).reshape(expected.shape), expected) >= 80


def test_a_frame_too_large_for_the_global_search_names_the_remedy(slim):
    with pytest.raises(lfrt.Error, match="--search 2"):
        plan_tiles(slim.built.manifest, Workload(376, 541, views=49), 4 * 10**9)


def test_every_literal_stage_builds_in_fp16(slim, tensorrt_rtx):
    bundle = open_bundle(slim.path)
    for stage, model in enumerate(bundle.stages("fp16")):
        config = builder.build_config(bundle.manifest, stage, "sm89", True)
        assert builder.library(builder.RTX).build(model, config)


def test_the_whole_search_on_a_gpu(slim, rig):
    views = luma(4, 30, side=7)
    with rig.load(slim.path, tile=6) as engine:
        assert psnr(engine(views), slim.source(views)) >= 80


def test_the_windowed_search_tiles_with_features_kept_or_recomputed():
    views, passes = luma(4, 420, side=7), set()
    with lfrt.load("lfttsr-small", backend="onnxruntime", precision="fp32") as engine:
        whole = engine(views)
    for limit in ("50MB", "85MB"):
        with lfrt.load("lfttsr-small", backend="onnxruntime", memory_limit=limit) as engine:
            assert psnr(engine(views), whole) >= 90
            passes.add(len(engine.plan.passes))
    assert len(passes) == 2


def test_lytro_size_fits_the_default_limit():
    manifest = open_bundle("lfttsr-small").manifest
    assert plan_tiles(manifest, Workload(376, 541, views=49), 4 * 10**9).memory < 4e9


@pytest.mark.parametrize(
    ("model", "search", "message"),
    [("guided", "2", "no search"), ("lfttsr-small", "far", "radius")],
)
def test_a_wrong_search_is_refused(model, search, message):
    with pytest.raises(lfrt.Error, match=message):
        open_source(Spec(model, arguments={"search": search}))


@pytest.mark.slow
def test_the_shipped_model_in_int8(tmp_path):
    built = build_source(open_source(Spec("lfttsr-small")), tmp_path / "b", Options("int8"))
    quantised = {row.module.split(".")[0] for row in built.calibration.ranking if row.int8}
    assert quantised == {"ahqrg", "ttsr", "lfrefine"}
    assert all(check.passed for check in built.checks["int8"])


@pytest.mark.slow
def test_the_full_size_matches_and_builds(tmp_path, tensorrt_rtx):
    source = open_source(Spec("lfttsr", random_weights=True))
    built = build_source(source, tmp_path / "b", Options("fp16", targets=["sm89"]))
    assert np.min([check.fidelity_db for check in built.checks["fp32"]]) >= 80
    assert len(list((tmp_path / "b/engines").glob("*.engine"))) == 4
