"""How cameras differ in gain, gamma and shading, measured where they see the same points."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from lfrt.core.aliases import Floats
from lfrt.core.conversion import SHADING_TERMS, shading_terms
from lfrt.core.encoding import Encoding, bright_level
from lfrt.core.flow import MIN_SIDE, dense_flow
from lfrt.core.matching import is_kept_back

WORKING_SIDE = 256
SAMPLES_A_FRAME = 4000
LEAST_SAMPLES = 200
ROUND_TRIP = 1.0  # pixels
DARKEST, BRIGHTEST = 0.06, 0.95  # of the frame's bright level, and of white
# A model must leave under this share of the error that a simpler one leaves.
WORTH_MORE = 0.75
WORST_FIT = 0.06  # of the logarithm: past this, the cameras do not see the same things
ROUNDS = 5


class Tone(NamedTuple):
    """The fields of each camera's `Curve`. They bring it to the mean of them all."""

    gains: NDArray[np.float32] = np.ones((4, 3), np.float32)
    exponents: NDArray[np.float32] = np.ones(4, np.float32)
    shading: NDArray[np.float32] = np.zeros((4, SHADING_TERMS), np.float32)

    @classmethod
    def neutral(cls, cameras: int) -> "Tone":
        return cls(*(np.repeat(field[:1], cameras, 0) for field in cls()))


class Difference(NamedTuple):
    tone: Tone = Tone()
    size: float = 0  # by which the brightest camera passes the darkest, where they differ most
    flicker: float = 0  # the same, for how their gains change from frame to frame


class _Samples(NamedTuple):
    levels: Floats  # (points, cameras, channels), as logarithms
    terms: Floats  # (points, cameras, SHADING_TERMS)
    is_kept_back: NDArray[np.bool_]


