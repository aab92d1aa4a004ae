"""Device-to-device times on a GPU, beside PyTorch in the same run."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import lfrt
from lfrt.evaluation import timing
from lfrt.export.build import Options, build_source
from lfrt.catalogue import Spec, open_source
from lfrt.kernels import layouts
from lfrt.kernels.driver import open_gpu
from lfrt.kernels.launcher import Launcher
from lfrt.runtime.interop import view_of
from lfrt.runtime.backends.table import ON_GPU


def times(call, count=200):
    """Milliseconds of each call, on the GPU's own clock."""
    for _ in range(5):
        call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return [events[i].elapsed_time(events[i + 1]) for i in range(count)]


def noise(*shape, dtype=torch.uint8):
    return (255 * torch.rand(shape, device="cuda")).to(dtype)


def engines(model, height, width, baselines):
    frame, out = noise(2, 2, height, width, 3), noise(7, 7, height, width, 3)
    for backend in ON_GPU:
        try:
            engine = lfrt.load(model, backend=backend, device="cuda", precision="fp16")
        except lfrt.Error as error:
            print(f"{backend}: not timed. {error}")
            continue
        with engine:
            call = partial(engine, frame, out=out, stream=torch.cuda.current_stream())
            p50, p99 = np.percentile(times(call, 200 if baselines else 30), (50, 99))
        ratios = "".join(f", {ms / p50:.1f}x {name}" for name, ms in baselines.items())
        print(f"{engine}, {width}x{height}: p50 {p50:.2f} ms, p99 {p99 / p50:.2f} x p50{ratios}")


def paper_network():
    source = open_source(Spec("vslfafe", random_weights=True))
    with tempfile.TemporaryDirectory() as folder:
        build_source(source, Path(folder, "bundle"), Options("fp16"))
        luma = np.random.default_rng(0).random((2, 2, 512, 512), np.float32)
        eager = timing.paper_protocol(source, luma, "cuda")["ms"]
        network = source.network.half().to("cuda", memory_format=torch.channels_last)
        compiled = torch.compile(network, mode="reduce-overhead")
        with torch.no_grad():
            graphed = np.median(times(partial(compiled, noise(1, 1, 1024, 1024).half() / 255), 50))
        print(f"PyTorch: {eager:.0f} ms eager with the paper's tiling, {graphed:.2f} ms compiled")
        engines(Path(folder, "bundle"), 512, 512, {"eager": eager, "torch.compile": graphed})


def layout_kernels():
    gpu, stream = open_gpu(0), torch.cuda.current_stream().cuda_stream
    ops = Launcher(lambda launch: gpu.launch(launch, stream))
    size = 2048
    source, target = (noise(49 * size * size, dtype=torch.float32) for _ in range(2))
    copy = np.median(times(partial(target.copy_, source), 30))
    a, b = (view_of(tensor)[0] for tensor in (source, target))
    views, image = a.reshape(7, 7, size, size, 1), b.reshape(7 * size, 7 * size, 1)
    planes = a.reshape(196, size // 2, size // 2), b.reshape(49, size, size)
    calls = {
        "views to mosaic": partial(layouts.views_to_mosaic, ops, views, image),
        "views to MacPI": partial(layouts.views_to_macpi, ops, views, image),
        "MacPI to views": partial(layouts.macpi_to_views, ops, image, views),
        "pixel shuffle": partial(layouts.pixel_shuffle, ops, *planes),
        "pixel unshuffle": partial(layouts.pixel_unshuffle, ops, *planes[::-1]),
    }
    with gpu.current():
        for name, call in calls.items():
            print(f"{name}: {copy / np.median(times(call, 30)):.0%} of copy bandwidth")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    layout_kernels()
    paper_network()
    engines("guided", 1080, 1920, {})
