"""The twins against definitions that share no code with them."""

import numpy as np
import pytest
import torch
from PIL import Image

from lfrt.core.layouts import from_views
from lfrt.kernels import layouts, twins
from lfrt.kernels.pixels import SLOT, Frame, colour_for


def test_layouts():
    views = np.arange(2 * 3 * 4 * 5 * 3).reshape(2, 3, 4, 5, 3)
    mosaic, macpi, back = np.zeros((8, 15, 3), int), np.zeros((8, 15, 3), int), 0 * views
    layouts.views_to_mosaic(twins, views, mosaic)
    layouts.mosaic_to_macpi(twins, mosaic, (2, 3), macpi)
    layouts.macpi_to_views(twins, macpi, back)
    assert (mosaic == from_views(views, "mosaic")).all()
    assert (macpi == from_views(views, "macpi")).all()
    assert (back == views).all()


def test_pixel_shuffle_is_pytorchs():
    planes, image = np.arange(18 * 4 * 5).reshape(18, 4, 5), np.zeros((2, 12, 15), int)
    layouts.pixel_shuffle(twins, planes, image)
    assert (image == torch.pixel_shuffle(torch.tensor(planes), 3).numpy()).all()


@pytest.mark.parametrize(("space", "channels"), [("rgb", 3), ("bgr", 3), ("grey", 1)])
def test_black_and_white_have_luma_16_and_235(space, channels):
    camera = np.repeat(np.uint8([[[0], [255]]]), channels, 2)
    planes = np.zeros((1, 3, 1, 2), np.float32)
    twins.gather(Frame([camera], colour_for(space, camera.dtype)), planes, np.zeros(1, int))
    np.testing.assert_allclose(
        planes[0, :, 0] * 255, [[16, 235], [128, 128], [128, 128]], atol=1e-4
    )


def test_chroma_is_enlarged_by_the_fields_bicubic():
    ycbcr = np.random.default_rng(0).random((9, 11, 3), np.float32)
    same = np.eye(3, 4, dtype=np.float32)
    frame = Frame([ycbcr], type(colour_for("rgb", ycbcr.dtype))(same, same, 3, 1, False))
    slots, target = (
        np.array([((1, 0, 0, 0), (0,) * 4, 0, -1)], SLOT),
        np.zeros((1, 36, 44, 3), "f4"),
    )
    twins.scatter(frame, np.zeros((1, 16, 9, 11), "f4"), slots, target, np.zeros(1, int))
    pillows = np.array(Image.fromarray(ycbcr[..., 1]).resize((44, 36), Image.BICUBIC))
    np.testing.assert_allclose(target[0, 8:-8, 8:-8, 1], pillows[8:-8, 8:-8], atol=1e-6)
