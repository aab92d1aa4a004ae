"""How time grows with a frame's pixels, and what shrinking the geometry costs a sharp scene."""

import argparse
from functools import partial
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np

import lfrt
from lfrt.commands.parsing import size
from lfrt.core.colour import luma
from lfrt.core.metrics import psnr
from lfrt.core.scenes.generator import generate
from lfrt.evaluation.timing import milliseconds

CENTRE = [(3, 3)]
BORDER = 22

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="live")
parser.add_argument("--time", nargs="*", default=[], type=size, help="each as WIDTHxHEIGHT")
parser.add_argument("--score", nargs="*", default=[], type=Path, help="7x7 light fields, for live")
options = parser.parse_args()


def resized(cameras, height, width, method=cv2.INTER_CUBIC):
    return np.array(
        [[cv2.resize(v, (width, height), interpolation=method) for v in row] for row in cameras]
    )


def score(view, truth):
    inside = np.s_[BORDER:-BORDER, BORDER:-BORDER]
    return psnr(luma(view)[inside], luma(truth)[inside])


with lfrt.load(options.model, device="cpu") as engine:
    small = generate((1, 7), 540, 960, engine.manifest.description.grid.cameras, max_disparity=9)
    for height, width in options.time:
        frame = resized(small, height, width)
        engine(frame)
        seconds = np.median(milliseconds(partial(engine, frame), 0, least=2)) / 1000
        pace = seconds / (height * width / 1e6)
        print(f"{engine}, {width}x{height}: {seconds:.1f} s, {pace:.2f} s a megapixel", flush=True)

for path in options.score:
    views = lfrt.read(path)
    cameras, truth = views[::6, ::6], views[3, 3]
    height, width = truth.shape[:2]
    with lfrt.load(options.model) as engine:
        [whole] = engine(cameras, select=CENTRE)
        half = engine(resized(cameras, height // 2, width // 2, cv2.INTER_AREA), select=CENTRE)
    with (
        patch("lfrt.runtime.executor.zoom_for", return_value=2),
        lfrt.load(options.model) as engine,
    ):
        [detailed] = engine(cameras, select=CENTRE)
    scores = (
        score(view, truth) for view in (whole, detailed, resized([half], height, width)[0, 0])
    )
    print("{}: whole {:.2f}, halved {:.2f}, only enlarged {:.2f}".format(path.name, *scores))
