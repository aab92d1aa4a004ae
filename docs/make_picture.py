"""The README's picture: a generated scene from its four corner views."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import lfrt
from lfrt.core.display.loops import tour
from lfrt.core.grid import CORNERS_OF_7X7
from lfrt.core.scenes.generator import generate

SIDE, GAP = 256, 8

scene = generate((1, 12), SIDE, SIDE)
with lfrt.load() as engine:
    panels = {
        "A plain blend": CORNERS_OF_7X7.blend(scene[::6, ::6] / np.float32(255)),
        "lfrt": engine(scene[::6, ::6]),
        "The truth": scene,
    }
frames = []
for views in zip(*(tour(views, 0) for views in panels.values()), strict=True):
    frames.append(Image.new("RGB", (3 * SIDE + 4 * GAP, SIDE + 5 * GAP), "#0e1116"))
    for index, (label, view) in enumerate(zip(panels, views, strict=True)):
        left = GAP + index * (SIDE + GAP)
        frames[-1].paste(Image.fromarray(view), (left, 4 * GAP))
        ImageDraw.Draw(frames[-1]).text((left, GAP), label, font=ImageFont.load_default(15))
path = Path(__file__).with_name("picture.webp")
frames[0].save(path, save_all=True, append_images=frames[1:], duration=50, quality=80)
