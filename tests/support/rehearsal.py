"""Runs `-m MODULE ARGUMENTS` as if the simulated device were this machine's GPU."""

import os
import runpy
import sys

import pytest

from tests.support.rig import REHEARSAL, simulate

os.environ[REHEARSAL] = "1"
sys.argv = sys.argv[2:]
if sys.argv[0] != "pytest":  # each test gets a device of its own
    simulate(pytest.MonkeyPatch(), None, torch_too=True)
if sys.argv[0].startswith("benchmarks"):
    sys.argv.append("--small")
runpy.run_module(sys.argv[0], run_name="__main__")
