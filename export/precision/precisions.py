"""A converted network's stages in each precision, added only once they pass their gate."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from lfrt.calibration.layers import Quantised
from lfrt.calibration.qdq import with_qdq, with_unsigned, worth_unsigned
from lfrt.calibration.search import Calibration
from lfrt.core.errors import Error
from lfrt.export.checks.cases import (
    Case,
    generated_case,
    ramp_case,
    stored_cases,
    with_useful_truth,
)
from lfrt.export.checks.parity import Starter, tiled_check, whole_checks
from lfrt.export.checks.scenes import Scenes
from lfrt.export.frontend.convert import CHECKED_SIZE, TRACED_SIZE, Converted
from lfrt.export.frontend.module_layout import graph_inputs
from lfrt.export.graph import Graph
from lfrt.export.precision.half import narrowing
from lfrt.export.precision.int8 import MARGIN, calibrated
from lfrt.runtime.bundle.folder import write_bundle
from lfrt.runtime.bundle.gates import Check, budget_db, fidelity_floor
from lfrt.runtime.bundle.manifest import UNSIGNED, Manifest, stage_file
from lfrt.runtime.loading import start

BACK_END_SPREAD_DB = 3  # each rounds in its own order
NO_FLOOR = -999.0
CORNER = 48  # of a frame, where every layer is looked at


class GateError(Error):
    """A precision loses too much."""

    def __init__(self, precision: str, check: Check, cause: str) -> None:
        lost = check.loss_db
        measured = (
            f"{check.fidelity_db:.1f} dB" if lost is None else f"its score moves by {-lost:+.3f} dB"
        )
        super().__init__(
            f"{precision.upper()} misses its gate of {check.gate} on {check.case} "
            f"({measured}): {cause}."
        )


class Precisions:
    """It starts with FP32."""

    def __init__(
        self, converted: Converted, gating: Scenes, named: str | None, max_loss: float | None
    ) -> None:
        self._converted, self._source = converted, converted.source
        self._gating, self._max_loss = gating, max_loss
        self._stored = stored_cases(self._source)
        self._staged = converted.staged()
        self.references = [case.reference for case in self._stored]
        self.files: dict[str, bytes] = {}
        self.checks: dict[str, list[Check]] = {}
        self.notes: list[str] = []
        self.manifest = Manifest(
            self._source.name,
            converted.geometry,
            self._staged.tensors,
            self._staged.stages,
            self._staged.stride,
            precisions=["fp32"],
            precision=named,
            floors={"fp32": converted.fp32_floor} if converted.fp32_floor else {},
            random_weights=self._source.random_weights,
            search=self._source.search,
            rewrites=dict(converted.rewrites),
        )
        self._add_stages("fp32", self._staged.graphs)
        self._check_fp32()

    def _add_stages(self, variant: str, graphs: Sequence[Graph]) -> None:
        signatures = self._staged.signatures(half=variant == "fp16")
        for index, graph in enumerate(graphs):
            self.files[stage_file(variant, index)] = graph.to_proto(signatures).SerializeToString()

    @contextmanager
    def _trial(self, precision: str) -> Iterator[Starter]:
        """Engines on the stages so far."""
        with tempfile.TemporaryDirectory() as folder:
            bundle = write_bundle(Path(folder), self.manifest, self.files, [])
            yield partial(start, bundle, "onnxruntime", None, precision)

    def _check_fp32(self) -> None:
        cases = [*self._stored, generated_case(self._source, CHECKED_SIZE)]
        with self._trial("fp32") as starter:
            checks = self.checks["fp32"] = whole_checks(starter, cases)
            if missed := next((check for check in checks if not check.passed), None):
                raise Error(
                    f"The FP32 graph differs from {self._source.name} by {missed.error:.1e} of the "
                    f"range on {missed.case}. Look for randomness, or for a layer that magnifies "
                    "rounding."
                )
            tileable = self.manifest.tileable
            tiled = tiled_check(starter, self._source, self.manifest) if tileable else None
        if tiled and tiled.passed:
            checks.append(tiled)
            return
        stages = [replace(stage, reach=None) for stage in self.manifest.stages]
        whole = replace(self.manifest, stages=stages)
        self.manifest = whole.inexactly_tiled()
        with self._trial("fp32") as starter:
            fidelity = tiled_check(starter, self._source, self.manifest).fidelity_db
        self.manifest = replace(whole, tiling_db=round(fidelity, 1))
        self.notes.append(
            f"Tiles would change this network's result ({fidelity:.1f} dB against the whole frame, "
            "in small ones), so it runs on the whole frame."
        )

    @cached_property
    def _gate_cases(self) -> list[Case]:
        scene, *flat = self._stored
        if self._source.random_weights:
            return [scene]
        scenes = with_useful_truth(self._gating.gate_cases(self.manifest.flops()))
        return [*flat, ramp_case(self._source), *scenes]

    def _admit(
        self,
        precision: str,
        run: Callable[[NDArray[Any]], NDArray[Any]],
        blame: Callable[[Case], str],
    ) -> None:
        checks, untrained = [], self._source.random_weights
        for case in self._gate_cases:
            check = case.gate(run(case.reference.views), precision, self._max_loss)
            # What nobody asked for must not move a score either way: a gain here is luck.
            steady = abs(check.loss_db or 0) <= budget_db(precision, self._max_loss)
            passed = check.passed and (steady or precision == self.manifest.precision)
            if not (passed or untrained):
                raise GateError(precision, check, blame(case))
            checks.append(replace(check, gate="none", passed=True) if untrained else check)
        # The gate may have gone by ground truth, which a bundle does not hold. So another machine
        # must come as close to PyTorch as this one did.
        reached = min(c.compare(run(c.reference.views), None).fidelity_db for c in self._stored)
        floor = min(
            fidelity_floor(precision, self._max_loss), round(reached - BACK_END_SPREAD_DB, 1)
        )
        self.checks[precision] = checks
        self.manifest = replace(
            self.manifest,
            precisions=[*self.manifest.precisions, precision],
            floors={**self.manifest.floors, precision: NO_FLOOR if untrained else floor},
        )

    def add_narrow_float(self, precision: str) -> None:
        converted, graph = self._converted, self._converted.graph
        height, width, side = self._source.trial(*TRACED_SIZE, CORNER)
        choice = narrowing(graph, converted.probe(height, width, 2), precision)
        if precision == "fp16":
            corners = (case.reference.views[:, :, :side, :side] for case in self._gate_cases)
            frames = (graph_inputs(views, converted.geometry, 2) for views in corners)
            choice, widened = choice.without_overflow(graph, frames)
            if widened:
                self.notes.append(
                    f"FP16 would overflow, so these stay in FP32: {', '.join(widened)}."
                )

        def blame(case: Case) -> str:
            corner = case.reference.views[:, :, :side, :side]
            return choice.blame(graph, graph_inputs(corner, converted.geometry, 2))

        self._admit(precision, partial(converted.run, graph=choice.simulated(graph)), blame)
        if precision == "fp16":
            tensors = {
                n: replace(t, half=n in choice.narrow) for n, t in self._staged.tensors.items()
            }
            self._staged = replace(self._staged, tensors=tensors)
            self.manifest = replace(self.manifest, tensors=tensors)
        # NumPy has no BF16 to hold features between stages.
        self._add_stages(
            precision, [choice.typed(g, precision == "bf16") for g in self._staged.graphs]
        )

    def add_int8(
        self, scenes: Scenes, steps: int | None, progress: Callable[[str], object]
    ) -> Calibration:
        found = calibrated(
            self._converted,
            scenes,
            self._gate_cases,
            flops=self.manifest.flops(),
            max_loss=self._max_loss,
            steps=steps,
            progress=progress,
        )
        for on_gpu, around in ((False, "fp32"), (True, self.manifest.precisions[-1])):
            for index in range(len(self.manifest.stages)):
                stage = with_qdq(self.files[stage_file(around, index)], found.layers)
                self.files[stage_file(self.manifest.variant("int8", on_gpu), index)] = stage
        worst = ", ".join([row.module for row in found.ranking if row.int8][:3])
        progress("Checking INT8 against the source")
        with self._trial("int8") as starter, starter(None) as engine:
            self._admit("int8", engine, lambda _: f"most error comes from {worst}")
        if wide := worth_unsigned(found.layers):
            self._add_unsigned(wide)
        return found

    def _add_unsigned(self, layers: Mapping[str, Quantised]) -> None:
        """It rounds more than the other INT8 stages, so it passes the same gate or is left out."""
        stages = {
            stage_file(UNSIGNED, index): with_unsigned(
                self.files[stage_file("fp32", index)], layers
            )
            for index in range(len(self.manifest.stages))
        }
        self.files |= stages
        with self._trial("int8") as starter, starter(None) as engine:
            margin = MARGIN * budget_db("int8", self._max_loss)
            floor = self.manifest.floors["int8"]
            checks = [c.gate(engine(c.reference.views), "int8", margin) for c in self._gate_cases]
            stored = [c.compare(engine(c.reference.views), floor) for c in self._stored]
        if self._source.random_weights or all(check.passed for check in checks + stored):
            self.notes.append(
                f"ONNX Runtime runs the {len(layers)} widest of those layers in INT8."
            )
        else:
            self.files = {name: data for name, data in self.files.items() if name not in stages}
            self.notes.append(
                "ONNX Runtime's fast INT8 misses the gate, so it gains no speed there."
            )
