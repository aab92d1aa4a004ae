"""`lfrt inspect`: what a bundle, a checkpoint, an ONNX file or a light field holds."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from lfrt.commands import options, parsing
from lfrt.core import terminal
from lfrt.core.crops import Stored, cameras_of
from lfrt.core.errors import Error, require_exporter
from lfrt.core.grid import Grid
from lfrt.core.io import containers, images, stereo_files
from lfrt.core.io.files import open_views
from lfrt.core.ordering import measured_order
from lfrt.core.orientation import AS_STORED, ORIENTATIONS
from lfrt.core.units import parse_pair, parse_views
from lfrt.runtime.bundle.folder import ENGINES, MANIFEST, Bundle, open_bundle, shipped_names
from lfrt.runtime.bundle.manifest import AS_TRACED, Manifest

Facts = dict[str, Any]
COLOURS: dict[tuple[int, ...], str] = {(): "luma", (1,): "grey", (3,): "RGB"}


def inspect(
    thing: Annotated[
        str, typer.Argument(help="A bundle, a model as `lfrt build` names it, or a light field.")
    ],
    weights: options.Weights = None,
    arguments: options.Arguments = None,
    layout: Annotated[
        str | None, typer.Option(help="Of a single image, or of a network's input.")
    ] = None,
    views: Annotated[str | None, typer.Option(help="Of a network, as IN:OUT.")] = None,
    scale: Annotated[int | None, typer.Option(help="Of a network.")] = None,
    grid: options.Grid = None,
    key: options.Key = None,
    trust_checkpoint: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Say what a file or folder holds.

    Example: lfrt inspect net.pth
    """
    path = Path(thing)
    if (path / MANIFEST).is_file() or (thing in shipped_names() and not path.exists()):
        facts = _bundle(open_bundle(thing))
    elif path.is_dir() or path.suffix.lower() in (
        *containers.SUFFIXES,
        *images.SUFFIXES,
        *stereo_files.SUFFIXES,
    ):
        sides = parse_pair(grid, "--grid", "7x7") if grid else None
        facts = _light_field(open_views(path, layout, sides, key))
    else:
        require_exporter()
        from lfrt.catalogue import Spec
        from lfrt.export.frontend.hints import Hints

        grids = parse_views(views) if views else None
        facts = _model(
            Spec(
                thing,
                weights,
                Hints(layout, grids, scale),
                trust_checkpoint=trust_checkpoint,
                arguments=dict(map(parsing.assignment, arguments or ())),
            )
        )
    if as_json:
        terminal.print_json(facts)
        return
    for name, value in facts.items():
        terminal.out.print(f"{name.replace('_', ' ')}:{_shown(value)}")


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "".join(f"\n  {name}: {each}" for name, each in value.items()) or " none"
    return f" {', '.join(map(str, value)) or 'none'}" if isinstance(value, list) else f" {value}"


def _light_field(stored: Stored) -> Facts:
    view = stored.take([0], [0])[0, 0]
    side = min(7, *stored.grid)
    found = AS_STORED
    if side > 1:
        corners = cameras_of(stored, Grid.of(2, side))
        found = measured_order([corners], stored.encoding(corners))
    return {
        "kind": "light field",
        "views": list(stored.grid),
        "height": view.shape[0],
        "width": view.shape[1],
        "pixels": f"{view.dtype} {COLOURS[view.shape[2:]]}",
        "orientation": ORIENTATIONS[found].finding or "nothing shows it to be wrong",
    }


def _bundle(bundle: Bundle) -> Facts:
    return {
        "kind": "bundle",
        **_graph(bundle.manifest),
        "precisions": bundle.manifest.precisions,
        "tensorrt_engines": len(list((bundle.path / ENGINES).glob("*.engine"))),
    }


def _graph(manifest: Manifest) -> Facts:
    rewrites = manifest.rewrites.items()
    description = manifest.description
    first = description.inputs[0]
    return {
        "name": manifest.label,
        "geometry": {"layout": first.layout, "colour": first.colour}
        | {
            name: getattr(description, name)
            for name in ("views_in", "views_out", "scale", "multiple")
        },
        "results": [port.name for port in description.outputs],
        "frame_sizes": " or ".join(graph.sizes or "any" for graph in (manifest, *manifest.others)),
        "reach_of_each_stage": [stage.reach for stage in manifest.stages]
        if manifest.tileable
        else "unbounded",
        "means_over_the_frame": sum(t.kind == "mean" for t in manifest.tensors.values()),
        "mflop_for_each_pixel_position": round(manifest.flops() / 1e6, 3),
        "rewritten": {rule: count for rule, count in rewrites if not rule.startswith(AS_TRACED)},
        "kept_as_traced": {
            rule.removeprefix(AS_TRACED): n for rule, n in rewrites if rule.startswith(AS_TRACED)
        },
    }


def _model(spec: Any) -> Facts:
    from lfrt.catalogue import open_source
    from lfrt.export.checks.scenes import Scenes
    from lfrt.export.frontend.checkpoints import read_weights
    from lfrt.export.frontend.convert import convert
    from lfrt.export.precision.variants import Variants

    path = Path(spec.model)
    facts = dict[str, Any](kind="model")
    is_checkpoint = path.is_file() and path.suffix.lower() not in (".onnx", ".py")
    if is_checkpoint:
        weights = read_weights(path, trusted=spec.trust_checkpoint)
        shapes = Counter("x".join(map(str, w.shape)) for w in weights.values() if w.ndim > 1)
        count = int(np.sum([weight.numel() for weight in weights.values()]))
        facts = {
            "kind": "checkpoint",
            "tensors": len(weights),
            "values": count,
            "weight_shapes": dict(shapes),
        }
    try:
        source = open_source(spec)
    except Error as error:
        if not is_checkpoint:
            raise
        return {**facts, "architecture": f"unknown. {error}"}
    if config := getattr(source.network, "config", None):
        facts |= {"architecture": type(source.network).__name__, "sizes": asdict(config)}
    with terminal.steps("Tracing"):
        converted = convert(source)[0]
        return facts | _graph(Variants(converted, Scenes(source, [])).manifest)
