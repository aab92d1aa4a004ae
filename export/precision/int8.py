"""INT8 stages: calibrated, and gated on their noise as well as on the score."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from lfrt.calibration.layers import Quantised
from lfrt.calibration.qdq import with_qdq, with_unsigned, worth_unsigned
from lfrt.calibration.search import OBSERVED_SAMPLES, BudgetError, Calibration, calibrate
from lfrt.calibration.sensitivity import Sample
from lfrt.calibration.simulator import Simulator
from lfrt.core.aliases import Arrays
from lfrt.core.errors import Error
from lfrt.core.metrics import psnr
from lfrt.core.precisions import FP32, INT8
from lfrt.export.checks.cases import Case, luma_in, with_images, with_useful_truth
from lfrt.export.checks.scenes import Scenes
from lfrt.export.planes import graph_inputs, graph_outputs
from lfrt.export.precision.range_watch import watches_for
from lfrt.export.precision.variants import Variants
from lfrt.graphs.graph import names_of, to_proto
from lfrt.model import DENSE
from lfrt.runtime.bundle.gates import ASSUMED_SCORE_DB, budget_db
from lfrt.runtime.bundle.manifest import UNSIGNED

# The share of the budget that the search may spend. The rest is for scenes that it never saw.
MARGIN = 0.6
BEST_SCORE_DB = 46  # of real scenes; a flat crop scores more, and would outweigh all the others
CALM_SCENES = 6
CALIBRATED_VIEWS = 6  # in each crop, of a model that takes positions
FINE_TUNING_CROPS = 64
FINE_TUNING_STEPS = 300
FINE_TUNING_FLOPS = 1e6  # for a pixel position; for a dearer network, the user must ask

LARGER_BUDGETS = (0.15, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10)
INT8_SPEED = 2  # times that of FP16, on a GPU's tensor cores

Inference = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class _Gate:
    """The frames on which INT8's noise must fit its budget."""

    cases: Sequence[Case]
    budget: float

    def holds(self, run: Inference, margin: float = MARGIN) -> bool:
        results = ((case, run(case.reference.inputs)) for case in self.cases)
        return all(_quiet_enough(*pair, self.budget, margin) for pair in results)

    def smallest_budget(self, run: Inference) -> float | None:
        results = [(case, run(case.reference.inputs)) for case in self.cases]
        larger = (budget for budget in LARGER_BUDGETS if budget > self.budget)
        return next((b for b in larger if all(_quiet_enough(*r, b, MARGIN) for r in results)), None)


def add_int8(
    variants: Variants, scenes: Scenes, steps: int | None, progress: Callable[[str], object]
) -> Calibration:
    scenes = replace(scenes, source=variants.source)
    calm = [] if variants.source.random_weights else with_useful_truth(scenes.calm(CALM_SCENES, 2))

    # The user's scenes may all be soft, or all be hard. These cover both ends.
    sharp = (
        with_useful_truth(replace(scenes, paths=[]).gate_cases(variants.manifest.flops()))
        if scenes.paths and calm
        else []
    )

    noisy = scenes.noisy() if calm else []
    cases = [*calm, *sharp, *noisy, *variants.gate_cases] if calm else []
    gate = _Gate(cases, budget_db(INT8, variants.max_loss))
    found = _calibrated(variants, scenes, steps, gate, noisy, progress)
    manifest = variants.manifest
    for variant in dict.fromkeys(manifest.variant(INT8, on_gpu) for on_gpu in (False, True)):
        for index in range(len(manifest.stages)):
            in_floats = variants.files[manifest.stage_file(variant.floats.name, index)]
            file = manifest.stage_file(variant.name, index)
            variants.files[file] = with_qdq(in_floats, found.layers)
    worst = ", ".join([row.module for row in found.ranking if row.int8][:3])
    progress("Checking INT8 against the source")
    with variants.trial(INT8) as starter, starter(None) as engine:
        variants.admit(
            INT8,
            lambda inputs: engine.raw(inputs, 0),
            lambda _: f"most error comes from {worst}",
            noisy,
        )
    if wide := worth_unsigned(found.layers):
        _add_unsigned(variants, wide, gate)
    watches = watches_for(case.reference.inputs for case in (*cases, *variants.stored))
    description = variants.manifest.description
    watching = replace(description, watches=(*description.watches, *watches))
    variants.manifest = replace(variants.manifest, description=watching)
    return found


