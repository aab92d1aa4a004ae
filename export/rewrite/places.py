"""Tensors of places: each element names the feature and the pixel that it holds.

Sending such a tensor through any chain of data movement shows what the chain does, however it
is spelled.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]

ZERO = 0  # the place of zero padding, and the feature that it belongs to


class NearMissError(Exception):
    """A node that looks like a rule's pattern and is not. The message is the reason."""


@dataclass(frozen=True)
class Order:
    """A tensor that is, in memory order, (features, y, features, x, features) or its transpose."""

    features: Ids  # three axes
    rows_first: bool
    # Each axis of the tensor: a fixed factor, and whether H and W multiply it.
    axes: list[tuple[int, bool, bool]]

    def arrange(self, probe: "Probe", features: Ids) -> Ids:
        return probe.planes(features).transpose(interleaving(self.rows_first))


@dataclass(frozen=True)
class Probe:
    """The view size at which the graph is examined."""

    height: int
    width: int

    @property
    def pixels(self) -> int:
        """Also the pixel number of a feature that is one value for the whole frame."""
        return self.height * self.width

    def places(self, features: Ids, pixels: Ids | int) -> Ids:
        return np.asarray(features * (self.pixels + 1) + pixels, np.int64)

    def planes(self, features: Ids) -> Ids:
        """Whole planes, as two more axes."""
        pixels = np.arange(self.pixels).reshape(self.height, self.width)
        return self.places(features[..., None, None], pixels)

    def split(self, places: Ids) -> tuple[Ids, Ids]:
        return np.divmod(places, self.pixels + 1)

    def shifted(self, pixels: Ids, down: Ids, right: Ids) -> tuple[Ids, NDArray[np.bool_]]:
        """Pixel numbers after a shift, and whether they are still in the frame."""
        y, x = pixels // self.width + down, pixels % self.width + right
        inside = (y >= 0) & (y < self.height) & (x >= 0) & (x < self.width)
        return y * self.width + x, inside

    def order(self, places: Ids) -> Order | None:
        """None for a tensor that is flipped, cropped or padded."""
        if not places.size or places.size % self.pixels:
            return None
        features, pixels = self.split(places)
        if pixels.max() == self.pixels or not features.all():
            return None
        y, x = np.divmod(pixels, self.width)
        steps = [int(np.argmax(coordinate != 0)) for coordinate in (y, x)]
        rows_first = steps[0] > steps[1]
        outer, inner = (self.height, self.width) if rows_first else (self.width, self.height)
        if not min(steps) or max(steps) % (min(steps) * inner) or y.size % (max(steps) * outer):
            return None
        interleaved = places.reshape(
            -1, outer, max(steps) // (min(steps) * inner), inner, min(steps)
        )
        ids = self.split(interleaved[:, 0, :, 0])[0]
        if not np.array_equal(self.planes(ids).transpose(interleaving(rows_first)), interleaved):
            return None
        axes = []
        for axis, length in enumerate(places.shape):
            has_rows, has_columns = (bool(np.diff(c, axis=axis).any()) for c in (y, x))
            factor, rest = divmod(length, self.height**has_rows * self.width**has_columns)
            if rest:
                return None
            axes.append((factor, has_rows, has_columns))
        return Order(ids, rows_first, axes)


def interleaving(rows_first: bool) -> tuple[int, ...]:
    """The transpose from (features, features, features, y, x) to memory order."""
    return (0, 3, 1, 4, 2) if rows_first else (0, 4, 1, 3, 2)


def distinct(rows: Ids) -> tuple[Ids, Ids]:
    """The index of each distinct row's first appearance, in order, and each row's number."""
    # A random projection stands for a row, since sorting whole rows is slow. Callers verify.
    keys = rows.reshape(len(rows), -1)
    hashed = keys @ np.random.default_rng(0).integers(2**62, size=keys.shape[1])
    _, first, numbers = np.unique(hashed, return_index=True, return_inverse=True)
    return np.sort(first), np.argsort(np.argsort(first))[numbers]
