"""What a rig's cameras need: each guess about them is tried on pixels that did not suggest it."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from lfrt.core import alignment, matching
from lfrt.core.aliases import Floats
from lfrt.core.alignment import ALIGNED, Solution, TextureError, Tracks
from lfrt.core.encoding import Encoding
from lfrt.core.errors import Error
from lfrt.core.grid import GridShape
from lfrt.core.intake import CORNER_NAMES, exposed_luma
from lfrt.core.matching import clearly_better
from lfrt.core.orientation import AS_STORED, ORIENTATIONS, orientations_of

SQUARE = (2, 2)
MOST_FITTED = 16  # cameras
FITTING_SIDE = 1920  # a larger frame seldom has more detail
ORDERING_SIDE = 400  # an order shows at any size, so frames are shrunk to this
ORDERING_SHARE = 0.04  # of the patches: converged cameras agree in any order near their focus
MOST_FRAMES = 5
DEEP = 0.7  # pixels of parallax that no smooth correction explains
UPRIGHT = 4  # times as much parallax down as across
IN_ONE_ROW = "the cameras lie in one row"


class InOneRowError(Error):
    """Four cameras that were taken for a square."""

    def __init__(self, message: str, order: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.order = list(order)  # from one end to the other


def can_be_fitted(grid: Sequence[int]) -> bool:
    return grid[1] > 1 and grid[0] * grid[1] <= MOST_FITTED


class Geometry(NamedTuple):
    orientation: str = AS_STORED
    correction: Solution | None = None  # None: the cameras are best left where they are
    report: dict[str, float] = {}  # noqa: RUF012  (never changed)
    doubt: TextureError | None = None  # why no fit could be made


class Patches:
    """Some frames' patches, on which claims about their cameras are compared."""

    def __init__(self, lumas: Sequence[Floats], only_kept_back: bool) -> None:
        """Each of `lumas` is (cameras, H, W)."""
        self._frames = [matching.smoothed(each) for each in lumas[:MOST_FRAMES]]
        self.size: tuple[int, int] = self._frames[0].shape[1:]
        allowed = None
        if only_kept_back:
            rows, columns = np.indices(self.size, np.int16)
            allowed = matching.is_kept_back(np.stack([columns, rows], -1), self.size)
        count = matching.PATCHES // len(self._frames)
        self._places = [matching.textured_places(each[0], count, allowed) for each in self._frames]

    def costs(self, steps: Floats, offsets: Floats | None = None) -> Floats:
        """`offsets` is (cameras, 2, H, W): how far from each corrected pixel it is read."""
        found = []
        for lumas, places in zip(self._frames, self._places, strict=True):
            if offsets is not None:
                lumas = np.stack(list(map(_moved, lumas, offsets)))
                x, y = places.astype(int).T
                places = places - offsets[0][:, y, x].T
            found.append(matching.costs(lumas, places, steps))
        return np.concatenate(found)

    def costs_with(self, solution: Solution) -> Floats:
        return self.costs(solution.steps, alignment.offset_tables(solution, self.size))


def _moved(luma: Floats, offsets: Floats) -> Floats:
    rows, columns = (np.arange(side, dtype=np.float32) for side in luma.shape)
    tables = offsets[0] + columns, offsets[1] + rows[:, None]
    return np.asarray(cv2.remap(luma, *tables, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE))


def corner_lumas(frames: Sequence[NDArray[Any]], encoding: Encoding) -> list[Floats]:
    """(4, H, W) for each frame (U, V, H, W[, C])."""
    corners = (frame[np.ix_([0, -1], [0, -1])] for frame in frames)
    return [exposed_luma(each, encoding).reshape(4, *each.shape[2:4]) for each in corners]


def camera_lumas(frames: Sequence[NDArray[Any]], encoding: Encoding) -> list[Floats]:
    """(cameras, H, W) for each frame (U, V, H, W[, C])."""
    return [exposed_luma(each, encoding).reshape(-1, *each.shape[2:4]) for each in frames]


