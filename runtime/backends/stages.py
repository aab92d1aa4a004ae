"""The back end of each of a graph's stages. They share the runtime's buffers and stream."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from lfrt.core.errors import Error
from lfrt.core.precisions import Precision
from lfrt.runtime.backends.base import Backend, LayerTime, Tensors
from lfrt.runtime.backends.table import BACKENDS, ON_CPU, ON_GPU
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.devices.base import Device
from lfrt.runtime.fallbacks import Runner
from lfrt.runtime.output import KERNELS
from lfrt.runtime.tiling.planner import NO_LIMIT, MemoryUse


class StageBackends:
    def __init__(
        self,
        bundle: Bundle,
        kinds: Sequence[type[Backend]],
        precision: Precision,
        device: Device,
        use_kernel: bool,
    ) -> None:
        """`kinds` has one entry for each stage. With `use_kernel`, a last stage that names one
        of lfrt's kernels runs as that."""
        self.bundle = bundle
        self.manifest = manifest = bundle.manifest
        self.precision = precision
        self.device = device
        self._kinds = kinds
        floats = manifest.variant(precision, device.gpu is not None).floats
        self.half = floats.is_narrow_between_stages
        self.kernel = KERNELS.get(manifest.stages[-1].kernel or "") if use_kernel else None

        graph_kinds = kinds[:-1] if self.kernel else kinds
        self._backends: list[Backend] = []
        with ExitStack() as unfinished:
            unfinished.callback(self.close)
            for kind in dict.fromkeys(graph_kinds):
                stages = [stage for stage, chosen in enumerate(graph_kinds) if chosen is kind]
                self._backends.append(kind(bundle, precision, device, stages))
            unfinished.pop_all()
        self.name = "+".join(backend.name for backend in self._backends)
        self.channels_last = all(backend.channels_last for backend in self._backends)
        self.memory_use = self._memory_use()

    def _memory_use(self) -> MemoryUse:
        uses = [backend.memory_use for backend in self._backends]
        limits: dict[int, tuple[int, int]] = {}
        for backend in self._backends:
            limits.update(zip(backend.stages, backend.memory_use.largest_windows, strict=False))
        return MemoryUse(
            slack=max(use.slack for use in uses),
            stages_share_memory=len(uses) == 1 and uses[0].stages_share_memory,
            largest_windows=tuple(limits.get(stage, NO_LIMIT) for stage in range(len(self._kinds))),
            fixed=sum(use.fixed for use in uses),
            reserved=max(use.reserved for use in uses),
        )

    def without_kernel(self) -> "StageBackends":
        """If its own back end refuses the last stage's graph, that goes to the next which can."""
        *earlier, last = self._kinds
        spares = [name for name in (ON_GPU if self.device.gpu else ON_CPU) if name != last.name]
        while True:
            try:
                kinds = [*earlier, last]
                return StageBackends(self.bundle, kinds, self.precision, self.device, False)
            except Error:
                if not spares:
                    raise
                last = BACKENDS[spares.pop(0)].load()

    @contextmanager
    def bound(self, stages: Sequence[Tensors]) -> Iterator[dict[int, Runner]]:
        runners: dict[int, Runner] = {}
        with ExitStack() as resources:
            for backend in self._backends:
                tensors = [stages[stage] for stage in backend.stages]
                bound = resources.enter_context(backend.bound(tensors))
                runners.update(zip(backend.stages, bound, strict=True))
            resources.callback(runners.clear)
            yield runners

    def would_compile(self) -> bool:
        return any(backend.would_compile() for backend in self._backends)

    def speed_up(self, compiling: bool) -> None:
        for backend in self._backends:
            backend.speed_up(compiling)

    def layer_times(self, stages: Sequence[Tensors]) -> list[list[LayerTime]]:
        times = {
            stage: backend.layer_times(index, stages[stage])
            for backend in self._backends
            for index, stage in enumerate(backend.stages)
        }
        return [times[stage] for stage in sorted(times)]

    def close(self) -> None:
        for backend in self._backends:
            backend.close()
