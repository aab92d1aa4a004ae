"""Random jobs for the detail kernel, and what its source gives for them as plain Python."""

import numpy as np

from lfrt.kernels import detail, views
from lfrt.kernels.pixels import Frame, colour_for
from lfrt.kernels.primitives import Image, axis_of
from lfrt.kernels.view_jobs import Detailing, Drawing, aims_at

# A pixel type, its colour space, and the error that is allowed, as a share of white.
KINDS = ("u1", "rgb", 0.003), ("u2", "grey", 2e-4), ("f2", "rgb", 2e-3), ("f4", "rgb", 1e-4)
ZOOM, TOP, LEFT, ASPECT, SCALE = 3, 4, 7, 0.8, 0.5
SKETCH_CORNER = 0, 1
AIMS = aims_at(np.float32([(2.5, 3), (0, 0), (6, 1.25)])) * np.float32([[[1]], [[0]], [[1]]])


def white_of(dtype):
    return np.iinfo(dtype).max if np.dtype(dtype).kind == "u" else 1


def arrays_for(dtype, space):
    """The targets, and then what `job_of` is given. Some disparities leave the frame."""
    rng, channels = np.random.default_rng(0), colour_for(space, np.dtype(dtype)).channels
    images = [
        (rng.uniform(0.4, 0.6, (*shape, channels)) * white_of(dtype)).astype(dtype)
        for shape in ((4, 20, 41), (4, 7, 14), (3, 7, 13))
    ]
    targets = np.zeros((3, 5, 34, channels), dtype), np.zeros((3, 5, 34, 1), "f4")
    disparity = rng.uniform(-15, 15, (3, 7, 13, 1)).astype("f4")
    return *targets, np.zeros(1, "i4"), *images, disparity, np.float32([2 / 14, 2 * ASPECT / 7])


def job_of(space, picture, disparity, flag, full, shrunk, sketch, sketch_disparity, unit):
    frame = Frame([full[n] for n in range(4)], colour_for(space, picture.dtype), TOP, LEFT)
    drawing = Drawing(AIMS, picture, disparity, flag, SCALE)
    sketches = sketch, sketch_disparity, SKETCH_CORNER
    return Detailing(drawing, frame, [shrunk[n] for n in range(4)], ZOOM, *sketches, unit, (7, 14))


def image_of(pixels):
    return Image(pixels, *map(axis_of, pixels.shape[:2]))


def assert_right(arrays, tolerance):
    picture, disparity, _, full, shrunk, sketch, sketch_disparity, _ = arrays
    sources = detail.Sources(*map(detail.Source, map(image_of, full), map(image_of, shrunk)))
    colours, disparities = np.zeros((*picture.shape[:3], 3)), np.zeros(disparity.shape)
    for view in (0, 2):
        aims = views.Aims(*(views.Aim(*camera) for camera in AIMS[view].tolist()))
        images = image_of(sketch[view]), image_of(sketch_disparity[view])
        given = sources, aims, detail.Sketch(*images, *SKETCH_CORNER, ZOOM, ASPECT)
        for y, x in np.ndindex(picture.shape[1:3]):
            spot = detail.detailed_pixel(*given, TOP + y, LEFT + x)
            colours[view, y, x], disparities[view, y, x] = spot.colour, SCALE * spot.disparity
    white = white_of(picture.dtype)
    assert colours[0].std() > 0.03 * white
    np.testing.assert_allclose(picture, colours[..., : picture.shape[3]], 0, tolerance * white)
    np.testing.assert_allclose(disparity, disparities, 0, 1e-4)
