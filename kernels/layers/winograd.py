"""Winograd's algorithms along one axis, which convolve with fewer multiplications.

F(m, r) makes m results of an r-tap filter from m + r - 1 products, where a direct convolution
takes m·r. It treats the pixels and the filter as polynomials, multiplies their values at a few
points, and interpolates. See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]


@dataclass(frozen=True)
class Algorithm:
    """results = `to_results` @ ((`from_taps` @ taps) * (`from_pixels` @ pixels))"""

    results: int
    taps: int
    finite_points: tuple[float, ...]  # the last point is always infinity

    @property
    def points(self) -> int:
        return self.results + self.taps - 1

    def _powers(self, count: int) -> Matrix:
        """A polynomial's value at each point, from its `count` coefficients."""
        finite = np.vander(np.array(self.finite_points, float), count, increasing=True)
        return np.vstack([finite, np.eye(count)[-1]])

    @cached_property
    def _interpolation(self) -> Matrix:
        return np.linalg.inv(self._powers(self.points)).T.round(14).astype(np.float64)

    @cached_property
    def row_scales(self) -> Matrix:
        """They move to the filter, which is transformed only once."""
        rows = self._interpolation
        return np.array([row[np.flatnonzero(row)[-1:]] for row in rows])

    @cached_property
    def from_pixels(self) -> Matrix:
        return (self._interpolation / self.row_scales).round(10)

    @cached_property
    def from_taps(self) -> Matrix:
        return self._powers(self.taps) * self.row_scales

    @cached_property
    def to_results(self) -> Matrix:
        return self._powers(self.results).T


# One result from one product, which leaves the axis to a direct convolution.
DIRECT = Algorithm(1, 1, ())
# Points near 1 and their reciprocals magnify the rounding least.
ALGORITHMS = (
    DIRECT,
    Algorithm(4, 3, (0, 0.625, -0.625, 1.5, -1.5)),
    Algorithm(5, 3, (0.5, -0.5, 1, -1, 2, -2)),
    Algorithm(4, 5, (0, 0.5, -0.5, 1, -1, 2, -2)),
    Algorithm(2, 7, (0, 0.5, -0.5, 1, -1, 2, -2)),
)
# Its transforms take whole numbers to whole numbers. So bytes become 16-bit points exactly, and the
# result is that of the direct convolution.
ON_BYTES = Algorithm(4, 3, (0, 1, -1, 2, -2))
NUMBERED = (*ALGORITHMS, ON_BYTES)
MAX_POINTS = max(algorithm.points for algorithm in ALGORITHMS)
