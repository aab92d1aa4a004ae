import os
import subprocess
import sys

import pytest

from lfrt.core.errors import Error
from lfrt.evaluation.counting import cuda_machine_code
from lfrt.kernels.compiler import compile_kernel
from tests.kernels import cases
from tests.support.rig import Rig

KERNELS = {
    "layout.cu": [
        "copy<unsigned char, 16>",
        "add<float>",
        "fill<float>",
        "shuffle<unsigned short, 7, 1, 8, true>",
    ],
    "frame.cu": [
        "gather<Half, 4>",
        "scatter<unsigned char, 4, 49, false>",
        "scatter<Half, 81, 49, true>",
        "count_levels<unsigned short, 4>",
        "decide_scale<4>",
    ],
    "input.cu": ["unpack<unsigned char, true, false>", "resample<Half>", "shrink<Half>"],
    "views.cu": ["pack_maps", "draw_views<unsigned char, 49>"],
    "pair.cu": ["carry_heights<4>", "fill_holes<4>", "draw_pair<unsigned char, 4>"],
    "detail.cu": ["add_detail<unsigned char, 16>"],
}


@pytest.mark.parametrize(
    "architecture",
    [75, 90, *(pytest.param(n, marks=pytest.mark.slow) for n in (80, 86, 87, 89, 100, 120))],
)
def test_nvrtc_compiles_every_kernel(architecture):
    for source, kernels in KERNELS.items():
        for kernel in kernels:
            cubin, symbol = compile_kernel(source, kernel, architecture)
            assert cubin.startswith(b"\x7fELF")
            assert symbol in cubin


def test_a_rig_reads_finished_samples():
    """Demosaicing at each of the filter's taps would take ten times as long."""
    plain, bayer, resample = (
        cuda_machine_code("input.cu", kernel, 90)
        for kernel in (
            "unpack<unsigned char, false, false>",
            "unpack<unsigned char, true, true>",
            "resample<unsigned char>",
        )
    )
    assert plain.registers <= 32
    assert bayer.executed() + resample.executed() < 1700
    assert resample.registers <= 64


def test_an_unknown_gpu_is_named():
    with pytest.raises(Error, match="sm_11"):
        compile_kernel("layout.cu", "fill<float>", 11)


def under_address_sanitizer(case):
    library = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    environment = {**os.environ, "LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", "tests.kernels.cases", case]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_source_matches_its_twins_on_the_cpu():
    """In one process, which is slow to start. A failure's traceback names its case."""
    result = under_address_sanitizer("all")
    assert result.returncode == 0, result.stderr


def test_the_sanitizer_sees_an_overrun():
    assert "heap-buffer-overflow" in under_address_sanitizer("overrun").stderr


@pytest.mark.gpu
@pytest.mark.parametrize("case", cases.ALL)
def test_the_source_matches_its_twin_on_a_gpu(case, rehearsal):
    rig = rehearsal or Rig()

    def run(step, *arrays):
        uploaded = [rig.upload(array) for array in arrays]
        with rig.gpu.current():
            step(rig.ops, *uploaded)
        return [rig.download(array) for array in uploaded]

    case(run)
