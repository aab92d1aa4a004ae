"""A stereo pair's first disparity, by OpenCV's semi-global matcher.

A point at x in the first picture lies at x + disparity in the second.
"""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from lfrt.core.aliases import Floats
from lfrt.core.encoding import bright_level
from lfrt.core.threads import for_each

WORKING_PIXELS = 520_000  # a larger frame is shrunk for the search
SURVEY_WIDTH = 200  # at which the range is found
WIDEST = 0.25  # of the width: the largest disparity that is looked for, in either direction
MIN_SIDE = 8
STRAY_SHARE = 0.0005  # of the survey's matches, at each end of the range
# A thin thing may not show in the survey, so the range is widened by this share, and these pixels.
MARGIN_SHARE, MARGIN = 0.15, 4
BLOCK = 3
SMALL_STEP_COST, LARGE_STEP_COST = 130, 520
SUBPIXELS = 16  # in OpenCV's results. Its counts of disparities are multiples of this too.
ROUND_TRIP = 1.5  # pixels
CLEAR_VOTE = 0.05
LEAST_SURE = 20
FLAT = 0.2  # pixels of disparity, as a deviation
LEAST_STEP = 2  # of the disparity across a gap
BESIDE = 5  # pixels to either side of an outline, at which its colours are read
NOISE_LEVELS = 20
DOUBT = 20  # as many votes as this say nothing
GROUND_WEIGHT, PARALLEL_WEIGHT = 0.2, 0.1
SETTINGS = {
    "disp12MaxDiff": 1,
    "preFilterCap": 25,
    "uniquenessRatio": 5,
    "speckleWindowSize": 60,
    "speckleRange": 2,
    "mode": cv2.STEREO_SGBM_MODE_HH4,
}

Pictures = list[NDArray[Any]]  # of bytes


class Matches(NamedTuple):
    disparity: Floats  # (2, H, W)
    is_sure: NDArray[np.bool_]  # elsewhere, the disparity is that of the farther neighbour
    near: int  # the sign of the disparity toward the cameras
    is_near_clear: bool  # if not, the first picture is taken for the left one

    def planes(self) -> list[Floats]:
        """In the order of `lfrt.model.MATCHES`."""
        signs = np.full_like(self.disparity[0], self.near)
        return [*self.disparity, *self.is_sure.astype(np.float32), signs]


class NearVotes(NamedTuple):
    """Parallax alone cannot tell near from far. Each vote is for the sign of the disparity toward
    the cameras."""

    occlusion: float = 0  # from -1 to 1
    # Two habits of photographs decide where occlusions are few: the ground comes nearer toward the
    # bottom, and parallel cameras agree at infinity.
    habits: float = 0

    @property
    def near(self) -> int:
        return 1 if self.occlusion + self.habits > CLEAR_VOTE else -1


def searched(
    first: NDArray[Any], second: NDArray[Any], size: tuple[int, int]
) -> tuple[Pictures, Floats, NDArray[np.bool_]]:
    """The two pictures at this (width, height), each one's disparity, and where that is sure."""
    pictures = as_bytes(first, second, size)
    return pictures, *_both_ways(pictures, *_range_of(pictures))


def match(
    first: NDArray[Any], second: NDArray[Any], shrink: float = 1, near: int | None = None
) -> Matches:
    """For (H, W, C) pictures of any type and exposure."""
    height, width = first.shape[:2]
    shrink = min(shrink, math.sqrt(WORKING_PIXELS / (height * width)))
    size = max(MIN_SIDE, round(width * shrink)), max(MIN_SIDE, round(height * shrink))
    pictures, disparity, is_sure = searched(first, second, size)
    votes = NearVotes(near) if near else near_votes(pictures, disparity, is_sure)
    near = votes.near
    filled = [
        cv2.medianBlur(near * _filled(near * d, sure), 5)
        for d, sure in zip(disparity, is_sure, strict=True)
    ]

    def enlarged(plane: NDArray[Any]) -> NDArray[Any]:
        return cv2.resize(plane, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)

    return Matches(
        np.stack([enlarged(each * np.float32(width / size[0])) for each in filled]),
        np.stack([enlarged(each.view(np.uint8)) for each in is_sure]).view(bool),
        near,
        abs(sum(votes)) > CLEAR_VOTE,
    )


def as_bytes(first: NDArray[Any], second: NDArray[Any], size: tuple[int, int]) -> Pictures:
    """In three channels, with bright parts near white."""
    small = []
    for picture in (first, second):
        usable = picture if picture.dtype.kind == "u" else np.nan_to_num(picture.astype(np.float32))
        shrunk = cv2.resize(
            usable, list(map(min, size, usable.shape[1::-1])), interpolation=cv2.INTER_AREA
        )
        shrunk = cv2.resize(shrunk, size, interpolation=cv2.INTER_CUBIC)  # if it is to be stretched
        small.append(np.broadcast_to(np.atleast_3d(shrunk), (*size[::-1], 3)))
    gain = 240 / max(bright_level(np.stack(small)[:, ::4, ::4]), 1e-20)
    return [np.asarray(cv2.convertScaleAbs(each.clip(0), alpha=gain), np.uint8) for each in small]


