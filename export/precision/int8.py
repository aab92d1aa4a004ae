"""INT8 stages: calibrated, and gated on their noise as well as on the score."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lfrt.calibration.layers import Quantised
from lfrt.calibration.qdq import with_qdq, with_unsigned, worth_unsigned
from lfrt.calibration.search import OBSERVED_SAMPLES, Calibration, calibrate
from lfrt.calibration.sensitivity import Sample
from lfrt.calibration.simulator import Simulator
from lfrt.core.errors import Error
from lfrt.core.metrics import psnr
from lfrt.export.checks.cases import Case, luma_in, with_images, with_useful_truth
from lfrt.export.checks.scenes import Scenes
from lfrt.export.planes import graph_inputs, graph_outputs
from lfrt.export.precision.variants import Variants
from lfrt.model import DENSE
from lfrt.runtime.bundle.folder import Arrays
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

Run = Callable[[Arrays], Arrays]


def add_int8(
    made: Variants, scenes: Scenes, steps: int | None, progress: Callable[[str], object]
) -> Calibration:
    scenes = replace(scenes, source=made.source)
    calm = [] if made.source.random_weights else with_useful_truth(scenes.calm(CALM_SCENES, 2))

    # The user's scenes may all be soft, or all be hard. These cover both ends.
    sharp = (
        with_useful_truth(replace(scenes, paths=[]).gate_cases(made.manifest.flops()))
        if scenes.paths and calm
        else []
    )

    def holds(run: Run, margin: float) -> bool:
        budget = budget_db("int8", made.max_loss)
        results = ((case, run(case.reference.inputs)) for case in (*calm, *sharp, *made.gate_cases))
        return made.source.random_weights or all(
            _quiet_enough(*pair, budget, margin) for pair in results
        )

    found, manifest = _calibrated(made, scenes, steps, holds, progress), made.manifest
    for on_gpu, around in ((False, "fp32"), (True, manifest.precisions[-1])):
        for index in range(len(manifest.stages)):
            stage = with_qdq(made.files[manifest.stage_file(around, index)], found.layers)
            made.files[manifest.stage_file(manifest.variant("int8", on_gpu), index)] = stage
    worst = ", ".join([row.module for row in found.ranking if row.int8][:3])
    progress("Checking INT8 against the source")
    with made.trial("int8") as starter, starter(None) as engine:
        made.admit(
            "int8", lambda inputs: engine.raw(inputs, 0), lambda _: f"most error comes from {worst}"
        )
    if wide := worth_unsigned(found.layers):
        _add_unsigned(made, wide, holds)
    return found


def _quiet_enough(case: Case, results: Arrays, budget: float, margin: float) -> bool:
    """Noise may happen to help one scene's score, so its own size must fit the budget too.

    `margin` is the share of the budget that the score may lose. The noise always gets `MARGIN`.
    """
    score = case.score()
    if score is None:
        return case.gate(results, "int8", MARGIN * budget).passed
    noise = psnr(luma_in(results[DENSE]), luma_in(case.reference.dense))
    expected = 10 * math.log10(1 + 10 ** ((min(score, BEST_SCORE_DB) - noise) / 10))
    return expected <= MARGIN * budget and (
        score > BEST_SCORE_DB or case.gate(results, "int8", margin * budget).passed
    )


def _calibrated(
    made: Variants,
    scenes: Scenes,
    steps: int | None,
    holds: Callable[[Run, float], bool],
    progress: Callable[[str], object],
) -> Calibration:
    description, graph = made.converted.description, made.converted.graph
    if steps is None:
        steps = FINE_TUNING_STEPS if made.manifest.flops() <= FINE_TUNING_FLOPS else 0
    count = FINE_TUNING_CROPS if steps else OBSERVED_SAMPLES
    own, calm = scenes.crops(count), scenes.calm(count // 4, 3)
    sharp = replace(scenes, paths=[]).crops(count)
    # Whatever the user's own scenes are like, a quarter of the crops are sharp and a quarter calm.
    crops = with_useful_truth(
        [(own[n], sharp[n], own[n], calm[n // 4])[n % 4] for n in range(count)]
    )
    samples = [
        Sample(
            graph_inputs(case.reference.inputs, description, CALIBRATED_VIEWS),
            10 ** (-min(case.score() or ASSUMED_SCORE_DB, BEST_SCORE_DB) / 10),
        )
        for case in crops
    ]
    model = graph.to_proto(dict.fromkeys([*graph.inputs, *graph.outputs], (np.float32, None)))
    try:
        simulator = Simulator(model.SerializeToString(), samples[0].inputs)
    except Error as error:
        cause = str(error).removesuffix(" Use onnxruntime.")
        raise Error(f"INT8 is calibrated through PyTorch. {cause} Build it in fp16.") from error

    def simulated(inputs: Arrays) -> Arrays:
        values = simulator.outputs(graph_inputs(inputs, description))
        size = next(iter(inputs.values())).shape[2:4]
        return graph_outputs({name: v.numpy() for name, v in values.items()}, description, size)

    flats: Sequence[Arrays] = [
        with_images(np.full_like(luma_in(crops[0].reference.views), v), description) for v in (0, 1)
    ]
    extremes = [graph_inputs(flat, description, CALIBRATED_VIEWS) for flat in flats]
    return calibrate(
        simulator,
        samples,
        lambda: holds(simulated, MARGIN),
        barely_holds=lambda: holds(simulated, 1),
        extremes=extremes,
        steps=steps,
        seed=scenes.seed,
        progress=progress,
    )


def _add_unsigned(
    made: Variants,
    layers: Mapping[str, Quantised],
    holds: Callable[[Run, float], bool],
) -> None:
    """It rounds more than the other INT8 stages, so it passes the same gate or is left out."""
    manifest = made.manifest
    stages = {
        manifest.stage_file(UNSIGNED, index): with_unsigned(
            made.files[manifest.stage_file("fp32", index)], layers
        )
        for index in range(len(manifest.stages))
    }
    made.files |= stages
    with made.trial("int8") as starter, starter(None) as engine:
        floor = manifest.floors["int8"]
        passed = holds(lambda inputs: engine.raw(inputs, 0), MARGIN) and all(
            case.compare(engine.raw(case.reference.inputs, 0), floor).passed for case in made.stored
        )
    if passed:
        made.notes.append(f"ONNX Runtime runs the {len(layers)} widest of those layers in INT8.")
    else:
        made.files = {name: data for name, data in made.files.items() if name not in stages}
        made.notes.append("ONNX Runtime's fast INT8 misses the gate, so it gains no speed there.")
