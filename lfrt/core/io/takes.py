"""A rig's videos as one sequence of moments, with each camera's frame found by its time."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error
from lfrt.core.io import video
from lfrt.core.layouts import to_views

SAME_MOMENT = 0.51  # of the time between two frames
RATE_TOLERANCE = 0.02  # 30 and 29.97 frames a second go together, and 30 and 25 do not
SAMPLES = 5
MISSING = -1


class Take:
    def __init__(self, paths: Sequence[Path], side: int, layout: Any = None) -> None:
        """One video for each camera, row by row, or a single one whose frames have this
        `layout`."""
        self.paths, self._side, self._layout = paths, side, layout if len(paths) == 1 else None
        if len(paths) != side * side and not self._layout:
            remedy = (
                "If its frames hold every camera, give --layout mosaic."
                if len(paths) == 1
                else "Give each take its own folder."
            )
            raise Error(
                f"There are {len(paths)} videos, but the model takes {side}x{side} cameras. "
                f"{remedy}"
            )
        self._indices = [video.index_of(path) for path in paths]
        times = [np.array(index.seconds) for index in self._indices]
        steps = [
            float(np.percentile(np.diff(t), 40)) if len(t) > 1 else float(1 / i.rate)
            for t, i in zip(times, self._indices, strict=True)
        ]
        rates = [float(index.rate) for index in self._indices]
        if (
            not all(map(len, times))
            or min(max(each) / min(each) for each in (steps, rates)) > 1 + RATE_TOLERANCE
        ):
            listed = ", ".join(
                f"{p.name} has {len(t)} frames at {1 / s:.2f}"
                for p, t, s in zip(paths, times, steps, strict=True)
            )
            raise Error(f"The videos are not in step: {listed} a second. Record them at one rate.")
        lead = max(range(len(paths)), key=lambda camera: len(times[camera]))
        self.rate, self.seconds, reach = (
            self._indices[lead].rate,
            times[lead],
            SAME_MOMENT * max(steps) + 1e-3,
        )
        for own in times:  # a moment that the leading camera dropped
            self.seconds = np.sort(
                [*self.seconds, *own[_nearest(self.seconds, own, reach) == MISSING]]
            )
        # (moments, cameras): the number of each camera's frame at each moment.
        self.frames = np.stack([_nearest(own, self.seconds, reach) for own in times], 1)

    def __len__(self) -> int:
        return len(self.seconds)

    def whole(self, moments: Iterable[int]) -> list[int]:
        """Those at which every camera has a frame."""
        return [moment for moment in moments if self.frames[moment].min() != MISSING]

    def gaps(self, moments: range) -> list[str]:
        lacking = (
            (path, [m for m in moments if own[m] == MISSING])
            for path, own in zip(self.paths, self.frames.T, strict=True)
        )
        return [f"{path.name} lacks {in_ranges(missed)}" for path, missed in lacking if missed]

    def read(self, moments: Sequence[int]) -> Iterator[NDArray[Any]]:
        """(side, side, H, W, 3) for each of these whole moments."""
        numbers = self.frames[list(moments)].T.tolist()
        for views in zip(*map(video.read_frames, self.paths, self._indices, numbers), strict=True):
            if len({(view.shape, view.dtype) for view in views}) > 1:
                raise Error("The videos differ in size or depth. Convert them to one.")
            grid = self._side, self._side
            yield (
                to_views(views[0], self._layout, grid)
                if self._layout
                else np.stack(views).reshape(*grid, *views[0].shape)
            )

    def samples(self) -> list[NDArray[Any]]:
        """A few frames from all over the take, so that every part of it is judged alike."""
        whole = self.whole(range(len(self)))
        if not whole:
            raise Error(
                "The videos have no moment in common. Trim them so that they start together."
            )
        return list(
            self.read(
                sorted({whole[int((n + 0.5) * len(whole) / SAMPLES)] for n in range(SAMPLES)})
            )
        )

    def camera_name(self, camera: int) -> str:
        return f"camera {camera}" if self._layout else self.paths[camera].name


def _nearest(times: NDArray[Any], wanted: NDArray[Any], reach: float) -> NDArray[Any]:
    """For each wanted time, the index of the nearest of the sorted `times`, if it is within
    reach."""
    nearest = np.searchsorted((times[1:] + times[:-1]) / 2, wanted)
    return np.where(np.abs(times[nearest] - wanted) <= reach, nearest, MISSING)


def in_ranges(numbers: Sequence[int], most: int = 12) -> str:
    """As in "frames 3, 7 to 9"."""
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    named = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    more = f" and {sum(map(len, runs[most:]))} more" if runs[most:] else ""
    return f"frame{'s' * (len(numbers) > 1)} {', '.join(named[:most])}{more}"
