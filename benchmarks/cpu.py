"""RGB frames on the CPU, beside the module's stock export in the same precision."""

import argparse
from functools import partial

import numpy as np

import lfrt
from lfrt.commands.parsing import size
from lfrt.core.scenes.generator import generate
from lfrt.evaluation.contenders import own_source, source_of
from lfrt.evaluation.stock import stock_time
from lfrt.evaluation.timing import milliseconds
from lfrt.runtime.bundle.folder import open_bundle

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("runs", nargs="+", help="each as MODEL:BACKEND:PRECISION")
parser.add_argument("--size", default="512x512", type=size)
parser.add_argument("--stereo", action="store_true", help="make two views only")
parser.add_argument(
    "--alone", action="store_true", help="compare with the first run, not with stock"
)
options = parser.parse_args()
select = [(3, 1), (3, 5)] if options.stereo else None
first = None
for model, backend, precision in (run.rsplit(":", 2) for run in options.runs):
    with lfrt.load(model, backend=backend, device="cpu", precision=precision) as engine:
        side = engine.manifest.description.grid.cameras[0]
        frame = generate((1, 7), *options.size, side, max_disparity=9 / (side - 1))
        engine.warm_up(options.size, select=select)
        ours = np.median(milliseconds(partial(engine, frame, select=select), 3, least=2))
        phases = {name: round(each.p50) for name, each in engine.stats.times.items()}
    first = first or ours
    if options.alone:
        peer = {"protocol": "the first", "precision": "its own", "ms": first}
    else:
        bundle = open_bundle(model)
        peer = stock_time(
            source_of(bundle, own_source(bundle)), options.size, engine.backend, "cpu", precision, 0
        )
    print(
        f"{engine}: {ours:.0f} ms, {peer['ms'] / ours:.2f}x {peer['protocol']} in "
        f"{peer['precision']} ({peer['ms']:.0f} ms); {phases}",
        flush=True,
    )
