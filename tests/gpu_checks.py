"""The checks for a machine with a GPU, from a bare checkout: python -m tests.gpu_checks NAME

Each ends within eight minutes. The most valuable steps come first, every line is written as it
comes, and a failure stops nothing. With --simulated, the same steps run on the simulated device.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

SECONDS = 465
PYTEST = "-m pytest --verbose --tb=short -p no:cacheprovider -m"
SANITIZER = "compute-sanitizer --error-exitcode 1 --report-api-errors no --target-processes all"


def pytest(files, only=""):
    return [*PYTEST.split(), "gpu and not latency and not slow", *files.split(), "-k", only]


def benchmark(name):
    return ["-m", "benchmarks.gpu", name]


# Each step, and the most seconds that it may take.
CHECKS = {
    "correctness": [
        (pytest("tests/nets/test_live.py"), 100),
        (pytest("tests/parity/test_accuracy.py", "shipped"), 150),
        (pytest("tests/kernels tests/runtime/test_cameras.py"), 80),
        (pytest("tests/runtime/test_gpu.py tests/runtime/test_fused.py"), 200),
        (pytest("tests/parity/test_accuracy.py", "not shipped and not int8"), 150),
        (pytest("tests/export/test_pipeline.py tests/commands/test_examples.py"), 200),
    ],
    "speed": [
        (benchmark(name), most)
        for name, most in (
            ("live", 150),
            ("paper", 220),
            ("layouts", 40),
            ("peers", 200),
            ("guided", 150),
        )
    ],
    "sanitizer": [
        (pytest("tests/kernels"), 200),
        (pytest("tests/nets/test_live.py", "None"), 150),
        (pytest("tests/runtime/test_fused.py"), 200),
    ],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CHECKS)
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument(
        "--log", type=Path, default=os.devnull, help="also append every line to this file"
    )
    options, deadline, failures = parser.parse_args(), time.monotonic() + SECONDS, 0
    python = [sys.executable, "-u", *["-m", "tests.support.rehearsal"] * options.simulated]
    before = SANITIZER.split() if options.name == "sanitizer" and not options.simulated else []
    with options.log.open("a", buffering=1) as log:

        def say(line):
            print(line, end="", flush=True)
            log.write(line)

        for step, most in CHECKS[options.name]:
            seconds = 3600 if options.simulated else int(min(most, deadline - time.monotonic()))
            status = "no time was left"
            say(f"\n== {' '.join(step[-3:])}\n")
            if seconds > 5:
                command = ["timeout", "--kill-after=3", str(seconds), *before, *python, *step]
                with subprocess.Popen(
                    command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
                ) as process:
                    for line in process.stdout:
                        say(line)
                status = process.returncode
            failures += status != 0
            say(f"== {'passed' if status == 0 else f'FAILED ({status})'}\n")
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
