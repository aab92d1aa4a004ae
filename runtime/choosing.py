"""What `auto` means: the fastest back end and precision that start, and why others did not."""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from lfrt.core.errors import AbsentError, Error
from lfrt.kernels import driver
from lfrt.runtime import racing
from lfrt.runtime.backends.base import StageError
from lfrt.runtime.backends.stages import StageBackends
from lfrt.runtime.backends.table import BACKENDS, ON_CPU, ON_GPU, OWN_KERNELS
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.devices.base import Device
from lfrt.runtime.engine import Engine
from lfrt.runtime.starting import graphs_on, start

log = logging.getLogger("lfrt")


def choose_engine(
    bundle: Bundle, backend: str, device: str | None, precision: str | None, **settings: Any
) -> Engine:
    """`backend` is "auto", a name, or names joined by "+", one for each stage."""
    manifest = bundle.manifest
    names = str(backend).split("+")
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
            engine = search.first_on_cpu()
        else:
            engine = search.first_on_gpu(gpu)
        if engine:
            search.warn_of_failures(left_the_gpu=gpu is None and places[0] is not None)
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
        self.bundle = bundle
        self.precision = precision
        self.settings = settings
        self.failures: dict[str, Error] = {}

    def first(
        self, choices: Sequence[Sequence[str]], gpu: int | None, spares: Sequence[str] = ()
    ) -> Engine | None:
        """The first choice that starts, in its fastest precision that does."""
        place = "cpu" if gpu is None else f"cuda:{gpu}"
        for names in choices:
            for precision in self._precisions(names[0], gpu):
                try:
                    return self._start(self._for_each_stage(names), gpu, precision, spares)
                except Error as error:
                    if str(error) not in map(str, self.failures.values()):
                        self.failures[f"{'+'.join(names)} on {place} in {precision}"] = error
        return None

    def _precisions(self, backend: str, gpu: int | None) -> list[str]:
        if self.precision:
            return [self.precision]
        row = BACKENDS[backend]
        worthwhile = row.on_cpu if gpu is None else row.on_gpu
        return [p.name for p in worthwhile if self.bundle.manifest.holds_precision(p)]

    def _for_each_stage(self, names: Sequence[str]) -> list[str]:
        manifest = self.bundle.manifest
        count = len(manifest.stages)
        if len(names) not in (1, count):
            raise Error(f"{manifest.name} has {count} stages. Name one back end, or {count}.")
        return list(names) * (count // len(names))

    def _start(
        self, names: list[str], gpu: int | None, precision: str, spares: Sequence[str]
    ) -> Engine:
        """A stage that its back end refuses goes to the first of `spares` that takes it."""
        preferred = names[0]
        refusals: list[StageError] = []
        while True:
            try:
                engine = start(self.bundle, names, gpu, precision, **self.settings)
                break
            except Error as error:
                if isinstance(error, StageError) and error.stage < len(names):
                    refusals.append(error)
                elif not refusals:
                    raise
                # Any other error is that of the spare which was tried last.
                stage = refusals[-1].stage
                spare = _next_after(names[stage], [preferred, *spares])
                if spare is None:
                    raise refusals[0] from None
                names[stage] = spare
                if preferred not in names:  # the spare gets a turn of its own, for every stage
                    raise refusals[0] from None
        for refusal in refusals:
            self.failures[f"{preferred} for stage {refusal.stage}"] = refusal
        return engine

    def warn_of_failures(self, left_the_gpu: bool) -> None:
        """A library that is not installed is worth a word only where that cost the GPU."""
        if left_the_gpu:
            log.warning("No back end started on the GPU, so lfrt uses the CPU.")
        for choice, error in self.failures.items():
            if not isinstance(error, AbsentError) or (left_the_gpu and "cuda" in choice):
                log.warning("lfrt passed over %s: %s", choice, error)

    def first_on_cpu(self) -> Engine | None:
        """Our own kernels go first if they win a race, which is compilation too."""
        libraries = [
            [name] for name in ON_CPU if BACKENDS[name].auto_on_cpu and name != OWN_KERNELS
        ]
        if not (self.settings.get("compile", True) and racing.is_worth_a_race(self.bundle)):
            return self.first(libraries, None)
        limit = self.settings.get("memory_limit")
        each_limit = {"memory_limit": limit and limit // 2}  # both engines are alive at once
        trial = _Search(self.bundle, self.precision, {"checked": False, **each_limit})
        starters = [partial(trial.first, choices, None) for choices in (libraries, [[OWN_KERNELS]])]
        has_won = racing.challenger_wins(
            self.bundle, {"precision": self.precision, **each_limit}, starters
        )
        engine = self.first([[OWN_KERNELS]] * has_won + libraries, None)
        if engine and engine.backend == OWN_KERNELS:
            engine.keep_in_reserve(partial(_leaner, self.bundle, libraries, engine.precision))
        return engine

    def first_on_gpu(self, gpu: int) -> Engine | None:
        """They are not timed against each other, since that would compile each of them."""
        for index, name in enumerate(ON_GPU):
            if engine := self.first([[name]], gpu, spares=ON_GPU[index + 1 :]):
                return engine
        return None


def _leaner(
    bundle: Bundle, libraries: Sequence[Sequence[str]], precision: str, device: Device
) -> list[StageBackends]:
    """Those of the first library that passes its check at load, if any does."""
    checked = _Search(bundle, precision, {}).first(libraries, None)
    if checked is None:
        return []
    checked.close()
    log.warning(
        "The frame is too large for lfrt's own kernels within the memory limit, so it goes to %s.",
        checked.backend,
    )
    return graphs_on(bundle, checked.backend, device, precision, kernels=True)


def _next_after(name: str, order: list[str]) -> str | None:
    return dict(itertools.pairwise(order)).get(name)
