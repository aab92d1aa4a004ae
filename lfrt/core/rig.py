"""`Rig`: each camera's geometric and colour correction, as a small file."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import cv2
import numpy as np
from numpy.polynomial.chebyshev import chebvander
from numpy.typing import NDArray

from lfrt.core import alignment
from lfrt.core.colour import PIXEL_DTYPES, white_level
from lfrt.core.errors import Error, brief
from lfrt.core.io.atomic import staged
from lfrt.core.io.files import as_path
from lfrt.core.limits import MAX_SIDE
from lfrt.core.orientation import ORIENTATIONS

VERSION = 1
TERMS = 12  # of each axis's Chebyshev series
FITTED_POINTS = 48  # along each axis
TABLE_ERROR = 0.1  # pixels by which the series may miss a remap table

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Rig:
    """A corrected pixel is read from its own place plus a smooth offset, and times a gain."""

    size: tuple[int, int]  # (height, width)
    offsets: NDArray[np.float32]  # (4, 2, TERMS, TERMS): x and y, as series over rows and columns
    gains: NDArray[np.float32]  # (4, 3), in RGB
    orientation: str = "as-stored"
    report: dict[str, float] = field(default_factory=dict)  # how well a fitted one holds

    def __post_init__(self) -> None:
        shaped = (self.offsets.shape, self.gains.shape) == ((4, 2, TERMS, TERMS), (4, 3))
        sized = len(self.size) == 2 and all(side in range(2, MAX_SIDE + 1) for side in self.size)
        finite = np.isfinite(self.offsets).all() and ((self.gains > 0) & (self.gains < 100)).all()
        if not (shaped and sized and finite and self.orientation in ORIENTATIONS):
            raise Error(
                "A rig has a size, an orientation, and finite corrections for four cameras. Fit "
                "it again."
            )

    @classmethod
    def fit(cls, frames: Any) -> Self:
        """From one frame as an engine takes it, (2, 2, H, W[, C]) or a list of four, or from
        several."""
        tracks = alignment.track(_frames_in(frames))
        alignment.check_arrangement(tracks, "these frames")
        return cls.from_tracks(tracks)

    @classmethod
    def from_tracks(cls, tracks: alignment.Tracks) -> Self:
        solution = alignment.solve(tracks)
        places = np.stack(np.meshgrid(*_fitted_places(tracks.size)[::-1]), -1)
        sources = np.stack([places] * 4)
        for _ in range(
            10
        ):  # the terms move a seen point to its right place, and this is the inverse
            sources = places - np.einsum(
                "cyxat,ct->cyxa", alignment.displacements(sources, tracks.size), solution.terms
            )
        gains = np.broadcast_to(alignment.gains(tracks), (4, 3))
        report = {
            "corners": len(tracks.places),
            "misalignment": alignment.misalignment(tracks, solution),
            "error": solution.error,
            "gain_difference": float((gains.max(0) / gains.min(0)).max() - 1),
            "baseline_ratio": solution.aspect,
        }
        offsets = _series(np.moveaxis(sources - places, -1, 1), tracks.size)[0]
        return cls(tracks.size, offsets, gains.astype(np.float32), solution.orientation, report)

    @classmethod
    def from_maps(
        cls, maps: Sequence[Sequence[NDArray[Any]]], orientation: str = "as-stored"
    ) -> Self:
        """From each camera's two tables for `cv2.remap`, row by row.

        They have the frames' own size.
        """
        try:
            tables = np.array(
                [
                    pair
                    if np.ndim(pair[0]) == 2
                    else cv2.convertMaps(pair[0], pair[1], cv2.CV_32FC1)
                    if pair[0].dtype == np.int16
                    else np.moveaxis(pair[0], -1, 0)
                    for pair in maps
                ],
                float,
            )
            _, _, height, width = tables.shape
        except (TypeError, ValueError, IndexError, cv2.error) as error:
            raise Error(
                f"These are not remap tables of one size ({brief(error)}). Pass four pairs."
            ) from error
        rows, columns = _fitted_places((height, width))
        sampled = (tables - np.indices((height, width))[::-1])[
            :, :, rows[:, None].astype(int), columns.astype(int)
        ]
        offsets, miss = _series(sampled, (height, width))
        if not miss <= TABLE_ERROR:
            raise Error(
                f"The tables are not smooth: a rig would miss them by {miss:.1f} pixels. Remap "
                "those frames yourself."
            )
        return cls((height, width), offsets, np.ones((4, 3), np.float32), orientation)

    @classmethod
    def from_opencv(
        cls,
        size: tuple[int, int],
        matrices: Sequence[Any],
        distortions: Sequence[Any],
        rotations: Sequence[Any],
        projections: Sequence[Any],
        orientation: str = "as-stored",
    ) -> Self:
        """From each camera's arguments for `cv2.initUndistortRectifyMap`.

        `size` is (height, width).
        """
        try:
            cameras = zip(matrices, distortions, rotations, projections, strict=True)
            maps = [
                cv2.initUndistortRectifyMap(*camera, (size[1], size[0]), cv2.CV_32FC1)
                for camera in cameras
            ]
        except (TypeError, ValueError, cv2.error) as error:
            raise Error(
                f"OpenCV refuses this calibration ({brief(error)}). Pass four of each."
            ) from error
        return cls.from_maps(maps, orientation)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        try:
            content = json.loads(as_path(path).read_bytes())
            if content["version"] > VERSION:
                raise Error(f"{path} was written by a newer lfrt. Upgrade lfrt.")
            offsets, gains = (np.array(content[name], np.float32) for name in ("offsets", "gains"))
            return cls(
                (content["height"], content["width"]),
                offsets,
                gains,
                content["orientation"],
                content["report"],
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Error(
                f"Cannot read the rig {path} ({brief(error)}). Make one with `lfrt align`."
            ) from error

    def save(self, path: PathLike) -> None:
        content = {
            "version": VERSION,
            "height": self.size[0],
            "width": self.size[1],
            "orientation": self.orientation,
        }
        arrays = {"gains": self.gains.tolist(), "offsets": self.offsets.tolist()}
        with staged(as_path(path)) as scratch:
            scratch.write_text(
                json.dumps(content | {"report": self.report} | arrays) + "\n", "utf-8"
            )

    def check_size(self, size: Sequence[int]) -> None:
        if tuple(size) != self.size:
            raise Error(
                f"The rig is for {self.size[1]}x{self.size[0]} views, and these are "
                f"{size[1]}x{size[0]}. "
                "Fit one at this size."
            )

    def gains_for(self, channels: int) -> NDArray[np.float32]:
        return self.gains if channels == 3 else self.gains.mean(1, keepdims=True)

    @cached_property
    def tables(self) -> NDArray[np.float32]:
        """(4, 2, H, W): the x and y at which each corrected pixel is read."""
        rows, columns = (_basis(np.arange(side), side) for side in self.size)
        return np.asarray(rows @ self.offsets @ columns.T + np.indices(self.size)[::-1], np.float32)

    def corrected(self, camera: int, pixels: NDArray[Any]) -> NDArray[np.float32]:
        """One camera's (H, W, C) pixels, moved but with no gain.

        A Lanczos filter keeps them sharp: sharp scenes lose 0.4 dB more to a bicubic one.
        """
        x, y = self.tables[camera]
        moved = cv2.remap(
            pixels.astype(np.float32, order="C", copy=False),
            x,
            y,
            cv2.INTER_LANCZOS4,
            borderMode=cv2.BORDER_REPLICATE,
        )
        return np.asarray(moved, np.float32).reshape(pixels.shape)

    def apply(self, frame: Any) -> NDArray[Any]:
        """A frame's cameras, corrected, in its own dtype and order."""
        [views] = _frames_in(frame)
        self.check_size(views.shape[2:4])
        cameras = views.reshape(4, *self.size, -1)
        gains = self.gains_for(cameras.shape[3])
        result = np.stack(
            [self.corrected(index, camera) * gains[index] for index, camera in enumerate(cameras)]
        )
        if views.dtype.kind == "u":
            result = np.rint(result.clip(0, white_level(views.dtype)))
        return result.astype(views.dtype).reshape(views.shape)

    def __str__(self) -> str:
        if not self.report:
            return f"A rig for {self.size[1]}x{self.size[0]} views."
        return (
            "The cameras are up to {misalignment:.1f} pixels and {gain_difference:.0%} of "
            "brightness apart. "
            "Once corrected, they agree to {error:.2f} pixels on {corners} corners."
        ).format(**self.report)


