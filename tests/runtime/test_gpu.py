"""The device logic. Tests that take `rig` run on a simulated GPU, and on a real one if present."""

import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import lfrt
from lfrt.core.arrays import DeviceArray, array_at
from lfrt.core.metrics import psnr
from lfrt.core.scenes.generator import generate
from lfrt.kernels import driver
from lfrt.runtime import interop
from lfrt.runtime.backends import tensorrt_builder
from lfrt.runtime.backends.pytorch.backend import Torch
from lfrt.runtime.backends.stages import StageBackends
from lfrt.runtime.bundle.folder import open_bundle
from lfrt.runtime.devices.cuda import LANES
from lfrt.runtime.tiling.planner import MemoryUse, Workload, plan_tiles
from tests.support.networks import error, luma, pixels
from tests.support.rig import simulate

STEREO = [(3, 0), (3, 6)]


@pytest.fixture(scope="module")
def expected(tiny):
    with lfrt.load(tiny.path, backend="onnxruntime", device="cpu") as engine:
        yield engine


def driver_calls(monkeypatch):
    """A list that grows by the name of each call from now on."""
    calls, call = [], driver.Gpu.call

    def noted(gpu, function, *arguments):
        calls.append(function)
        return call(gpu, function, *arguments)

    monkeypatch.setattr(driver.Gpu, "call", noted)
    return calls


def assert_same_picture(result, reference):
    assert (result.shape, result.dtype) == (reference.shape, reference.dtype)
    assert np.abs(result.astype(int) - reference).max() <= 1


@pytest.mark.parametrize("tile", [None, 9])
def test_host_frames(rig, tiny, expected, tile):
    with rig.load(tiny.path, tile=tile) as engine:
        assert_same_picture(engine(pixels(31, 37)), expected(pixels(31, 37)))
        assert error(engine(luma(29, 33)), tiny.source(luma(29, 33))) < 1e-5


def test_features_are_recomputed_when_they_do_not_fit(rig, tiny):
    with rig.load(tiny.path, memory_limit="7MB") as engine:
        views = luma(150, 170)
        assert error(engine(views, select=STEREO), tiny.source(views)[3, ::6]) < 1e-5
        assert len(engine.plan.passes[-1].stages) > 1


@pytest.mark.parametrize("tile", [None, 9])
def test_device_frames_stay_there_and_results_are_never_overwritten(
    rig, tiny, expected, tile, monkeypatch
):
    frames = [pixels(31, 37, seed=seed) for seed in range(5)]
    uploaded = [rig.upload(frame) for frame in frames]
    with rig.load(tiny.path, tile=tile) as engine:
        calls = driver_calls(monkeypatch)
        results = [engine(frame) for frame in uploaded]
        assert "cuLaunchKernel" in calls
        assert not [name for name in calls if "Memcpy" in name]
    for frame, result in zip(frames, results, strict=True):
        assert_same_picture(rig.download(result), expected(frame))


def test_any_strides_on_the_device(rig, tiny, expected):
    stored = pixels(20, 32, "uint16", 4)
    planar = np.ascontiguousarray(stored.transpose(4, 0, 1, 2, 3))
    turn = np.s_[:, ::-1, 2:, :27, 2::-1]
    with rig.load(tiny.path) as engine:
        for frames in (rig.upload(stored)[turn], rig.upload(planar).transpose(1, 2, 3, 4, 0)[turn]):
            cameras = [frames[u, v] for u, v in np.ndindex(2, 2)]
            for given in (frames, cameras):
                assert_same_picture(rig.download(engine(given)), expected(stored[turn]))


def test_out_may_be_a_window_of_a_larger_buffer(rig, tiny, expected):
    frame, canvas = pixels(12, 14), np.full((8, 9, 12, 20, 3), 7, np.uint8)
    window = np.s_[:7, :7, :, 3:17]
    uploaded = rig.upload(canvas)
    with rig.load(tiny.path) as engine:
        engine(rig.upload(frame), out=uploaded[window])
        on_host = canvas.copy()
        engine(frame, out=on_host[window])
    canvas[window] = expected(frame)
    assert_same_picture(rig.download(uploaded), canvas)
    assert_same_picture(on_host, canvas)


