"""What a bundle can be compared with on this machine."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from lfrt.core.errors import EXPORTER_MODULES, Error, require_exporter
from lfrt.kernels.driver import gpu_count
from lfrt.runtime.backends.table import BACKENDS
from lfrt.runtime.bundle.folder import Bundle, open_bundle, shipped_names
from lfrt.runtime.engine import Engine
from lfrt.runtime.loading import load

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


def usual_engines(bundle: Bundle, device: str) -> Iterator[Engine]:
    """Those that `auto` may pick. On a CPU, `torch` would compile for minutes and then lose."""
    for name, row in BACKENDS.items():
        if device != "cpu" or row.auto_on_cpu:
            with suppress(Error):
                yield from every_engine(bundle, name, device, None)


def source_of(
    bundle: Bundle,
    model: str,
    weights: Path | None = None,
    trusted: bool = False,
    *,
    random_weights: bool = False,
) -> "Source":
    """The named module, taken to have the bundle's layout, views and scale."""
    require_exporter()
    from lfrt.catalogue import NETWORKS, Spec, open_source

    manifest = bundle.manifest
    description = manifest.description.of_the_module
    untrained = random_weights or (manifest.random_weights and model in NETWORKS)
    spec = Spec(
        model,
        weights,
        random_weights=untrained,
        trust_checkpoint=trusted,
        arguments=description.arguments,
        description=description,
    )
    return like_bundle(open_source(spec), bundle)


def like_bundle(source: "Source", bundle: Bundle) -> "Source":
    from lfrt.export.frontend.convert import fixed_sizes
    from lfrt.export.frontend.onnx_file import is_of_one_size

    manifest = bundle.manifest
    size = (manifest.size[0], manifest.size[1]) if manifest.size else None
    if is_of_one_size(source.network):
        size = fixed_sizes(source)[0]
    return replace(
        source,
        description=replace(source.description, multiple=manifest.description.multiple),
        size=size,
    )


@contextmanager
def bundle_for_timing(model: str | None) -> Iterator[Bundle]:
    """A bundle, or one of our networks that has no shipped one, built with random weights."""
    if (
        model is None
        or model in shipped_names()
        or Path(model).exists()
        or not all(map(find_spec, EXPORTER_MODULES))
    ):
        yield open_bundle(model)
        return
    from lfrt.catalogue import NETWORKS, Spec, open_source
    from lfrt.export.build import build_source

    with tempfile.TemporaryDirectory() as folder:
        if model in NETWORKS:
            build_source(open_source(Spec(model, random_weights=True)), Path(folder))
        yield open_bundle(folder if model in NETWORKS else model)
