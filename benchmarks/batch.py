"""`lfrt batch` over many generated scenes, beside the bare engine on the same frames."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import lfrt
from lfrt.core.scenes.generator import generate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("bundle")
parser.add_argument("--scenes", type=int, default=100)
parser.add_argument("--side", type=int, default=256)
options = parser.parse_args()
frames = [generate(seed, options.side, options.side, 2, 9) for seed in range(options.scenes)]


def bare(some):
    started = time.perf_counter()
    for frame in some:
        engine(frame)
    return time.perf_counter() - started


with tempfile.TemporaryDirectory() as folder, lfrt.load(options.bundle) as engine:
    for number, frame in enumerate(frames):
        lfrt.write(Path(folder, "in", f"{number:04}"), frame)
    engine.warm_up((options.side, options.side))
    alone = bare(frames[::2])  # half before and half after, in case the machine's speed drifts
    command = [sys.executable, "-m", "lfrt", "batch", "in", "-o", "out"]
    model = Path(options.bundle).resolve() if Path(options.bundle).exists() else options.bundle
    started, memory = time.perf_counter(), []
    with psutil.Popen([*command, "--model", model], cwd=folder) as job:
        while job.poll() is None:
            memory.append(job.memory_info().rss)
            time.sleep(0.2)
    whole = time.perf_counter() - started
    assert job.returncode == 0
    alone += bare(frames[1::2])
print(f"{engine}: bare {alone:.0f} s, batch {whole:.0f} s, {alone / whole:.0%} of the throughput")
print(
    "peak MB in each quarter:", *(f"{part.max() / 1e6:.0f}" for part in np.array_split(memory, 4))
)
