"""How a rig's cameras disagree, measured on corners that all of them see. It needs no chart.

In a perfect rig, a point's positions in all the cameras have three unknowns: where it is, and its
disparity. The other numbers are zero, and each camera's correction is solved for so that they
become so.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from lfrt.core.aliases import Floats
from lfrt.core.errors import Error
from lfrt.core.flow import dense_flow
from lfrt.core.grid import GridShape
from lfrt.core.matching import is_kept_back
from lfrt.core.orientation import ORIENTATIONS

CORNERS_A_FRAME = 2500
MOST_POINTS = 4000
LEAST_POINTS = 60
GUESSING_SIDE = 480
ROUND_TRIP = 0.3  # pixels by which a corner may miss its start, when it is tracked there and back
NOISE = 0.12  # of a tracked position, in pixels
# How large each term usually is, as a share of half the frame's diagonal. The first three are
# shift and roll. Then come zoom, two of shear, two of tilt, and barrel distortion.
USUAL = np.array([0.02, 0.02, 0.02, 0.006, 0.002, 0.002, 0.008, 0.008, 0.02])
SHARED = 0.0001  # the same, for the mean of a term over the cameras
SHARED_ROLL = 0.02  # of a row, whose line need not be level
ROLL = 2
SIMPLE_TERMS = 3
WORTH_MORE_TERMS, WORTH_REORDERING = 0.85, 0.7  # of the error without them
ALIGNED = 0.35  # pixels of misalignment, below which a correction blurs more than it mends
TABLE_CELLS = 48
LEAST_COVER = 5  # of a 4x4 division of the frame, the cells that must hold corners
WORST_FIT = 0.6  # pixels, for each thousand of the frame's longer side


class TextureError(Error):
    """The frames do not show enough to measure the cameras."""


class Tracks(NamedTuple):
    places: Floats  # (points, cameras, 2): x and y in each
    size: tuple[int, int]
    grid: GridShape = (2, 2)

    def thinned(self) -> "Tracks":
        return self._replace(places=self.places[:: max(1, len(self.places) // 600)])

    def without_kept_back(self) -> "Tracks":
        return self._replace(places=self.places[~is_kept_back(self.places[:, 0], self.size)])


class Solution(NamedTuple):
    terms: Floats  # (cameras, 9), for them as they are stored
    steps: Floats  # (cameras, 2): where each stands
    aspect: float  # the vertical baseline over the horizontal
    orientation: str
    error: float  # what is left, in pixels


def track(lumas: Iterable[Floats], grid: GridShape = (2, 2)) -> Tracks:
    """Each frame is (cameras, H, W), from `exposed_luma`."""
    frames = list(lumas)
    places = np.concatenate(list(map(_track_one, frames)))
    return Tracks(places[:: max(1, -(-len(places) // MOST_POINTS))], frames[0].shape[1:], grid)


def _track_one(lumas: Floats) -> Floats:
    height, width = lumas.shape[1:]
    level = lumas.mean()
    contrast = lumas.std((1, 2))
    if min(height, width) < 32 or contrast.min() <= 0.2 * contrast.max():  # a camera shows nothing
        return np.empty((0, len(lumas), 2))
    # With equal means and the slowest shading removed, exposure cannot pull a track.
    equal = [luma * (level / max(luma.mean(), 1e-6)) for luma in lumas]
    first, *others = (
        np.clip(128 + 300 * (e - 0.8 * cv2.blur(e, (41, 41)) - 0.2 * level), 0, 255).astype(
            np.uint8
        )
        for e in equal
    )
    spacing = max(3, (height * width / CORNERS_A_FRAME) ** 0.5 / 1.6)
    starts = cv2.goodFeaturesToTrack(first, CORNERS_A_FRAME, 0.003, spacing, blockSize=5)
    if starts is None:
        return np.empty((0, len(lumas), 2))
    settings: Any = {"winSize": (15, 15), "maxLevel": 2, "flags": cv2.OPTFLOW_USE_INITIAL_FLOW}
    places = [starts[:, 0]]
    good = np.ones(len(starts), bool)
    for other in others:
        guesses = _guessed(first, other, starts)
        there, found, _ = cv2.calcOpticalFlowPyrLK(first, other, starts, guesses.copy(), **settings)
        back, returned, _ = cv2.calcOpticalFlowPyrLK(
            other, first, there, there + starts - guesses, **settings
        )
        inside = ((there >= 4) & (there < (width - 5, height - 5))).all(2)
        good &= (
            inside & (found & returned > 0) & (np.linalg.norm(back - starts, axis=2) < ROUND_TRIP)
        )[:, 0]
        places.append(there[:, 0])
    return np.stack(places, 1)[good].astype(float)


def _guessed(first: Any, other: Any, starts: Any) -> Any:
    """Where the corners are in the other picture, roughly. A dense flow follows a wide baseline."""
    shrink = max(min(1, GUESSING_SIDE / max(first.shape)), 32 / min(first.shape))
    small = [
        cv2.resize(each, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
        for each in (first, other)
    ]
    flow = cv2.remap(
        dense_flow(small[0], small[1], 1),
        starts * np.float32(shrink),
        None,
        cv2.INTER_LINEAR,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return starts + flow / np.float32(shrink)


def displacements(places: Floats, size: tuple[int, int]) -> Floats:
    """(..., 2) places to (..., 2, 9): the move in pixels that one unit of each term makes."""
    radius = np.hypot(*size) / 2
    x, y = np.moveaxis((places - (np.array(size[::-1]) - 1) / 2) / radius, -1, 0)
    zero = 0 * x
    one = 0 * x + 1
    square = x * x + y * y
    across = [one, zero, -y, x, x, y, x * x, x * y, x * square]
    down = [zero, one, x, y, -y, x, x * y, y * y, y * square]
    return np.asarray(radius * np.stack([np.stack(across, -1), np.stack(down, -1)], -2))


def _constraints(steps: Floats) -> Floats:
    """(2·cameras - 3, 2·cameras): an orthonormal basis of what a point and its disparity cannot
    explain."""
    explained = np.column_stack([np.tile(np.eye(2), (len(steps), 1)), steps.ravel()])
    return np.asarray(np.linalg.svd(explained)[0][:, 3:].T)


def _steps_of(tracks: Tracks, orientation: str, aspect: float) -> Floats:
    """A row's cameras may be unevenly spaced, which shows where the scene has depth."""
    steps = ORIENTATIONS[orientation].steps(aspect, tracks.grid)
    if tracks.grid[0] == 1:
        across = tracks.places[..., 0] - tracks.places[:, :1, 0]
        across = across - across.mean(0)
        steps[:, 0] = (across[:, -1] @ across + len(across) * steps[:, 0]) / (
            across[:, -1] @ across[:, -1] + len(across)
        )
    return steps


