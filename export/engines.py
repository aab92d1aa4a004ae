"""The TensorRT engines that travel with a bundle."""

from collections.abc import Iterator, Sequence

from lfrt.core import cache
from lfrt.core.errors import Error
from lfrt.core.precisions import Precision
from lfrt.kernels.driver import gpu_count, open_gpu
from lfrt.runtime.backends import tensorrt_builder as builder
from lfrt.runtime.bundle.folder import ENGINES, Bundle
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.starting import start


def check_targets(targets: Sequence[str]) -> None:
    """Refuse before the slow work."""
    for target in targets:
        _library_for(target)


def _library_for(target: str) -> builder.Library | None:
    """None where the target is this machine's own GPU, which any TensorRT serves."""
    if gpu_count() and target == f"sm{open_gpu(0).architecture}":
        builder.library()
        return None
    library = builder.library(builder.RTX)
    library.capability(target)
    return library


def build_engines(bundle: Bundle, targets: Sequence[str]) -> list[str]:
    """Returns a line on each target. With none named, it is this machine's GPU, if it has one."""
    precision = bundle.manifest.gpu_precision
    notes = []
    for target in dict.fromkeys(targets):
        library = _library_for(target)
        if library is None:
            notes.append(_build_here(bundle, precision))
            continue
        for manifest, stage, model in _stages(bundle, precision):
            config = builder.build_config(manifest, stage, target, rtx=True)
            key = library.key(model, config, target)
            cache.store(bundle.path / ENGINES, key, builder.SUFFIX, library.build(model, config))
        notes.append(
            f"Built {precision} engines for {target} with TensorRT-RTX {library.version}. "
            "They are unverified until their first load on that GPU."
        )
    if not targets and gpu_count():
        try:
            notes.append(_build_here(bundle, precision))
        except Error as error:
            notes.append(f"No TensorRT engine was built. {error}")
    return notes


def _stages(bundle: Bundle, precision: Precision) -> Iterator[tuple[Manifest, int, bytes]]:
    for graph in bundle.graphs():
        variant = graph.manifest.variant(precision, on_gpu=True)
        for stage, model in enumerate(graph.stages(variant.name)):
            if not graph.manifest.stages[stage].kernel:  # that runs in its place
                yield graph.manifest, stage, model


def _build_here(bundle: Bundle, precision: Precision) -> str:
    library = builder.library()
    gpu = open_gpu(0)
    for manifest, stage, model in _stages(bundle, precision):
        key = builder.key_for_gpu(manifest, stage, model, gpu)
        with gpu.current():
            cache.store(bundle.path / ENGINES, key, builder.SUFFIX, builder.build_for(key, model))
    start(bundle, "tensorrt", 0, precision.name).close()
    return f"Built and loaded {precision} engines for {gpu.name} with TensorRT {library.version}."