def _quiet_enough(case: Case, results: Arrays, budget: float, margin: float) -> bool:
    """Noise may happen to help one scene's score, so its own size must fit the budget too.

    `margin` is the share of the budget that the score may lose. The noise always gets `MARGIN`.
    """
    score = case.score()
    if score is None:
        return case.gate(results, INT8, MARGIN * budget).passed
    noise = psnr(luma_in(results[DENSE]), luma_in(case.reference.dense))
    expected = 10 * math.log10(1 + 10 ** ((min(score, BEST_SCORE_DB) - noise) / 10))
    return expected <= MARGIN * budget and (
        score > BEST_SCORE_DB or case.gate(results, INT8, margin * budget).passed
    )


def _calibrated(
    variants: Variants,
    scenes: Scenes,
    steps: int | None,
    gate: _Gate,
    noisy: Sequence[Case],
    progress: Callable[[str], object],
) -> Calibration:
    description = variants.converted.description
    graph = variants.converted.graph
    if steps is None:
        steps = FINE_TUNING_STEPS if variants.manifest.flops() <= FINE_TUNING_FLOPS else 0
    count = FINE_TUNING_CROPS if steps else OBSERVED_SAMPLES
    users = scenes.crops(count)
    calm = scenes.calm(count // 4, 3)
    sharp = replace(scenes, paths=[]).crops(count)
    # Whatever the user's own scenes are like, a quarter of the crops are sharp and a quarter calm.
    crops = with_useful_truth(
        [(users[n], sharp[n], users[n], calm[n // 4])[n % 4] for n in range(count)]
    )
    samples = [
        Sample(
            graph_inputs(case.reference.inputs, description, CALIBRATED_VIEWS),
            10 ** (-min(case.score() or ASSUMED_SCORE_DB, BEST_SCORE_DB) / 10),
        )
        for case in crops
    ]
    ends = names_of([*graph.inputs, *graph.outputs])
    model = to_proto(graph, dict.fromkeys(ends, (np.float32, None)))
    try:
        simulator = Simulator(model.SerializeToString(), samples[0].inputs)
    except Error as error:
        cause = str(error).removesuffix(" Use onnxruntime.")
        raise Error(
            f"INT8 is calibrated through PyTorch. {cause} Leave --precision out."
        ) from error

    def simulated(inputs: Arrays) -> Arrays:
        values = simulator.outputs(graph_inputs(inputs, description))
        size = next(iter(inputs.values())).shape[2:4]
        return graph_outputs({name: v.numpy() for name, v in values.items()}, description, size)

    flats: Sequence[Arrays] = [
        with_images(np.full_like(luma_in(crops[0].reference.views), v), description) for v in (0, 1)
    ]
    unclipped = [*flats, *(case.reference.inputs for case in noisy)]
    try:
        return calibrate(
            simulator,
            samples,
            lambda: gate.holds(simulated),
            barely_holds=lambda: gate.holds(simulated, 1),
            extremes=[graph_inputs(frame, description, CALIBRATED_VIEWS) for frame in unclipped],
            steps=steps,
            seed=scenes.seed,
            progress=progress,
        )
    except BudgetError as error:
        with torch.no_grad():
            budget = gate.smallest_budget(simulated)
        raise Error(f"{error} {_remedy(variants, budget, simulator.share())}") from error


def _remedy(variants: Variants, budget: float | None, share: float) -> str:
    otherwise = f"Otherwise use --precision {variants.manifest.precisions[-1]}."
    if budget is None:
        return f"No --max-loss up to {LARGER_BUDGETS[-1]} would build. {otherwise}"
    speed = 1 / (1 - share + share / INT8_SPEED)
    return (
        f"--max-loss {budget:g} would build with {share:.0%} or more, which by counted "
        f"multiply-adds is up to {speed:.1f} times as fast as FP16 on a GPU. {otherwise}"
    )


def _add_unsigned(
    variants: Variants,
    layers: Mapping[str, Quantised],
    gate: _Gate,
) -> None:
    """It rounds more than the other INT8 stages, so it passes the same gate or is left out."""
    manifest = variants.manifest
    stages = {
        manifest.stage_file(UNSIGNED, index): with_unsigned(
            variants.files[manifest.stage_file(FP32.name, index)], layers
        )
        for index in range(len(manifest.stages))
    }
    variants.files |= stages
    with variants.trial(INT8) as starter, starter(None) as engine:
        floor = manifest.floors[INT8.name]
        passed = gate.holds(lambda inputs: engine.raw(inputs, 0)) and all(
            case.compare(engine.raw(case.reference.inputs, 0), floor).passed
            for case in variants.stored
        )
    if passed:
        variants.notes.append(
            f"ONNX Runtime runs the {len(layers)} widest of those layers in INT8."
        )
    else:
        variants.files = {name: data for name, data in variants.files.items() if name not in stages}
        variants.notes.append(
            "ONNX Runtime's fast INT8 misses the gate, so it gains no speed there."
        )