def _solve(tracks: Tracks, orientation: str, count: int, aspect: float = 1) -> Solution:
    """Iteratively reweighted least squares for the first `count` terms. Of the corrections that fit
    equally, the prior picks the smallest, so the picture as a whole stays where it was."""
    places = tracks.places
    points, cameras, _ = places.shape
    steps = _steps_of(tracks, orientation, aspect)
    basis = _constraints(steps)
    moves = displacements(places, tracks.size)[..., :count] * USUAL[:count]
    design = np.einsum("kca,ncat->nkct", basis.reshape(-1, cameras, 2), moves)
    design = design.reshape(points * len(basis), -1)
    wrong = (places.reshape(points, -1) @ basis.T).ravel()
    terms = np.zeros(cameras * count)
    # What all the cameras share shows only faintly, so without clear evidence it is left alone.
    shared = np.full(count, SHARED)
    shared[ROLL] = SHARED_ROLL if tracks.grid[0] == 1 else SHARED
    means = np.full((cameras, cameras), 1 / cameras**2)
    prior = np.eye(len(terms)) + np.kron(means, np.diag(USUAL[:count] / shared) ** 2)
    for _ in range(8):
        errors = np.square(wrong + design @ terms).reshape(points, -1).mean(1)
        weights = (1 / (1 + errors / max(NOISE**2, np.median(errors))) ** 2).repeat(len(basis))
        # Tracks are not independent, so they count as a few hundred at most.
        weighted = design.T * weights * min(1, 300 / len(places)) / NOISE**2
        terms = -np.linalg.solve(weighted @ design + prior, weighted @ wrong)
    errors = np.sqrt(np.square(wrong + design @ terms).reshape(points, -1).mean(1))
    every = np.zeros((cameras, len(USUAL)))
    every[:, :count] = terms.reshape(cameras, count) * USUAL[:count]
    return Solution(every, steps, aspect, orientation, float(np.percentile(errors, 65)))


