"""How close to PyTorch each precision must come."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.metrics import psnr
from lfrt.runtime.bundle.folder import Reference


class Gate(NamedTuple):
    loss_db: float  # against ground truth
    fidelity_db: float  # against PyTorch, where there is no ground truth


GATES = {"fp16": Gate(0.02, 63), "bf16": Gate(0.02, 63), "int8": Gate(0.1, 56)}
FP32_ERROR = 1e-4  # of the output's range
TIED_FP32_DB = 80.0  # in its place, where an arg-max picks among near-ties
LEAST_RANGE = 0.01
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


def budget_db(precision: str, max_loss: float | None) -> float:
    return max_loss or GATES[precision].loss_db


def fidelity_floor(precision: str, max_loss: float | None) -> float:
    """The PSNR against PyTorch at which noise costs a 40 dB model its budget."""
    if max_loss is None:
        return GATES[precision].fidelity_db
    return ASSUMED_SCORE_DB - 10 * math.log10(math.expm1(min(max_loss, 999) * math.log(10) / 10))


def judge(case: str, result: NDArray[Any], reference: Reference, floor: float | None) -> Check:
    """By PSNR against the reference, or with no `floor` by FP32's gate on the largest error.

    A flat frame has no range of its own, so it is judged on that of a picture, 0 to 1.
    """
    extent = max(float(np.ptp(reference.dense)), LEAST_RANGE if np.ptp(reference.views) else 1.0)
    error = float(np.abs(result - reference.dense).max()) / extent
    fidelity = psnr(result, reference.dense)
    if floor is None:
        return Check(case, error, fidelity, None, f"error ≤ {FP32_ERROR:g}", error <= FP32_ERROR)
    return Check(case, error, fidelity, None, f"≥ {floor:.1f} dB", fidelity >= floor)