@pytest.mark.parametrize("told_by", ["argument", "interface"])
def test_work_is_ordered_on_the_callers_stream(rig, tiny, expected, told_by):
    frames = [pixels(16, 18, seed=seed) for seed in range(5)]
    sources, buffer = [rig.upload(frame) for frame in frames], rig.upload(0 * frames[0])
    out = rig.empty((7, 7, 16, 18, 3), np.uint8)
    saved = [rig.empty(out.shape, np.uint8) for _ in frames]
    described = {**buffer.__cuda_array_interface__, "stream": rig.stream}
    with rig.load(tiny.path) as engine:
        engine.warm_up((16, 18))
        rig.delay()
        for source, copy in zip(sources, saved, strict=True):
            rig.copy(source, buffer)
            if told_by == "argument":
                engine(buffer, out=out, stream=rig.stream)
            else:
                engine(SimpleNamespace(__cuda_array_interface__=described), out=out)
            rig.copy(out, copy)
        for frame, copy in zip(frames, saved, strict=True):
            assert_same_picture(rig.download(copy), expected(frame))
        assert engine.stats.frames == 5


def test_frames_from_other_threads(rig, tiny, expected):
    frames = [pixels(8, 9, seed=seed) for seed in range(7)]
    wanted = [expected(frame, select=STEREO) for frame in frames]
    with rig.load(tiny.path) as engine, ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda index: engine(frames[index % 7], select=STEREO), range(1000))
        for index, result in enumerate(results):
            assert_same_picture(result, wanted[index % 7])
        assert engine.stats.frames == 1000


def test_a_stream_of_frames_in_a_reused_buffer(rig, tiny, expected):
    frames = [pixels(16, 18, seed=seed) for seed in range(9)]

    def host_camera():
        buffer = frames[0].copy()
        for frame in frames:
            buffer[...] = frame
            yield buffer

    def device_camera():
        buffer = rig.upload(frames[0])
        for frame in frames:
            source = rig.upload(frame)
            rig.copy(source, buffer)
            rig.wait()
            yield buffer

    with rig.load(tiny.path) as engine:
        results = [
            *engine.stream(host_camera()),
            *map(rig.download, engine.stream(device_camera())),
        ]
    for frame, result in zip(frames * 2, results, strict=True):
        assert_same_picture(result, expected(frame))


def test_nan_is_an_error_or_for_a_stream_a_count(rig, tiny):
    frame = pixels(8, 9, "float32")
    frame[1, 0, 3, 3, 1] = np.nan
    with rig.load(tiny.path) as engine:
        for given in (frame, rig.upload(frame)):
            with pytest.raises(lfrt.Error, match="input holds NaN"):
                engine(given)
        engine(rig.upload(frame), stream=rig.stream)
        engine(rig.upload(pixels(8, 9, "float32")), stream=rig.stream)
        rig.wait()
        assert (engine.stats.frames, engine.stats.non_finite) == (4, 3)


def test_a_change_of_size_or_a_close_waits_for_work_in_flight(rig, tiny, expected):
    frames = [pixels(9, 8), pixels(20, 31), pixels(9, 8, seed=1)]
    with rig.load(tiny.path) as engine:
        results = [engine(rig.upload(frame), stream=rig.stream) for frame in frames]
    for frame, result in zip(frames, results, strict=True):
        assert_same_picture(rig.download(result), expected(frame))


def test_closing_during_calls(rig, tiny, expected):
    frame, started = pixels(16, 18), threading.Barrier(4)
    engine = rig.load(tiny.path)

    def call_until_closed():
        results = [engine(frame)]
        started.wait()
        with pytest.raises(lfrt.Error, match="closed"):
            while True:
                results.append(engine(frame))
        return results

    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(call_until_closed) for _ in range(3)]
        started.wait()
        engine.close()
    for call in calls:
        assert_same_picture(call.result()[-1], expected(frame))


