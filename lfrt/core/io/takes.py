"""A rig's videos as one sequence of moments, with each camera's frame found by its time."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.display.views import shrunk
from lfrt.core.encoding import FileFacts
from lfrt.core.errors import Error
from lfrt.core.grid import GridShape, shape_text
from lfrt.core.io import video
from lfrt.core.io.naming import usual_grid
from lfrt.core.io.sound import Sound
from lfrt.core.layouts import to_views
from lfrt.core.orientation import AS_STORED, ORIENTATIONS, Orientation
from lfrt.core.packing import cropped_to_fit, packing_of

SAME_MOMENT = 0.51  # of the time between two frames
RATE_TOLERANCE = 0.02  # 30 and 29.97 frames a second go together, and 30 and 25 do not
SAMPLES = 5
MISSING = -1


class Take:
    def __init__(
        self, paths: Sequence[Path], grid: GridShape | None = None, layout: Any = None
    ) -> None:
        """One video for each camera, row by row. Or a single one: MV-HEVC, or with every camera in
        each frame. Without a `grid`, that is found."""
        indices = [video.index_of(path) for path in paths]
        eyes = [0] * len(paths)
        if len(paths) == 1 and indices[0].is_stereo and not layout:
            paths, indices, eyes = [*paths] * 2, indices * 2, [0, 1]
        self.paths = paths
        self._indices = indices
        self._readers = list(map(video.Reader, paths, indices, eyes))
        self._layout: Any = (layout or "mosaic") if len(paths) == 1 else None
        self._stored = grid or (self._packing() if self._layout else usual_grid(len(paths)))
        count = self._stored[0] * self._stored[1]
        if len(paths) != count and not self._layout:
            raise Error(
                f"There are {len(paths)} videos, which are not {shape_text(self._stored)} cameras. "
                "Give each take its own folder."
            )
        # Panels over each other are cameras side by side.
        self.grid = (1, count) if self._layout and self._stored[1] == 1 else self._stored
        self._order = list(range(count))
        times = [np.array(index.seconds) for index in indices]
        self._step = _common_step(paths, indices)
        if max(each[0] for each in times) > min(each[-1] for each in times):
            times = [each - each[0] for each in times]  # each camera has a clock of its own
        lead = max(range(len(paths)), key=lambda camera: len(times[camera]))
        self.rate = indices[lead].rate
        self.seconds = times[lead]
        for each in times:  # a moment that the leading camera lacks
            lacking = each[_nearest(self.seconds, each, self._reach) == MISSING]
            self.seconds = np.sort([*self.seconds, *lacking])
        self._times = times * (count // len(paths))
        self.frames = self._paired(self._times)
        self.colour = indices[0].colour
        self.shrink = 1.0
        # Sixteen bits may well be a container for fewer.
        self.facts = FileFacts(indices[0].depth if indices[0].depth < 16 else None)

    def _packing(self) -> GridShape:
        middle = self._readers[0].frame(len(self._indices[0].seconds) // 2)
        if packing := packing_of(middle, self.paths[0]):
            return packing
        raise Error(
            "There is only one video. If its frames hold every camera, give --layout mosaic."
        )

    def as_row(self, order: Sequence[int]) -> "Take":
        take = copy.copy(self)
        take.grid = 1, len(order)
        take._order = list(order)
        return take

    def shrunk(self, factor: float) -> "Take":
        take = copy.copy(self)
        take.shrink = factor
        return take

    def size(self) -> tuple[int, int]:
        """Of a camera's frame."""
        height, width = next(self.read(self.spread(SAMPLES))).shape[2:4]
        return height, width

    def steps(self, order: Orientation = ORIENTATIONS[AS_STORED]) -> NDArray[np.float32]:
        """Where each video's camera stands."""
        return order.steps(1, self.grid)[np.argsort(self._order)]

    @property
    def _reach(self) -> float:
        return SAME_MOMENT * self._step + 1e-3

    def _paired(self, times: list[NDArray[Any]]) -> NDArray[Any]:
        """(moments, cameras): the number of each camera's frame at each moment."""
        return np.stack([_nearest(each, self.seconds, self._reach) for each in times], 1)

    def in_step(self, lags: Sequence[int]) -> "Take":
        """With each camera's frames taken as that many earlier."""
        take = copy.copy(self)
        times = [each - lag * self._step for each, lag in zip(self._times, lags, strict=True)]
        take.frames = self._paired(times)
        if self._layout:  # its cameras now lie in different frames of the one video
            take._readers = [video.Reader(self.paths[0], self._indices[0]) for _ in lags]
        return take

    def count(self, camera: int) -> int:
        return len(self._times[camera])

    def __len__(self) -> int:
        return len(self.seconds)

    def whole(self, moments: Iterable[int]) -> list[int]:
        """Those at which every camera has a frame."""
        return [moment for moment in moments if self.frames[moment].min() != MISSING]

    def gaps(self, moments: range) -> list[str]:
        lacking = ([m for m in moments if numbers[m] == MISSING] for numbers in self.frames.T)
        return [
            f"{self.camera_name(camera)} lacks {in_ranges(missed)}"
            for camera, missed in enumerate(lacking)
            if missed
        ]

    def _view(self, camera: int, number: int) -> NDArray[Any]:
        pixels = self._readers[camera % len(self._readers)].frame(number)
        if self._layout:
            pixels = to_views(pixels, self._layout, self._stored)[divmod(camera, self._stored[1])]
        return shrunk(pixels, self.shrink)

    def read_camera(self, camera: int, numbers: Sequence[int]) -> Iterator[NDArray[Any]]:
        return (self._view(camera, number) for number in numbers)

    def read(self, moments: Sequence[int]) -> Iterator[NDArray[Any]]:
        """(U, V, H, W, 3) for each of these whole moments."""
        for moment in moments:
            numbers = self.frames[moment].tolist()
            views = cropped_to_fit([self._view(camera, numbers[camera]) for camera in self._order])
            if len({(view.shape, view.dtype) for view in views}) > 1:
                raise Error("The videos differ in size or depth. Convert them to one.")
            yield np.stack(views).reshape(*self.grid, *views[0].shape)

    def spread(self, count: int) -> list[int]:
        """Whole moments from all over the take, so that every part of it is judged alike."""
        whole = self.whole(range(len(self)))
        if not whole:
            raise Error(
                "The videos have no moment in common. Trim them so that they start together."
            )
        return sorted({whole[int((n + 0.5) * len(whole) / count)] for n in range(count)})

    def samples(self) -> list[NDArray[Any]]:
        return list(self.read(self.spread(SAMPLES)))

    def sound(self, first: int, last: int) -> Sound | None:
        """From one whole moment to the end of another, as the first camera with sound has it."""
        for camera, index in enumerate(self._indices):
            if index.has_sound:
                start = index.seconds[self.frames[first, camera]]
                length = self.seconds[last] - self.seconds[first] + self._step
                return Sound(self.paths[camera], start, float(length))
        return None

    def camera_name(self, camera: int) -> str:
        is_shared = len(set(self.paths)) == 1
        return f"camera {camera}" if is_shared else self.paths[camera].name


def _common_step(paths: Sequence[Path], indices: Sequence[video.Index]) -> float:
    """The seconds between two frames."""
    steps = [
        float(np.percentile(np.diff(index.seconds), 40) if index.seconds[1:] else 1 / index.rate)
        for index in indices
    ]
    rates = [float(index.rate) for index in indices]
    spread = min(max(each) / min(each) for each in (steps, rates))
    if spread > 1 + RATE_TOLERANCE or not all(index.seconds for index in indices):
        listed = ", ".join(
            f"{path.name} has {len(index.seconds)} frames at {1 / step:.2f}"
            for path, index, step in zip(paths, indices, steps, strict=True)
        )
        raise Error(f"The videos are not in step: {listed} a second. Record them at one rate.")
    # A container may round its times to milliseconds, which would add up over a long lag.
    return 1 / min(rates) if abs(max(steps) * min(rates) - 1) < 0.1 else max(steps)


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
