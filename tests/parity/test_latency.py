"""Opt in with `pytest -m latency`, on a machine that is doing nothing else."""

import numpy as np
import pytest

from lfrt.catalogue import Spec, open_source
from lfrt.core.crops import luma_of
from lfrt.evaluation import timing
from lfrt.export.build import build_source
from tests.support.networks import pixels

pytestmark = pytest.mark.latency


@pytest.fixture(scope="module")
def paper_size(tmp_path_factory):
    source, path = (
        open_source(Spec("vslfafe", random_weights=True)),
        tmp_path_factory.mktemp("paper") / "b",
    )
    build_source(source, path)
    return source, path


def test_every_back_end_is_several_times_as_fast_as_the_papers_protocol(load, paper_size):
    source, path = paper_size
    with load(path) as engine:
        side = 192 if engine.device == "cpu" else 512
        frame = pixels(side, side)
        engine.warm_up((side, side))
        ours = np.median(timing.milliseconds(lambda: engine(frame), 1, least=2))
    assert timing.paper_protocol(source, luma_of(frame), engine.device)["ms"] / ours >= 4
