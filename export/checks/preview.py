"""What a build's result looks like, and how it scores, on a scene with known views."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import RGB_TO_YCBCR, YCBCR_OFFSET, from_unit, ycbcr
from lfrt.export.checks.known_scene import KnownScene
from lfrt.export.frontend.sources import Source
from lfrt.model import DENSE

PREVIEW = "preview.png"
SIZE = (64, 64)


class Preview(NamedTuple):
    finding: str
    picture: bytes


def preview_of(source: Source) -> Preview:
    """The central view, as the plain result, the network's and the truth."""
    height, width = source.size or source.trial(*SIZE)
    scene = KnownScene(source.description, (height, width))
    result = source.outputs(scene.inputs)[DENSE]
    centre = len(result) // 2, result.shape[1] // 2
    if source.description.makes_map:
        maps = result[centre], scene.disparity(source.description.scale)
        panels = [scene.plain[centre], *map(_as_grey, maps)]
        finding = (
            f"On a generated scene, its map is {scene.likeness(result):.0%} like the true "
            f"disparity. {PREVIEW} shows the scene, its map and that disparity."
        )
    else:
        panels = [
            scene.plain[centre],
            _in_rgb(result[centre], scene.plain[centre]),
            scene.truth[centre],
        ]
        plain = "bicubic" if source.description.scale > 1 else "a blend"
        plain = "its noisy input" if scene.restores else plain
        finding = (
            f"On a generated scene it scores {scene.score(result):.1f} dB, and {plain} "
            f"{scene.plain_score(result):.1f}. {PREVIEW} shows {plain}, its result and the truth."
        )
    picture = from_unit(np.hstack(panels).astype(np.float32), np.dtype(np.uint8))
    encoded = cv2.imencode(".png", cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))[1]
    return Preview(finding, encoded.tobytes())


def _as_grey(values: NDArray[Any]) -> NDArray[Any]:
    low, high = np.percentile(values, (1, 99))
    return np.dstack([(values - low) / max(high - low, 1e-9)] * 3)


def _in_rgb(planes: NDArray[Any], plain: NDArray[Any]) -> NDArray[Any]:
    """Luma gets the plain result's colours."""
    all_planes = planes if planes.ndim == 3 else np.dstack([planes, ycbcr(plain)[..., 1:]])
    return np.asarray((all_planes - YCBCR_OFFSET) @ np.linalg.inv(RGB_TO_YCBCR).T)
