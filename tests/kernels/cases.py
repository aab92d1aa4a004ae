"""Each kernel beside its twin. `run(step, *arrays)` applies the step and returns the arrays."""

import itertools

import numpy as np

from lfrt.core.buffers import SHAPES, PixelFormat
from lfrt.core.conversion import Curve
from lfrt.core.rig import TERMS, Rig
from lfrt.kernels import detail_gpu, layouts, twins
from lfrt.kernels.pair_gpu import GpuPairRenderer
from lfrt.kernels.pixels import OCTAVES, SLOT, Frame, adapting_colour, colour_for
from lfrt.kernels.view_jobs import CARRIED_VIEWS, Drawing, ViewMaps, aims_at, pair_aims_at
from lfrt.kernels.views_gpu import CONSTANT_VALUES, MAP_VALUES, GpuRenderer
from tests.kernels import detail_cases, view_cases


def noise(shape, dtype, seed=0):
    white = np.iinfo(dtype).max if np.dtype(dtype).kind == "u" else 1
    return (np.random.default_rng(seed).random(shape) * white).astype(dtype)


def on_twins(step, *arrays):
    arrays = [array.copy() for array in arrays]
    step(twins, *arrays)
    return arrays


def compare(run, step, *arrays, tolerance=0):
    for result, expected in zip(run(step, *arrays), on_twins(step, *arrays), strict=True):
        np.testing.assert_allclose(result.astype(float), expected.astype(float), 0, tolerance)


def layout_changes(run):
    # An aligned size takes the vector path, and an odd one the scalar path.
    for shape, dtype in (((2, 3, 5, 32, 3), "uint8"), ((7, 2, 3, 301, 1), "float32")):
        u, v, h, w, c = shape
        views, image = noise(shape, dtype), noise((u * h, v * w, c), dtype, 1)
        for step in (layouts.views_to_mosaic, layouts.views_to_macpi):
            compare(run, step, views, image)
        for step in (layouts.mosaic_to_views, layouts.macpi_to_views):
            compare(run, step, image, views)
        for step in (layouts.mosaic_to_macpi, layouts.macpi_to_mosaic):
            compare(run, lambda ops, a, b: step(ops, a, (u, v), b), image, 0 * image)  # noqa: B023


def pixel_shuffles(run):
    planes, image = noise((8, 5, 24), "float16"), noise((2, 10, 48), "float16", 1)
    compare(run, layouts.pixel_shuffle, planes, image)
    compare(run, layouts.pixel_unshuffle, image, planes)


def windows(run):
    def step(ops, frame, tile):
        ops.copy(frame[:, :, 2:7, 3:9], tile[:, :, 1:6, ::-1])
        ops.add(tile[:, :, :1, :1], frame[:, :, :1, :1])
        ops.fill(frame[1:, :, 4:, :5], 0.25)
        ops.copy(frame[0, 0, 0, 0:1], tile[0, 0, 0, 0:1])
        ops.copy(frame.transpose(0, 2, 3, 1)[:, :2, :2], tile.transpose(0, 2, 3, 1)[:, 5:, 4:])

    compare(run, step, noise((2, 3, 9, 11), "float32"), noise((2, 3, 7, 6), "float32", 1))


def frames(run):
    for dtype, space, planes, scale in (
        ("uint8", "rgb", 1, 1),
        ("uint8", "bgr", 3, 1),
        ("uint8", "grey", 1, 2),
        ("uint16", "rgb", 1, 3),
        ("float16", "bgr", 3, 2),
        ("float32", "rgb", 1, 4),
        ("float32", "luma", 3, 1),
    ):
        frame(run, np.dtype(dtype), space, planes, scale)


