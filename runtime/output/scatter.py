"""A last stage that runs as a graph. The scatter kernel turns its planes into pixels."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.arrays import Array
from lfrt.runtime.bundle.manifest import Stage
from lfrt.runtime.devices.base import Device, FrameJob, phase
from lfrt.runtime.output.base import TileTargets
from lfrt.runtime.request import Request


@dataclass(frozen=True)
class ScatteredGraph:
    stage: Stage
    buffers: Mapping[str, Array]
    device: Device
    groups: Callable[[Request], list[slice]]
    run_graph: Callable[[FrameJob, slice], None]

    def view_groups(self, request: Request) -> list[slice]:
        return self.groups(request)

    def write(self, request: Request, job: FrameJob, views: slice, targets: TileTargets) -> None:
        self.run_graph(job, views)
        # A stage that runs on slices fills a tensor of all the views.
        held = views if self.stage.per_view_tensors else slice(None)
        with phase(job, "out"):
            for output, parts in targets.outputs:
                frame = targets.frame
                if not output.is_picture:
                    frame = frame._replace(colour=output.colour, scale=None)
                planes = self.buffers[output.tensor][held, :, *targets.inside]
                for slots, target in _slots_of_group(parts, views):
                    self.device.ops.scatter(frame, planes, slots, target, job.bad_output)


def _slots_of_group(
    parts: list[tuple[NDArray[Any], Array]], group: slice
) -> Iterator[tuple[NDArray[Any], Array]]:
    """The runs of slots whose views a group makes, with their sources counted within it."""
    for slots, target in parts:
        in_group = (slots["source"] >= group.start) & (slots["source"] < group.stop)
        edges = np.flatnonzero(np.diff(in_group, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):
            run = slots[start:stop].copy()
            run["source"] -= group.start
            yield run, target[start:stop]
