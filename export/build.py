"""The whole build. It leaves a bundle that passed its gates, or nothing."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from torch import nn

from lfrt.calibration.search import Calibration
from lfrt.core.aliases import PathLike, Progress, Size
from lfrt.core.errors import Error
from lfrt.core.io.atomic import staged
from lfrt.core.io.files import as_path
from lfrt.core.limits import MAX_SIDE
from lfrt.core.precisions import FP16, FP32, PRECISIONS, Precision
from lfrt.core.units import parse_pair, parse_views
from lfrt.export.checks.parity import file_checks
from lfrt.export.checks.preview import PREVIEW, preview_of
from lfrt.export.checks.scenes import Scenes
from lfrt.export.engines import build_engines, check_targets
from lfrt.export.frontend.borrowing import borrowed
from lfrt.export.frontend.convert import convert
from lfrt.export.frontend.discovery import source_for
from lfrt.export.frontend.hints import Hints, Views, in_words
from lfrt.export.frontend.sources import Source
from lfrt.export.plain_onnx import plain_files, plain_paths, polygraphy_line
from lfrt.export.precision.fp32 import check_fp32
from lfrt.export.precision.int8 import add_int8
from lfrt.export.precision.narrow import add_narrow_float
from lfrt.export.precision.variants import GateError, Variants
from lfrt.model import Description
from lfrt.runtime.bundle.folder import Bundle, write_bundle
from lfrt.runtime.bundle.gates import Check
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.engine import Engine
from lfrt.runtime.starting import start

PARITY_REPORT = "parity.json"
CALIBRATION_REPORT = "calibration.json"


@dataclass(frozen=True)
class Options:
    precision: str | None = None  # None: every float type that passes
    calibration: Sequence[Path] = ()
    max_loss: float | None = None
    targets: Sequence[str] = ()
    fine_tuning_steps: int | None = None
    seed: int = 0
    sizes: Sequence[tuple[int, int]] = ()  # each (height, width)
    patch: int | None = None
    check: Sequence[Path] = ()
    onnx: Path | None = None

    def __post_init__(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise Error(
                f"lfrt does not build {self.precision}. Choose from {', '.join(PRECISIONS)}."
            )
        if self.max_loss is not None and not self.max_loss > 0:
            raise Error("--max-loss is a positive number of decibels, such as 0.05.")
        if not all(
            side in range(1, MAX_SIDE + 1)
            for size in (*self.sizes, [self.patch or 1])
            for side in size
        ):
            raise Error(f"A size's sides are whole numbers from 1 to {MAX_SIDE}.")
        if self.sizes and self.patch:
            raise Error("--patch takes frames of any size. Leave --size out.")
        if missing := [path for path in (*self.calibration, *self.check) if not path.exists()]:
            raise Error(f"{missing[0]} does not exist. Check the path.")

    @property
    def named(self) -> Precision | None:
        return PRECISIONS[self.precision] if self.precision else None

    @property
    def quantises(self) -> bool:
        return self.named is not None and self.named.is_quantised


@dataclass(frozen=True)
class Built:
    manifest: Manifest
    checks: dict[str, list[Check]]  # by precision
    calibration: Calibration | None
    notes: list[str]


def build(
    module: nn.Module,
    output: PathLike,
    *,
    description: Description | None = None,
    layout: str | None = None,
    views: Views | str | None = None,
    cameras: Sequence[int] = (),
    scale: int | None = None,
    colour: Literal["luma", "rgb"] | None = None,
    range: float | None = None,
    result: Literal["picture", "map"] | None = None,
    result_layout: str | None = None,
    key: str | int | None = None,
    inputs: Mapping[str, Any] | None = None,
    precision: str | None = None,
    calibration: PathLike | Sequence[PathLike] = (),
    max_loss: float | None = None,
    target: str | Sequence[str] = (),
    fine_tune: int | None = None,
    seed: int = 0,
    size: str | Size | Sequence[str | Size] = (),
    patch: int | None = None,
    check: PathLike | Sequence[PathLike] = (),
    onnx: PathLike | None = None,
    random_weights: bool = False,
    name: str | None = None,
    progress: Progress = str,
) -> Built:
    """Trace a module, rewrite it, check it and write a bundle. The options are `lfrt build`'s.

    A `description` says what they cannot. A size is "WIDTHxHEIGHT", or (height, width) as in an
    array's shape. The module itself is left as it is.
    """
    if not isinstance(module, nn.Module):
        raise Error(f"lfrt.build takes an nn.Module, not a {type(module).__name__}.")

    options = Options(
        precision=precision,
        calibration=_paths(calibration),
        max_loss=max_loss,
        targets=[target] if isinstance(target, str) else list(target),
        fine_tuning_steps=fine_tune,
        seed=seed,
        sizes=_sizes(size),
        patch=patch,
        check=_paths(check),
        onnx=None if onnx is None else as_path(onnx),
    )
    grids = parse_views(views) if isinstance(views, str) else views
    hints = Hints(
        layout,
        grids,
        scale,
        colour,
        range,
        result,
        key,
        tuple(cameras),
        result_layout,
        inputs or {},
    )
    progress("Trying the network")
    with borrowed(module):
        name = name or type(module).__name__
        source = source_for(
            module, name, hints, description, options.sizes, is_tested=not random_weights
        )
        source = replace(source, random_weights=random_weights)
        return build_source(source, as_path(output), options, progress)


def _paths(option: PathLike | Sequence[PathLike]) -> list[Path]:
    paths = [option] if isinstance(option, str | os.PathLike) else option
    return [as_path(path) for path in paths]


def _sizes(option: str | Size | Sequence[str | Size]) -> list[Size]:
    is_pair = len(option) == 2 and all(isinstance(side, int) for side in option)
    sizes: Any = [option] if isinstance(option, str) or is_pair else option
    return [
        parse_pair(size, "size", "1920x1080")[::-1] if isinstance(size, str) else size
        for size in sizes
    ]


def build_source(
    source: Source, output: Path, options: Options = Options(), progress: Progress = str
) -> Built:
    check_targets(options.targets)
    with ExitStack() as outputs:
        folder = outputs.enter_context(staged(output))
        plain = [_scratch_for(path, output, folder, outputs) for path in _plain_paths(options)]
        scenes = Scenes.found_in(source, options.calibration, options.seed)
        calibrating, gating = scenes.split() if options.quantises else (scenes, scenes)
        graphs, calibration = _gated_graphs(source, options, calibrating, gating, progress)
        held = [p for p in graphs[0].checks if all(p in graph.checks for graph in graphs)]
        checks = {p: [check for graph in graphs for check in graph.checks[p]] for p in held}
        files = {name: data for graph in graphs for name, data in graph.files.items()}
        files |= _reports(checks, calibration, calibrating)
        first, *others = (replace(graph.manifest, precisions=held) for graph in graphs)
        manifest = replace(first, others=others)
        notes = [*_claims(manifest), *(note for graph in graphs for note in graph.notes)]
        preview = None if source.random_weights else preview_of(graphs[0].source)
        bundle = write_bundle(
            folder, manifest, files | ({PREVIEW: preview.picture} if preview else {})
        )
        if options.check:
            progress("Comparing on your frames")
            checks[FP32.name] += _check_files(
                bundle, replace(graphs[0].source, size=None), options.check
            )
        if options.onnx:
            tolerance = _write_plain_files(plain, graphs, calibration)
            notes.append(f"To check a runner: {polygraphy_line(options.onnx, tolerance)}")
        progress("Building TensorRT engines")
        notes += build_engines(bundle, options.targets)
        return Built(
            bundle.manifest, checks, calibration, notes + ([preview.finding] if preview else [])
        )


def _plain_paths(options: Options) -> list[Path]:
    return plain_paths(options.onnx) if options.onnx else []


def _scratch_for(path: Path, output: Path, folder: Path, outputs: ExitStack) -> Path:
    """Where to write a file, so that it appears together with the bundle."""
    if output.resolve() in path.resolve().parents:
        return folder / path.resolve().relative_to(output.resolve())
    return outputs.enter_context(staged(path))


def _gated_graphs(
    source: Source, options: Options, calibrating: Scenes, gating: Scenes, progress: Progress
) -> tuple[list[Variants], Calibration | None]:
    """With the first one's calibration, if there is one."""
    graphs = []
    calibrations = []
    for number, converted in enumerate(convert(source, options.sizes, options.patch, progress)):
        progress("Measuring each stage's reach and cost")
        prefix = f"graph{number}_" if number else ""
        variants = Variants(converted, gating, options.named, options.max_loss, prefix)
        _add_floats(variants, options.named, progress)
        if options.quantises:
            calibrations.append(
                add_int8(variants, calibrating, options.fine_tuning_steps, progress)
            )
        graphs.append(variants)
    return graphs, calibrations[0] if calibrations else None


