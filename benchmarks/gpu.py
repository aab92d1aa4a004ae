"""Device-to-device times on a GPU, each beside what a user would pick without lfrt."""

import argparse
import itertools
import logging
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

import lfrt
from lfrt.catalogue import Spec, open_source
from lfrt.core.arrays import array_at
from lfrt.core.buffers import PixelFormat
from lfrt.core.io.images import write_image
from lfrt.core.rig import TERMS
from lfrt.core.scenes.generator import generate
from lfrt.evaluation.stock import stock_time
from lfrt.evaluation.timing import milliseconds
from lfrt.export.build import Options, build_source
from lfrt.kernels import layouts
from lfrt.runtime.backends.table import ON_GPU
from lfrt.runtime.devices.cuda import Cuda

STEREO = [(3, 1), (3, 5)]
SMALL = (128, 136)  # just large enough for a GPU to compile every stage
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


def cameras(size):
    """A picture with real parallax, since the views kernel does less where the cameras agree."""
    height, width = SMALL if options.small else size
    scene = generate((1, 7), 270, 480, 2, max_disparity=12)
    return np.tile(scene, (1, 1, 4, 4, 1))[:, :, :height, :width]


def time_engine(engine, frame, select=None):
    height, width = frame.shape[2:4]
    out = device.empty((*([len(select)] if select else (7, 7)), height, width, 3), np.uint8)
    call = partial(engine, frame, select=select, out=out, stream=device.stream)
    started = time.perf_counter()
    call()
    device.wait()
    first_seconds = time.perf_counter() - started
    engine.reset_stats()
    spent = timed(call)
    phases = {name: round(each.p50, 2) for name, each in engine.stats.times.items()}
    shared = ", beside another process" if options.shared else ""
    say(
        f"{engine}, {width}x{height}, {len(select or range(49))} views{shared}: {spent:.2f} ms, "
        f"and {first_seconds:.1f} s for the first frame; {phases}"
    )
    return spent


def engines(model, size, selections=(None,)):
    frame, times = on_gpu(cameras(size)), {}
    for backend in ON_GPU:
        try:
            with lfrt.load(model, backend=backend, device="cuda", precision="fp16") as engine:
                for select in selections:
                    times[backend] = time_engine(engine, frame, select)
        except lfrt.Error as error:
            say(f"{backend}: not timed. {error}")
    if not times:
        raise SystemExit("No back end ran.")
    return times


def first():
    """A picture and a time with nothing compiled. The last stage's time is the views kernel's."""
    frame = cameras((1080, 1920))
    with lfrt.load(device="cuda", compile=False) as engine:
        centre = engine(frame, select=[(3, 3)])[0]
        options.picture.parent.mkdir(exist_ok=True)
        write_image(options.picture, centre)
        say(f"The central view is in {options.picture}.")
        time_engine(engine, on_gpu(frame))


def input_kernels():
    """Four cameras' buffers to pixels, with a rig and without."""
    height, width = SMALL if options.small else (1080, 1920)
    series = np.zeros((4, 2, TERMS, TERMS), np.float32)
    series[:, :, :3, :3] = 1
    rig = lfrt.Rig((height, width), series, np.ones((4, 3)))
    for name, correction in itertools.product(("nv12", "rggb"), (None, rig)):
        shape = PixelFormat(name).shape(height, width)
        frame = on_gpu(np.random.default_rng(0).integers(0, 256, (2, 2, *shape), np.uint8))
        with lfrt.load(device="cuda", compile=False, pixel_format=name, rig=correction) as engine:
            for _ in range(3):
                engine(frame, select=[(3, 3)])
            spent = engine.stats.times["in"].p50
        say(f"{name}, {'with' if correction else 'without'} a rig: {spent:.2f} ms")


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
                (SMALL, backend, "cpu", "fp32")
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
    "first": first,
    "input": input_kernels,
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
parser.add_argument("--shared", action="store_true", help="say that the GPU has other work")
parser.add_argument("--picture", type=Path, default=Path("out/first.png"), help="of `first`")
logging.basicConfig(format="%(message)s")
logging.getLogger("lfrt").setLevel(logging.INFO)  # which says what form each stage takes
options, device = parser.parse_args(), Cuda(0)
say(device.gpu.name)
with device.current():
    BENCHMARKS[options.name]()
