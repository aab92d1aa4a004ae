import numpy as np
import pytest

import lfrt
from lfrt.runtime.stats import Stats, Timing, chained
from tests.support.networks import pixels

CHAIN = ["guided", "lfttsr-small"]
ON_CPU = {"backend": "onnxruntime", "device": "cpu"}


@pytest.fixture(scope="module")
def case():
    frame = pixels(9, 11) // 4 + 90
    with lfrt.load(CHAIN[0], **ON_CPU) as first, lfrt.load(CHAIN[1], **ON_CPU) as second:
        return frame, second(first(frame))


def test_a_chain_is_its_models_in_turn(case):
    frame, expected = case
    with lfrt.load(CHAIN, **ON_CPU) as engine:
        assert "guided + lfttsr-small" in str(engine)
        engine.warm_up((9, 11))
        out = np.zeros((1, 36, 44, 3), np.uint8)
        assert engine(frame, select=[(2, 5)], out=out) is out
        assert np.array_equal(out[0], expected[2, 5])
        assert all(np.array_equal(each, expected) for each in engine.stream([frame] * 2))
        stats = engine.stats
    assert stats.frames == 3
    assert stats.unmatched is not None
    assert stats.times.keys() >= {"before", "stage 3", "frame"}
    with pytest.raises(lfrt.Error, match="closed"):
        engine(frame)


def test_a_chains_times_are_those_of_both_models():
    def stats(**times):
        return Stats(1, 0, 0, 0, 0, {}, {name: Timing(*pair) for name, pair in times.items()})

    both = chained(stats(out=(1, 2), frame=(5, 7)), stats(out=(10, 20), frame=(30, 40)))
    assert both == stats(out=(10, 20), before=(5, 7), frame=(35, 47))


def test_the_views_between_count_toward_the_memory_limit(case):
    frame, between = case[0], np.zeros((7, 7, 9, 11, 3), np.uint8)
    with lfrt.load(CHAIN, **ON_CPU) as chain, lfrt.load(CHAIN[1], **ON_CPU) as alone:
        chain(frame)
        alone(between)
        assert chain.plan.memory == alone.plan.memory + between.nbytes


def test_models_that_do_not_fit_together():
    with pytest.raises(lfrt.Error, match="makes 7x7 views, but guided takes 2x2"):
        lfrt.load(CHAIN[::-1])


def test_the_views_between_stay_on_the_gpu(case, rig, monkeypatch):
    frame, expected = case
    with rig.load(CHAIN) as engine:
        crossed, call = [], rig.gpu.call

        def watched(name, *arguments):
            if name.startswith("cuMemcpy"):
                crossed.append(arguments[2])
            return call(name, *arguments)

        monkeypatch.setattr(rig.gpu, "call", watched)
        result = engine(frame)
        assert crossed == [frame.nbytes, expected.nbytes]
        on_gpu = engine(rig.upload(frame), stream=rig.stream)
        assert np.array_equal(rig.download(on_gpu), result)
    assert np.abs(result.astype(int) - expected).max() <= 2
