"""A scene with depth, and what real cameras make of it."""

from functools import cache

import cv2
import numpy as np

from lfrt.core.metrics import psnr

QUICK = {"backend": "onnxruntime", "device": "cpu"}


def noise(rng, side, sigma):
    blurred = cv2.GaussianBlur(rng.normal(size=(side, side)), (0, 0), sigma)
    return blurred / blurred.std()


@cache
def three_planes():
    """Three textured planes, of which the nearest moves left."""
    rng = np.random.default_rng(0)
    textures = [
        np.dstack([0.5 + noise(rng, 256, 1.5) / 12 + noise(rng, 256, 6) / 12] * 3)
        * rng.uniform(0.6, 1, 3)
        for _ in range(3)
    ]
    masks = [np.ones((256, 256), bool), noise(rng, 256, 24) > 0.3, noise(rng, 256, 20) > 0.8]
    views = np.zeros((7, 7, 256, 256, 3))
    for u, v in np.ndindex(7, 7):
        for texture, mask, step in zip(textures, masks, (1, 0, -1), strict=True):
            moved, covered = (
                np.roll(each, (step * (u - 3), step * (v - 3)), (0, 1)) for each in (texture, mask)
            )
            views[u, v][covered] = moved[covered]
    return np.uint8(255 * views[:, :, 32:-32].clip(0, 1))


def misaligned(cameras, barrel=0.0):
    """Shift, roll, gain and distortion that are zero on average, so that the truth stays the
    truth."""
    (height, width), result = cameras.shape[2:4], []
    y, x = (
        np.indices((height, width), np.float32)
        - np.float32([height - 1, width - 1])[:, None, None] / 2
    )
    faults = zip(
        (3, -1, -4, 2),
        (-2, 4, 1, -3),
        (0.01, -0.008, 0.004, -0.006),
        (1, -1, -0.5, 0.5),
        (1.07, 0.95, 1.02, 0.965),
        strict=True,
    )
    for view, (right, down, roll, bend, gain) in zip(
        cameras.reshape(4, height, width, 3), faults, strict=True
    ):
        zoom = 1 + barrel * bend * (x * x + y * y) / (x * x + y * y).max()
        tables = (
            zoom * x - roll * y + right + (width - 1) / 2,
            zoom * y + roll * x + down + (height - 1) / 2,
        )
        result.append(
            cv2.remap(np.float32(view), *tables, cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT)
            * gain
        )
    return np.uint8(np.rint(result).clip(0, 255)).reshape(cameras.shape)


def inner_psnr(result, truth):
    return psnr(result[..., 16:-16, 16:-16, :], truth[..., 16:-16, 16:-16, :], 255)


def as_buffer(rgb, name):
    if name in ("nv12", "nv21", "i420"):
        i420 = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
        woven = (
            i420[len(rgb) :]
            .reshape(2, -1)[:: -1 if name == "nv21" else 1]
            .T.reshape(-1, rgb.shape[1])
        )
        return i420 if name == "i420" else np.vstack([i420[: len(rgb)], woven])
    if name in ("yuyv", "uyvy", "bgra", "rgba"):
        return cv2.cvtColor(rgb, getattr(cv2, f"COLOR_RGB2{'YUV_' * ('y' in name)}{name.upper()}"))
    mosaic = np.empty(rgb.shape[:2], np.uint8)
    for site, colour in enumerate(name):
        mosaic[site // 2 :: 2, site % 2 :: 2] = rgb[
            site // 2 :: 2, site % 2 :: 2, "rgb".index(colour)
        ]
    return mosaic
