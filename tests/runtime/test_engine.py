import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lfrt
from lfrt.core.colour import RGB_TO_YCBCR, to_unit
from lfrt.core.colour import luma as luma_of
from lfrt.runtime.backends.onnxruntime import OnnxRuntime
from tests.support.networks import error, luma, pixels


@pytest.fixture(scope="module")
def engine():
    with lfrt.load("vslfafe-small", backend="onnxruntime", device="cpu") as engine:
        yield engine


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float16", "float32"])
@pytest.mark.parametrize("channels", [3, 1])
def test_dtype_is_kept_and_captured_views_are_untouched(engine, dtype, channels):
    frame = pixels(9, 11, dtype, channels)
    dense = engine(frame)
    assert (dense.shape, dense.dtype) == ((7, 7, 9, 11, channels), frame.dtype)
    assert np.array_equal(dense[::6, ::6], frame)
    wide = engine(np.broadcast_to(to_unit(frame), (2, 2, 9, 11, 3)))[..., :channels]
    assert np.abs(to_unit(dense).clip(0, 1) - wide.clip(0, 1)).max() < 0.51 / 255


def test_colour_is_the_networks_luma_with_blended_chroma(engine):
    frame = pixels(9, 11, "float32")
    view = engine(frame)[2, 3]
    np.testing.assert_allclose(luma_of(view), engine(luma_of(frame))[2, 3], atol=1e-5)
    blend = np.tensordot([[2, 2], [1, 1]], frame, 2) / 6
    np.testing.assert_allclose((view - blend) @ RGB_TO_YCBCR[1:].T, 0, atol=1e-5)


def test_bgr_is_rgb_swapped(engine):
    frame = pixels(9, 11, "float32")
    with lfrt.load(
        "vslfafe-small", backend="onnxruntime", device="cpu", channel_order="bgr"
    ) as bgr:
        np.testing.assert_allclose(bgr(frame[..., ::-1])[..., ::-1], engine(frame), atol=1e-5)


def test_lists_strides_and_other_libraries(engine):
    frame = pixels(9, 11)
    expected = engine(frame)
    padded = np.pad(frame, [(0, 0)] * 3 + [(2, 3), (0, 1)])[:, :, :, 2:-3, :3]
    backward = frame[::-1, :, ::-1].copy()[::-1, :, ::-1]
    lists = [list(frame.reshape(4, 9, 11, 3)), [list(row) for row in frame]]
    for given in (padded, backward, np.asfortranarray(frame), *lists):
        assert np.array_equal(engine(given), expected)
    result = engine(torch.tensor(frame))
    assert torch.equal(result, torch.tensor(expected))
    assert engine(torch.rand(2, 2, 4, 5, requires_grad=True)).shape == (7, 7, 4, 5)


def test_select_and_out(engine):
    frame, out = pixels(9, 11), np.zeros((4, 9, 11, 3), np.uint8)
    first = engine(frame)
    kept = first.copy()
    assert engine(frame, select=np.array([(3, 4), (0, 6), (3, 4), (1, 0)]), out=out) is out
    assert np.array_equal(out, first[[3, 0, 3, 1], [4, 6, 4, 0]])
    engine(255 - frame)
    assert np.array_equal(first, kept)


@pytest.mark.parametrize("level", [0, 1, 40])
def test_no_finite_frame_is_refused(engine, level):
    assert np.isfinite(engine(np.full((2, 2, 5, 5, 3), level, np.float32))).all()


FRAME = pixels(4, 5)


@pytest.mark.parametrize(
    ("frames", "settings", "message"),
    [
        (pixels(4, 5, side=7), {}, "Got 7x7 views"),
        (FRAME[0, 0], {}, "Got shape"),
        (pixels(4, 5, channels=4), {}, "pixel_format"),
        (pixels(4, 5, "float64"), {}, "float64"),
        (pixels(0, 5), {}, "sides must be"),
        (np.broadcast_to(np.uint8(0), (2, 2, 1, 10**6)), {}, "sides must be"),
        ("scene/", {}, "Got shape"),
        (torch.zeros(2, 2, 4, 5, dtype=torch.bfloat16), {}, "Cannot take this Tensor"),
        ([FRAME[0, 0]] * 3, {}, "Got 3 frames"),
        ([*[FRAME[0, 0]] * 3, FRAME[0, 0, 1:]], {}, "Frame 3 is"),
        (np.full((2, 2, 4, 5), np.inf, np.float32), {}, "input holds NaN"),
        (FRAME, {"select": [(7, 0)]}, "off the grid"),
        (FRAME, {"select": [(-1, 0)]}, "off the grid"),
        (FRAME, {"select": [(2.5, 3)]}, "between"),
        (FRAME, {"select": (3, 3)}, "list of"),
        (FRAME, {"select": []}, "empty"),
        (FRAME, {"disparity": True}, "no disparity"),
        (FRAME, {"out": np.zeros((7, 7, 4, 5, 3))}, "Make it"),
        (FRAME, {"out": np.broadcast_to(np.uint8(0), (7, 7, 4, 5, 3))}, "writable"),
        (FRAME, {"out": FRAME[0], "select": [(1, 1), (2, 2)]}, "shares memory"),
    ],
)
def test_bad_calls(engine, frames, settings, message):
    with pytest.raises(lfrt.Error, match=message):
        engine(frames, **settings)
    assert engine(FRAME).any()


def test_warm_up_and_stats(tiny):
    with lfrt.load(tiny.path, device="cpu") as engine:
        engine.warm_up((4, 5))
        plan = engine.plan
        assert engine.stats.frames == 0
        for _ in range(3):
            engine(FRAME)
        assert engine.plan is plan
    assert engine.stats.frames == 3
    assert set(engine.stats.times) == {"in", "stage 0", "stage 1", "stage 2", "out", "frame"}
    assert all(0 < timing.p50 <= timing.p99 for timing in engine.stats.times.values())


