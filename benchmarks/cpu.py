"""512x512 RGB frames on the CPU, beside the literal paper-size network with the paper's tiling."""

import argparse
from functools import partial

import numpy as np

import lfrt
from lfrt.core.crops import luma_of
from lfrt.evaluation import timing
from lfrt.catalogue import Spec, open_source

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("runs", nargs="+", help="each as MODEL:BACKEND:PRECISION")
parser.add_argument("--baseline", default="vslfafe", help="or distgasr")
options = parser.parse_args()
frame = np.random.default_rng(0).integers(256, size=(2, 2, 512, 512, 3), dtype=np.uint8)
runs = [run.rsplit(":", 2) for run in options.runs]
source = open_source(Spec(options.baseline, random_weights=True))
baseline = timing.paper_protocol(source, luma_of(frame), "cpu")["ms"]
print(f"literal PyTorch with the paper's tiling: {baseline / 1000:.1f} s", flush=True)
for model, backend, precision in runs:
    with lfrt.load(model, backend=backend, device="cpu", precision=precision) as engine:
        engine.warm_up((512, 512))
        times = timing.milliseconds(partial(engine, frame), 5, least=2)
        in_network = sum(t.p50 for name, t in engine.stats.times.items() if "stage" in name)
    ours = np.median(times)
    print(
        f"{engine}: {ours / 1000:.2f} s, {baseline / ours:.1f}x, "
        f"{1 - in_network / ours:.1%} outside the network",
        flush=True,
    )
