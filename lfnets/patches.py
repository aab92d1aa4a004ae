"""Training patches, cut from luma scenes and augmented as the paper does."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfcore.errors import Error


class Patches:
    """A batch depends only on the seed and the step, so a resumed run sees the same data."""

    def __init__(self, scenes: Mapping[str, NDArray[Any]], patch: int, seed: int) -> None:
        """`scenes` maps a name to luma views (OUT, OUT, H, W)."""
        for name, scene in scenes.items():
            if min(scene.shape[2:]) < patch:
                raise Error(
                    f"{name} has {scene.shape[3]}x{scene.shape[2]} views, smaller than the "
                    f"{patch}-pixel patches. Leave it out, or lower --patch."
                )
        self.scenes, self.patch, self.seed = list(scenes.values()), patch, seed
        # An epoch is as many patches as half-overlapping cuts would give.
        stride = max(1, patch // 2)
        cuts = [np.prod([(n - patch) // stride + 1 for n in s.shape[2:]]) for s in self.scenes]
        self.count = int(sum(cuts))
        self.chances = np.array(cuts) / self.count

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for scene in self.scenes:
            digest.update(np.ascontiguousarray(scene).data)
        return digest.hexdigest()

    def batch(self, step: int, size: int) -> NDArray[np.float32]:
        """(size, OUT, OUT, patch, patch)"""
        rng = np.random.default_rng((self.seed, step))
        chosen = rng.choice(len(self.scenes), size, p=self.chances)
        return np.stack([self._cut(rng, self.scenes[index]) for index in chosen], dtype=np.float32)

    def _cut(self, rng: np.random.Generator, scene: NDArray[Any]) -> NDArray[Any]:
        y, x = (rng.integers(side - self.patch + 1) for side in scene.shape[2:])
        views = scene[:, :, y : y + self.patch, x : x + self.patch]
        # A pixel axis flips together with its view axis, or the parallax would turn false.
        flip_rows, flip_columns, transpose = rng.integers(2, size=3)
        views = views[::-1, :, ::-1] if flip_rows else views
        views = views[:, ::-1, :, ::-1] if flip_columns else views
        return views.transpose(1, 0, 3, 2) if transpose else views
