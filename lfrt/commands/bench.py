"""`lfrt bench`: every back end that starts here, beside PyTorch."""

from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from lfrt.commands import options
from lfrt.core import terminal
from lfrt.core.crops import luma_of
from lfrt.core.errors import Error
from lfrt.core.limits import MAX_SIDE
from lfrt.core.units import parse_pair
from lfrt.evaluation import timing
from lfrt.evaluation.contenders import every_engine, own_source, source_of
from lfrt.export.build_engine import Trust, Weights
from lfrt.runtime.bundle.folder import Bundle, open_bundle
from lfrt.runtime.engine import Engine
from lfrt.runtime.loading import reference_checks
from lfrt.settings import Device

SECONDS_EACH = 2
RESULT_SIDE = 512


def bench(
    model: options.Model = None,
    size: Annotated[
        str | None,
        typer.Option(help="Of each input view, as WIDTHxHEIGHT. Default: what makes 512x512."),
    ] = None,
    backend: Annotated[str | None, typer.Option(help="Only this back end.")] = None,
    device: Device = None,
    precision: Annotated[str | None, typer.Option(help="Only this precision.")] = None,
    source: options.Baseline = None,
    weights: Weights = None,
    baseline: Annotated[
        bool, typer.Option(help="Time PyTorch with the paper's tiling too.")
    ] = True,
    trust_checkpoint: Trust = False,
    as_json: options.Json = False,
) -> None:
    """Time a frame, from uint8 RGB on the host to uint8 RGB on the host.

    Example: lfrt bench --model bundle/ --size 1280x720
    """
    bundle = open_bundle(model)
    usual = RESULT_SIDE // bundle.manifest.geometry.scale
    width, height = parse_pair(size, "--size", "512x512") if size else (usual, usual)
    if max(width, height) > MAX_SIDE:
        raise Error(f"--size {size} is too large. Sides go up to {MAX_SIDE}.")
    side = bundle.manifest.geometry.views_in
    frame = np.random.default_rng(0).integers(
        256, size=(side, side, height, width, 3), dtype=np.uint8
    )
    named = source or own_source(bundle)
    module = source_of(bundle, named, weights, trust_checkpoint) if named and baseline else None
    with terminal.steps("Timing"):
        rows = [
            measure(engine, bundle, frame)
            for engine in every_engine(bundle, backend, device, precision)
        ]
        reference = (
            timing.paper_protocol(module, luma_of(frame), rows[0]["device"]) if module else None
        )
    for row in rows:
        row["speedup"] = reference and reference["ms"] / row["p50_ms"]
    if as_json:
        terminal.print_json(
            {"width": width, "height": height, "pytorch": reference, "engines": rows}
        )
        return
    terminal.out.print(f"{bundle.manifest.label}, {width}x{height} views")
    terminal.print_table(*speed_table(rows, reference))
    if baseline and not reference:
        terminal.out.print("To time PyTorch beside it, install the export extra and give --source.")


def measure(engine: Engine, bundle: Bundle, frame: NDArray[Any]) -> dict[str, Any]:
    with engine:
        fidelity = min(check.fidelity_db for check in reference_checks(engine, bundle))
        engine.warm_up((frame.shape[2], frame.shape[3]))
        times = timing.milliseconds(lambda: engine(frame), SECONDS_EACH, least=2)
    p50, p99 = np.percentile(times, (50, 99)).tolist()
    return {
        **options.describe(engine),
        "p50_ms": p50,
        "p99_ms": p99,
        "frames": len(times),
        "fidelity_db": fidelity,
    }


def speed_table(
    rows: list[dict[str, Any]], reference: dict[str, Any] | None
) -> tuple[list[str], list[list[str]]]:
    lines = [
        [
            *(row[key] for key in ("backend", "device", "precision")),
            f"{row['p50_ms']:.1f}",
            f"{reference['ms'] / row['p50_ms']:.1f}x" if reference else "",
            f"{row['fidelity_db']:.0f}",
        ]
        for row in rows
    ]
    if reference:
        lines.append(
            [
                f"PyTorch, {reference['protocol']}",
                reference["device"],
                "fp32",
                f"{reference['ms']:.1f}",
                "1.0x",
                "",
            ]
        )
    return ["back end", "device", "precision", "ms a frame", "speed", "dB against PyTorch"], lines
