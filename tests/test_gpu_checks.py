import os
import sys

from tests import gpu_checks

TESTS = """
import time

def test_fails():
    assert "the reason" == ""

def test_hangs():
    time.sleep(60)
"""


def test_a_stopped_step_still_tells_its_failures_and_the_next_one_runs(tmp_path):
    (tmp_path / "test_slow.py").write_text(TESTS)
    steps = [
        gpu_checks.Step(
            6, [["-m", "pytest", "-c", os.devnull, "-p", "no:cacheprovider", str(tmp_path)]]
        ),
        gpu_checks.Step(9, [["-c", "print('later')"]]),
    ]
    lines = []
    assert gpu_checks.run_steps(steps, 30, [sys.executable], os.environ, lines.append) == 1
    assert "assert 'the reason' == ''" in "".join(lines)
    assert "later\n" in lines
