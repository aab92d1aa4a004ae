"""How close to PyTorch each precision must come."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfcore.metrics import psnr
from runtime.bundle import Reference

FP32_ERROR = 1e-4  # of the output's range
LEAST_RANGE = 0.01
MAX_LOSS_DB = 0.02
MIN_FIDELITY_DB = 63.0
ASSUMED_SCORE_DB = 40.0
CHECK_COLUMNS = ("frame", "error / range", "dB against source", "dB lost", "gate", "")


@dataclass(frozen=True)
class Check:
    """One comparison with PyTorch."""

    case: str
    error: float  # the largest difference, as a share of the output's range
    fidelity_db: float
    loss_db: float | None  # against ground truth, where there is some
    gate: str
    passed: bool

    def row(self) -> tuple[str, ...]:
        loss = "" if self.loss_db is None else f"{self.loss_db:.4f}"
        verdict = "passed" if self.passed else "MISSED"
        return self.case, f"{self.error:.1e}", f"{self.fidelity_db:.1f}", loss, self.gate, verdict


def fidelity_floor(max_loss: float | None) -> float:
    """The PSNR against PyTorch at which noise costs a 40 dB model `max_loss`."""
    if max_loss is None:
        return MIN_FIDELITY_DB
    return ASSUMED_SCORE_DB - 10 * math.log10(math.expm1(min(max_loss, 999) * math.log(10) / 10))


def judge(
    case: str,
    result: NDArray[Any],
    reference: Reference,
    precision: str,
    max_loss: float | None = None,
    loss_db: float | None = None,
) -> Check:
    """A flat frame has no range of its own, so it is judged on that of a picture, 0 to 1."""
    own_range = float(np.ptp(reference.dense))
    extent = max(own_range, LEAST_RANGE if np.ptp(reference.views) else 1.0)
    error = float(np.abs(result - reference.dense).max()) / extent
    fidelity = psnr(result, reference.dense)
    if precision == "fp32":
        gate, passed = f"error ≤ {FP32_ERROR:g}", error <= FP32_ERROR
    elif loss_db is None:
        floor = fidelity_floor(max_loss)
        gate, passed = f"≥ {floor:.1f} dB", fidelity >= floor
    else:
        budget = MAX_LOSS_DB if max_loss is None else max_loss
        gate, passed = f"loss ≤ {budget:g} dB", loss_db <= budget
    return Check(case, error, fidelity, loss_db, gate, passed)
