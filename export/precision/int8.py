"""The INT8 calibration of a converted network, under its gate."""

from collections.abc import Callable, Sequence

import numpy as np

from lfrt.calibration.search import OBSERVED_SAMPLES, Calibration, calibrate
from lfrt.calibration.sensitivity import Sample
from lfrt.calibration.simulator import Simulator
from lfrt.core.errors import Error
from lfrt.export.checks.cases import Case, with_useful_truth
from lfrt.export.checks.scenes import Scenes
from lfrt.export.frontend.convert import Converted
from lfrt.export.frontend.module_layout import dense_views, graph_inputs
from lfrt.runtime.bundle.gates import ASSUMED_SCORE_DB, budget_db

# The share of the budget that the search may spend. The rest is for scenes that it never saw.
MARGIN = 0.6
BEST_SCORE_DB = 47  # a flat crop would otherwise outweigh all the others
CALIBRATED_VIEWS = 6  # of a positional model, in each crop
FINE_TUNING_CROPS = 64
FINE_TUNING_STEPS = 300
FINE_TUNING_FLOPS = 1e6  # for a pixel position; for a dearer network, the user must ask


def calibrated(
    converted: Converted,
    scenes: Scenes,
    gate: Sequence[Case],
    *,
    flops: float,
    max_loss: float | None,
    steps: int | None,
    progress: Callable[[str], object],
) -> Calibration:
    geometry, graph, untrained = (
        converted.geometry,
        converted.graph,
        converted.source.random_weights,
    )
    if steps is None:
        steps = FINE_TUNING_STEPS if flops <= FINE_TUNING_FLOPS else 0
    crops = with_useful_truth(scenes.crops(FINE_TUNING_CROPS if steps else OBSERVED_SAMPLES))
    samples = [
        Sample(
            graph_inputs(case.reference.views, geometry, CALIBRATED_VIEWS),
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

    def holds_on(case: Case) -> bool:
        views = case.reference.views
        result = dense_views(
            simulator.run(graph_inputs(views, geometry)).numpy(), geometry, views.shape[2:]
        )
        return case.gate(result, "int8", MARGIN * budget_db("int8", max_loss)).passed

    def holds() -> bool:
        return untrained or all(map(holds_on, gate))

    flat = crops[0].reference.views
    extremes = [graph_inputs(np.full_like(flat, v), geometry, CALIBRATED_VIEWS) for v in (0, 1)]
    return calibrate(
        simulator,
        samples,
        holds,
        extremes=extremes,
        steps=steps,
        seed=scenes.seed,
        progress=progress,
    )
