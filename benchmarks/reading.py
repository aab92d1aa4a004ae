"""Time and memory to read a light field, and one with ten times the pixels. Linux only."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import lfrt
from lfrt.core.scenes.generator import generate

READER = """
import sys, time, h5py, scipy.io, lfrt
from benchmarks.memory import status
before, started = status("VmRSS"), time.perf_counter()
lfrt.read(sys.argv[1], layout="macpi", grid=(7, 7))
print(time.perf_counter() - started, status("VmHWM") - before)
"""

scene = generate(0, 256, 512)
for name in ("folder", "a.npy", "a.mat", "a.h5", "a.png"):
    costs = []
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            lfrt.write(Path(folder, name), np.tile(scene, (1, 1, copies, 1, 1)), layout="macpi")
            printed = subprocess.check_output([sys.executable, "-c", READER, Path(folder, name)])
        costs.append(np.array(printed.split(), float))
    print("{:7} {:.1f}x the time, {:.1f}x the memory".format(name, *costs[1] / costs[0]))