def _small(view: NDArray[Any], encoding: Encoding) -> Floats:
    shrink = max(min(1, WORKING_SIDE / max(view.shape[:2])), MIN_SIDE / min(view.shape[:2]))
    source = view.astype(np.float32) if view.dtype == np.float16 else view
    small = cv2.resize(source, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
    return encoding.to_unit(small)


def _detail(view: Floats, level: float) -> NDArray[np.uint8]:
    """A picture that tone hardly changes."""
    logarithm = np.log(np.atleast_3d(view).mean(2).clip(0) + 0.03 * level)
    detail = logarithm - cv2.blur(logarithm, (25, 25))
    return np.asarray(np.clip(128 + 200 * detail, 0, 255), np.uint8)


def _sampled(frame: NDArray[Any], encoding: Encoding) -> _Samples:
    views = [_small(view, encoding) for row in frame for view in row]
    height, width = size = views[0].shape[:2]
    level = max(bright_level(np.stack(views)), 1e-6)
    first, *others = (_detail(view, level) for view in views)
    step = max(1, round((height * width / SAMPLES_A_FRAME) ** 0.5))
    starts = np.stack(np.meshgrid(np.arange(0, width, step), np.arange(0, height, step)), -1)
    starts = starts.astype(np.float32)

    def read(image: NDArray[Any], at: Floats) -> Floats:
        return np.atleast_3d(cv2.remap(image, at[..., 0], at[..., 1], cv2.INTER_LINEAR))

    places = [starts]
    is_seen = np.ones(starts.shape[:2], bool)
    for other in others:
        there = starts + read(dense_flow(first, other, 1), starts)
        back = there + read(dense_flow(other, first, 1), there)
        is_seen &= np.linalg.norm(back - starts, axis=2) < ROUND_TRIP
        places.append(there)
    at = np.stack(places, 2)
    is_seen &= ((at >= 2) & (at < (width - 3, height - 3))).all((2, 3))
    colours = np.stack(
        [read(cv2.GaussianBlur(v, (0, 0), 1.2), p) for v, p in zip(views, places, strict=True)], 2
    )
    brightest = BRIGHTEST * max(1, level)
    is_seen &= (colours.max(3) < brightest).all(2) & (colours.mean(3) > DARKEST * level).all(2)
    at = at[is_seen]
    return _Samples(
        np.log(np.maximum(colours[is_seen], DARKEST * level / 3)),
        np.stack(shading_terms(at[..., 0], at[..., 1], size), -1),
        is_kept_back(at[:, 0], size),
    )


class _Fit(NamedTuple):
    """Each camera's level is their mean, plus an offset, a slope on that mean, and shading."""

    offsets: Floats  # (cameras, frames, channels)
    slopes: Floats
    shading: Floats
    error: float  # on the samples that were kept back
    size: float


def _fitted(samples: _Samples, frames: NDArray[Any], has_gamma: bool, has_shading: bool) -> _Fit:
    points, cameras, channels = samples.levels.shape
    mean = samples.levels.mean(1)
    apart = samples.levels - mean[:, None]
    groups = (frames[:, None] * channels + np.arange(channels)).ravel()
    count = (frames.max() + 1) * channels
    # Dark channels are noisy, and hardly show in the picture.
    trust = np.exp(mean - mean.max(1, keepdims=True))
    usable = (trust**2 * ~samples.is_kept_back[:, None]).ravel()
    solutions = []
    predicted = np.zeros_like(apart)
    for camera in range(cameras):
        shading = samples.terms[:, camera].repeat(channels, 0)
        design = np.column_stack(
            [np.eye(count)[groups], mean.ravel() * has_gamma, shading * has_shading]
        )
        wanted = apart[:, camera].ravel()
        misses = wanted - np.median(wanted)
        for _ in range(ROUNDS):
            scale = max(0.003, 2 * float(np.median(np.abs(misses))))
            weighted = design.T * usable / (1 + (misses / scale) ** 2) ** 2
            ridge = 1e-2 * np.eye(design.shape[1])
            solution = np.linalg.solve(weighted @ design + ridge, weighted @ wanted)
            misses = wanted - design @ solution
        solutions.append(solution)
        predicted[:, camera] = (design @ solution).reshape(points, channels)
    found = np.array(solutions)
    return _Fit(
        found[:, :count].reshape(cameras, -1, channels),
        found[:, count],
        found[:, count + 1 :],
        _error(apart - predicted, trust, samples.is_kept_back),
        float(np.expm1(np.percentile((np.ptp(predicted, axis=1) * trust).max(1), 90))),
    )


def _error(apart: Floats, trust: Floats, chosen: NDArray[np.bool_]) -> float:
    return float(np.median((np.abs(apart).max(1) * trust).max(1)[chosen]))


def measure(
    frames: Sequence[NDArray[Any]], encoding: Encoding, *, known: Tone | None = None
) -> Difference:
    """For frames (U, V, H, W[, C]). It finds none unless a correction clearly helps.

    With a `known` tone, only its gains are measured again, as for each frame of a take.
    """
    before = known or Tone.neutral(frames[0].shape[0] * frames[0].shape[1])
    none = Difference(before)
    sampled = [_sampled(frame, encoding) for frame in frames]
    sampled = [each for each in sampled if len(each.levels) >= LEAST_SAMPLES]
    if not sampled:
        return none
    samples = _Samples(*map(np.concatenate, zip(*sampled, strict=True)))
    numbers = np.repeat(np.arange(len(sampled)), [len(each.levels) for each in sampled])
    if not LEAST_SAMPLES / 10 < samples.is_kept_back.sum() < len(numbers) / 2:
        return none
    levels = before.exponents[:, None] * samples.levels
    levels += np.log(before.gains)[:, : levels.shape[2]]
    levels += np.einsum("pct,ct->pc", samples.terms, before.shading)[..., None]
    samples = samples._replace(levels=levels)

    mean = levels.mean(1)
    trust = np.exp(mean - mean.max(1, keepdims=True))
    error = _error(levels - mean[:, None], trust, samples.is_kept_back)
    best = None
    models = (
        [(False, False)] if known else [(False, False), (True, False), (False, True), (True, True)]
    )
    for has_gamma, has_shading in models:
        fit = _fitted(samples, numbers, has_gamma, has_shading)
        if fit.error < WORTH_MORE * error:
            best = fit
            error = fit.error
    if best is None or error > WORST_FIT:
        return none

    exponents = 1 / (1 + best.slopes)
    offsets = best.offsets.mean(1)
    tone = Tone(
        (before.gains * np.exp(-offsets * exponents[:, None])).astype(np.float32),
        (before.exponents * exponents).astype(np.float32),
        (before.shading - best.shading * exponents[:, None]).astype(np.float32),
    )
    flicker = np.ptp((best.offsets - offsets[:, None]).mean(2), axis=0).max()
    return Difference(tone, best.size, float(np.expm1(flicker)))
