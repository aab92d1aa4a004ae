"""`Rig`: each camera's geometric and colour correction, as a small file."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import cv2
import numpy as np
from numpy.polynomial.chebyshev import chebvander
from numpy.typing import NDArray

from lfrt.core import alignment, fitting
from lfrt.core import tone as tones
from lfrt.core.aliases import PathLike
from lfrt.core.buffers import PixelFormat, plain_frame
from lfrt.core.colour import check_bits, white_level
from lfrt.core.conversion import SHADING_TERMS, Curve, RawFrame, convert, resampled
from lfrt.core.encoding import Encoding
from lfrt.core.errors import Error, brief
from lfrt.core.grid import GridShape, as_shape, shape_text
from lfrt.core.host_frames import frames_in
from lfrt.core.io.atomic import staged
from lfrt.core.io.files import as_path
from lfrt.core.limits import MAX_SIDE
from lfrt.core.margins import Margins
from lfrt.core.orientation import AS_STORED, ORIENTATIONS
from lfrt.core.tone import Tone

VERSION = 2  # version 1 had no exponents, shading, whites or grid
TERMS = 12  # of each axis's Chebyshev series
FITTED_POINTS = 48  # along each axis
TABLE_ERROR = 0.1  # pixels by which the series may miss a remap table
ARRAYS = ("gains", "exponents", "shading", "offsets")


@dataclass(frozen=True, eq=False)
class Rig:
    """A corrected pixel is read from its own place plus a smooth offset, and then gets its
    camera's `Curve`."""

    size: tuple[int, int]  # (height, width)
    # (cameras, 2, TERMS, TERMS): x and y, as series over rows and columns.
    offsets: NDArray[np.float32]
    gains: NDArray[np.float32]  # (cameras, 3), in RGB
    orientation: str = AS_STORED
    report: dict[str, float] = field(default_factory=dict)  # how well a fitted one holds
    exponents: NDArray[np.float32] = field(default_factory=lambda: Tone().exponents)
    shading: NDArray[np.float32] = field(default_factory=lambda: Tone().shading)
    # The exponents turn about white. By the name of its type, that of the frames that were fitted.
    whites: dict[str, float] = field(default_factory=dict)
    grid: GridShape = (2, 2)  # the rows and columns of its cameras

    def __post_init__(self) -> None:
        arrays = [getattr(self, name) for name in ARRAYS]
        object.__setattr__(self, "grid", as_shape(self.grid))
        count = math.prod(self.grid)
        shapes = [(count, 3), (count,), (count, SHADING_TERMS), (count, 2, TERMS, TERMS)]
        is_valid = (
            [np.shape(array) for array in arrays] == shapes
            and all(np.isfinite(array).all() for array in arrays)
            and all(((each > 0) & (each < 100)).all() for each in (self.gains, self.exponents))
            and len(self.size) == 2
            and all(side in range(2, MAX_SIDE + 1) for side in self.size)
            and all(white > 0 for white in self.whites.values())
            and self.orientation in ORIENTATIONS
        )
        if not is_valid:
            raise Error(
                "A rig has a size, an orientation, and finite corrections for each of its "
                f"{shape_text(self.grid)} cameras. Fit it again."
            )
        object.__setattr__(self, "size", tuple(map(int, self.size)))

    @classmethod
    def fit(
        cls,
        frames: Any,
        *,
        channel_order: str = "rgb",
        bits: int | None = None,
        layout: str | None = None,
        grid: GridShape | None = None,
        pixel_format: str | None = None,
        matrix: str = "bt601",
        full_range: bool = False,
        black_level: float = 0,
        white_balance: tuple[float, float, float] = (1, 1, 1),
        gamma: float = 1,
    ) -> Self:
        """From one frame on the host, or several. The keywords are those of `lfrt.load`."""
        check_bits(bits)
        pixels = PixelFormat.named(
            pixel_format,
            matrix=matrix,
            full_range=full_range,
            black_level=black_level,
            white_balance=white_balance,
            gamma=gamma,
        )
        views = frames_in(frames, pixels, bits, layout, channel_order, grid)
        bits = pixels.depth(views[0].dtype, bits) if pixels else bits
        return cls.fit_views(views, Encoding.of(views[0], bits), "these frames")

    @classmethod
    def fit_views(cls, frames: Sequence[NDArray[Any]], encoding: Encoding, source: object) -> Self:
        """`fit`, for frames (U, V, H, W[, C]) in RGB."""
        grid = frames[0].shape[0], frames[0].shape[1]
        if not fitting.can_be_fitted(grid):
            raise Error(
                f"Cannot fit {shape_text(grid)} cameras. Pass a row or a grid of 2 to "
                f"{fitting.MOST_FITTED}."
            )
        geometry = fitting.fit_geometry(fitting.camera_lumas(frames, encoding), source, grid)
        if geometry.doubt:
            raise geometry.doubt
        return cls.of(frames[0], encoding, geometry, tones.measure(frames, encoding))

    @classmethod
    def of(
        cls,
        like: NDArray[Any],
        encoding: Encoding,
        geometry: fitting.Geometry,
        difference: tones.Difference,
    ) -> Self:
        """For frames `like` this one."""
        size = like.shape[2], like.shape[3]
        grid = like.shape[0], like.shape[1]
        offsets = np.zeros((math.prod(grid), 2, TERMS, TERMS), np.float32)
        if geometry.correction:
            places = np.stack(np.meshgrid(*_fitted_places(size)[::-1]), -1)
            offsets = _series(alignment.offsets_at(geometry.correction, places, size), size)[0]
        gains, exponents, shading = difference.tone
        report = geometry.report | {"gain_difference": difference.size}
        whites = {like.dtype.name: white_level(like.dtype, encoding.bits)}
        orientation = geometry.orientation
        return cls(size, offsets, gains, orientation, report, exponents, shading, whites, grid)

    @property
    def tone(self) -> Tone:
        return Tone(self.gains, self.exponents, self.shading)

    def with_tone(self, tone: Tone) -> Self:
        return replace(self, gains=tone.gains, exponents=tone.exponents, shading=tone.shading)

    def resized(self, size: tuple[int, int]) -> Self:
        """For the same cameras' frames, once they are shrunk to (height, width)."""
        factors = np.divide(size, self.size)[::-1, None, None]
        return replace(self, size=size, offsets=(self.offsets * factors).astype(np.float32))

    @classmethod
    def from_maps(
        cls,
        maps: Sequence[Sequence[NDArray[Any]]],
        orientation: str = "as-stored",
        grid: GridShape = (2, 2),
    ) -> Self:
        """From each camera's two tables for `cv2.remap`, row by row through the `grid`.

        They have the frames' own size.
        """
        try:
            tables = np.array([_float_tables(pair) for pair in maps], float)
            _, _, height, width = tables.shape
        except (TypeError, ValueError, IndexError, cv2.error) as error:
            raise Error(
                f"These are not remap tables of one size ({brief(error)}). Pass two a camera."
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
        gains, exponents, shading = Tone.neutral(len(offsets))
        return cls((height, width), offsets, gains, orientation, {}, exponents, shading, grid=grid)

    @classmethod
    def from_opencv(
        cls,
        size: tuple[int, int],
        matrices: Sequence[Any],
        distortions: Sequence[Any],
        rotations: Sequence[Any],
        projections: Sequence[Any],
        orientation: str = "as-stored",
        grid: GridShape = (2, 2),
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
                f"OpenCV refuses this calibration ({brief(error)}). Pass one of each a camera."
            ) from error
        return cls.from_maps(maps, orientation, grid)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        try:
            content = json.loads(as_path(path).read_bytes())
            if content["version"] > VERSION:
                raise Error(f"{path} was written by a newer lfrt. Upgrade lfrt.")
            arrays: dict[str, Any] = {
                name: np.array(content[name], np.float32) for name in ARRAYS if name in content
            }
            return cls(
                (content["height"], content["width"]),
                orientation=content["orientation"],
                report=dict(content["report"]),
                whites=dict(content.get("whites", {})),
                grid=content.get("grid", (2, 2)),
                **arrays,
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Error(
                f"Cannot read the rig {path} ({brief(error)}). Make one with `lfrt align`."
            ) from error

    def corrections(self) -> dict[str, Any]:
        """All that decides a picture, as its file has it."""
        height, width = self.size
        arrays = {name: getattr(self, name).tolist() for name in ARRAYS}
        facts = {"height": height, "width": width, "orientation": self.orientation}
        return {**facts, "grid": list(self.grid), "whites": self.whites, **arrays}

    def save(self, path: PathLike) -> None:
        content = {"version": VERSION, "report": self.report, **self.corrections()}
        with staged(as_path(path)) as scratch:
            scratch.write_text(json.dumps(content) + "\n", "utf-8")

    def check_size(self, size: Sequence[int]) -> None:
        if tuple(size) != self.size:
            raise Error(
                f"The rig is for {self.size[1]}x{self.size[0]} views, and these are "
                f"{size[1]}x{size[0]}. "
                "Fit one at this size."
            )

    def places(self, camera: int, rows: NDArray[Any] | None = None) -> NDArray[np.float32]:
        """(2, rows, W): the x and y at which that camera's corrected pixels are read."""
        height, width = self.size
        rows = np.arange(height) if rows is None else rows
        columns = np.arange(width)
        down, across = (
            _basis(*axis).astype(np.float32) for axis in ((rows, height), (columns, width))
        )
        places: NDArray[np.float32] = down @ self.offsets[camera].astype(np.float32) @ across.T
        places[0] += columns
        places[1] += rows[:, None]
        return places

    def moved(self, camera: int, pixels: NDArray[np.float32]) -> NDArray[np.float32]:
        """One camera's (H, W[, C]) pixels at their corrected places."""
        return resampled(pixels, *self.places(camera))

    @property
    def margins(self) -> Margins:
        """Within these, some camera has no pixels of its own, and its edge is repeated."""
        rows, columns = map(_basis, _fitted_places(self.size), self.size)
        x, y = (rows @ self.offsets @ columns.T).swapaxes(0, 1)
        past_each_edge = -y[:, 0], y[:, -1], -x[..., 0], x[..., -1]
        return Margins(*(max(0.0, float(each.max())) for each in past_each_edge))

    def added_to(self, raw: RawFrame, camera: int, bits: int | None, is_bgr: bool) -> RawFrame:
        """That camera's buffer, with this correction as well."""
        first = raw.planes[0]
        self.check_size(first.shape)
        gains = self.gains[camera, :: -1 if is_bgr else 1]
        if len(raw.planes) == 1 and raw.bayer < 0:
            gains = np.full(3, gains.mean())
        exponent = float(self.exponents[camera])
        white = raw.white if bits else self.whites.get(first.dtype.name, raw.white)
        gains = gains * (white / raw.white) ** (1 - exponent)
        curve = Curve(gains.astype(np.float32), raw.curve.exponent * exponent, self.shading[camera])
        return raw._replace(curve=curve, rig=self if self.offsets.any() else None, camera=camera)

    def apply(self, frame: Any, *, bits: int | None = None) -> NDArray[Any]:
        """A frame's RGB cameras, corrected, in its own dtype and order."""
        frames = frames_in(frame, grid=self.grid)
        if len(frames) > 1:
            raise Error(f"Got {len(frames)} frames. Correct them one at a time.")
        result = np.empty(frames[0].shape, frames[0].dtype)
        for camera, place in enumerate(np.ndindex(self.grid)):
            raw = plain_frame(frames[0][place], white_level(result.dtype, bits))
            convert(self.added_to(raw, camera, bits, False), np.atleast_3d(result[place]))
        return result

    def __str__(self) -> str:
        report = self.report
        if "misalignment" not in report:
            return f"A rig for {self.size[1]}x{self.size[0]} views."
        apart = (
            f"The cameras are up to {report['misalignment']:.1f} pixels and "
            f"{report['gain_difference']:.0%} of brightness apart."
        )
        if not self.offsets.any():
            return f"{apart} They are best left where they are."
        return (
            f"{apart} Once corrected, they agree to {report['error']:.2f} pixels on "
            f"{report['corners']} corners."
        )


def _float_tables(pair: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
    """x and y, from any of the three forms in which OpenCV gives them."""
    if np.ndim(pair[0]) == 2:
        return pair
    if pair[0].dtype == np.int16:
        return cv2.convertMaps(pair[0], pair[1], cv2.CV_32FC1)
    return list(np.moveaxis(pair[0], -1, 0))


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
