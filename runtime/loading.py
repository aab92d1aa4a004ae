"""`load`: from a model's name to an engine."""

import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

from lfrt.core.errors import Error
from lfrt.core.units import parse_bytes
from lfrt.kernels.buffers import PixelFormat
from lfrt.runtime.bundle.folder import Bundle, open_bundle
from lfrt.runtime.choosing import choose_engine
from lfrt.runtime.engine import Engine
from lfrt.runtime.frames import FrameFormat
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
    rig: "Rig | str | os.PathLike[str] | None" = None,
    accept_tiling_error: bool = False,
    compile: bool = True,
) -> Engine:
    """Start a bundle, a shipped model or the default one. `str(engine)` says what was chosen.

    A list of models is a chain, in which each takes the views of the one before.
    A back end, device or precision that is named and cannot start is an error.
    `bits` is the pixels' depth. With a `layout`, a frame is one mosaic or MacPI of `grid` views.
    `pixel_format` names a camera's own buffers, and YUV ones have a `matrix` and a range.
    A `rig`, or its file, corrects each camera.
    Without `compile`, the torch back end gives a first frame sooner, and later ones more slowly.
    """
    if tile is not None and (not isinstance(tile, Integral) or tile < 1):
        raise Error(f"A tile's side is a positive number of pixels, not {tile!r}.")
    order: Any = str(channel_order).lower()
    pixels = (
        None
        if pixel_format is None
        else PixelFormat(str(pixel_format).lower().removeprefix("bayer_"), matrix, full_range)
    )
    form = _with_rig(FrameFormat(order, bits, layout, grid, pixels), rig)
    models: Any = model if isinstance(model, list | tuple) else [model]
    bundles = [_tiled_as_asked(open_bundle(m), tile, accept_tiling_error) for m in models or [None]]
    taking = bundles[0].manifest.description
    if (form.rig and taking.cameras != 4) or (form.develops and taking.inputs[1:]):
        raise Error(
            f"{bundles[0].manifest.name} takes {taking.cameras} pictures. A rig is for four, and "
            "a pixel format for views alone."
        )
    # In a chain, the views stay in the rig's true order until the last model has made them.
    last_order, form = form.orientation, replace(form, orientation=None) if bundles[1:] else form
    for first, second in itertools.pairwise(bundle.manifest for bundle in bundles):
        made, taken = first.description.views_out, second.description.views_in
        if made != taken or first.description.makes_map:
            kind = "maps" if first.description.makes_map else "views"
            raise Error(
                f"{first.name} makes {made}x{made} {kind}, but {second.name} takes {taken}x{taken} "
                "views. Check the order of the models."
            )
    # A chain's engines all keep their buffers, so they share the limit.
    limit = None if memory_limit is None else max(1, parse_bytes(memory_limit) // len(bundles))
    settings = {"tile": tile, "memory_limit": limit, "compile": compile}
    engine = choose_engine(bundles[0], backend, device, precision, form=form, **settings)
    with ExitStack() as unfinished:
        for bundle in bundles[1:]:
            before, relayed = (
                unfinished.enter_context(engine),
                FrameFormat(order, bits, orientation=last_order if bundle is bundles[-1] else None),
            )
            engine = choose_engine(
                bundle, backend, before.device, precision, form=relayed, **settings
            )
            engine.follow(before)
        unfinished.pop_all()
    return engine


def _with_rig(form: FrameFormat, rig: Any) -> FrameFormat:
    if rig is None:
        return form
    from lfrt.core.orientation import ORIENTATIONS
    from lfrt.core.rig import Rig

    rig = rig if isinstance(rig, Rig) else Rig.load(rig)
    return replace(form, rig=rig, orientation=ORIENTATIONS[rig.orientation])


def _tiled_as_asked(bundle: Bundle, tile: int | None, accept_error: bool) -> Bundle:
    manifest = bundle.manifest
    if accept_error:
        return replace(bundle, manifest=manifest.inexactly_tiled())
    if tile and not any(graph.manifest.tileable for graph in bundle.graphs()):
        raise Error(f"{manifest.name} runs on whole frames. {inexact_remedy(manifest)}")
    return bundle
