"""The whole build. It leaves a bundle that passed its gates, or nothing."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from lfrt.calibration.search import Calibration
from lfrt.core.errors import Error
from lfrt.core.io.atomic import staged
from lfrt.export.checks.scenes import Scenes
from lfrt.export.engines import build_engines, check_targets
from lfrt.export.frontend.convert import convert
from lfrt.export.frontend.sources import Source
from lfrt.export.precision.precisions import GateError, Precisions
from lfrt.runtime.bundle.folder import write_bundle
from lfrt.runtime.bundle.gates import GATES, Check
from lfrt.runtime.bundle.manifest import Manifest

PRECISIONS = ("fp32", *GATES)
# What is tried beside FP32, for each precision that may be named. INT8 uses FP16 on a GPU.
NARROW_FLOATS = {None: ("fp16", "bf16"), "fp16": ("fp16",), "bf16": ("bf16",), "int8": ("fp16",)}
PARITY_REPORT, CALIBRATION_REPORT = "parity.json", "calibration.json"


@dataclass(frozen=True)
class Options:
    precision: str | None = None  # None: every float type that passes
    calibration: Sequence[Path] = ()
    max_loss: float | None = None
    targets: Sequence[str] = ()
    fine_tuning_steps: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise Error(
                f"lfrt does not build {self.precision}. Choose from {', '.join(PRECISIONS)}."
            )
        if self.max_loss is not None and not self.max_loss > 0:
            raise Error("--max-loss is a positive number of decibels, such as 0.05.")


@dataclass(frozen=True)
class Built:
    manifest: Manifest
    checks: dict[str, list[Check]]  # by precision
    calibration: Calibration | None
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
        scenes = Scenes.found_in(converted.source, options.calibration, options.seed)
        calibrating, gating = scenes.split() if options.precision == "int8" else (scenes, scenes)
        progress("Checking FP32 against the source")
        made = Precisions(converted, gating, options.precision, options.max_loss)
        for precision in NARROW_FLOATS.get(options.precision, ()):
            progress(f"Checking {precision.upper()}, with every layer rounded")
            try:
                made.add_narrow_float(precision)
            except GateError as miss:
                if precision == options.precision:
                    raise Error(
                        f"{miss} Build with --precision fp32, or allow more with --max-loss."
                    ) from miss
                made.notes.append(f"{miss} The bundle leaves it out.")
        calibration = None
        reports: dict[str, object] = {}
        if options.precision == "int8":
            calibration = made.add_int8(calibrating, options.fine_tuning_steps, progress)
            reports[CALIBRATION_REPORT] = {
                **calibration.summary(),
                "seed": options.seed,
                "calibrated_on": [path.name for path in calibrating.paths] or "generated scenes",
            }
        reports[PARITY_REPORT] = {p: list(map(asdict, checks)) for p, checks in made.checks.items()}
        files = made.files | {n: json.dumps(r, indent=1).encode() for n, r in reports.items()}
        bundle = write_bundle(folder, made.manifest, files, made.references)
        progress("Building TensorRT engines")
        notes = made.notes + build_engines(bundle, options.targets)
        return Built(bundle.manifest, made.checks, calibration, notes)