def test_memory_stays_under_the_limit_as_frames_grow(rig, tiny):
    limit = 8_000_000 if rig.simulation else 500_000_000
    with rig.load(tiny.path, memory_limit=limit) as engine:
        free = rig.free_memory()
        for side in (40, 160) if rig.simulation else (500, 2000):
            engine(pixels(side, side))
            assert (rig.simulation.peak if rig.simulation else free - rig.free_memory()) < limit


def test_a_warm_frame_replays_graphs_and_allocates_nothing(simulated, tiny):
    frame, out = simulated.upload(pixels(16, 18)), simulated.empty((7, 7, 16, 18, 3), np.uint8)
    with simulated.load(tiny.path) as engine:
        engine.warm_up((16, 18))
        before, enqueues = simulated.simulation.calls.copy(), simulated.trt.enqueues
        for _ in range(4):
            engine(frame, out=out, stream=simulated.stream)
            engine(pixels(16, 18))
        calls = simulated.simulation.calls - before
    assert (calls["cuGraphLaunch"], calls["cuLaunchKernel"]) == (8 * 3, 8 * 2)
    assert simulated.trt.enqueues == enqueues
    assert not [name for name in calls if "Alloc" in name or "Create" in name or "Module" in name]
    assert "cuStreamSynchronize" not in calls


def test_a_call_with_a_stream_does_not_wait(simulated, tiny):
    with simulated.load(tiny.path) as engine:
        engine.warm_up((16, 18))
        engine(simulated.upload(pixels(16, 18)), stream=simulated.stream)
        assert engine.stats.frames == 0
        simulated.wait()
        assert engine.stats.frames == 1


def test_the_next_frame_uploads_before_this_one_is_downloaded(simulated, tiny, monkeypatch):
    second_upload, order = threading.Event(), []
    call = driver.Gpu.call

    def watched(gpu, function, *arguments):
        if function == "cuMemcpyHtoDAsync":
            order.append(arguments[-1])
            if len(order) == 2:
                second_upload.set()
        if function == "cuEventSynchronize":
            assert second_upload.wait(20)
        return call(gpu, function, *arguments)

    with simulated.load(tiny.path) as engine:
        engine.warm_up((8, 9))
        monkeypatch.setattr(driver.Gpu, "call", watched)
        assert len(list(engine.stream([pixels(8, 9)] * 2))) == 2
    assert len(set(order)) == 2


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_nothing_leaks(simulated, tiny, ending):
    before = simulated.simulation.alive()
    engine = simulated.load(tiny.path, tile=8)
    for size in ((9, 8), (30, 31)):
        engine(pixels(*size))
        engine(simulated.upload(pixels(*size)), stream=simulated.stream)
    if ending == "close":
        engine.close()
    else:
        del engine
    gc.collect()
    assert simulated.simulation.alive() == before


def test_a_full_gpu_gets_smaller_tiles(simulated, tiny, expected):
    with simulated.load(tiny.path) as engine:
        simulated.simulation.capacity = 1_500_000
        retries = []
        for _ in range(3 * LANES):
            assert_same_picture(engine(pixels(70, 80)), expected(pixels(70, 80)))
            retries.append(engine.stats.retries)
        # Once every lane has its buffers, frames start with the tiles that fit.
        assert retries[-1] == retries[-LANES - 1] > 0
        simulated.simulation.capacity = 10_000
        with pytest.raises(lfrt.Error, match="Memory ran out"):
            engine(pixels(71, 80))
        assert simulated.simulation.used() == 0
        simulated.simulation.capacity = 2**30
        assert_same_picture(engine(pixels(71, 80)), expected(pixels(71, 80)))


@pytest.mark.parametrize("share_done", [0, 0.5, 1])
def test_running_out_of_memory_on_any_tile(monkeypatch, tensorrt_rtx, tiny, expected, share_done):
    rig = simulate(monkeypatch, tensorrt_rtx, name="tensorrt_rtx", version="1.7.1")
    frame = pixels(70, 80)
    with rig.load(tiny.path, memory_limit="6MB") as engine:
        engine(frame)
        runs = sum(len(each.tiles) * len(each.stages) for each in engine.plan.passes)
        rig.trt.fail_at_enqueue = rig.trt.enqueues + max(1, int(runs * share_done))
        assert_same_picture(engine(frame), expected(frame))
        assert (runs > 3, engine.stats.retries) == (True, 1)
    driver.open_gpu.cache_clear()