def _reports(
    checks: Mapping[str, list[Check]], calibration: Calibration | None, scenes: Scenes
) -> dict[str, bytes]:
    reports: dict[str, object] = {
        PARITY_REPORT: {p: list(map(asdict, c)) for p, c in checks.items()}
    }
    if calibration:
        used = [path.name for path in scenes.paths] or "generated scenes"
        facts = {"seed": scenes.seed, "calibrated_on": used}
        reports[CALIBRATION_REPORT] = calibration.summary() | facts
    return {name: json.dumps(report, indent=1).encode() for name, report in reports.items()}


def _write_plain_files(
    paths: Sequence[Path], graphs: Sequence[Variants], calibration: Calibration | None
) -> float:
    """Returns their tolerance."""
    if len(graphs) > 1:
        raise Error("--onnx writes one graph, and this network needs several. Give one --size.")
    files, tolerance = plain_files(graphs[0], calibration.layers if calibration else None)
    for path, data in zip(paths, files, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return tolerance


def _add_floats(variants: Variants, named: Precision | None, progress: Progress) -> None:
    progress("Checking FP32 against the source, whole and in tiles")
    check_fp32(variants)
    for precision in _narrow_floats(named):
        progress(f"Checking {precision.name.upper()}, with every layer rounded")
        try:
            add_narrow_float(variants, precision)
        except GateError as miss:
            if precision is named:
                raise Error(
                    f"{miss} Build with --precision fp32, or allow more with --max-loss."
                ) from miss
            variants.notes.append(f"{miss} The bundle leaves it out.")


def _narrow_floats(named: Precision | None) -> list[Precision]:
    """Those that are tried beside FP32."""
    if named and named.is_quantised:
        return [FP16]  # for all that is not an integer, on a GPU
    wanted = [named] if named else PRECISIONS.values()
    return [precision for precision in wanted if precision.is_narrow_float]


def _check_files(bundle: Bundle, source: Source, paths: Sequence[Path]) -> list[Check]:
    def starter(_: int | None) -> Engine:
        return start(bundle, "onnxruntime", None, FP32.name, checked=False)

    checks = file_checks(starter, source, paths)
    if missed := next((check for check in checks if not check.passed), None):
        raise Error(
            f"The FP32 graph differs from {source.name} by {missed.error:.1e} of the range on "
            f"{missed.case}. Build it with that --size."
        )
    return checks


def _claims(manifest: Manifest) -> list[str]:
    notes = [] if manifest.description.parts else [in_words(manifest.description)]
    if manifest.in_patches and manifest.size:
        notes.append(
            f"It runs on {manifest.size[1]}x{manifest.size[0]} patches that overlap by half, with "
            "the frame mirrored at its edges, as BasicLFSR's test does."
        )
    if manifest.sizes:
        known = " or ".join(f"[{graph.sizes}]" for graph in (manifest, *manifest.others))
        notes.append(f"It takes only frames where {known}.")
    return notes
