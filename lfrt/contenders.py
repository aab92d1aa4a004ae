"""What a bundle can be compared with on this machine."""

from collections.abc import Iterator
from importlib.util import find_spec

from export.build_engine import EXPORTER_MODULES
from kernels.driver import gpu_count
from lfcore.errors import Error
from runtime.bundle import Bundle
from runtime.engine import Engine
from runtime.loading import BACKENDS, load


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
