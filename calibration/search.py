"""From a float graph to as much INT8 as the picture allows."""

import bisect
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from lfrt.calibration import ranges
from lfrt.calibration.fine_tuning import fine_tune
from lfrt.calibration.layers import LEVELS, QuantisableConv, Quantised
from lfrt.calibration.rounding import correct_biases, round_with_feedback
from lfrt.calibration.sensitivity import Sample, harms, relative_error
from lfrt.calibration.simulator import Inputs, Simulator
from lfrt.calibration.statistics import Statistics, observe
from lfrt.core.errors import Error

OBSERVED_SAMPLES = 24
JUDGED_SAMPLES = 8
MIN_SHARE = 0.2  # with less in INT8, the conversions cost what it saves
GOOD_SHARE = 0.82  # of the candidates; short of it, fine-tuning is worth its time


class BudgetError(Error):
    """Too little runs in INT8 within the budget. The simulator is left with a useful share."""


class Ranked(NamedTuple):
    layer: str
    module: str
    harm: float  # its share of the error that all the candidates add
    saving: float  # its share of the multiply-adds
    int8: bool


@dataclass(frozen=True)
class Calibration:
    layers: dict[str, Quantised]
    share: float  # of the convolutions' multiply-adds, in INT8
    method: str
    method_errors: dict[str, float]
    fine_tuning_steps: int
    ranking: list[Ranked]  # the most harm for the least saving first

    def summary(self) -> dict[str, Any]:
        """All but the integers and scales, which the stages hold."""
        facts = {name: value for name, value in vars(self).items() if name != "layers"}
        return {**facts, "ranking": [row._asdict() for row in self.ranking]}


def calibrate(
    simulator: Simulator,
    samples: Sequence[Sample],
    holds: Callable[[], bool],
    *,
    barely_holds: Callable[[], bool],
    extremes: Sequence[Inputs] = (),
    steps: int,
    seed: int,
    progress: Callable[[str], object],
) -> Calibration:
    """`holds` says whether the simulator, as it stands, keeps the budget on held-back frames.

    `barely_holds` leaves less to spare, and is asked only if too little runs in INT8 otherwise.
    No range clips what the `extremes` reach, so dim scenes do not make a bright frame darken.
    """
    _enable(simulator.layers)
    if not simulator.layers or simulator.share() < MIN_SHARE:
        raise Error(
            "Too little of this network can run in INT8 to make it faster. Leave --precision out."
        )
    observed = [s.inputs for s in samples[:OBSERVED_SAMPLES]]
    judged = samples[:JUDGED_SAMPLES]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        progress("Measuring ranges")
        statistics = observe(simulator, observed, extremes)
        errors = {method: _try(simulator, statistics, method, judged) for method in ranges.METHODS}
        method = min(errors, key=errors.__getitem__)
        _set_ranges(simulator, statistics, method)
        progress("Rounding weights")
        for layer in simulator.layers:
            round_with_feedback(layer, statistics.moments[layer])
        correct_biases(simulator, observed[:JUDGED_SAMPLES])
        progress("Ranking layers")
        ranked = samples[:OBSERVED_SAMPLES]
        base = Calibration({}, 0, method, errors, 0, [])
        order = _worst_first(simulator, ranked)
        best = _searched(simulator, order, holds, base)
        aim = GOOD_SHARE * sum(layer.multiply_adds for layer in order) / simulator.multiply_adds
        if steps and best.share < aim:
            # The worst few go back to float anyway, so the tuning is spent on the others.
            _enable_share(simulator, order, aim)
            fine_tune(simulator, samples, steps, progress)
            base = replace(base, fine_tuning_steps=steps)
            tuned = _searched(simulator, _worst_first(simulator, ranked), holds, base)
            best = max(best, tuned, key=lambda candidate: candidate.share)
        if best.share < MIN_SHARE:
            best = _searched(simulator, _worst_first(simulator, ranked), barely_holds, base)
    if best.share < MIN_SHARE:
        _enable_share(simulator, _worst_first(simulator, ranked), aim)
        raise BudgetError(
            f"Only {best.share:.0%} of the multiply-adds can run in INT8 within the budget, which "
            "is no faster than float."
        )
    return best


def _enable(layers: Iterable[QuantisableConv], returned: int = 0) -> None:
    for index, layer in enumerate(layers):
        layer.enabled = index >= returned


def _enable_share(
    simulator: Simulator, worst_first: Collection[QuantisableConv], share: float
) -> None:
    for returned in reversed(range(len(worst_first))):
        _enable(worst_first, returned)
        if simulator.share() >= share:
            return


def _set_ranges(simulator: Simulator, statistics: Statistics, method: str) -> None:
    for source, layer in {layer.source: layer for layer in simulator.layers}.items():
        clips = statistics.peaks[source] * ranges.METHODS[method](statistics.counts[source])
        clips = clips.maximum(statistics.unclipped.get(source, clips))
        # A channel that was nearly silent here may not be so elsewhere.
        layer.log_gains.copy_((LEVELS / clips.clamp(min=clips.max() / 32)).log())


@torch.no_grad()
def _try(
    simulator: Simulator, statistics: Statistics, method: str, samples: Sequence[Sample]
) -> float:
    _set_ranges(simulator, statistics, method)
    return max(float(relative_error(simulator, sample)) for sample in samples)


def _worst_first(simulator: Simulator, samples: Sequence[Sample]) -> dict[QuantisableConv, float]:
    """Each layer's harm, in order of harm done for work saved."""
    return dict(
        sorted(harms(simulator, samples).items(), key=lambda it: -it[1] / it[0].multiply_adds)
    )


def _searched(
    simulator: Simulator,
    harm: dict[QuantisableConv, float],
    holds: Callable[[], bool],
    base: Calibration,
) -> Calibration:
    """Return the fewest of the worst layers to float that make the budget hold."""
    order = list(harm)

    def holds_without(count: int) -> bool:
        _enable(order, count)
        with torch.no_grad():
            return holds()

    returned = (
        0 if holds_without(0) else bisect.bisect(range(len(order)), False, 1, key=holds_without)
    )
    _enable(order, returned)
    total = sum(harm.values()) or 1
    ranking = [
        Ranked(
            ranked.name,
            ranked.module,
            harm[ranked] / total,
            ranked.multiply_adds / simulator.multiply_adds,
            ranked.enabled,
        )
        for ranked in order
    ]
    layers = {layer.name: layer.freeze() for layer in order[returned:]}
    return replace(base, layers=layers, share=simulator.share(), ranking=ranking)