def test_dlpack_on_a_gpu(simulated, tiny, expected):
    frame = pixels(12, 20, "float16")
    uploaded, asked = simulated.upload(frame), []

    class Producer:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream):
            asked.append(stream)
            return array_at(uploaded.pointer, frame.shape, frame.dtype)[:, :, :, 3:].__dlpack__()

    with simulated.load(tiny.path) as engine:
        result = engine(Producer(), stream=simulated.stream)
        np.testing.assert_allclose(
            simulated.download(result), expected(frame[:, :, :, 3:]), 2e-3, 2e-3
        )
    assert asked == [simulated.stream]


def test_arrays_in_the_wrong_place_are_refused(simulated, tiny, expected):
    frame = pixels(8, 9, "uint16")
    uploaded = simulated.upload(frame)
    with pytest.raises(lfrt.Error, match="runs on the CPU"):
        expected(uploaded)
    with simulated.load(tiny.path) as engine:
        with pytest.raises(lfrt.Error, match="where the input is"):
            engine(uploaded, out=np.empty((7, 7, 8, 9, 3), np.uint16))
        with pytest.raises(lfrt.Error, match="multiple of 2 bytes"):
            engine(DeviceArray.at(uploaded.pointer + 1, (2, 2, 4, 4, 3), np.uint16))
        with pytest.raises(lfrt.Error, match="not a CUDA stream"):
            engine(uploaded, stream="fast")


@pytest.mark.parametrize(
    ("stream", "handle"),
    [
        (0, 1),
        (SimpleNamespace(cuda_stream=40), 40),
        (SimpleNamespace(ptr=41), 41),
        (SimpleNamespace(__cuda_stream__=lambda: (0, 42)), 42),
    ],
)
def test_each_librarys_stream(stream, handle):
    assert interop.stream_handle(stream) == handle


@pytest.mark.gpu(real=True)
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_torch_and_cupy_get_their_own_kind_back(tiny, expected, library):
    module, frame = pytest.importorskip(library), pixels(16, 18)
    side = module.cuda.Stream()
    with lfrt.load(tiny.path, device="cuda", precision="fp32") as engine:
        with module.cuda.stream(side) if library == "torch" else side:
            given = module.asarray(frame, **({"device": "cuda"} if library == "torch" else {}))
            result = engine(given)
        assert type(result) is type(given)
        assert_same_picture(np.uint8(result.tolist()), expected(frame))


def test_a_library_that_wants_its_largest_memory_gets_it(simulated, tiny, expected):
    simulated.trt.needs_largest_memory = True
    with simulated.load(tiny.path) as engine:
        assert_same_picture(engine(pixels(9, 8)), expected(pixels(9, 8)))


def test_rtx_keeps_its_compiled_kernels_between_runs(monkeypatch, tensorrt_rtx, tiny):
    rig = simulate(monkeypatch, tensorrt_rtx, name="tensorrt_rtx", version="1.7.1")
    before = type(rig.trt).cache_reads
    for _ in range(2):
        rig.load(tiny.path).close()
    assert type(rig.trt).cache_reads == before + 3
    driver.open_gpu.cache_clear()


def test_auto_takes_tensorrt_without_a_race_and_stages_may_mix_back_ends(
    monkeypatch, tensorrt_rtx, tiny, expected
):
    rig = simulate(monkeypatch, tensorrt_rtx, torch_too=True)
    with monkeypatch.context() as patch:
        patch.setattr(Torch, "__init__", lambda *_: pytest.fail("torch was started"))
        with rig.load(tiny.path) as engine:
            assert engine.backend == "tensorrt"
    with rig.load(tiny.path, backend="torch+tensorrt+torch") as engine:
        assert_same_picture(engine(pixels(19, 18)), expected(pixels(19, 18)))
    driver.open_gpu.cache_clear()


