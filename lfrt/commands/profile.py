"""`lfrt profile`: where a frame's time goes, measured here or counted for a GPU."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from lfrt.commands import options
from lfrt.core import terminal
from lfrt.core.errors import Error
from lfrt.core.units import format_bytes
from lfrt.evaluation import timing
from lfrt.evaluation.contenders import bundle_for_timing
from lfrt.runtime.backends.base import LayerTime
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.loading import load

NAME_WIDTH = 80
# By its heading: each column's key in a layer, and how to show it.
Columns = dict[str, tuple[str, Callable[[float], str]]]
MEASURED_COLUMNS: Columns = {"bytes": ("bytes", format_bytes), "ms": ("ms", "{:.2f}".format)}
COUNTED_COLUMNS: Columns = {
    "bytes": ("bytes", format_bytes),
    "through L2": ("l2_bytes", format_bytes),
    "GFLOP": ("flops", lambda count: f"{count / 1e9:.1f}"),
    "G instructions": ("instructions", lambda count: f"{count / 1e9:.2f}"),
    "estimated ms": ("estimate_ms", "{:.3f}".format),
}


def profile(
    model: Annotated[
        str | None, typer.Argument(help="A bundle, or the name of one of lfrt's networks.")
    ] = None,
    size: options.Size = None,
    gpu: Annotated[
        str | None,
        typer.Option(
            help="Count for this card, with no device: h100, h200, a100, l4, rtx4090, t4."
        ),
    ] = None,
    backend: options.Backend = "auto",
    device: options.Device = None,
    precision: options.Precision = None,
    as_json: options.Json = False,
) -> None:
    """List each layer or fused kernel of a frame, with its time on this machine.

    Example: lfrt profile vslfafe-small --size 512x512 --gpu h100
    """
    if gpu and (backend not in ("auto", "torch") or device):
        raise Error(
            "--gpu counts the torch back end on that card. Leave --backend and --device out."
        )
    with bundle_for_timing(model) as bundle:
        height, width = timing.frame_size(size, bundle.manifest)
        with terminal.steps("Counting" if gpu else "Timing"):
            if gpu:
                facts = counted(bundle, precision, height, width, gpu)
            else:
                facts = _measured(
                    bundle, height, width, backend=backend, device=device, precision=precision
                )
    layers = facts["layers"]
    totals = {
        key: sum(layer.get(key) or 0 for layer in layers) for key in ("launches", "bytes", "flops")
    }
    facts = {"model": bundle.manifest.name, "width": width, "height": height, **totals, **facts}
    if as_json:
        terminal.print_json(facts)
    else:
        _print(facts, bundle.manifest.label)


def counted(
    bundle: Bundle, precision: str | None, height: int, width: int, gpu: str
) -> dict[str, Any]:
    from lfrt.evaluation.cards import card_named
    from lfrt.evaluation.counting import counted_launches, reads_machine_code

    card = card_named(gpu)
    manifest = bundle.manifest
    precision = precision or manifest.gpu_precision.name
    if precision not in manifest.precisions:
        raise Error(f"{manifest.name} holds {', '.join(manifest.precisions)}. Choose one of those.")
    graph = next((g for g in bundle.graphs() if g.manifest.takes(height, width)), None)
    if graph is None:
        raise Error(
            f"{manifest.name} was not built for {width}x{height} views. Choose another --size."
        )
    layers: list[dict[str, Any]] = []
    for (stage, work), times in counted_launches(graph, precision, height, width, card).items():
        one = {
            "bytes": work.bytes,
            "l2_bytes": work.l2_bytes,
            "flops": work.flops,
            "instructions": work.instructions,
            "floor_ms": card.floor_ms(work),
            "estimate_ms": card.estimate_ms(work),
        }
        totals = {key: times * value for key, value in one.items()}
        layers.append({"stage": stage, "name": work.name, "launches": times, **totals})
    estimate = sum(layer["estimate_ms"] for layer in layers)
    return {
        "method": "counted",
        "on": f"torch, {gpu}, {precision}",
        "estimate_ms": estimate if reads_machine_code() else None,
        "l2_bytes": sum(layer["l2_bytes"] for layer in layers),
        "floor_ms": sum(layer["floor_ms"] for layer in layers),
        "traffic_floor_ms": sum(layer["bytes"] for layer in layers) / card.gigabytes_a_second / 1e6,
        "layers": layers,
    }


def _measured(bundle: Bundle, height: int, width: int, **settings: Any) -> dict[str, Any]:
    """A stage that runs several times a frame is profiled once."""
    with load(bundle.path, **settings) as engine:
        frame, images = timing.noise_frame(bundle.manifest.description, height, width)
        engine.warm_up((height, width))
        engine(frame, images=images)
        phases = {name: each.p50 for name, each in engine.stats.times.items()}
        stages = {f"stage {i}": layers for i, layers in enumerate(engine.layer_times())}
    kernels = {"in": "gather", "out": "scatter"}
    kernels |= {f"stage {i}": s.kernel for i, s in enumerate(bundle.manifest.stages) if s.kernel}
    rows = []
    for phase in sorted(phases.keys() - {"frame"}):
        runs, inner = stages.get(phase, (1, []))
        kernel = kernels.get(phase, phase)
        inner = inner or [LayerTime(f"lfrt {kernel}", phases[phase] / runs, None)]
        rows += [
            {
                "stage": phase,
                "name": name,
                "launches": runs,
                "bytes": moved and moved * runs,
                "ms": ms * runs,
            }
            for name, ms, moved in inner
        ]
    return {
        "method": "measured",
        "on": f"{engine.backend}, {engine.gpu_name or engine.device}, {engine.precision}",
        "ms": phases["frame"],
        "flops": bundle.manifest.flops() * height * width,
        "layers": rows,
    }


def _print(facts: dict[str, Any], label: str) -> None:
    is_counted = facts["method"] == "counted"
    columns = COUNTED_COLUMNS if is_counted else MEASURED_COLUMNS
    rows = [
        (
            layer["stage"],
            layer["name"][:NAME_WIDTH],
            layer["launches"],
            *(show(layer[key]) if layer[key] else "" for key, show in columns.values()),
        )
        for layer in facts["layers"]
    ]
    terminal.out.print(f"{label}, {facts['width']}x{facts['height']}, on {facts['on']}")
    terminal.print_table(["", "layer or kernel", "launches", *columns], rows)
    totals = (
        f"{facts['launches']} launches, {format_bytes(facts['bytes'])}, "
        f"{facts['flops'] / 1e9:.0f} GFLOP"
    )
    if not is_counted:
        terminal.out.print(f"Measured: {facts['ms']:.1f} ms a frame; {totals}.")
        return
    estimate = "For an estimate, which reads the machine code, install the `estimate` extra."
    if facts["estimate_ms"]:
        estimate = f"The estimate for that card is {facts['estimate_ms']:.1f} ms."
    terminal.out.print(
        f"Counted, with nothing run: {totals}. That needs at least {facts['floor_ms']:.1f} ms. "
        f"{estimate}"
    )
