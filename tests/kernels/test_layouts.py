import numpy as np
import pytest
import torch

import lfrt
from lfrt import layouts
from tests.support.networks import pixels

VIEWS = pixels(6, 8, side=3)[:2]


@pytest.mark.parametrize("name", ["macpi", "mosaic"])
def test_on_the_host_and_on_a_gpu(rig, name):
    order = (2, 0, 3, 1, 4) if name == "macpi" else (0, 2, 1, 3, 4)
    image = VIEWS.transpose(order).reshape(12, 24, 3)
    there, back = getattr(layouts, f"views_to_{name}"), getattr(layouts, f"{name}_to_views")
    assert np.array_equal(there(VIEWS), image)
    assert np.array_equal(back(image, (2, 3)), VIEWS)
    assert np.array_equal(rig.download(there(rig.upload(VIEWS))), image)
    assert np.array_equal(rig.download(back(rig.upload(image), (2, 3))), VIEWS)


def test_a_result_may_not_overlap_its_input():
    image = np.zeros((6, 6, 3), np.uint8)
    with pytest.raises(lfrt.Error, match="shares memory"):
        layouts.mosaic_to_macpi(image, (3, 3), out=image)


def test_pixel_shuffles_are_pytorchs():
    planes = np.random.default_rng(0).random((2, 18, 4, 5), np.float32)
    image = torch.pixel_shuffle(torch.tensor(planes), 3).numpy()
    assert np.array_equal(layouts.pixel_shuffle(planes, 3), image)
    assert np.array_equal(layouts.pixel_unshuffle(image, 3), planes)


def test_an_engine_takes_a_plenoptic_cameras_macpi(tiny):
    views = pixels(10, 12, side=9)
    with lfrt.load(tiny.path) as plain, lfrt.load(tiny.path, layout="macpi", grid=(9, 9)) as engine:
        assert np.array_equal(engine(layouts.views_to_macpi(views)), plain(views[1::6, 1::6]))
