"""How close to PyTorch each precision must come."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.aliases import Arrays
from lfrt.core.metrics import PERFECT_DB, psnr
from lfrt.core.precisions import Precision
from lfrt.model import DENSE, Description
from lfrt.runtime.bundle.folder import Reference

# A map beside a picture is ill-defined wherever the picture is flat, so it gets this much slack.
SIDE_OUTPUT_DB = 25
# A map that is the result gets this much. The best networks find a disparity to about 30 dB of its
# span, where the gates assume 40 dB of a picture.
MAP_DB = 10
FLAT_FRAME_DB = 20  # of slack in FP32: a norm divides such a frame's rounding by almost nothing
FP32_ERROR = 1e-4  # of the output's range
TIED_FP32_DB = 80.0  # in its place, where an arg-max picks among near-ties
MIN_RANGE = 0.01
MAX_STORED_VALUES = 2**20  # of each output of a reference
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


def budget_db(precision: Precision, max_loss: float | None) -> float:
    assert precision.gate
    return max_loss or precision.gate.loss_db


def fidelity_floor(precision: Precision, max_loss: float | None) -> float:
    """The PSNR against PyTorch at which noise costs a 40 dB model its budget."""
    assert precision.gate
    if max_loss is None:
        return precision.gate.fidelity_db
    return ASSUMED_SCORE_DB - 10 * math.log10(math.expm1(min(max_loss, 999) * math.log(10) / 10))


def thinned(output: NDArray[Any]) -> NDArray[Any]:
    """Every few rows and columns of a large output. The step is odd, to meet every phase."""
    step = math.ceil((output.size / MAX_STORED_VALUES) ** 0.5) | 1
    return output[:, :, ::step, ::step]


def judge(
    case: str, results: Arrays, reference: Reference, description: Description, floor: float | None
) -> Check:
    """The worst of all outputs: by PSNR, or with no `floor` by FP32's gate on the largest error."""
    # A map is judged in its own units, which a frame with no depth does not show.
    maps = {port.name: port.range for port in description.outputs if port.colour == "map"}
    views = reference.views
    checks = []
    is_textured = np.ptp(views, (2, 3)).any()
    has_depth = np.ptp(views, (0, 1)).any() if views.shape[:2] != (1, 1) else is_textured
    for name, expected in reference.outputs.items():
        result = results[name] if results[name].shape == expected.shape else thinned(results[name])
        # A flat frame has no range of its own, so it is judged on that of a picture, 0 to 1.
        min_range = maps.get(name, MIN_RANGE if is_textured and name == DENSE else 1.0)
        extent = max(float(np.ptp(expected)), min_range)
        is_picture = name == DENSE and name not in maps
        if floor and not (is_picture or has_depth) and np.isfinite(result).all():
            # Where all the views are alike, every disparity is as right as any other.
            checks.append(Check(case, 0, PERFECT_DB, None, "finite", True))
            continue
        error = float(np.abs(result - expected).max()) / extent
        fidelity = psnr(result, expected, extent if name in maps else 1)
        label = case if name == DENSE else f"{case}, {name}"
        slack = 0 if name == DENSE else SIDE_OUTPUT_DB
        if floor is None:
            slack = max(slack, 0 if is_textured else FLAT_FRAME_DB)
            bound = FP32_ERROR * 10 ** (slack / 20)
            gate = f"error ≤ {bound:.1g}"
            passed = error <= bound
        else:
            is_reduced_map = name == DENSE and name in maps and floor < TIED_FP32_DB
            minimum = floor - (MAP_DB if is_reduced_map else slack)
            gate = f"≥ {minimum:.1f} dB"
            passed = fidelity >= minimum
        checks.append(Check(label, error, fidelity, None, gate, passed))
    return next((check for check in checks if not check.passed), checks[0])
