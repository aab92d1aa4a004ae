import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lfrt.core.errors import Error
from lfrt.runtime.bundle.folder import open_bundle
from lfrt.runtime.tiling.planner import MAX_VALUES, MemoryUse, Workload, plan_tiles

SMALL = open_bundle("vslfafe-small").manifest


@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(
    st.tuples(st.integers(1, 300), st.integers(1, 300)),
    st.sampled_from([1, 2, 4]),
    st.none() | st.integers(5, 70),
    st.integers(70, 400),
)
def test_tiles_cover_the_frame_once_with_full_margins(size, stride, tile, megabytes):
    manifest = replace(SMALL, stride=stride)
    limit = 10**10 if tile else megabytes * 10**6  # a stated tile is not shrunk to fit
    plan = plan_tiles(manifest, Workload(*size, views=49, tile=tile), limit)
    for stages, tiles, _ in plan.passes:
        reach, covered = sum(manifest.stages[i].reach for i in stages), np.zeros(size, int)
        for window, interior in tiles:
            covered[interior] += 1
            assert window.size == plan.window
            for outer, inner, length in zip(window, interior, size, strict=True):
                assert outer.start % stride == 0
                assert outer.start == 0 or inner.start - outer.start >= reach
                assert outer.stop == length or inner.stop + reach <= outer.stop < length
        assert (covered == 1).all()


def test_less_memory_first_tiles_then_recomputes_then_refuses():
    demand = Workload(720, 1280, views=49)
    whole, kept, recomputed = (plan_tiles(SMALL, demand, n * 10**6) for n in (9000, 4000, 200))
    assert whole.window == whole.frame != kept.window
    assert [len(each.stages) for each in kept.passes] == [1] * 5
    assert [len(each.stages) for each in recomputed.passes] == [1, 2, 3, 4, 5]
    with pytest.raises(Error, match=r"needs [\d.]+MB .* limit of 1MB"):
        plan_tiles(SMALL, demand, 10**6)


def test_a_back_ends_limits_are_kept():
    plan = plan_tiles(SMALL, Workload(9000, 9000, views=49), 10**13)
    assert np.prod(plan.window) * max(s.widest_values for s in SMALL.stages) <= MAX_VALUES
    plan = plan_tiles(
        SMALL,
        Workload(1920, 1080, views=49, memory_use=MemoryUse(largest_windows=((1080, 1920),) * 5)),
        10**13,
    )
    assert plan.window[0] <= 1080


@pytest.mark.parametrize("backend", ["numba", "onnxruntime", "openvino", "torch"])
def test_resident_memory_stays_under_the_limit(tiny, backend):
    command = [sys.executable, "-m", "benchmarks.memory", tiny.path, "--backend", backend]
    command += ["--size", "900x700", "--memory-limit", "150MB", "--beyond-start-up"]
    assert "recomputed" in subprocess.check_output(command, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numba", "openvino"])
def test_the_papers_network_stays_under_the_limit_too(tmp_path, backend):
    build = [sys.executable, "-m", "lfrt", "build", "vslfafe", "--random-weights"]
    subprocess.run([*build, "--precision", "fp32", "-o", tmp_path / "paper"], check=True)
    command = [sys.executable, "-m", "benchmarks.memory", tmp_path / "paper", "--backend", backend]
    subprocess.run([*command, "--size", "400x300", "--memory-limit", "2GB"], check=True)