def test_a_dark_frame_is_brightened_alike_wherever_it_lives(rig):
    frame = pixels(16, 18, "uint16") >> 6
    with (
        rig.load("vslfafe-small") as engine,
        lfrt.load("vslfafe-small", device="cpu", precision="fp32") as on_cpu,
    ):
        for made in (engine(frame), rig.download(engine(rig.upload(frame)))):
            assert_same_picture(made, on_cpu(frame))


@pytest.mark.parametrize("model", ["live", "guided"])
def test_other_views_and_outputs_never_prepare_the_stages_again(rig, model, monkeypatch):
    frame = generate((1, 9), 16, 24)[::6, ::6]
    calls = [
        {"select": [(3, 3), (1, 2), (0, 4)]},
        {"select": [(2.5, 1)]},
        {"select": STEREO, "disparity": True},
        {"select": [(u, 2) for u in range(7)]},
    ]
    with lfrt.load(model, device="cpu", backend="onnxruntime") as on_cpu:
        wanted = [on_cpu(frame, select=call["select"]) for call in calls]
    with rig.load(model) as engine:
        engine(frame, **calls[0])
        monkeypatch.setattr(StageBackends, "bound", lambda *_: pytest.fail("prepared again"))
        for call, views in zip(calls, wanted, strict=True):
            result = engine(frame, **call)
            assert psnr(result[0] if "disparity" in call else result, views, 255) > 55


def test_moving_views_neither_wait_nor_allocate(rig, monkeypatch):
    frame, out = rig.upload(pixels(16, 24)), rig.empty((1, 16, 24, 3), np.uint8)
    with rig.load("live") as engine:
        engine.warm_up((16, 24), select=[(3, 3)])
        calls = driver_calls(monkeypatch)
        for step in range(3):
            engine(frame, select=[(3, 1 + step / 7)], out=out, stream=rig.stream)
        assert "cuLaunchKernel" in calls
        assert not [name for name in calls if re.search("Synchronize|Alloc|Memcpy", name)]


def test_views_and_their_disparity_take_one_launch(simulated, monkeypatch):
    launches, launch = [], driver.Gpu.launch
    with simulated.load("live") as engine:
        monkeypatch.setattr(
            driver.Gpu, "launch", lambda *call: (launches.append(call[1].kernel), launch(*call))
        )
        engine(pixels(16, 24), disparity=True)
    assert sum(kernel.startswith("draw_views") for kernel in launches) == 1


def test_a_result_for_the_host_reports_its_download(rig, tiny, expected, monkeypatch):
    monkeypatch.setattr("lfrt.core.threads.SMALLEST_COPY", 500)
    with rig.load(tiny.path) as engine:
        engine(rig.upload(pixels(16, 18)))
        assert "download" not in engine.stats.times
        assert_same_picture(engine(pixels(16, 18)), expected(pixels(16, 18)))
        assert engine.stats.times["download"].p50 > 0


def test_tensorrt_builds_for_a_whole_frame_beyond_its_usual_profile(simulated, monkeypatch):
    monkeypatch.setattr(tensorrt_builder, "LARGEST_FRAME", (64, 128))
    monkeypatch.setattr(tensorrt_builder, "LARGEST_WINDOW", (256, 256))
    upright = generate((1, 9), 136, 32)[::6, ::6]
    with simulated.load("live") as engine, lfrt.load(device="cpu", precision="fp32") as on_cpu:
        builds = simulated.trt.builds
        assert psnr(engine(upright, select=STEREO), on_cpu(upright, select=STEREO), 255) > 55
        assert simulated.trt.builds > builds


@pytest.mark.parametrize("size", [(3840, 2160), (3040, 4056)])
@pytest.mark.parametrize("rtx", [False, True])
def test_large_frames_have_a_plan_on_tensorrt(size, rtx):
    manifest = open_bundle("live").manifest
    limits = tuple(tensorrt_builder.window_limit(manifest, stage, rtx) for stage in range(6))
    workload = Workload(*size, 45, kernel_bytes=208, memory_use=MemoryUse(largest_windows=limits))
    assert plan_tiles(manifest, workload, 60 * 10**9).frame == size
