"""`lfrt bench`: every back end that starts here, beside PyTorch."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from export.build_engine import EXPORTER_MODULES, Trust, Weights
from kernels.driver import gpu_count
from lfcore import terminal
from lfcore.crops import luma_of
from lfcore.errors import Error
from lfcore.limits import MAX_SIDE
from lfcore.units import parse_pair
from lfrt import timing
from lfrt.commands import options
from runtime.bundle import Bundle, open_bundle
from runtime.engine import Engine
from runtime.loading import BACKENDS, load, reference_checks

SECONDS_EACH = 2


def bench(
    model: options.Model = None,
    size: Annotated[str, typer.Option(help="Of each view, as WIDTHxHEIGHT.")] = "512x512",
    backend: Annotated[str | None, typer.Option(help="Only this back end.")] = None,
    device: options.Device = None,
    precision: Annotated[str | None, typer.Option(help="Only this precision.")] = None,
    source: Annotated[
        str | None,
        typer.Option(
            help="The PyTorch baseline, as `lfrt build` names it. lfrt finds its own networks."
        ),
    ] = None,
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
    width, height = parse_pair(size, "--size", "512x512")
    if max(width, height) > MAX_SIDE:
        raise Error(f"--size {size} is too large. Sides go up to {MAX_SIDE}.")
    bundle = open_bundle(model)
    side = bundle.manifest.geometry.views_in
    frame = np.random.default_rng(0).integers(
        256, size=(side, side, height, width, 3), dtype=np.uint8
    )
    named = source or own_source(bundle)
    module = (
        options.source_of(bundle, named, weights, trust_checkpoint) if named and baseline else None
    )
    with terminal.aside.status("Timing"):
        rows = [
            measure(engine, bundle, frame)
            for engine in _engines(bundle, backend, device, precision)
        ]
        reference = (
            timing.paper_protocol(module, luma_of(frame), rows[0]["device"]) if module else None
        )
    for row in rows:
        row["speedup"] = reference and reference["ms"] / row["p50_ms"]
    if as_json:
        options.print_json(
            {"width": width, "height": height, "pytorch": reference, "engines": rows}
        )
        return
    terminal.out.print(f"{bundle.manifest.label}, {width}x{height} views")
    terminal.print_table(*speed_table(rows, reference))
    if baseline and not reference:
        terminal.out.print("To time PyTorch beside it, install the export extra and give --source.")


def own_source(bundle: Bundle) -> str | None:
    """The network's name, if it is one of ours and PyTorch is there to run it."""
    if not all(find_spec(name) for name in EXPORTER_MODULES):
        return None
    from lfnets.catalogue import NETWORKS, shipped_weights

    name = bundle.manifest.name
    return (
        name
        if shipped_weights(name) or (name in NETWORKS and bundle.manifest.random_weights)
        else None
    )


def _engines(
    bundle: Bundle, backend: str | None, device: str | None, precision: str | None
) -> Iterator[Engine]:
    """What was named must start. Of the rest, whatever does."""
    place = device or ("cuda" if gpu_count() or backend == "tensorrt" else "cpu")
    # A CPU would only compute FP16 in FP32.
    held = [p for p in bundle.manifest.precisions if place != "cpu" or p != "fp16"]
    precisions = [precision] if precision else held
    started = False
    for name in [backend] if backend else BACKENDS:
        for each in precisions:
            try:
                engine = load(bundle.path, backend=name, device=place, precision=each)
            except Error:
                continue
            started = True
            yield engine
    if not started:
        yield load(bundle.path, backend=backend or "auto", device=device, precision=precision)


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
                "PyTorch, paper's tiling",
                reference["device"],
                "fp32",
                f"{reference['ms']:.1f}",
                "1.0x",
                "",
            ]
        )
    return ["back end", "device", "precision", "ms a frame", "speed", "dB against PyTorch"], lines
