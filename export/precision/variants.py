"""One graph's files in each precision. A precision joins only once it has passed its gate."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from lfrt.core.aliases import Arrays
from lfrt.core.errors import Error
from lfrt.core.precisions import FP32, Precision
from lfrt.export.checks.cases import (
    Case,
    generated_case,
    ramp_case,
    stored_cases,
    with_useful_truth,
)
from lfrt.export.checks.parity import Starter
from lfrt.export.checks.scenes import Scenes
from lfrt.export.frontend.converted import Converted
from lfrt.export.precision.range_watch import with_range_watches
from lfrt.export.staging.stages import split_into_stages
from lfrt.graphs.graph import Graph, to_proto
from lfrt.runtime.bundle.folder import Reference, reference_files, write_bundle
from lfrt.runtime.bundle.gates import MIN_RANGE, Check, budget_db, fidelity_floor, thinned
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.engine import Engine
from lfrt.runtime.starting import start

BACK_END_SPREAD_DB = 3  # each rounds in its own order
TIED_SPREAD_DB = 12  # where that can tip a near-tie, and so change a pixel by much
UNITS_SIZE = (40, 48)
NO_FLOOR = -999.0
CHECKING_MEMORY = 3 * 2**30


class GateError(Error):
    """A precision loses too much."""

    def __init__(self, precision: Precision, check: Check, cause: str) -> None:
        lost = check.loss_db
        measured = (
            f"{check.fidelity_db:.1f} dB" if lost is None else f"its score moves by {-lost:+.3f} dB"
        )
        super().__init__(
            f"{precision.name.upper()} misses its gate of {check.gate} on {check.case} "
            f"({measured}): {cause}."
        )


def _with_the_maps_units(converted: Converted) -> Converted:
    """A map that is the result is judged by the span that it has on a scene with depth."""
    source = converted.source
    (result, *others) = converted.description.outputs
    if result.colour != "map":
        return converted
    span = float(np.ptp(generated_case(source, UNITS_SIZE).reference.dense))
    outputs = (replace(result, range=max(span, MIN_RANGE)), *others)
    description = replace(source.description, outputs=outputs)
    return replace(converted, source=replace(source, description=description))


class Variants:
    """It starts with FP32, unchecked."""

    def __init__(
        self,
        converted: Converted,
        gating: Scenes,
        named: Precision | None = None,
        max_loss: float | None = None,
        prefix: str = "",
    ) -> None:
        self.converted = converted = _with_the_maps_units(converted)
        self.source = converted.source
        self.gating = replace(gating, source=self.source)
        self.max_loss = max_loss
        self.stored = stored_cases(self.source)
        self.staged = split_into_stages(converted)
        if named and named.is_quantised:
            self.staged = with_range_watches(self.staged, converted.description)
        self.checks: dict[str, list[Check]] = {}
        self.notes: list[str] = []
        self.unsplit: dict[Precision, Graph] = {FP32: converted.graph}  # in each float type
        self.rounded: dict[Precision, Graph] = {}  # the same in FP32, with every layer rounded
        self.manifest = Manifest(
            self.source.name,
            converted.description,
            self.staged.tensors,
            self.staged.stages,
            self.staged.stride,
            precisions=[FP32.name],
            precision=named.name if named else None,
            floors={FP32.name: converted.fp32_floor} if converted.fp32_floor else {},
            random_weights=self.source.random_weights,
            rewrites=dict(converted.rewrites),
            references=len(self.stored),
            sizes=converted.sizes,
            size=self.source.size and list(self.source.size),
            in_patches=converted.in_patches,
            prefix=prefix,
        )
        references = [
            Reference(c.reference.inputs, {n: thinned(a) for n, a in c.reference.outputs.items()})
            for c in self.stored
        ]
        self.files = reference_files(self.manifest, references)
        self.add_stages(FP32, self.staged.graphs)

    def add_stages(self, precision: Precision, graphs: Sequence[Graph]) -> None:
        signatures = self.staged.signatures(half=precision.is_narrow_between_stages)
        for index, graph in enumerate(graphs):
            file = self.manifest.stage_file(precision.name, index)
            self.files[file] = to_proto(graph, signatures).SerializeToString()

    @contextmanager
    def trial(self, precision: Precision, *, kernels: bool = False) -> Iterator[Starter]:
        """Engines on the stages so far."""
        with tempfile.TemporaryDirectory() as folder:
            bundle = write_bundle(Path(folder), self.manifest, self.files)
            limit = CHECKING_MEMORY if self.manifest.tileable else 2**50

            def starter(tile: int | None) -> Engine:
                return start(
                    bundle,
                    "onnxruntime",
                    None,
                    precision.name,
                    checked=False,
                    kernels=kernels,
                    tile=tile,
                    memory_limit=limit,
                )

            yield starter

    @cached_property
    def gate_cases(self) -> list[Case]:
        scene, *flat = self.stored[:3]
        if self.source.random_weights:
            return [scene]
        scenes = with_useful_truth(self.gating.gate_cases(self.manifest.flops()))
        return [*flat, ramp_case(self.source), *scenes]

    def admit(
        self,
        precision: Precision,
        run: Callable[[Arrays], Arrays],
        blame: Callable[[Case], str],
        more: Sequence[Case] = (),
    ) -> None:
        checks = []
        untrained = self.source.random_weights
        for case in (*self.gate_cases, *more):
            check = case.gate(run(case.reference.inputs), precision, self.max_loss)
            # A precision that was not requested must not gain PSNR either. A gain is luck.
            steady = abs(check.loss_db or 0) <= budget_db(precision, self.max_loss)
            passed = check.passed and (steady or precision.name == self.manifest.precision)
            if not (passed or untrained):
                raise GateError(precision, check, blame(case))
            checks.append(replace(check, gate="none", passed=True) if untrained else check)
        # The gate may have gone by ground truth, which a bundle does not hold. So another machine
        # must come as close to PyTorch as this one did.
        floor = NO_FLOOR
        if not untrained:
            spread = TIED_SPREAD_DB if self.converted.fp32_floor else BACK_END_SPREAD_DB
            reached = min(c.compare(run(c.reference.inputs), None).fidelity_db for c in self.stored)
            floor = min(fidelity_floor(precision, self.max_loss), round(reached - spread, 1))
        self.checks[precision.name] = checks
        self.manifest = replace(
            self.manifest,
            precisions=[*self.manifest.precisions, precision.name],
            floors={**self.manifest.floors, precision.name: floor},
        )