def shrunk(lumas: Sequence[Floats], longest: int) -> list[Floats]:
    shrink = min(1, longest / max(lumas[0].shape[1:]))
    size = [max(1, round(side * shrink)) for side in lumas[0].shape[:0:-1]]
    return [
        np.stack([cv2.resize(view, size, interpolation=cv2.INTER_AREA) for view in frame])
        for frame in lumas
    ]


def best_order(lumas: Sequence[Floats], names: Sequence[str], grid: GridShape = SQUARE) -> str:
    """For cameras that need no other correction. Without clear evidence, it is as they are."""
    if len(names) == 1:
        return AS_STORED
    patches = Patches(shrunk(lumas, ORDERING_SIDE), only_kept_back=False)
    stored = patches.costs(ORIENTATIONS[AS_STORED].steps(1, grid))
    # No patch whose cost is this low could vote for another order.
    if np.count_nonzero(stored > matching.NOISE / matching.CLEARLY_LESS) < matching.LEAST_VOTES:
        return AS_STORED
    costs = {
        name: patches.costs(ORIENTATIONS[name].steps(1, grid))
        for name in names
        if name != AS_STORED
    }
    best = min(costs, key=lambda name: costs[name].clip(max=matching.MATCHED).mean())
    return best if clearly_better(costs[best], [stored], ORDERING_SHARE) else AS_STORED


def fit_geometry(
    lumas: Sequence[Floats], source: object | None, grid: GridShape = SQUARE
) -> Geometry:
    """Given the `source`'s name, it refuses cameras that clearly do not stand on that grid."""
    full_side = max(lumas[0].shape[1:])
    lumas = shrunk(lumas, FITTING_SIDE)
    all_tracks = alignment.track(lumas, grid)
    order = best_order(lumas, orientations_of(grid), grid)
    patches = Patches(lumas, only_kept_back=True)
    plain = Geometry(order)
    rivals = [patches.costs(ORIENTATIONS[name].steps(1, grid)) for name in {AS_STORED, order}]
    tracks = all_tracks.without_kept_back()
    try:
        alignment.check_cover(all_tracks)
        geometry, fitted = _tested_fit(tracks, patches, plain, rivals)
    except TextureError as error:
        matched = np.mean(np.min(rivals, 0) < matching.MATCHED / 4) if len(rivals[0]) else 0
        geometry = plain._replace(doubt=error, report={"matched": float(matched)})
        fitted = []
    if source is not None and grid[0] == 1:
        _check_side_by_side(all_tracks, source)
    elif source is not None and grid == SQUARE:
        _check_arrangement(tracks, patches, rivals, fitted, source)
    # A correction's terms are shares of the frame, so only the report depends on the size.
    enlargement = full_side / max(patches.size)
    in_pixels = geometry.report.keys() & {"misalignment", "error"}
    return geometry._replace(
        report=geometry.report | {name: geometry.report[name] * enlargement for name in in_pixels}
    )


def _tested_fit(
    tracks: Tracks, patches: Patches, plain: Geometry, rivals: list[Floats]
) -> tuple[Geometry, list[Floats]]:
    """With the costs of the fit, whether it is used or not."""
    solution = alignment.solve(tracks, orientations_of(tracks.grid))
    costs = patches.costs_with(solution)
    if solution.orientation != plain.orientation:
        unturned = alignment.solve_in_order(tracks, plain.orientation)
        unturned_costs = patches.costs_with(unturned)
        if not clearly_better(costs, [unturned_costs], ORDERING_SHARE):
            solution = unturned
            costs = unturned_costs
    alignment.check_fit(tracks, solution)
    moves = alignment.misalignment(tracks, solution)
    report = {
        "corners": len(tracks.places),
        "misalignment": moves,
        "error": solution.error,
        "baseline_ratio": solution.aspect,
    }
    is_better = clearly_better(costs, rivals, ORDERING_SHARE)
    order = solution.orientation if is_better else plain.orientation
    if moves < ALIGNED:
        return Geometry(order, None, report), [costs]
    unmoved = patches.costs(solution.steps)
    if clearly_better(costs, [*rivals, unmoved]):
        return Geometry(solution.orientation, solution, report), [costs]
    # The corners misled the fit, as they do on a repeating pattern.
    order = order if clearly_better(unmoved, rivals, ORDERING_SHARE) else plain.orientation
    return Geometry(order, None, report | {"misalignment": 0}), [costs]


