"""From a bundle to an engine: the choice of back end, device and precision."""

import importlib
import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral
from typing import Any

from lfrt.core.errors import Error
from lfrt.core.units import parse_bytes
from lfrt.kernels.driver import gpu_count
from lfrt.kernels.pixels import Space
from lfrt.runtime.bundle.folder import Bundle, open_bundle
from lfrt.runtime.bundle.gates import Check, judge
from lfrt.runtime.devices.base import Device
from lfrt.runtime.devices.cuda import Cuda
from lfrt.runtime.devices.host import Host
from lfrt.runtime.engine import Engine
from lfrt.runtime.tiling.planner import inexact_remedy

log = logging.getLogger("lfrt")

BACKENDS = {
    "tensorrt": ("lfrt.runtime.backends.tensorrt", "TensorRT"),
    "torch": ("lfrt.runtime.backends.pytorch.backend", "Torch"),
    "openvino": ("lfrt.runtime.backends.openvino", "OpenVino"),
    "onnxruntime": ("lfrt.runtime.backends.onnxruntime", "OnnxRuntime"),
}
# From the fastest.
ON_GPU = ("tensorrt", "torch", "onnxruntime")
ON_CPU = ("openvino", "onnxruntime", "torch")
# INT8 is only ever built by name, and so needs no place here.
FASTEST_FIRST = {
    "gpu": ("fp16", "bf16", "fp32"),
    "openvino": ("bf16", "fp32"),
    "onnxruntime": ("fp32",),
    "torch": ("fp32",),
}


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
    accept_tiling_error: bool = False,
) -> Engine:
    """Start a bundle, a shipped model or the default one. `str(engine)` says what was chosen.

    A list of models is a chain, in which each takes the views of the one before.
    A back end, device or precision that is named and cannot start is an error.
    """
    if str(channel_order).lower() not in ("rgb", "bgr"):
        raise Error(f"channel_order is 'rgb' or 'bgr', not {channel_order!r}.")
    if tile is not None and (not isinstance(tile, Integral) or tile < 1):
        raise Error(f"A tile's side is a positive number of pixels, not {tile!r}.")
    order: Space = "bgr" if channel_order.lower() == "bgr" else "rgb"
    models = model if isinstance(model, Sequence) and not isinstance(model, str) else [model]
    bundles = [_tiled_as_asked(open_bundle(m), tile, accept_tiling_error) for m in models or [None]]
    for first, second in itertools.pairwise(bundle.manifest for bundle in bundles):
        made, taken = first.geometry.views_out, second.geometry.views_in
        if made != taken:
            raise Error(
                f"{first.name} makes {made}x{made} views, but {second.name} takes {taken}x{taken}. "
                "Check the order of the models."
            )
    # A chain's engines all keep their buffers, so they share the limit.
    limit = None if memory_limit is None else max(1, parse_bytes(memory_limit) // len(bundles))
    settings = {"tile": tile, "memory_limit": limit, "channel_order": order}
    engine = choose_engine(bundles[0], backend, device, precision, **settings)
    with ExitStack() as unfinished:
        for bundle in bundles[1:]:
            before = unfinished.enter_context(engine)
            place = before.device.split()[0]
            engine = choose_engine(bundle, before.backend, place, precision, **settings)
            engine.follow(before)
        unfinished.pop_all()
    return engine


def _tiled_as_asked(bundle: Bundle, tile: int | None, accept_error: bool) -> Bundle:
    manifest = bundle.manifest
    if accept_error and not manifest.tileable:
        return replace(bundle, manifest=manifest.inexactly_tiled())
    if tile and not manifest.tileable:
        raise Error(f"{manifest.name} runs on whole frames. {inexact_remedy(manifest)}")
    return bundle


def choose_engine(
    bundle: Bundle, backend: str, device: str | None, precision: str | None, **settings: Any
) -> Engine:
    """The fastest that starts, among those that were not ruled out by name."""
    manifest = bundle.manifest
    if backend != "auto" and backend not in BACKENDS:
        raise Error(f"There is no back end {backend!r}. Choose from auto, {', '.join(BACKENDS)}.")
    if precision not in (None, *manifest.precisions):
        raise Error(
            f"{manifest.name} holds {', '.join(manifest.precisions)}, not {precision}. "
            "Choose one of those, or build it again with --precision."
        )
    if manifest.random_weights:
        log.warning(
            "%s has RANDOM WEIGHTS: its times are real and its pictures are not.", manifest.name
        )

    failures: list[str] = []
    candidates = list(_candidates(backend, None if device is None else str(device)))
    for name, gpu in candidates:
        named = precision or manifest.precision
        worthwhile = FASTEST_FIRST["gpu" if gpu is not None else name]
        for each in [named] if named else [p for p in worthwhile if p in manifest.precisions]:
            try:
                engine = start(bundle, name, gpu, each, **settings)
            except Error as error:
                failures.append(str(error))
                continue
            if gpu is None and candidates[0][1] is not None:
                log.warning("No back end started on the GPU, so lfrt uses the CPU. %s", failures[0])
            log.info("Running %s", engine)
            return engine
    raise Error(" ".join(dict.fromkeys(failures)))


def _candidates(backend: str, device: str | None) -> Iterator[tuple[str, int | None]]:
    """(back end, GPU index or None), from the fastest."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device or "auto")
    if not match:
        raise Error(f"There is no device {device!r}. Choose cpu, cuda or cuda:N.")
    named_gpu = match[0].startswith("cuda") or backend not in ("auto", *ON_CPU)
    named_cpu = match[0] == "cpu" or backend not in ("auto", *ON_GPU)
    if named_gpu and named_cpu:
        raise Error(f"{backend} does not run on {device}. Choose another back end or device.")
    if not named_cpu and (named_gpu or gpu_count()):
        for name in ON_GPU if backend == "auto" else [backend]:
            yield name, int(match[1] or 0)
    if not named_gpu:
        # PyTorch is never the fastest on a CPU, and is slow to import.
        for name in ON_CPU[:-1] if backend == "auto" else [backend]:
            yield name, None


def start(
    bundle: Bundle,
    backend: str,
    gpu: int | None,
    precision: str,
    tile: int | None = None,
    memory_limit: int | None = None,
    channel_order: Space = "rgb",
    checked: bool = True,
) -> Engine:
    """Exactly this back end. On a GPU or below FP32, it must first reproduce the references."""
    module, name = BACKENDS[backend]
    device: Device = Host() if gpu is None else Cuda(gpu)
    with device.current():
        try:
            started = getattr(importlib.import_module(module), name)(bundle, precision, device)
        except BaseException:
            device.close()
            raise
    engine = Engine(
        bundle.manifest, started, tile=tile, memory_limit=memory_limit, channel_order=channel_order
    )
    if checked and (gpu is not None or precision != "fp32"):
        try:
            _verify(engine, bundle)
        except BaseException:
            engine.close()
            raise
    return engine


def reference_checks(engine: Engine, bundle: Bundle) -> list[Check]:
    floor = bundle.manifest.floors.get(engine.precision)
    return [
        judge(f"stored reference {index}", engine(case.views), case, floor)
        for index, case in enumerate(bundle.references())
    ]


def _verify(engine: Engine, bundle: Bundle) -> None:
    for check in reference_checks(engine, bundle):
        if not check.passed:
            raise Error(
                f"{engine} does not reproduce PyTorch: error {check.error:.1e} and "
                f"{check.fidelity_db:.1f} dB, for a gate of {check.gate}. "
                "Choose another precision or back end."
            )
    engine.reset_stats()