def frame(run, dtype, space, planes, scale):
    colour = colour_for(space, dtype)
    stored = noise((4, 9, 300, colour.channels), dtype)
    slots = np.zeros(51, SLOT)  # more than one launch takes
    slots["weights"] = np.random.default_rng(0).dirichlet([1] * 4, len(slots))
    slots["cameras"], slots["source"], slots["captured"] = (0, 3, 2, 1), np.arange(51) % 5, -1
    slots["captured"][[3, 50]] = 2 if scale == 1 else -1
    flag = np.zeros(1, np.int32)

    def cameras(array):
        return [array[index, ::-1, 1:] for index in range(4)]

    def gather(ops, array, target, flag):
        ops.gather(Frame(cameras(array), colour, 3, 30), target, flag)

    def scatter(ops, array, dense, target, flag):
        ops.scatter(Frame(cameras(array), colour, 5, 0), dense[:, :, 1:, 2:], slots, target, flag)

    gathered = np.zeros((4, planes, 8, 271), np.float32)  # past the frame's last row and column
    dense = noise((5, planes * scale**2, 5, 13), "float32") * 1.2 - 0.1
    target = np.zeros((51, 4 * scale, 11 * scale, colour.channels), dtype)
    step = {"u": 1, "f": 8 * np.finfo(dtype).eps if dtype.kind == "f" else 0}[dtype.kind]
    compare(run, gather, stored, gathered, flag, tolerance=2e-7)
    compare(run, scatter, stored, dense, target, flag, tolerance=step)
    assert not run(scatter, stored, dense, target, flag)[3]
    dense[4, -1, -1, -1] = np.nan
    assert run(scatter, stored, dense, target, flag)[3]
    if dtype.kind == "f":
        stored[1, 0, -1, -1] = np.inf
        assert run(gather, stored, gathered, flag)[2]


def scales(run):
    """A dark frame, one with a hot pixel, one with a lamp, and a black one."""
    for dtype, level, outlier in (
        ("uint16", 1000, 0),
        ("uint16", 1000, 65535),
        ("float32", 0.9, 60000),
        ("float16", 250, 0),
        ("uint8", 0, 0),
    ):
        stored = (noise((4, 19, 70, 3), "float32") * level).astype(dtype)
        stored[2, 5, 6] = outlier
        scaled(run, stored, adapting_colour("rgb", stored.dtype, None, True))


def scaled(run, stored, colour):
    slots = np.array([((1, 0, 0, 0), (0,) * 4, camera, -1) for camera in range(4)], SLOT)

    def there_and_back(ops, array, scale, histogram, planes, target, flag):
        frame = Frame([array[index] for index in range(4)], colour, scale=scale)
        ops.measure_scale(frame, histogram)
        ops.fill(histogram, 0)  # the twin has no use for it
        ops.gather(frame, planes, flag)
        ops.scatter(frame, planes, slots, target, flag)

    scratch = [np.zeros(shape, "f4") for shape in (3, OCTAVES + 1, (4, 3, 19, 70))]
    arrays = stored, *scratch, 0 * stored, np.zeros(1, np.int32)
    _, scale, _, planes, restored, _ = run(there_and_back, *arrays)
    _, expected_scale, _, expected_planes, *_ = on_twins(there_and_back, *arrays)
    assert scale.tolist() == expected_scale.tolist()
    np.testing.assert_allclose(planes, expected_planes, 1e-6, 1e-6)
    np.testing.assert_allclose(restored.astype(float), stored.astype(float), 1e-3, 1e-4)
    assert 0.4 < np.median(planes[:, 0]) < 0.7 or not stored.any()


def raw_buffers(run):
    series = np.zeros((4, 2, TERMS, TERMS), np.float32)
    series[:, :, :3, :3] = np.random.default_rng(0).normal(0, 1, (4, 2, 3, 3))
    curve = Curve(np.float32([1.1, 1, 0.9]), 0.8, np.float32([0.1, -0.1, 0.2, 0.1, -0.1]))
    corrections = {}, {"curve": curve}, {"rig": Rig((12, 20), series, np.ones((4, 3))), "camera": 2}
    for name, correction in itertools.product(SHAPES, corrections):
        pixels, moves = PixelFormat(name), "rig" in correction
        dtype, level = ("uint16", 256) if name == "p010" else ("uint8", 1)

        def convert(ops, buffer, offsets, samples, target, pixels=pixels, correction=correction):
            raw = pixels.raw_frame(pixels.planes([buffer]), None, False)._replace(**correction)
            ops.convert(raw, target, *([offsets[2], samples] if raw.rig else []))
            ops.fill(samples, 0)  # the twin has no use for it

        # OpenCV rounds a place to 1/32 pixel, which moves noise by a few levels.
        buffer = 96 * level + noise(pixels.shape(12, 20), dtype) // 4
        arrays = buffer, series, np.zeros((12, 20, 4), "f4"), np.zeros((12, 20, 3), dtype)
        compare(run, convert, *arrays, tolerance=4 * level if moves else 1)


