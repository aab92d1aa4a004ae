"""A frame's launches on the `torch` back end, and the least time that a card needs for them."""

import math
from typing import Any, NamedTuple

import torch

from lfrt.core.errors import Error
from lfrt.model import POSITIONS, VIEWS
from lfrt.runtime.backends.pytorch.backend import Torch
from lfrt.runtime.backends.pytorch.counting import Launch, count_launches
from lfrt.runtime.backends.views_kernel import views_cost
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.devices.cuda import FREE_MEMORY_SHARE, Cuda
from lfrt.runtime.selection import select_views
from lfrt.runtime.tiling.planner import Workload, plan_tiles
from lfrt.runtime.tiling.workspace import channels_last_tensors


class Card(NamedTuple):
    """The makers' peak figures, without sparsity and with FP32 sums."""

    half_tflops: float
    float_tflops: float
    gigabytes_a_second: float
    gigabytes: int


CARDS = {
    "h100": Card(800, 67, 3000, 80),  # the tensor and memory rates are what one sustains
    "h200": Card(790, 67, 4300, 141),  # likewise
    "a100": Card(312, 19.5, 2039, 80),
    "l4": Card(121, 30, 300, 24),
    "rtx4090": Card(165, 83, 1008, 24),
    "t4": Card(65, 8.1, 320, 16),
}


def card_named(name: str) -> Card:
    if name.lower() not in CARDS:
        raise Error(f"lfrt has no figures for the GPU {name!r}. Choose from {', '.join(CARDS)}.")
    return CARDS[name.lower()]


def counted_layers(
    bundle: Bundle, precision: str, height: int, width: int, card: Card
) -> list[dict[str, Any]]:
    """From uint8 RGB on the device to all views as the same. A row sums its `launches`."""
    manifest = bundle.manifest
    description, variant = manifest.description, manifest.variant(precision, on_gpu=True)
    wanted = len(select_views(description, None, raw=False, every=False).positions)
    half, fused_views = variant.endswith("fp16"), manifest.stages[-1].kernel is not None
    workload = Workload(
        height, width, wanted, Cuda.group_pixels, half, fused_views, memory_use=Torch.memory_use
    )
    plan = plan_tiles(manifest, workload, int(card.gigabytes * 1e9 * FREE_MEMORY_SHARE))
    woven, pixels, rows = channels_last_tensors(manifest), height * width, []

    def add(stage: str, launch: Launch, times: int = 1) -> None:
        rate = card.half_tflops if launch.half else card.float_tflops
        floor = max(launch.bytes / card.gigabytes_a_second / 1e6, launch.flops / rate / 1e9)
        totals = {"bytes": launch.bytes, "flops": launch.flops, "floor_ms": floor}
        rows.append(
            {"stage": stage, "name": launch.name, "launches": times}
            | {k: times * v for k, v in totals.items()}
        )

    def buffer(name: str, size: tuple[int, int]) -> torch.Tensor:
        tensor = manifest.tensors[name]
        layout = torch.channels_last if name in woven else torch.contiguous_format
        dtype = torch.float16 if tensor.half and half else torch.float32
        return torch.empty(tensor.shape(plan.group, size), dtype=dtype, memory_format=layout)

    def size_of(name: str) -> int:
        return buffer(name, plan.window).nbytes

    cameras, models = 3 * description.cameras, bundle.stages(variant)
    result_bytes = 3 * pixels * (description.views_out * description.scale) ** 2
    if description.scales_with_exposure:
        add("in", Launch("clear the peak", 4))
        add("in", Launch("lfrt brightest", cameras * pixels))
    for stages, tiles, target in plan.passes:
        reads = {name for stage in stages for name in manifest.stages[stage].reads}
        if VIEWS in reads and (len(tiles) > 1 or target == 0):
            add(
                "in",
                Launch("lfrt gather", cameras * math.prod(plan.window) + size_of(VIEWS)),
                len(tiles),
            )
        for name in (
            sorted({*reads, *manifest.stages[target].writes} & {*plan.stored})
            if len(tiles) > 1
            else ()
        ):
            add("tiles", Launch(f"copy {name}", 2 * size_of(name)), len(tiles))
        for index in stages:
            stage = manifest.stages[index]
            size = plan.frame if manifest.takes_whole_frame(index) else plan.window
            if stage.kernel:
                moved, flops = views_cost(pixels, wanted)
                add(f"stage {index}", Launch("lfrt views", moved + result_bytes, flops, False))
                continue
            views = wanted if POSITIONS in stage.inputs else description.views_out**2
            runs = len(tiles) * (-(-views // plan.group) if stage.per_view else 1)
            tensors = {
                n: buffer(n, size) for n in (*stage.inputs, *stage.outputs) if n not in stage.whole
            }
            tensors |= {name: buffer(source, plan.frame) for name, source in stage.whole.items()}
            for name in tensors.keys() & {POSITIONS, *stage.each}:
                add(f"stage {index}", Launch(f"copy {name}", 2 * tensors[name].nbytes), runs)
            for launch in count_launches(models[index], tensors):
                add(f"stage {index}", launch, runs)
            if index == len(models) - 1:
                chroma = cameras * pixels * (description.planes == 1)
                moved = size_of(manifest.result) + (result_bytes + chroma) // runs
                add("out", Launch("lfrt scatter", moved), runs)
    for watch in description.watches:
        add("out", Launch(f"copy {watch.name}", 8))
    return rows
