"""What a program that runs lfrt leaves on its machine, and what it needs there."""

import subprocess
import sys

import pytest

from lfrt.runtime.backends.table import ON_CPU
from tests.support.commands import WITH_CHECKOUT

FRAME = """
import sys, numpy as np, lfrt
engine = lfrt.load(sys.argv[1], backend=sys.argv[2], device="cpu", precision="fp32", compile=False)
frame = np.random.default_rng(0).integers(0, 255, (2, 2, 24, 24, 3), np.uint8)
print(engine(frame, select=[(3, 3)]).sum())
def left_open():
    return engine
"""


def run_frame(folder, model, backend, cache):
    """In a process of its own, which exits with its engine open."""
    home = folder / "home"
    home.mkdir(exist_ok=True)
    environment = {name: WITH_CHECKOUT[name] for name in ("PATH", "PYTHONPATH")}
    environment |= {"HOME": str(home), "LFRT_CACHE": str(cache)}
    command = [sys.executable, "-c", FRAME, model, backend]
    result = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
    assert not list(home.iterdir())
    return result.stdout


@pytest.mark.parametrize("backend", ON_CPU)
def test_no_back_end_leaves_anything_in_the_home_folder(tiny, tmp_path, backend):
    assert run_frame(tmp_path, tiny.path, backend, tmp_path / "cache")


@pytest.mark.slow
def test_a_damaged_or_unusable_cache_only_costs_time(tmp_path):
    cache = tmp_path / "cache"
    expected = run_frame(tmp_path, "live", "onnxruntime", cache)
    compiled = list(cache.rglob("*.numba"))
    assert compiled
    for path in compiled:
        path.write_bytes(b"")
    assert run_frame(tmp_path, "live", "onnxruntime", cache) == expected
    assert run_frame(tmp_path, "live", "onnxruntime", compiled[0] / "under a file") == expected
