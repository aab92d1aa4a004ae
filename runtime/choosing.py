"""What `auto` means: the fastest back end and precision that start, and why others did not."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np

from lfrt.core.errors import AbsentError, Error
from lfrt.kernels import driver
from lfrt.runtime import cache
from lfrt.runtime.backends.base import StageError
from lfrt.runtime.backends.table import BACKENDS, ON_CPU, ON_GPU
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.engine import Engine
from lfrt.runtime.starting import start

log = logging.getLogger("lfrt")

TIMED_SIDE, TIMED_FRAMES = 512, 5  # the side is that of the result
TIMED_LIBRARIES = ("tensorrt", "torch", "triton", "onnxruntime", "lfrt")


def choose_engine(
    bundle: Bundle, backend: str, device: str | None, precision: str | None, **settings: Any
) -> Engine:
    """`backend` is "auto", a name, or names joined by "+", one for each stage."""
    manifest, names = bundle.manifest, str(backend).split("+")
    if backend != "auto" and not BACKENDS.keys() >= set(names):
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
    search = _Search(bundle, precision or manifest.precision, settings)
    places = list(_places(None if backend == "auto" else names, device))
    for gpu in places:
        if backend != "auto":
            engine = search.first([names], gpu)
        elif gpu is None:
            engine = search.first([[n] for n in ON_CPU if BACKENDS[n].auto_on_cpu], gpu)
        else:
            engine = search.fastest(gpu)
        if engine:
            left_the_gpu = gpu is None and places[0] is not None
            if left_the_gpu:
                log.warning("No back end started on the GPU, so lfrt uses the CPU.")
            for choice, error in search.failures.items():
                if not isinstance(error, AbsentError) or (left_the_gpu and "cuda" in choice):
                    log.warning("lfrt passed over %s: %s", choice, error)
            log.info("Running %s", engine)
            return engine
    raise Error(" ".join(dict.fromkeys(map(str, search.failures.values()))))


def _places(names: Sequence[str] | None, device: str | None) -> Iterator[int | None]:
    """The GPU's index, then None for the CPU, as far as neither is ruled out by name."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(device or "auto"))
    if not match:
        raise Error(f"There is no device {device!r}. Choose cpu, cuda or cuda:N.")
    named_gpu = match[0].startswith("cuda") or not set(names or ()) <= set(ON_CPU)
    named_cpu = match[0] == "cpu" or not set(names or ()) <= set(ON_GPU)
    if named_gpu and named_cpu:
        raise Error(
            f"{'+'.join(names or ())} does not run on {device or 'one device'}. "
            "Choose another back end or device."
        )
    if not named_cpu and (named_gpu or driver.gpu_count()):
        yield int(match[1] or 0)
    if not named_gpu:
        yield None


class _Search:
    def __init__(self, bundle: Bundle, precision: str | None, settings: dict[str, Any]) -> None:
        self.bundle, self.precision, self.settings = bundle, precision, settings
        self.failures: dict[str, Error] = {}

    def first(
        self, choices: Sequence[Sequence[str]], gpu: int | None, spares: Sequence[str] = ()
    ) -> Engine | None:
        """The first choice that starts, in its fastest precision that does."""
        held, place = self.bundle.manifest.precisions, "cpu" if gpu is None else f"cuda:{gpu}"
        for names in choices:
            row = BACKENDS[names[0]]
            worthwhile = [p for p in (row.on_cpu if gpu is None else row.on_gpu) if p in held]
            for precision in [self.precision] if self.precision else worthwhile:
                try:
                    return self._start(list(names), gpu, precision, list(spares))
                except Error as error:
                    if str(error) not in map(str, self.failures.values()):
                        self.failures[f"{'+'.join(names)} on {place} in {precision}"] = error
        return None

    def _start(
        self, names: list[str], gpu: int | None, precision: str, spares: list[str]
    ) -> Engine:
        """A stage that its back end refuses goes to the first of `spares` that takes it."""
        count, refusals = len(self.bundle.manifest.stages), []
        if len(names) not in (1, count):
            raise Error(
                f"{self.bundle.manifest.name} has {count} stages. Name one back end, or {count}."
            )
        names, own = names * (count // len(names)), names[0]
        while True:
            try:
                engine = start(self.bundle, names, gpu, precision, **self.settings)
            except Error as error:
                if isinstance(error, StageError) and error.stage < count:
                    refusals.append(error)
                elif not refusals:
                    raise
                stage, order = refusals[-1].stage if refusals else 0, [own, *spares]
                later = order[order.index(names[stage]) + 1 :] if names[stage] in order else []
                if not later or names.count(own) == (names[stage] == own):
                    raise (refusals[0] if refusals else error) from None
                names[stage] = later[0]
                continue
            self.failures |= {f"{own} for stage {each.stage}": each for each in refusals}
            return engine

    def fastest(self, gpu: int) -> Engine | None:
        """Where several start, they are timed once on this GPU, and the times are cached."""

        def started(name: str) -> Engine | None:
            return self.first([[name]], gpu, ON_GPU[ON_GPU.index(name) + 1 :])

        try:
            key = self._key(gpu)
        except Error as error:
            self.failures[f"cuda:{gpu}"] = error
            return None
        if known := cache.lookup(cache.cache_folder(), key, ".times"):
            times = json.loads(known)
            for name in sorted(ON_GPU, key=lambda name: times.get(name, 0)):
                # One that did not start then is tried again. If it starts now, all are timed anew.
                if (engine := started(name)) and name in times:
                    return engine
                if engine:
                    engine.close()
                    break
        with ExitStack() as others:
            engines = {n: others.enter_context(e) for n in ON_GPU if (e := started(n))}
            if len(engines) < 2:
                others.pop_all()
                return next(iter(engines.values()), None)
            log.warning("Timing %s on this GPU, once.", " and ".join(engines))
            times = {name: self._milliseconds(name, engine) for name, engine in engines.items()}
        cache.replace(key, ".times", json.dumps(times).encode())
        return next(filter(None, map(started, sorted(times, key=times.__getitem__))), None)

    def _key(self, gpu: int) -> cache.Key:
        versions = {
            found.name: found.version
            for found in metadata.distributions()
            if (found.name or "").startswith(TIMED_LIBRARIES)
        }
        return {
            "bundle": self.bundle.manifest.files,
            "gpu": driver.open_gpu(gpu).name,
            "precision": self.precision,
            "versions": versions,
        }

    def _milliseconds(self, name: str, engine: Engine) -> float:
        """In the network alone, since every back end shares the rest of a frame."""
        manifest = engine.manifest
        side = TIMED_SIDE // manifest.description.scale
        height, width = manifest.size or (side, side)
        stored = self.bundle.references()[0].inputs
        run = partial(
            engine.raw, {n: _tiled_up(a, stored, height, width) for n, a in stored.items()}, 0
        )
        with engine:
            try:
                run()
                engine.reset_stats()
                for _ in range(TIMED_FRAMES):
                    run()
            except Error as error:
                self.failures[f"{name} at {width}x{height}"] = error
                return float("inf")
            return sum(t.p50 for phase, t in engine.stats.times.items() if "stage" in phase)


def _tiled_up(array: Any, inputs: dict[str, Any], height: int, width: int) -> Any:
    """A stored input, repeated to a frame of this size. A further image has no view axes."""
    views = next(iter(inputs.values()))
    first = 2 if array is views else 0
    scale = array.shape[first] // views.shape[2]
    for axis, side in enumerate((height, width), first):
        array = np.take(array, np.arange(side * scale), axis, mode="wrap")
    return array
