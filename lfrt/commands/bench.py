"""`lfrt bench`: every back end that starts here, beside the same module without lfrt."""

from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from lfrt.commands import options
from lfrt.core import terminal
from lfrt.core.crops import luma_of
from lfrt.core.errors import Error
from lfrt.evaluation import timing
from lfrt.evaluation.contenders import every_engine, own_source, source_of
from lfrt.runtime.bundle.folder import Bundle, open_bundle
from lfrt.runtime.engine import Engine
from lfrt.runtime.starting import reference_checks

if TYPE_CHECKING:
    from lfrt.export.frontend.sources import Source

SECONDS_EACH = 2
HEADER = [
    "back end",
    "device",
    "precision",
    "ms a frame",
    "against stock",
    "against PyTorch",
    "closeness in dB",
]
CLOSENESS = (
    "Closeness is PSNR against PyTorch's own result, on the worst of the bundle's stored frames. "
    "Above 60 dB, the two differ by less than one step of an 8-bit pixel."
)


def bench(
    model: options.Model = None,
    size: options.Size = None,
    backend: Annotated[str | None, typer.Option(help="Only this back end.")] = None,
    device: options.Device = None,
    precision: Annotated[str | None, typer.Option(help="Only this precision.")] = None,
    source: options.Baseline = None,
    weights: options.Weights = None,
    baseline: Annotated[
        bool,
        typer.Option(help="Time the module without lfrt too: exported as it is, and in PyTorch."),
    ] = True,
    trust_checkpoint: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Time a frame, from uint8 RGB on the host to uint8 RGB on the host.

    Example: lfrt bench --model bundle/ --size 1280x720
    """
    bundle = open_bundle(model)
    height, width = timing.frame_size(size, bundle.manifest)
    named = source or own_source(bundle)
    module = source_of(bundle, named, weights, trust_checkpoint) if named and baseline else None
    reference = None
    with terminal.steps("Timing"):
        rows = [
            measure(engine, bundle, height, width)
            for engine in every_engine(bundle, backend, device, precision)
        ]
        if module:
            frame = timing.noise_frame(bundle.manifest.description, height, width)[0]
            reference = timing.paper_protocol(module, luma_of(frame), rows[0]["device"])
            _add_stock(rows, module, (height, width))
    for row in rows:
        row["speedup"] = reference and reference["ms"] / row["p50_ms"]
    if as_json:
        terminal.print_json(
            {"width": width, "height": height, "pytorch": reference, "engines": rows}
        )
        return
    terminal.out.print(f"{bundle.manifest.label}, {width}x{height} views")
    terminal.print_table(HEADER, speed_table(rows, reference))
    terminal.out.print(CLOSENESS)
    if baseline and not reference:
        terminal.out.print("To time PyTorch beside it, install the export extra and give --source.")


def _add_stock(rows: list[dict[str, Any]], source: "Source", size: tuple[int, int]) -> None:
    """On a CPU for the fastest engine only, since each peer takes a while to export or compile."""
    from lfrt.evaluation.stock import stock_time

    fastest = min(rows, key=lambda row: row["p50_ms"])
    for row in rows:
        if row is fastest or row["device"] != "cpu":
            try:
                row["stock"] = stock_time(
                    source,
                    size,
                    row["backend"].split("+")[0],
                    row["device"],
                    row["precision"],
                    SECONDS_EACH,
                )
                row["stock_speedup"] = row["stock"]["ms"] / row["p50_ms"]
            except Error as error:
                terminal.aside.print(str(error))


def measure(engine: Engine, bundle: Bundle, height: int, width: int) -> dict[str, Any]:
    frame, images = timing.noise_frame(bundle.manifest.description, height, width)
    with engine:
        fidelity = min(check.fidelity_db for check in reference_checks(engine, bundle))
        engine.warm_up((height, width))
        times = timing.milliseconds(lambda: engine(frame, images=images), SECONDS_EACH, least=2)
    p50, p99 = np.percentile(times, (50, 99)).tolist()
    return {
        **options.describe(engine),
        "p50_ms": p50,
        "p99_ms": p99,
        "frames": len(times),
        "fidelity_db": fidelity,
    }


def speed_table(rows: list[dict[str, Any]], reference: dict[str, Any] | None) -> list[list[str]]:
    def ratio(peer: dict[str, Any] | None, row: dict[str, Any]) -> str:
        return f"{peer['ms'] / row['p50_ms']:.1f}x" if peer else ""

    lines = [
        [
            f"lfrt on {row['backend']}",
            row["device"],
            row["precision"],
            f"{row['p50_ms']:.1f}",
            ratio(row.get("stock"), row),
            ratio(reference, row),
            f"{row['fidelity_db']:.0f}",
        ]
        for row in rows
    ]
    peers = [row["stock"] for row in rows if "stock" in row]
    if reference:
        peers.append(
            reference | {"protocol": f"PyTorch, {reference['protocol']}", "precision": "fp32"}
        )
    return lines + [
        [p["protocol"], p["device"], p["precision"], f"{p['ms']:.1f}", "", "", ""] for p in peers
    ]
