"""Training patches, cut from scenes and augmented as the paper does."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error


@dataclass
class Patches:
    """A batch depends only on the seed and the step, so a resumed run sees the same data."""

    scenes: Mapping[str, NDArray[Any]]  # each (OUT, OUT, H, W[, planes])
    patch: int
    seed: int
    alignment: int = 1  # of a patch's corner

    def __post_init__(self) -> None:
        for name, scene in self.scenes.items():
            if min(scene.shape[2:4]) < self.patch:
                raise Error(
                    f"{name} has {scene.shape[3]}x{scene.shape[2]} views, smaller than the "
                    f"{self.patch}-pixel patches. Leave it out, or lower --patch."
                )
        self._listed = list(self.scenes.values())
        # An epoch is as many patches as half-overlapping cuts would give.
        stride = max(1, self.patch // 2)
        cuts = [np.prod((np.array(s.shape[2:4]) - self.patch) // stride + 1) for s in self._listed]
        self.count = int(sum(cuts))
        self._chances = np.array(cuts) / self.count

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for scene in self._listed:
            digest.update(np.ascontiguousarray(scene).data)
        return digest.hexdigest()

    def batch(self, step: int, size: int) -> NDArray[np.float32]:
        """(size, OUT, OUT, patch, patch[, planes])"""
        rng = np.random.default_rng((self.seed, step))
        chosen = rng.choice(len(self._listed), size, p=self._chances)
        return np.stack([self._cut(rng, self._listed[index]) for index in chosen], dtype=np.float32)

    def _cut(self, rng: np.random.Generator, scene: NDArray[Any]) -> NDArray[Any]:
        step = self.alignment
        y, x = (step * rng.integers((side - self.patch) // step + 1) for side in scene.shape[2:4])
        views = scene[:, :, y : y + self.patch, x : x + self.patch]
        # A pixel axis flips together with its view axis, or the parallax would turn false.
        flip_rows, flip_columns, transpose = rng.integers(2, size=3)
        views = views[::-1, :, ::-1] if flip_rows else views
        views = views[:, ::-1, :, ::-1] if flip_columns else views
        return views.swapaxes(0, 1).swapaxes(2, 3) if transpose else views
