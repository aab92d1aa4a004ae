"""Other people's networks in FP32, beside their stock export on OpenVINO, and beside ncnn.

Run it where their code imports. ncnn needs `pip install ncnn pnnx`.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import lfrt
from lfrt.commands.parsing import size
from lfrt.core.threads import usable_cores
from lfrt.evaluation.contenders import source_of
from lfrt.evaluation.stock import PEERS, plain_module
from lfrt.evaluation.timing import milliseconds
from lfrt.runtime.bundle.folder import open_bundle

TURNS = 3
SECONDS_A_TURN = 0.3
CONVERSION_SECONDS = 60

# In a process of its own, since ncnn crashes on some of what pnnx writes.
ON_NCNN = """
import sys, time, ncnn, numpy as np
net = ncnn.Net()
net.opt.num_threads = int(sys.argv[1])
net.opt.use_fp16_storage = net.opt.use_bf16_storage = net.opt.use_fp16_arithmetic = False
assert net.load_param("net.ncnn.param") == net.load_model("net.ncnn.bin") == 0
given, expected = np.load("given.npy")[0], np.load("expected.npy")
times = []
for _ in range(4):
    started = time.perf_counter()
    with net.create_extractor() as extractor:
        extractor.input("in0", ncnn.Mat(given))
        made = np.array(extractor.extract("out0")[1])
    times.append(time.perf_counter() - started)
assert np.abs(made.ravel() - expected.ravel()).max() < 1e-3 * np.ptp(expected)
print(1000 * np.median(times[1:]))
"""


def ncnn_ms(source, frame_size):
    """None if the network does not convert, or if its result is wrong."""
    import pnnx

    module, inputs = plain_module(source, frame_size)
    converter = Path(pnnx.__file__).with_name("pnnx")
    shape = str(list(inputs[0].shape)).replace(" ", "")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        torch.jit.trace(module, inputs, check_trace=False).save(f"{folder}/net.pt")
        np.save(f"{folder}/given.npy", inputs[0].contiguous())
        np.save(f"{folder}/expected.npy", module(*inputs))
        run = partial(subprocess.run, cwd=folder, capture_output=True, timeout=CONVERSION_SECONDS)
        try:
            run([converter, "net.pt", f"inputshape={shape}", "fp16=0"])
            timed = run([sys.executable, "-c", ON_NCNN, str(usable_cores())])
        except subprocess.TimeoutExpired:
            return None
    return None if timed.returncode else float(timed.stdout.split()[-1])


def stock_runner(source, frame_size):
    """None if the stock export fails."""
    try:
        with torch.no_grad():
            return PEERS["openvino"](*plain_module(source, frame_size), "cpu", "fp32")
    except Exception:
        return None


def timed_in_turns(runners):
    """Each one's median. They take turns, since a shared machine's speed wanders."""
    times = [[] for _ in runners]
    for run in runners:
        run()
    for _ in range(TURNS):
        for run, found in zip(runners, times, strict=True):
            found += milliseconds(run, SECONDS_A_TURN)
    return [np.median(found) for found in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="+", help="each as BUNDLE=FILE.py:NAME")
    parser.add_argument("--size", default="32x32", type=size)
    parser.add_argument("--weights", type=Path, help="if the bundle's are not random")
    parser.add_argument("--ncnn", action="store_true")
    options = parser.parse_args()
    ratios = []
    for path, model in (network.split("=") for network in options.networks):
        bundle = open_bundle(path)
        source = source_of(bundle, model, options.weights, random_weights=not options.weights)
        stock = stock_runner(source, options.size)
        shape = *bundle.manifest.description.grid.cameras, *options.size
        frame = np.random.default_rng(0).random(shape, np.float32)
        with lfrt.load(path, device="cpu", precision="fp32", memory_limit="12GB") as engine:
            ours, *theirs = timed_in_turns([partial(engine, frame), *filter(None, [stock])])
        line = f"{Path(path).name}: {ours:.1f} ms on {engine.backend}"
        if theirs:
            ratios.append(theirs[0] / ours)
            line += f", {ratios[-1]:.2f}x stock"
        if options.ncnn:
            peer = ncnn_ms(source, options.size)
            line += f", {peer / ours:.2f}x ncnn" if peer else ", not on ncnn"
        print(line, flush=True)
    print(f"geometric mean against stock: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
