"""The whole build. It leaves a bundle that passed its gates, or nothing."""

import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from export import half
from export.cases import Case, generated_case, real_cases, stored_cases
from export.convert import CHECKED_SIZE, Converted, convert
from export.engines import build_engines, check_targets
from export.graph import Graph
from export.module_layout import graph_inputs
from export.parity import Starter, tiled_check, whole_checks
from export.sources import Source
from export.stages import Staged, split_into_stages
from lfcore.atomic import staged
from lfcore.errors import Error
from runtime.bundle import write_bundle
from runtime.gates import Check
from runtime.loading import start
from runtime.manifest import Manifest, stage_file

PRECISIONS = ("fp32", "fp16")
PARITY_REPORT = "parity.json"


@dataclass(frozen=True)
class Options:
    precision: str | None = None  # None: FP32, and FP16 too if it passes
    calibration: Sequence[Path] = ()
    max_loss: float | None = None
    targets: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise Error(f"lfrt does not build {self.precision}. Choose fp32 or fp16.")
        if self.max_loss is not None and not self.max_loss > 0:
            raise Error("--max-loss is a positive number of decibels, such as 0.05.")


@dataclass(frozen=True)
class Built:
    manifest: Manifest
    checks: dict[str, list[Check]]  # by precision
    notes: list[str]


def build(
    source: Source,
    output: Path,
    options: Options = Options(),
    progress: Callable[[str], object] = str,
) -> Built:
    check_targets(options.targets)
    with staged(output) as folder:
        progress("Tracing and rewriting")
        converted = convert(source)
        progress("Splitting into stages")
        builder = _Builder(converted, options)
        progress("Checking FP32 against the source")
        builder.add_fp32()
        if options.precision != "fp32":
            progress("Checking FP16, with every layer rounded")
            builder.add_fp16()
        report = {p: [asdict(check) for check in checks] for p, checks in builder.checks.items()}
        files = {**builder.files, PARITY_REPORT: json.dumps(report, indent=1).encode()}
        bundle = write_bundle(
            folder, builder.manifest, files, [case.reference for case in builder.stored]
        )
        progress("Building TensorRT engines")
        return Built(
            bundle.manifest, builder.checks, builder.notes + build_engines(bundle, options.targets)
        )


class _Builder:
    def __init__(self, converted: Converted, options: Options) -> None:
        self.converted, self.options, self.source = converted, options, converted.source
        self.stored = stored_cases(self.source)
        larger = generated_case(self.source, CHECKED_SIZE)
        self.cases = [*self.stored, larger, *real_cases(self.source, options.calibration)]
        self.staged: Staged = split_into_stages(
            converted.graph, converted.geometry, converted.probe
        )
        self.files: dict[str, bytes] = {}
        self.checks: dict[str, list[Check]] = {}
        self.notes: list[str] = []
        self.manifest = Manifest(
            self.source.name,
            converted.geometry,
            self.staged.tensors,
            self.staged.stages,
            self.staged.stride,
            precisions=[],
            precision=options.precision,
            max_loss=options.max_loss,
            random_weights=self.source.random_weights,
            rewrites=dict(converted.rewrites),
        )

    def _add_stages(self, precision: str, graphs: Sequence[Graph]) -> None:
        signatures = self.staged.signatures(half=precision == "fp16")
        for index, graph in enumerate(graphs):
            self.files[stage_file(precision, index)] = graph.to_proto(
                signatures
            ).SerializeToString()
        precisions = [*self.manifest.precisions, precision]
        self.manifest = replace(self.manifest, precisions=precisions, tensors=self.staged.tensors)

    def add_fp32(self) -> None:
        self._add_stages("fp32", self.staged.graphs)
        with tempfile.TemporaryDirectory() as folder:
            trial = write_bundle(Path(folder), self.manifest, self.files, [])
            starter: Starter = lambda tile: start(trial, "onnxruntime", None, "fp32", tile)  # noqa: E731
            checks = self.checks["fp32"] = whole_checks(starter, self.cases)
            if missed := next((check for check in checks if not check.passed), None):
                raise Error(
                    f"The FP32 graph differs from {self.source.name} by {missed.error:.1e} of the "
                    f"range on {missed.case}. Look for randomness, or for a layer that magnifies "
                    "rounding."
                )
            tiled = (
                tiled_check(starter, self.source, self.manifest) if self.manifest.tileable else None
            )
        if tiled and tiled.passed:
            checks.append(tiled)
            return
        stages = [replace(stage, reach=None) for stage in self.manifest.stages]
        self.manifest = replace(self.manifest, stages=stages)
        self.notes.append(
            "Tiles would change this network's result, so it always runs on the whole frame."
        )

    def add_fp16(self) -> None:
        graph, values = self.converted.graph, self.converted.probe(*CHECKED_SIZE, 2)
        floats = {name for name, value in values.items() if value.dtype == np.float32}
        chosen = half.half_tensors(graph, values)
        rounding = half.with_rounding(graph, chosen, floats)
        checks = [
            case.check(
                self.converted.run(case.reference.views, rounding), "fp16", self.options.max_loss
            )
            for case in self.cases
        ]
        misses = [pair for pair in zip(self.cases, checks, strict=True) if not pair[1].passed]
        if misses and not self.source.random_weights:
            fault = self._explain(*misses[0], rounding, chosen)
            if self.options.precision == "fp16":
                raise Error(f"{fault} Build with --precision fp32, or allow more with --max-loss.")
            self.notes.append(f"{fault} The bundle holds FP32 only.")
            return
        self.checks["fp16"] = checks
        tensors = {name: replace(t, half=name in chosen) for name, t in self.staged.tensors.items()}
        self.staged = replace(self.staged, tensors=tensors)
        self._add_stages(
            "fp16", [half.to_half(part, chosen, floats) for part in self.staged.graphs]
        )

    def _explain(self, case: Case, check: Check, rounding: Graph, chosen: set[str]) -> str:
        inputs = graph_inputs(case.reference.views[:, :, :48, :48], self.converted.geometry, 2)
        measured = (
            f"{check.fidelity_db:.1f} dB"
            if check.loss_db is None
            else f"{check.loss_db:.3f} dB lost"
        )
        cause = half.blame(self.converted.graph, rounding, chosen, inputs)
        return f"FP16 misses its gate of {check.gate} on {check.case} ({measured}): {cause}."
