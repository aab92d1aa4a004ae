"""Peak resident memory of one frame, less its input and result, against the limit. Linux only."""

import argparse
import re
import sys
import time
from pathlib import Path

import numpy as np

import lfrt
from lfrt.core.units import format_bytes, parse_bytes, parse_pair


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--size", default="1920x1080")
    parser.add_argument("--memory-limit", default="2GB")
    parser.add_argument("--backend", default="auto")
    parser.add_argument(
        "--beyond-start-up", action="store_true", help="leave out Python and the libraries too"
    )
    options = parser.parse_args()
    width, height = parse_pair(options.size, "--size", "1920x1080")
    limit = parse_bytes(options.memory_limit)
    with lfrt.load(
        options.bundle, backend=options.backend, device="cpu", memory_limit=limit
    ) as engine:
        engine.warm_up((8, 8))
        start_up = status("VmRSS") if options.beyond_start_up else 0
        cameras = engine.manifest.description.grid.cameras
        frame = np.random.default_rng(0).integers(
            256, size=(*cameras, height, width, 3), dtype=np.uint8
        )
        started = time.perf_counter()
        result = engine(frame)
        seconds = time.perf_counter() - started
    peak, plan = status("VmHWM") - start_up - frame.nbytes - result.nbytes, engine.plan
    recomputed = sum(len(each.stages) for each in plan.passes) > len(engine.manifest.stages)
    print(engine)
    print(
        f"{len(plan.passes[-1].tiles)} tiles of {plan.window[1]}x{plan.window[0]}, {seconds:.0f} s"
    )
    print(f"features between stages: {'recomputed' if recomputed else 'kept'}")
    print("peak {}, planned {}, limit {}".format(*map(format_bytes, (peak, plan.memory, limit))))
    sys.exit(peak > limit)


if __name__ == "__main__":
    main()