def check_cover(tracks: Tracks) -> None:
    cells = {tuple(cell) for cell in (4 * tracks.places[:, 0] / tracks.size[::-1]).astype(int)}
    if len(tracks.places) < LEAST_POINTS or len(cells) < LEAST_COVER:
        raise TextureError(
            f"The frames have too little texture to align the cameras: {len(tracks.places)} "
            "corners are seen by them all. Use frames with detail all over, at several distances."
        )


def check_fit(tracks: Tracks, solution: Solution) -> None:
    if solution.error > WORST_FIT * max(1, max(tracks.size) / 1000):
        where = "side by side" if tracks.grid[0] == 1 else "at the corners of a rectangle"
        raise TextureError(
            f"No correction aligns these cameras: they still differ by {solution.error:.1f} "
            f"pixels. Use frames of one moment, from cameras {where}."
        )


def solve(tracks: Tracks, orientations: Sequence[str]) -> Solution:
    """In the first of the `orientations`, unless another explains the tracks far better."""
    first, *others = (_solve(tracks.thinned(), name, len(USUAL)) for name in orientations)
    other = min(others, key=lambda each: each.error, default=first)
    best = other if other.error < WORTH_REORDERING * first.error else first
    return solve_in_order(tracks, best.orientation)


def solve_in_order(tracks: Tracks, orientation: str) -> Solution:
    """The simplest correction that explains the tracks."""
    from scipy.optimize import minimize_scalar

    def error_at(logarithm: float) -> float:
        return _solve(tracks.thinned(), orientation, len(USUAL), np.exp(logarithm)).error

    aspect = 1.0
    if tracks.grid[0] > 1:
        found = minimize_scalar(
            error_at, bounds=(-0.9, 0.9), method="bounded", options={"xatol": 0.004}
        )
        aspect = float(np.exp(found.x)) if found.fun < WORTH_MORE_TERMS * error_at(0) else 1
    simple = _solve(tracks, orientation, SIMPLE_TERMS, aspect)
    full = _solve(tracks, orientation, len(USUAL), aspect)
    return full if full.error < WORTH_MORE_TERMS * simple.error else simple


def offsets_at(solution: Solution, places: Floats, size: tuple[int, int]) -> Floats:
    """(cameras, 2, rows, columns): how far from these corrected (rows, columns, 2) each reads."""
    sources = np.stack([places] * len(solution.terms))
    # The terms move a seen point to its right place, and this finds the inverse.
    for _ in range(10):
        moves = np.einsum("cyxat,ct->cyxa", displacements(sources, size), solution.terms)
        sources = places - moves
    return np.moveaxis(sources - places, -1, 1)


def offset_tables(solution: Solution, size: tuple[int, int]) -> Floats:
    """`offsets_at` every pixel, interpolated from a few."""
    centres = [(np.arange(TABLE_CELLS) + 0.5) * side / TABLE_CELLS - 0.5 for side in size[::-1]]
    coarse = offsets_at(solution, np.stack(np.meshgrid(*centres), -1), size).astype(np.float32)
    return np.array([[cv2.resize(axis, size[::-1]) for axis in camera] for camera in coarse])


def misalignment(tracks: Tracks, solution: Solution) -> float:
    """In pixels: how far the camera that is most off must move, as a root mean square."""
    moves = np.einsum("ncat,ct->nca", displacements(tracks.places, tracks.size), solution.terms)
    # A move that only changes every disparity alike does no harm.
    basis = _constraints(solution.steps)
    harmful = (moves.reshape(len(moves), -1) @ basis.T @ basis).reshape(moves.shape)
    return float(np.sqrt(np.square(harmful).sum(2).mean(0)).max())