def _one_way(own: NDArray[np.uint8], other: NDArray[np.uint8], low: int, count: int) -> Floats:
    """How far to the left the other picture has each pixel, from `low` on. NaN if unclear."""
    width = own.shape[1]
    # The matcher leaves out the columns that any of its disparities would take off the picture.
    columns = np.arange(-count, width + BLOCK)
    padded = [
        picture.take(columns - shift, 1, mode="clip") for picture, shift in ((own, 0), (other, low))
    ]
    matcher = cv2.StereoSGBM.create(0, count, BLOCK, SMALL_STEP_COST, LARGE_STEP_COST, **SETTINGS)
    found = matcher.compute(*padded)[:, count : count + width]
    return np.where(found < 0, np.float32(np.nan), found / np.float32(SUBPIXELS) + low)


def _both_ways(pictures: Pictures, low: float, high: float) -> tuple[Floats, NDArray[np.bool_]]:
    """Each picture's disparity, and where the other's agrees."""
    count = SUBPIXELS * math.ceil((high - low + 1) / SUBPIXELS)
    first = round((-high - low - count) / 2)
    disparity = np.empty((2, *pictures[0].shape[:2]), np.float32)

    def find(camera: int) -> None:
        way = np.s_[:, :: 1 - 2 * camera]  # mirrored, the second picture is a first one
        found = _one_way(pictures[camera][way], pictures[1 - camera][way], first, count)
        disparity[camera] = -found[way]

    for_each(find, (0, 1))
    width = disparity.shape[2]
    moves = np.nan_to_num(disparity) * np.array([[[1]], [[-1]]], np.float32)
    landing = np.rint(np.arange(width, dtype=np.float32) + moves).astype(np.int32)
    inside = landing.clip(0, width - 1)
    theirs = np.take_along_axis(disparity[::-1], inside, 2)
    return disparity, (np.abs(theirs - disparity) <= ROUND_TRIP) & (inside == landing)


def _range_of(pictures: Pictures) -> tuple[float, float]:
    height, width = pictures[0].shape[:2]
    factor = max(1, width / SURVEY_WIDTH)
    size = round(width / factor), max(MIN_SIDE, round(height / factor))
    small = [cv2.resize(each, size, interpolation=cv2.INTER_AREA) for each in pictures]
    disparity, is_sure = _both_ways(small, -WIDEST * size[0], WIDEST * size[0])
    low, high = factor * np.quantile(
        disparity[is_sure] if is_sure.any() else 0, (STRAY_SHARE, 1 - STRAY_SHARE)
    )
    margin = MARGIN + MARGIN_SHARE * (high - low)
    return low - margin, high + margin


def _at_the_ends(values: Floats, is_sure: NDArray[np.bool_]) -> list[Floats]:
    """Those of the nearest sure pixels on the left and on the right, or NaN if there is none."""
    width = values.shape[1]
    columns = np.arange(1, width + 1, dtype=np.int32)
    left = np.maximum.accumulate(columns * is_sure, 1)
    right = np.minimum.accumulate(np.where(is_sure, columns, width + 1)[:, ::-1], 1)[:, ::-1]
    padded = np.pad(values, ((0, 0), (1, 1)), constant_values=np.nan)
    return [np.take_along_axis(padded, side, 1) for side in (left, right)]


def _filled(heights: Floats, is_sure: NDArray[np.bool_]) -> Floats:
    """What only one camera sees lies behind its neighbour, so a gap takes its lower end."""
    usual = np.median(heights[is_sure][::16]) if is_sure.any() else 0
    return np.nan_to_num(np.fmin(*_at_the_ends(heights, is_sure)), nan=float(usual))


def near_votes(pictures: Pictures, disparity: Floats, is_sure: NDArray[np.bool_]) -> NearVotes:
    rows = np.nonzero(is_sure[0, ::4, ::4])[0]
    sure = disparity[0, ::4, ::4][is_sure[0, ::4, ::4]]
    if len(sure) < LEAST_SURE or sure.std() < FLAT or not rows.std():
        return NearVotes()
    votes = np.concatenate(list(map(_gap_votes, pictures, disparity, is_sure, (1, -1))))
    occlusion = votes.sum() / (np.abs(votes).sum() + DOUBT)
    ground = np.corrcoef(rows, sure)[0, 1]
    low, high = np.quantile(sure, (0.02, 0.98))
    parallel = np.sign(low + high) * (low * high > 0)
    return NearVotes(float(occlusion), float(GROUND_WEIGHT * ground + PARALLEL_WEIGHT * parallel))


def _gap_votes(
    picture: NDArray[np.uint8], disparity: Floats, is_sure: NDArray[np.bool_], way: int
) -> Floats:
    """One for each gap that the other camera does not see. Such a gap looks like the surface
    behind, and ends at the outline of the one in front."""
    changes = np.diff(is_sure.view(np.int8), axis=1, prepend=1, append=1)
    (rows, starts), (_, ends) = np.nonzero(changes < 0), np.nonzero(changes > 0)
    is_inner = (starts >= BESIDE) & (ends <= is_sure.shape[1] - BESIDE)
    rows, starts, ends = rows[is_inner], starts[is_inner], ends[is_inner]
    step = way * (disparity[rows, starts - 1] - disparity[rows, ends])
    is_hidden = (step > LEAST_STEP) & (np.abs(ends - starts - step) < 2 + step / 2)
    rows, starts, ends = rows[is_hidden], starts[is_hidden], ends[is_hidden]
    smooth = cv2.blur(picture, (3, 3)).astype(np.float32)

    def change_at(columns: NDArray[Any]) -> Floats:
        return np.asarray(
            np.abs(smooth[rows, columns - BESIDE] - smooth[rows, columns + BESIDE - 1]).sum(1)
        )

    left, right = change_at(starts), change_at(ends)
    return np.asarray(way * (left - right) / (left + right + NOISE_LEVELS))