def _check_arrangement(
    tracks: Tracks, patches: Patches, plain: list[Floats], fitted: list[Floats], source: object
) -> None:
    """Refuses two cameras that are given twice, and four in a row."""
    if len(tracks.places) < alignment.LEAST_POINTS / 2:
        return
    moves = (tracks.places - tracks.places[:, :1]).reshape(-1, 8)
    # Parallax is what no smooth correction explains. It moves along the baselines.
    smooth = alignment.displacements(tracks.places[:, 0], tracks.size).reshape(len(moves), -1)
    parallax = moves - smooth @ np.linalg.lstsq(smooth, moves)[0]
    lengths = np.linalg.norm(parallax, axis=1, keepdims=True)
    directions = (parallax / (lengths + 1e-9))[lengths[:, 0] > DEEP]
    has_depth = len(directions) > alignment.LEAST_POINTS / 2
    along = np.linalg.svd(directions, False)[2][0] if has_depth else np.median(moves, 0)
    if np.abs(along).max() < 0.1:
        return
    steps = along.reshape(4, 2) / np.abs(along).max()
    if not (finding := _arrangement_in_words(steps, has_depth)):
        return
    unit = along / np.linalg.norm(along)
    shifts = np.median(moves - np.outer(moves @ unit, unit), 0).reshape(4, 2, 1, 1)
    costs = patches.costs(steps, np.broadcast_to(np.float32(shifts), (4, 2, *tracks.size)))
    # On a plane, a fit can shift any four cameras into a grid, so it is no rival there.
    if clearly_better(costs, plain + fitted if has_depth else plain, ORDERING_SHARE):
        message = f"In {source}, {finding}. This model needs four cameras, in a 2x2 grid."
        is_level = np.ptp(steps[:, 1]) < np.ptp(steps[:, 0])
        if finding == IN_ONE_ROW and is_level:
            order = np.argsort(steps[:, 0] * np.sign(steps[-1, 0] - steps[0, 0]))
            raise InOneRowError(message, order.tolist())
        raise Error(message)


def _check_side_by_side(tracks: Tracks, source: object) -> None:
    if len(tracks.places) < alignment.LEAST_POINTS:
        return
    moves = tracks.places[:, -1] - tracks.places[:, 0]
    plane = np.column_stack([tracks.places[:, 0], np.ones(len(moves))])
    parallax = moves - plane @ np.linalg.lstsq(plane, moves)[0]
    across, down = np.percentile(np.abs(parallax), 75, axis=0)
    if down > max(DEEP, UPRIGHT * across):
        raise Error(
            f"In {source}, the cameras stand one above the other. Turn the pictures by a quarter, "
            "so that they stand side by side."
        )


def _arrangement_in_words(steps: Floats, has_depth: bool) -> str | None:
    twins = [
        f"the {CORNER_NAMES[a]} and {CORNER_NAMES[b]} views"
        for a, b in itertools.combinations(range(4), 2)
        if np.linalg.norm(steps[a] - steps[b]) < 0.05
    ]
    if twins:
        return f"{', and '.join(twins)} are one camera given twice"
    along, across = np.linalg.svd(steps, compute_uv=False)
    return IN_ONE_ROW if across < (0.12 if has_depth else 0.02) * along else None
