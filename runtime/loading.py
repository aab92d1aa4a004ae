"""`load`: from a model's name to an engine."""

import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

from lfrt.core.buffers import PixelFormat
from lfrt.core.errors import Error
from lfrt.core.grid import shape_text
from lfrt.core.units import parse_bytes
from lfrt.runtime.bundle.folder import Bundle, open_bundle
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.chain import Chain
from lfrt.runtime.choosing import choose_engine
from lfrt.runtime.engine import Engine
from lfrt.runtime.input.format import FrameFormat, as_rig
from lfrt.runtime.tiling.planner import inexact_remedy

if TYPE_CHECKING:
    from lfrt.core.rig import Rig

Model = str | os.PathLike[str] | None


def load(
    model: Model | Sequence[Model] = None,
    *,
    backend: str = "auto",
    device: str | None = None,
    precision: str | None = None,
    tile: int | None = None,
    memory_limit: int | str | None = None,
    channel_order: str = "rgb",
    bits: int | None = None,
    layout: str | None = None,
    grid: tuple[int, int] | None = None,
    pixel_format: str | None = None,
    matrix: str = "bt601",
    full_range: bool = False,
    black_level: float = 0,
    white_balance: tuple[float, float, float] = (1, 1, 1),
    gamma: float = 1,
    rig: "Rig | str | os.PathLike[str] | None" = None,
    orientation: str | None = None,
    accept_tiling_error: bool = False,
    compile: bool = True,
) -> Engine:
    """Start a bundle, a shipped model or the default one. `str(engine)` says what was chosen.

    A list of models is a chain, in which each takes the views of the one before.
    A back end, device or precision that is named and cannot start is an error.
    `bits` is the pixels' depth. With a `layout`, a frame is one mosaic or MacPI of `grid` views.
    `pixel_format` names a camera's own buffers. YUV ones have a `matrix` and a range, and Bayer
    ones a `black_level`, a `white_balance` and a `gamma`.
    A `rig`, or its file, corrects each camera. `orientation` is the order of the cameras, and of
    the results; by default it is the rig's.
    Without `compile`, a first frame comes sooner, and later ones more slowly.
    """
    if tile is not None and (not isinstance(tile, Integral) or tile < 1):
        raise Error(f"A tile's side is a positive number of pixels, not {tile!r}.")
    pixels = PixelFormat.named(
        pixel_format,
        matrix=matrix,
        full_range=full_range,
        black_level=black_level,
        white_balance=white_balance,
        gamma=gamma,
    )
    order: Any = str(channel_order).lower()
    form = FrameFormat(order, bits, layout, grid, pixels, as_rig(rig), orientation)
    bundles = [_tiled_as_asked(each, tile, accept_tiling_error) for each in open_bundles(model)]
    form.check_for(bundles[0].manifest)
    for first, second in itertools.pairwise(bundle.manifest for bundle in bundles):
        _check_link(first, second)
    # A chain's engines all keep their buffers, so they share the limit.
    limit = None if memory_limit is None else max(1, parse_bytes(memory_limit) // len(bundles))
    settings = {"form": form, "tile": tile, "memory_limit": limit, "compile": compile}
    engines: list[Engine] = []
    with ExitStack() as unfinished:
        for bundle in bundles:
            place = engines[0].device if engines else device
            engine = choose_engine(bundle, backend, place, precision, **settings)
            engines.append(unfinished.enter_context(engine))
        unfinished.pop_all()
    return Chain(engines) if len(engines) > 1 else engines[0]


def open_bundles(model: Model | Sequence[Model]) -> list[Bundle]:
    """Of a model, or of each in a chain."""
    models: Any = model if isinstance(model, list | tuple) else [model]
    return [open_bundle(each) for each in models or [None]]


def _check_link(first: Manifest, second: Manifest) -> None:
    before = first.description.on(second.description.grid.cameras)
    result = before.grid.result
    cameras = second.description.on(result).grid.cameras
    if result != cameras or before.makes_map:
        raise Error(
            f"{first.name} makes {shape_text(result)} {'maps' if before.makes_map else 'views'}, "
            f"but {second.name} takes {shape_text(cameras)} views. Check the order of the models."
        )


def _tiled_as_asked(bundle: Bundle, tile: int | None, accept_error: bool) -> Bundle:
    manifest = bundle.manifest
    if accept_error:
        return replace(bundle, manifest=manifest.inexactly_tiled())
    if tile and not any(graph.manifest.tileable for graph in bundle.graphs()):
        raise Error(f"{manifest.name} runs on whole frames. {inexact_remedy(manifest)}")
    return bundle
