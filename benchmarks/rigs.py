"""What crooked cameras cost on dense scenes, with and without a fitted rig.

The faults are drawn at random, less their mean: a fault that every camera shares moves the whole
picture, and no frame can show it. Nor can it show shifts that only mimic another plane of focus,
so the score is that of the central view, which they do not move.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

import lfrt
from lfrt.core.colour import luma
from lfrt.core.crops import truth_of
from lfrt.core.io.files import open_views
from lfrt.core.metrics import psnr

INSIDE = np.s_[22:-22, 22:-22]
# The most of each fault: two shifts in pixels, roll in degrees, gain, barrel, two tilts in degrees.
FAULTS = {"shifted": (4, 4, 0.6, 0.08, 0, 0, 0), "bent": (4, 4, 0.6, 0.08, 0.03, 1, 1)}


def crooked(cameras, most, seed):
    height, width = cameras.shape[2:4]
    faults = np.random.default_rng(seed).uniform(-1, 1, (4, len(most)))
    faults -= faults.mean(0)
    radius, centre = np.hypot(height, width) / 2, (np.array([width, height]) - 1) / 2
    lens = np.array([[width, 0, centre[0]], [0, width, centre[1]], [0, 0, 1]])
    result = []
    for view, fault in zip(
        cameras.reshape(4, height, width, 3), faults / np.abs(faults).max(0) * most, strict=True
    ):
        turn = cv2.Rodrigues(np.radians([*fault[5:], fault[2]]))[0]
        shifted = lens + np.outer([*fault[:2], 0], (0, 0, 1))
        barrel = np.array([fault[4] * (width / radius) ** 2, 0, 0, 0])
        tables = cv2.initUndistortRectifyMap(
            lens, barrel, turn, shifted, (width, height), cv2.CV_32FC1
        )
        moved = cv2.remap(
            np.float32(view), *tables, cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT
        )
        result.append(moved * (1 + fault[3]))
    return np.uint8(np.rint(result).clip(0, 255)).reshape(cameras.shape)


def score(cameras, truth):
    [made] = engine(cameras, select=[(3, 3)])
    return psnr(luma(made[INSIDE]), luma(truth[3, 3][INSIDE]))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("scenes", nargs="+", type=Path)
options, engine = parser.parse_args(), lfrt.load()
for seed, path in enumerate(options.scenes):
    truth = truth_of(open_views(path), (7, 7))
    print(f"{path.name}: {score(truth[::6, ::6], truth):.2f} dB with true cameras")
    for name, most in FAULTS.items():
        cameras = crooked(truth[::6, ::6], most, seed)
        mended = lfrt.Rig.fit(cameras).apply(cameras)
        print(
            f"  {name}: {score(cameras, truth):.2f}, and {score(mended, truth):.2f} with a rig",
            flush=True,
        )