def test_nvtx_marks_each_phase(engine, monkeypatch):
    nvtx, names = pytest.importorskip("nvtx"), []
    annotate = nvtx.annotate
    monkeypatch.setattr(
        nvtx, "annotate", lambda name, **k: names.append(name) or annotate(name, **k)
    )
    engine(FRAME)
    assert set(names) == set(engine.stats.times) - {"frame"}


@pytest.mark.parametrize("failing_run", [1, 2, 3])
def test_running_out_of_memory_retries_with_smaller_tiles(tiny, monkeypatch, failing_run):
    runs, run = [], OnnxRuntime._run

    def fail_once(backend, *arguments):
        runs.append(None)
        with backend.failures_as_errors():
            if len(runs) == failing_run:
                raise RuntimeError("Failed to allocate memory for requested buffer of size 99")
        run(backend, *arguments)

    with lfrt.load(tiny.path, backend="onnxruntime", device="cpu") as engine:
        monkeypatch.setattr(OnnxRuntime, "_run", fail_once)
        assert error(engine(luma(90, 70)), tiny.source(luma(90, 70))) < 1e-5
        assert engine.stats.retries == 1
        assert engine.plan.window != (90, 70)


def resident_bytes():
    with open("/proc/self/statm") as file:  # noqa: PTH123
        return int(file.read().split()[1]) * 4096


def test_ten_thousand_frames_from_four_threads(tiny):
    frames = [pixels(6, 8, seed=seed) for seed in range(11)]
    with lfrt.load(tiny.path, backend="onnxruntime", device="cpu") as engine:
        wanted = [engine(frame, select=[(3, 3)]) for frame in frames]

        def wrong(indices):
            results = ((i % 11, engine(frames[i % 11], select=[(3, 3)])) for i in indices)
            return sum(not np.array_equal(result, wanted[i]) for i, result in results)

        with ThreadPoolExecutor(4) as pool:
            assert not sum(pool.map(wrong, np.arange(1200).reshape(4, -1)))
            before = resident_bytes()
            assert not sum(pool.map(wrong, np.arange(10_000).reshape(4, -1)))
            assert resident_bytes() < 1.02 * before


def numbered(count, pulled):
    buffer = FRAME.copy()
    for index in range(count):
        buffer[...] = index
        pulled.append(index)
        yield buffer


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_a_lagging_consumer_holds_the_source_back(engine):
    pulled, before = [], engine.stats
    results = engine.stream(numbered(20, pulled), depth=3)
    first = next(results)
    wait_until(lambda: engine.stats.frames == before.frames + 4 and len(pulled) == 5)
    time.sleep(0.05)
    assert len(pulled) == 5  # one taken, three waiting and one in hand
    assert [dense[0, 0, 0, 0, 0] for dense in (first, *results)] == list(range(20))
    assert engine.stats.dropped == before.dropped


def test_or_loses_the_oldest_results(engine):
    before = engine.stats

    def slow_camera():
        for count, frame in enumerate(numbered(20, [])):
            wait_until(lambda: engine.stats.frames == before.frames + count)  # noqa: B023
            yield frame

    results = engine.stream(slow_camera(), depth=3, on_lag="drop")
    next(results)
    wait_until(lambda: engine.stats.frames == before.frames + 20)
    assert [dense[0, 0, 0, 0, 0] for dense in results] == [17, 18, 19]
    assert engine.stats.dropped - before.dropped == 16


def test_a_slow_engine_takes_the_newest_frame(tiny):
    pulled, has_begun = [], threading.Event()

    def fast_camera():
        for frame in numbered(20, pulled):
            yield frame
            assert has_begun.wait(30)
        pulled.append("all")

    def slowly(share):
        has_begun.set()
        wait_until(lambda: "all" in pulled)

    with lfrt.load(tiny.path, backend="onnxruntime", device="cpu") as engine:
        engine.watch(slowly)
        made = [dense[0, 0, 0, 0, 0] for dense in engine.stream(fast_camera(), on_lag="drop")]
        assert (made, engine.stats.dropped) == ([0, 19], 18)


def test_a_sliver_is_refused_where_back_ends_would_disagree():
    with lfrt.load(backend="onnxruntime") as engine, pytest.raises(lfrt.Error, match="4000x8"):
        engine(np.zeros((2, 2, 8, 4000, 3), np.uint8))


def test_errors_come_in_their_turn_and_threads_end(engine):
    def camera():
        yield from (FRAME, FRAME)
        raise OSError("unplugged")

    for source, kind in ((camera(), OSError), ([FRAME, FRAME, FRAME[0]], lfrt.Error)):
        results = engine.stream(source)
        assert next(results).shape == next(results).shape
        with pytest.raises(kind):
            next(results)
    for _ in engine.stream(numbered(10**6, [])):
        break
    wait_until(lambda: not [t for t in threading.enumerate() if t.name.startswith("lfrt")])


def test_the_runtime_imports_no_torch_and_opens_no_socket():
    program = """
import sys
def audit(event, arguments):
    assert not event.startswith(("socket.", "urllib.")), event
sys.addaudithook(audit)
import numpy, lfrt, lfrt.cli
assert not {"numba", "onnx", "onnxruntime"} & set(sys.modules)
lfrt.load("vslfafe-small", device="cpu")(numpy.zeros((2, 2, 8, 8, 3), "uint8"))
assert not {"torch", "openvino_telemetry"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
