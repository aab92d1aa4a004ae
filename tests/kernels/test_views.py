"""The views kernel's one source, as Numba and NVRTC compile it."""

import os
import subprocess
import sys

import numpy as np
import pytest

from lfrt.evaluation.counting import cuda_machine_code
from lfrt.kernels.pair_cpu import CpuPairRenderer
from lfrt.kernels.pixels import Frame, colour_for
from lfrt.kernels.translation import translated
from lfrt.kernels.view_jobs import Drawing, aims_at, pair_aims_at
from lfrt.kernels.views_cpu import CpuRenderer
from tests.kernels import view_cases

DOUBLES = ("DADD", "DMUL", "DFMA", "DSETP")


def assert_drawn_as_in_python(geometry, top, left, height, width):
    positions = view_cases.POSITIONS
    frame = Frame([], colour_for("ycbcr", np.dtype("f4")))
    renderer = CpuRenderer(geometry.surface.shape[2:], lambda shape: np.zeros(shape, "f4"))
    renderer.pack(geometry, frame)
    picture, disparity = (np.zeros((2, height, width, channels), "f4") for channels in (3, 1))
    drawing = Drawing(aims_at(positions), picture, disparity, np.zeros(1, "i4"))
    renderer.draw(drawing, frame, top, left)
    expected = view_cases.pixel_by_pixel(geometry, positions)
    window = expected[:, top : top + height, left : left + width]
    view_cases.assert_same(np.concatenate([picture, disparity], -1), window)


def test_a_cpus_lanes_give_what_plain_python_does():
    assert_drawn_as_in_python(view_cases.geometry(), top=1, left=2, height=7, width=37)


def test_a_smooth_scene_is_read_by_whole_vectors_with_the_same_result():
    geometry = view_cases.geometry()
    geometry.surface[:, 0] = geometry.seeds[:] = 1.3
    assert_drawn_as_in_python(geometry, top=3, left=3, height=3, width=32)


@pytest.mark.parametrize("near", [-1, 1])
def test_a_pairs_kernel_gives_what_its_module_does(near):
    geometry, positions = view_cases.pair_geometry(near), view_cases.PAIR_POSITIONS
    frame = Frame([], colour_for("ycbcr", np.dtype("f4")))
    renderer = CpuPairRenderer(geometry.surface.shape[2:], lambda shape: np.zeros(shape, "f4"))
    renderer.pack(geometry, frame)
    targets = [np.zeros((len(positions), 7, 37, n), "f4") for n in (3, 1)]
    renderer.draw(Drawing(pair_aims_at(positions), *targets, np.zeros(1, "i4")), frame, 1, 2)
    expected = view_cases.by_pairs_renderer(geometry, positions)[:, 1:8, 2:39]
    view_cases.assert_same(np.concatenate(targets, -1), expected)


@pytest.mark.parametrize("pixel", ["unsigned char", "unsigned short", "Half", "float"])
def test_its_machine_code_is_short_and_has_no_doubles(pixel):
    code = cuda_machine_code("views.cu", f"draw_views<{pixel}, 49>", 90)
    second_seeds = sum(code.optional_blocks()[:4])
    assert 400 < second_seeds < code.executed() - second_seeds <= 1200
    assert code.registers <= 64
    assert code.stack_bytes <= 32
    names = {instruction.name for instruction in code.instructions}
    assert not [name for name in names if name.startswith(DOUBLES) or "F64" in name]


@pytest.mark.slow
def test_a_gpu_needs_no_numba():
    program = """
import sys, numpy, pytest
sys.modules["numba"] = sys.modules["numba_cuda"] = None
from tests.support.rig import simulate
rig = simulate(pytest.MonkeyPatch(), None, torch_too=True)
with rig.load("live") as engine:
    engine(numpy.zeros((2, 2, 16, 16, 3), "u1"))
print([kernel for _, kernel in rig.simulation.kernels.values()])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "draw_views<unsigned char" in result.stdout, result.stderr
    assert "runs without" not in result.stderr


def test_python_that_it_cannot_translate_is_named(tmp_path, monkeypatch):
    (tmp_path / "halving.py").write_text("def half(n: int) -> int:\n    return n // 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(NotImplementedError, match="n // 2"):
        translated(__import__("halving"))


def test_machine_code_is_cached_under_lfrts_folder_and_damage_costs_only_time(tmp_path):
    program = """
import numpy
from lfrt.kernels.views_cpu import _interleave
pixels = numpy.zeros((1, 1, 2, 2), "f4")
_interleave(numpy.arange(4, dtype="f4").reshape(1, 2, 1, 2), pixels, 0, 1)
assert pixels.ravel().tolist() == [0, 2, 1, 3]
print(len(_interleave.stats.cache_hits))
"""

    def hits():
        environment = {**os.environ, "LFRT_CACHE": str(tmp_path)}
        return int(subprocess.check_output([sys.executable, "-c", program], env=environment))

    assert (hits(), hits()) == (0, 1)
    for entry in tmp_path.glob("*.numba"):
        entry.write_bytes(b"")
    assert (hits(), hits()) == (0, 1)
