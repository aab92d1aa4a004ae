import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from lfrt.cli import main

CHECKOUT = Path(__file__).parents[2]
WITH_CHECKOUT = {**os.environ, "PYTHONPATH": str(CHECKOUT)}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def run_lfrt(capsys, *arguments):
    """The command, in this process."""
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.setattr(sys, "argv", ["lfrt", *map(str, arguments)])
        # Keep the process's own logging and signals as they are.
        patch.setattr("lfrt.core.terminal._take_over_process", lambda: None)
        main()
    return Outcome(ending.value.code or 0, *capsys.readouterr())