def _frames_in(given: Any) -> list[NDArray[Any]]:
    try:
        array = np.asarray(given if isinstance(given, np.ndarray) else list(given))
    except (TypeError, ValueError) as error:
        raise Error(
            "The frames are not pictures of one size, on the host. Pass NumPy arrays."
        ) from error
    pixel = 3 if array.ndim > 3 and array.shape[-1] in (1, 3) else 2
    leading = array.shape[:-pixel]
    if (
        (leading[-2:] != (2, 2) and leading[-1:] != (4,))
        or array.dtype not in PIXEL_DTYPES
        or not array.size
    ):
        raise Error(
            f"Got {array.shape} {array.dtype}. Pass frames of (2, 2, H, W, 3), in uint8, uint16 "
            "or float32."
        )
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise Error("The frames hold NaN or infinity. Replace those pixels.")
    return list(array.reshape(-1, 2, 2, *array.shape[-pixel:]))


def _fitted_places(size: tuple[int, int]) -> list[NDArray[Any]]:
    """Whole pixels, closer together toward the edges, where a series would otherwise swing."""
    spread = (1 - np.cos(np.linspace(0, np.pi, FITTED_POINTS))) / 2
    return [np.rint(spread * (side - 1)) for side in size]


def _basis(places: NDArray[Any], side: int) -> NDArray[Any]:
    return np.asarray(chebvander(2 * places / (side - 1) - 1, TERMS - 1))


def _series(offsets: NDArray[Any], size: tuple[int, int]) -> tuple[NDArray[np.float32], float]:
    """The series through offsets at the `_fitted_places`, and its largest miss."""
    rows, columns = map(_basis, _fitted_places(size), size)
    series = np.linalg.pinv(rows) @ offsets @ np.linalg.pinv(columns).T
    return series.astype(np.float32), float(np.abs(rows @ series @ columns.T - offsets).max())
