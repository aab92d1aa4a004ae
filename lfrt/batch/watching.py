"""What goes wrong in the course of a take, with the frames on which it does."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from lfrt.core.encoding import Encoding
from lfrt.core.intake import LEAST_LEVEL, black_cameras
from lfrt.core.io.takes import in_ranges
from lfrt.reconstruction import CONFIDENT_MISMATCH, MISMATCH, UNCALIBRATED, UNEVEN_TONE

THUMBNAIL = (64, 48)
FLAT = 0.1  # of the other cameras' contrast
# Changes of a thumbnail, as shares of its mean level.
MOVED = 0.012
STILL = 0.004
STILL_SHARE = 0.15  # of the least that another camera changed


def thumbnails(cameras: NDArray[Any], encoding: Encoding) -> NDArray[np.float32]:
    views = cameras.reshape(-1, *cameras.shape[2:])
    small = [cv2.resize(view, THUMBNAIL, interpolation=cv2.INTER_AREA) for view in views]
    return encoding.to_unit(np.stack(small))


class Watcher:
    def __init__(self, camera_name: Callable[[int], str], encoding: Encoding) -> None:
        self._encoding = encoding
        self._name = camera_name
        self._faults: dict[str, list[int]] = defaultdict(list)  # they make a wrong picture
        self._doubts: dict[str, list[int]] = defaultdict(list)
        self._last_moved: NDArray[Any] | None = None

    def see_cameras(self, number: int, cameras: NDArray[Any]) -> bool:
        """Returns whether they all work."""
        small = thumbnails(cameras, self._encoding)
        levels = small.mean((1, 2, 3))
        contrast = small.std((1, 2)).mean(1)
        dead = black_cameras(levels) | (
            (contrast < FLAT * np.median(contrast)) & (np.median(contrast) > LEAST_LEVEL)
        )
        # A camera that flickers has not moved.
        small = small / np.maximum(levels, 10 * LEAST_LEVEL)[:, None, None, None]
        before = small if self._last_moved is None else self._last_moved
        changes = np.abs(small - before).mean((1, 2, 3))
        # An object may enter one side of the rig first, but then that side does not stand quite
        # still.
        moved = np.sort(changes)[len(changes) // 2]
        frozen = ~dead & (changes < min(STILL, STILL_SHARE * moved)) & (moved > MOVED)
        if self._last_moved is None or (moved > MOVED and not frozen.any()):
            self._last_moved = small
        for state, cameras_in_it in (("shows no picture", dead), ("is frozen", frozen)):
            for camera in np.flatnonzero(cameras_in_it):
                self._faults[f"{self._name(int(camera))} {state}"].append(number)
        return not (dead | frozen).any()

    def see_flicker(self, number: int) -> None:
        self._doubts["the cameras flicker, and their brightness is matched"].append(number)

    def see_uncalibrated(self, number: int) -> None:
        self._doubts[f"the picture {UNCALIBRATED},"].append(number)

    def see_uneven_tone(self, number: int) -> None:
        self._doubts[f"the cameras {UNEVEN_TONE},"].append(number)

    def see_mismatch(self, number: int, share: float) -> None:
        if share > CONFIDENT_MISMATCH:
            self._faults[f"large parts of the views {MISMATCH},"].append(number)
        else:
            self._doubts[f"parts of the views {MISMATCH},"].append(number)

    @property
    def has_faults(self) -> bool:
        return bool(self._faults)

    def findings(self) -> list[str]:
        return [
            f"{what} in {in_ranges(numbers)}"
            for what, numbers in (self._faults | self._doubts).items()
        ]
