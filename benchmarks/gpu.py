"""Device-to-device times on a GPU, each beside what a user would pick without lfrt."""

import argparse
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

import lfrt
from lfrt.catalogue import Spec, open_source
from lfrt.core.scenes.generator import generate
from lfrt.evaluation.stock import stock_time
from lfrt.evaluation.timing import milliseconds
from lfrt.export.build import Options, build_source
from lfrt.kernels import layouts
from lfrt.kernels.arrays import array_at
from lfrt.runtime.backends.table import ON_GPU
from lfrt.runtime.devices.cuda import Cuda

STEREO = [(3, 1), (3, 5)]
BURST = 10  # frames that are in flight together, so that Python's own time is hidden


def say(line):
    print(line, flush=True)


def on_gpu(array):
    pinned, result = (
        device.gpu.empty(array.shape, array.dtype, pinned=True),
        device.empty(array.shape, array.dtype),
    )
    array_at(pinned.pointer, array.shape, array.dtype)[...] = array
    device.ops.copy(pinned, result)
    device.wait()
    return result


def timed(call):
    """The median milliseconds of one call, after a first burst."""
    count = 1 if options.small else BURST

    def burst():
        for _ in range(count):
            call()
        device.wait()

    burst()
    return (
        np.median(milliseconds(burst, 0 if options.small else 1.5, least=1 if options.small else 5))
        / count
    )


def engines(model, size, selections=(None,), backends=ON_GPU):
    """A picture with real parallax, since the views kernel does less where the cameras agree."""
    height, width = (24, 32) if options.small else size
    scene = generate((1, 7), 270, 480, 2, max_disparity=12)
    frame, times = on_gpu(np.tile(scene, (1, 1, 4, 4, 1))[:, :, :height, :width]), {}
    for backend in backends:
        try:
            with lfrt.load(model, backend=backend, device="cuda", precision="fp16") as engine:
                for select in selections:
                    out = device.empty(
                        (*([len(select)] if select else (7, 7)), height, width, 3), np.uint8
                    )
                    times[backend] = timed(
                        partial(engine, frame, select=select, out=out, stream=device.stream)
                    )
                    phases = {name: round(each.p50, 2) for name, each in engine.stats.times.items()}
                    say(
                        f"{engine}, {width}x{height}, {len(select or range(49))} views: "
                        f"{times[backend]:.2f} ms; {phases}"
                    )
                    engine.reset_stats()
        except lfrt.Error as error:
            say(f"{backend}: not timed. {error}")
    if not times:
        raise SystemExit("No back end ran.")
    return times


@contextmanager
def paper_network():
    source = open_source(Spec("vslfafe-small" if options.small else "vslfafe", random_weights=True))
    with tempfile.TemporaryDirectory() as folder:
        build_source(source, Path(folder), Options("fp16"))
        yield source, folder


def paper():
    with paper_network() as (_, bundle):
        engines(bundle, (512, 512))


def peers():
    with paper_network() as (source, bundle):
        for backend, ours in engines(bundle, (512, 512)).items():
            place = (
                ((24, 32), backend, "cpu", "fp32")
                if options.small
                else ((512, 512), backend, device.name, "fp16")
            )
            stock = stock_time(source, *place, seconds=0 if options.small else 1)
            say(
                f"{stock['protocol']}: {stock['ms']:.2f} ms, so lfrt is {stock['ms'] / ours:.2f} "
                "times as fast"
            )


def layout_kernels():
    size, ops = 32 if options.small else 2048, device.ops
    a, b = (device.empty([49 * size * size], np.float32) for _ in range(2))
    views, image = a.reshape(7, 7, size, size, 1), b.reshape(7 * size, 7 * size, 1)
    planes = a.reshape(196, size // 2, size // 2), b.reshape(49, size, size)
    calls = {
        "views to mosaic": partial(layouts.views_to_mosaic, ops, views, image),
        "views to MacPI": partial(layouts.views_to_macpi, ops, views, image),
        "MacPI to views": partial(layouts.macpi_to_views, ops, image, views),
        "pixel shuffle": partial(layouts.pixel_shuffle, ops, *planes),
        "pixel unshuffle": partial(layouts.pixel_unshuffle, ops, *planes[::-1]),
    }
    copy = timed(partial(ops.copy, a, b))
    say(f"a plain copy: {2 * a.nbytes / copy / 1e6:.0f} GB/s")
    for name, call in calls.items():
        say(f"{name}: {copy / timed(call):.0%} of that")


BENCHMARKS = {
    "live": partial(engines, "live", (1080, 1920), (None, STEREO)),
    "paper": paper,
    "layouts": layout_kernels,
    "peers": peers,
    "guided": partial(engines, "guided", (1080, 1920)),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", choices=BENCHMARKS)
parser.add_argument(
    "--small", action="store_true", help="tiny frames, which only show that it runs"
)
options, device = parser.parse_args(), Cuda(0)
say(device.gpu.name)
with device.current():
    BENCHMARKS[options.name]()
