"""Two means over a frame's pixels, which tell when it is unlike all that calibrated INT8.

INT8 clips a layer's values at what the calibration reached. Noise and highlights are what drive
them past that.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from lfrt.core.aliases import Arrays
from lfrt.core.precisions import INT8
from lfrt.export.staging.stages import Staged, sum_over_share
from lfrt.graphs.graph import Builder, name_of, names_of
from lfrt.model import VIEWS, Description, Watch
from lfrt.runtime.bundle.manifest import SHARE, Tensor

ROUGHNESS = "roughness"
OVERSHOOT = "overshoot"
LAPLACIAN = ((0, 1, 0), (1, -4, 1), (0, 1, 0))
HEADROOM = 1.25
MIN_OVERSHOOT = 0.002  # of white; a few bright pixels do little harm


def with_range_watches(staged: Staged, description: Description) -> Staged:
    """The first stage makes them too."""
    builder = Builder("watch.")
    first = staged.stages[0]
    results = builder.inline(staged.graphs[0], keep_names=True)
    inputs = {name_of(value): value for value in builder.graph.inputs}
    share = inputs.get(SHARE) or builder.input(SHARE)
    ends = [0, 0], [description.grid.camera_count, 1], [0, 1], [1, 1]
    luma = builder.add("Slice", inputs[VIEWS], *map(builder.constant, ends))
    padded = builder.add("Pad", luma, builder.constant([0, 0, 1, 1] * 2), mode="edge")
    detail = builder.add("Conv", padded, builder.constant([[LAPLACIAN]], "f4"), kernel_shape=[3, 3])
    above_white = builder.add("Relu", builder.add("Sub", luma, builder.constant(1, "f4")))
    for name, planes in ((ROUGHNESS, builder.add("Abs", detail)), (OVERSHOOT, above_white)):
        mean = builder.add("ReduceMean", planes, builder.constant([0]))
        results.append(sum_over_share(builder, mean, share, name))
    graph = builder.finish(results)
    reach = first.reach if first.reach is None else max(1, first.reach)
    stage = replace(first, inputs=names_of(graph.inputs), outputs=names_of(results), reach=reach)
    added = {SHARE: Tensor("planar", 1, 1)} | dict.fromkeys(
        (ROUGHNESS, OVERSHOOT), Tensor("mean", 1, 1)
    )
    return replace(
        staged,
        graphs=[graph, *staged.graphs[1:]],
        stages=[stage, *staged.stages[1:]],
        tensors=staged.tensors | added,
    )


def watches_for(frames: Iterable[Arrays]) -> tuple[Watch, Watch]:
    """With limits a little above what these frames reach."""
    roughness = []
    overshoot = [MIN_OVERSHOOT]
    for frame in frames:
        luma = frame[VIEWS][..., 0] if frame[VIEWS].ndim == 5 else frame[VIEWS]
        padded = np.pad(luma, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge")
        patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        roughness.append(float(np.abs(np.tensordot(patches, LAPLACIAN)).mean()))
        overshoot.append(float((luma - 1).clip(0).mean()))
    return (
        Watch(ROUGHNESS, HEADROOM * max(roughness), precision=INT8.name),
        Watch(OVERSHOOT, HEADROOM * max(overshoot), precision=INT8.name),
    )