def views(run):
    """Against `views.py` as plain Python. Its disparities leave the frame, and one is NaN."""
    geometry, positions = view_cases.geometry(), view_cases.POSITIONS
    expected = view_cases.pixel_by_pixel(geometry, positions)
    frame = Frame([geometry.surface] * 4, colour_for("ycbcr", np.dtype("f4")))
    scratch = [np.zeros((*geometry.surface.shape[2:], 4, n), "f4") for n in MAP_VALUES.values()]
    scratch.append(np.zeros(CONSTANT_VALUES, "f4"))

    def draw(ops, picture, disparity, flag, *arrays):
        planes, spare = ViewMaps(*arrays[:5]), iter(arrays[5:])
        cameras = frame._replace(cameras=[picture[0]] * 4)
        renderer = GpuRenderer(planes.surface.shape[2:], lambda shape: next(spare), ops)
        renderer.pack(planes, cameras)
        renderer.draw(Drawing(aims_at(positions), picture, disparity, flag), cameras, 1, 2)

    targets = np.zeros((2, 7, 37, 3), "f4"), np.zeros((2, 7, 37, 1), "f4"), np.zeros(1, "i4")
    picture, disparity, flag, *_ = run(draw, *targets, *geometry, *scratch)
    view_cases.assert_same(np.concatenate([picture, disparity], -1), expected[:, 1:8, 2:39])
    assert not flag
    geometry.surface[3, :, -2:, -2:] = geometry.seeds[0, :, :2, :2] = np.nan
    assert run(draw, *targets, *geometry, *scratch)[2]


def pair(run):
    """Against `pair`'s own renderer, over more views than one launch takes."""
    geometry, positions = view_cases.pair_geometry(), view_cases.PAIR_POSITIONS
    size = geometry.surface.shape[2:]
    frame = Frame([], colour_for("ycbcr", np.dtype("f4")))
    scratch = [np.zeros((*size, 2, n), "f4") for n in MAP_VALUES.values()]
    scratch += [np.zeros(CONSTANT_VALUES, "f4"), *np.zeros((2, CARRIED_VIEWS, 2, *size), "f4")]

    def draw(ops, picture, disparity, flag, *arrays):
        planes, spare = ViewMaps(*arrays[:5]), iter(arrays[5:])
        cameras = frame._replace(cameras=[picture[0]] * 2)
        renderer = GpuPairRenderer(size, lambda shape: next(spare), ops)
        renderer.pack(planes, cameras)
        renderer.draw(Drawing(pair_aims_at(positions), picture, disparity, flag), cameras, 1, 2)

    targets = [np.zeros((len(positions), 7, 37, n), "f4") for n in (3, 1)]
    picture, disparity, flag, *_ = run(draw, *targets, np.zeros(1, "i4"), *geometry, *scratch)
    expected = view_cases.by_pairs_renderer(geometry, positions)[:, 1:8, 2:39]
    view_cases.assert_same(np.concatenate([picture, disparity], -1), expected)
    assert not flag


def shrinking(run):
    """Of a strided camera, whose sides are no multiple of the factor."""
    for dtype, channels, zoom, tolerance in (("u1", 3, 2, 1), ("u2", 1, 3, 1), ("f2", 3, 4, 1e-3)):

        def shrink(ops, camera, target, zoom=zoom):
            ops.shrink(camera[::-1, 1:], target, zoom)

        target = np.zeros((-(-13 // zoom), -(-551 // zoom), channels), dtype)
        compare(run, shrink, noise((13, 552, channels), dtype), target, tolerance=tolerance)


def detail(run):
    """Against `detail.py` as plain Python. One view is left out."""
    for dtype, space, tolerance in detail_cases.KINDS:

        def add_detail(ops, *arrays, space=space):
            detail_gpu.add_detail(ops, detail_cases.job_of(space, *arrays))

        made = run(add_detail, *detail_cases.arrays_for(dtype, space))
        detail_cases.assert_right(made, tolerance)


ALL = [layout_changes, pixel_shuffles, windows, frames, scales, raw_buffers]
ALL += [views, pair, shrinking, detail]


if __name__ == "__main__":  # AddressSanitizer must be the first library of a process
    import sys
    from functools import partial

    from lfrt.kernels.launcher import Launcher
    from tests.support.cuda_on_cpu import as_device, submit

    def sanitised(step, *arrays):
        arrays = [array.copy() for array in arrays]
        flags = ("-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all")
        step(Launcher(partial(submit, flags=flags)), *map(as_device, arrays))
        return arrays

    if sys.argv[1] == "overrun":
        short = as_device(np.zeros(4000, np.float32))
        sanitised(lambda ops: ops.fill(short.at(short.pointer, [4001], np.float32), 1))
    else:
        for case in ALL:
            case(sanitised)
