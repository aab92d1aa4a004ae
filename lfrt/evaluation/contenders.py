"""What a bundle can be compared with on this machine."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from lfrt.core.errors import Error
from lfrt.export.build_engine import EXPORTER_MODULES, require_exporter
from lfrt.kernels.driver import gpu_count
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.engine import Engine
from lfrt.runtime.loading import BACKENDS, load

if TYPE_CHECKING:
    from lfrt.export.frontend.sources import Source


def own_source(bundle: Bundle) -> str | None:
    """The network's name, if it is one of ours and PyTorch is there to run it."""
    if not all(find_spec(name) for name in EXPORTER_MODULES):
        return None
    from lfrt.catalogue import NETWORKS, shipped_weights

    name = bundle.manifest.name
    return (
        name
        if shipped_weights(name) or (name in NETWORKS and bundle.manifest.random_weights)
        else None
    )


def every_engine(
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


def source_of(
    bundle: Bundle, model: str, weights: Path | None = None, trusted: bool = False
) -> "Source":
    """The named module, taken to have the bundle's layout, views and scale."""
    require_exporter()
    from lfrt.export.frontend.sources import Spec, open_source

    geometry, untrained = bundle.manifest.geometry, bundle.manifest.random_weights
    views = geometry.views_in, geometry.views_out
    search = bundle.manifest.search
    source = open_source(
        Spec(model, weights, geometry.layout, views, geometry.scale, untrained, trusted, search)
    )
    return replace(source, geometry=replace(source.geometry, multiple=geometry.multiple))
