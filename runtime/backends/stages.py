"""The back end of each of a graph's stages. They share the runtime's buffers and stream."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from lfrt.runtime.backends.base import Backend, LayerTime, Program, Tensors
from lfrt.runtime.backends.table import BACKENDS
from lfrt.runtime.backends.views_kernel import ViewsKernel
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.devices.base import Device
from lfrt.runtime.tiling.planner import NO_LIMIT, MemoryUse

KERNEL = "kernel"  # in place of a back end's name: the stage's own kernel


class StageBackends:
    def __init__(
        self, bundle: Bundle, names: Sequence[str], precision: str, device: Device
    ) -> None:
        """`names` has one entry for each stage."""
        self.manifest, self.precision, self.device = bundle.manifest, precision, device
        self.name = "+".join(dict.fromkeys(name for name in names if name != KERNEL))
        # The features between stages are then float16.
        self.half = bundle.manifest.variant(precision, device.gpu is not None).endswith("fp16")
        self.views_kernel = ViewsKernel(bundle.manifest, device) if KERNEL in names else None
        self._backends: list[Backend] = []
        with ExitStack() as unfinished:
            unfinished.callback(self.close)
            for name in self.name.split("+"):
                stages = [stage for stage, own in enumerate(names) if own == name]
                self._backends.append(BACKENDS[name].load()(bundle, precision, device, stages))
            unfinished.pop_all()
        self.channels_last = all(backend.channels_last for backend in self._backends)
        uses = [backend.memory_use for backend in self._backends]
        limits = {
            stage: window
            for backend in self._backends
            for stage, window in zip(
                backend.stages, backend.memory_use.largest_windows, strict=False
            )
        }
        self.memory_use = MemoryUse(
            max(use.slack for use in uses),
            len(uses) == 1 and uses[0].stages_share_memory,
            tuple(limits.get(stage, NO_LIMIT) for stage in range(len(names))),
            sum(use.fixed for use in uses),
        )

    @contextmanager
    def bound(self, stages: Sequence[Tensors]) -> Iterator[dict[int, Program]]:
        programs: dict[int, Program] = {}
        with ExitStack() as resources:
            for backend in self._backends:
                own = resources.enter_context(backend.bound([stages[i] for i in backend.stages]))
                programs.update(zip(backend.stages, own, strict=True))
            resources.callback(programs.clear)
            yield programs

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
