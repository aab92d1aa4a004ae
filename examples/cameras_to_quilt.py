"""The whole path: raw NV12 buffers from four unaligned cameras, to a quilt for a 3D display.

    python examples/cameras_to_quilt.py
    python examples/cameras_to_quilt.py a.nv12 b.nv12 c.nv12 d.nv12 --size 1280x720

A source is a file or a pipe of raw frames, such as `v4l2-ctl --stream-mmap --stream-to` writes.
Name them top left, top right, bottom left, bottom right. With none, it makes up a crooked rig.
"""

import argparse
import itertools
from pathlib import Path

import cv2
import numpy as np

import lfrt

ROW = [(3, column) for column in np.linspace(0, 6, 48)]  # a Looking Glass Portrait takes 48 views

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sources", nargs="*", type=Path)
parser.add_argument("--size", default="480x360", help="of each camera, as WIDTHxHEIGHT")
parser.add_argument("--output", type=Path, default=Path("quilt.png"), help="the last quilt")
options = parser.parse_args()
width, height = map(int, options.size.split("x"))
if options.output.exists() or len(options.sources) not in (0, 4):
    parser.error("name four sources or none, and a new output")


def camera(path):
    with path.open("rb") as stream:
        while len(data := stream.read(width * height * 3 // 2)) == width * height * 3 // 2:
            yield np.frombuffer(data, np.uint8).reshape(-1, width)


def made_up_camera(index):
    """A disc before a wall, through a camera that is shifted, turned and too bright or too dark."""
    noise = np.random.default_rng(0).integers(30, 220, (2, height // 6, width // 6, 3), np.uint8)
    wall, disc = (
        cv2.resize(each, (width, height), interpolation=cv2.INTER_CUBIC) for each in noise
    )
    step, fault = (
        (-8 * (index // 2), -8 * (index % 2)),
        np.random.default_rng(index).uniform(-1, 1, 4),
    )
    inside = np.hypot(*(np.indices((height, width)).T - (height / 2, width / 2)).T) < height / 3
    view = np.where(np.roll(inside, step, (0, 1))[..., None], np.roll(disc, step, (0, 1)), wall)
    crooked = cv2.getRotationMatrix2D((width / 2, height / 2), 0.6 * fault[0], 1)
    crooked[:, 2] += 4 * fault[1:3]
    view = cv2.warpAffine(
        view, crooked, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
    )
    planar = cv2.cvtColor(
        cv2.convertScaleAbs(view, alpha=1 + 0.06 * fault[3]), cv2.COLOR_RGB2YUV_I420
    )
    return [np.vstack([planar[:height], planar[height:].reshape(2, -1).T.reshape(-1, width)])] * 3


frames = zip(
    *(map(camera, options.sources) if options.sources else map(made_up_camera, range(4))),
    strict=False,
)
first = next(frames)

# Once for each rig. `rig.save` keeps it for the next run.
rig = lfrt.Rig.fit(first, pixel_format="nv12")
print(rig)

with lfrt.load(pixel_format="nv12", rig=rig) as engine:
    for views in engine.stream(itertools.chain([first], frames), select=ROW):
        quilt = lfrt.quilt(views)  # a display would show each one
    print(f"{engine}: {engine.stats.frames} frames; drift: {engine.stats.drift or 0:.2f} pixels")
cv2.imwrite(str(options.output), quilt[..., ::-1])
