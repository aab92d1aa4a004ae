"""`pair` on rows of seven photographs. Views 1 and 5 go in, and the others are the truth."""

import argparse
from pathlib import Path

import numpy as np

import lfrt
from lfrt.core.colour import luma
from lfrt.core.metrics import psnr

BETWEEN, BEYOND = (2, 3, 4), (0, 6)
EDGE = 32  # columns that a view beyond the cameras leaves out at each side
DROP, DIMMING = 3, 0.9


def scores(made, truth):
    made, truth = luma(made), luma(truth)
    between = [psnr(made[n], truth[n]) for n in BETWEEN]
    beyond = [psnr(made[n, :, EDGE:-EDGE], truth[n, :, EDGE:-EDGE]) for n in BEYOND]
    return np.mean(between), np.mean(beyond)


def with_a_crooked_camera(engine, row):
    """The fit moves both cameras halfway, so the truth is given its halfway place and gain too."""
    cameras = np.stack([row[1, DROP:], np.uint8(np.rint(DIMMING * row[5, :-DROP]))])[None]
    engine.rig = rig = lfrt.Rig.fit(cameras)
    made = engine(cameras, views=(1, 7), span=1.5)[0]
    engine.rig = None
    truth = [rig.apply(np.stack([view[DROP:]] * 2)[None])[0, 0] for view in row]
    between, _ = scores(made[:, DROP:-DROP], np.stack(truth)[:, DROP:-DROP])
    return between + 20 * np.log10(rig.gains[0].mean())  # a darker picture has smaller errors


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("rows", nargs="+", type=Path)
parser.add_argument("--model", default="pair")
options = parser.parse_args()
table = {}
with lfrt.load(options.model) as engine:
    for folder in options.rows:
        [row] = lfrt.read(folder)
        [made] = engine([row[1], row[5]], views=(1, 7), span=1.5)
        table[folder.name] = (*scores(made, row), with_a_crooked_camera(engine, row))
table["mean"] = np.mean(list(table.values()), 0)
for name, (between, beyond, crooked) in table.items():
    print(f"{name:12} between {between:.2f}  beyond {beyond:.2f}  crooked {crooked:.2f}")
