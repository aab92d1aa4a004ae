"""The checks for a machine with a GPU, from a bare checkout: python -m tests.gpu_checks NAME

`first` gives a picture and a time within a minute, and every check ends within eight. The most
valuable steps come first, every line is written as it comes, and a failure stops nothing. With
--simulated, the same steps run on the simulated device, within the same limits.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

PYTEST = "-m pytest --verbose --tb=short -p no:cacheprovider -m"
SANITIZER = "compute-sanitizer --error-exitcode 1 --report-api-errors no --target-processes all"
# On an interrupt, pytest still reports the failures so far, and Python says where it was.
STOP = ["timeout", "--signal=INT", "--kill-after=5"]
SHORTEST_STEP = 5


class Step(NamedTuple):
    seconds: int
    commands: list[list[str]]  # Python's arguments. They run side by side.


def pytest(seconds, files, only=""):
    arguments = [*PYTEST.split(), "gpu and not latency and not slow", *files.split(), "-k", only]
    return Step(seconds, [arguments])


def benchmark(seconds, *names, options=()):
    return Step(seconds, [["-m", "benchmarks.gpu", name, *options] for name in names])


# Each check's limit in seconds, and its steps.
CHECKS = {
    "first": (105, [benchmark(45, "first"), Step(60, [["-m", "lfrt", "doctor"]])]),
    "correctness": (
        465,
        [
            pytest(80, "tests/kernels tests/nets/test_live.py"),
            pytest(100, "tests/parity/test_accuracy.py", "shipped"),
            pytest(200, "tests/runtime/test_gpu.py tests/runtime/test_cameras.py"),
            pytest(100, "tests/nets/test_pair.py tests/runtime/test_large_frames.py"),
            pytest(150, "tests/runtime/test_fused.py tests/runtime/test_compiled.py"),
            pytest(100, "tests/parity/test_accuracy.py", "not shipped and not int8"),
            pytest(150, "tests/export/test_pipeline.py tests/commands/test_examples.py"),
        ],
    ),
    # Scheduling takes one core for each model, so both compile at once and fill the caches. They
    # are then timed one at a time.
    "speed": (
        465,
        [
            benchmark(465, "live", "paper", options=["--shared"]),
            benchmark(100, "live"),
            benchmark(100, "paper"),
            benchmark(30, "layouts"),
            benchmark(30, "input"),
        ],
    ),
    "peers": (465, [benchmark(330, "peers"), benchmark(300, "guided")]),
    "sanitizer": (
        465,
        [
            pytest(200, "tests/kernels"),
            pytest(150, "tests/nets/test_live.py", "None"),
            pytest(200, "tests/runtime/test_fused.py"),
        ],
    ),
}


def run_command(command, environment, say):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        for line in process.stdout:
            say(line)
    return process.returncode


def run_steps(steps, seconds, python, environment, say):
    """Returns how many failed."""
    deadline, failures = time.monotonic() + seconds, 0
    for step in steps:
        started = time.monotonic()
        limit = int(min(step.seconds, deadline - started))
        say(f"\n== {' & '.join(' '.join(command[-3:]) for command in step.commands)}\n")
        statuses = ["no time was left"]
        if limit > SHORTEST_STEP:
            commands = [[*STOP, str(limit), *python, *command] for command in step.commands]
            with ThreadPoolExecutor() as pool:
                statuses = list(pool.map(lambda c: run_command(c, environment, say), commands))
        failures += any(statuses)
        verdict = f"FAILED {statuses}" if any(statuses) else "passed"
        say(f"== {verdict}, in {time.monotonic() - started:.0f} of {limit} s\n")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CHECKS)
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--log", type=Path, default=os.devnull, help="append every line to this")
    parser.add_argument(
        "--caches",
        type=Path,
        help="a .tar.gz of the compilers' caches, which is read if it exists and then written",
    )
    options = parser.parse_args()
    python = [sys.executable, "-u"]
    if options.simulated:
        python += ["-m", "tests.support.rehearsal"]
    elif options.name == "sanitizer":
        python = [*SANITIZER.split(), *python]
    # Triton's cache holds its own paths, so the folder keeps its name from machine to machine.
    folder = Path(tempfile.gettempdir(), "lfrt-gpu-checks")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700)
    if options.caches and options.caches.exists():
        shutil.unpack_archive(options.caches, folder, filter="data")
    environment = os.environ | {"LFRT_CACHE": str(folder)}
    with options.log.open("a", buffering=1) as log:

        def say(line):
            print(line, end="", flush=True)
            log.write(line)

        seconds, steps = CHECKS[options.name]
        failures = run_steps(steps, seconds, python, environment, say)
    if options.caches:
        shutil.make_archive(str(options.caches).removesuffix(".tar.gz"), "gztar", folder)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
