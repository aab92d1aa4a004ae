"""The CUDA kernels behind the same signatures as their twins.

Each dtype here mirrors a struct of the CUDA source, field for field.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.arrays import Array, DeviceArray, address_of
from lfrt.core.conversion import SHADING_TERMS, RawFrame
from lfrt.kernels.pixels import SLOT, ColourTransform, Frame, sampling_step

BLOCK = 256
VECTOR_BYTES = 16
SLOTS_PER_LAUNCH = 49
PEAK_ROWS = 16
RESAMPLING_TAPS = 8  # along each axis
PIXEL_TYPES = {"u1": "unsigned char", "u2": "unsigned short", "f2": "Half", "f4": "float"}
WORD_TYPES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long"}


def struct(**fields: object) -> np.dtype[Any]:
    return np.dtype(list(fields.items()), align=True)


STRIDED = struct(data="u8", strides=("i8", 4))
CAMERA = struct(data="u8", strides=("i8", 3))
COLOUR = struct(to_planes=("f4", (3, 4)), to_pixels=("f4", (3, 4)), channels="i4", levels=("f4", 2))
COPY = struct(source=STRIDED, target=STRIDED, shape=("i4", 4), value="f4")
PLANE = struct(data="u8", strides=("i8", 2), shifts=("i4", 2))
INPUT = struct(
    planes=(PLANE, (3,)),
    target=STRIDED,
    samples="u8",
    offsets="u8",
    matrix=("f4", (3, 4)),
    white="f4",
    gains=("f4", 3),
    exponent="f4",
    shading=("f4", SHADING_TERMS),
    per_radius="f4",
    sizes=("i4", 4),
)
SHRINK = struct(source=CAMERA, target=CAMERA, sizes=("i4", 5))
SHUFFLE = struct(planes=STRIDED, image=STRIDED, sizes=("i4", 3))


@cache
def frame_struct(cameras: int) -> np.dtype[Any]:
    return struct(cameras=(CAMERA, (cameras,)), colour=COLOUR, geometry=("i4", 4), scale="u8")


@cache
def _scale_struct(cameras: int) -> np.dtype[Any]:
    return struct(frame=frame_struct(cameras), histogram="u8", steps=("i4", 5), levels=("f4", 3))


@cache
def _gather_struct(cameras: int) -> np.dtype[Any]:
    return struct(frame=frame_struct(cameras), planes=STRIDED, non_finite="u8", sizes=("i4", 3))


@cache
def _scatter_struct(cameras: int) -> np.dtype[Any]:
    return struct(
        frame=frame_struct(cameras),
        planes=STRIDED,
        target=STRIDED,
        non_finite="u8",
        sizes=("i4", 3),
        slots=(SLOT, SLOTS_PER_LAUNCH),
    )


class Launch(NamedTuple):
    source: str  # a file of kernels/cuda
    kernel: str  # a C++ name, with its template arguments
    grid: tuple[int, int, int]  # blocks of BLOCK threads
    arguments: NDArray[Any]  # the kernel's one struct
    # The rest is for `lfrt profile`.
    bytes: int  # each value that it reads or writes, once
    l2_bytes: int | None = None  # where blocks read the same values again
    threads: int | None = None  # where not all of the grid's do any work


class Launcher:
    def __init__(self, submit: Callable[[Launch], None]) -> None:
        self.submit = submit

    def copy(self, source: DeviceArray, target: DeviceArray) -> None:
        """Copy between arrays of one shape and dtype, with any strides."""
        shape, strides = _four_axes(source, target)
        size = target.dtype.itemsize
        count = 1
        if strides[0][3] == strides[1][3] == size:
            outer = [*strides[0][:3], *strides[1][:3]]
            count = math.gcd(VECTOR_BYTES, shape[3] * size, source.pointer, target.pointer, *outer)
            count //= size
            shape[3] //= count
            strides[0][3] = strides[1][3] = size * count
        self._elementwise(f"copy<{WORD_TYPES[size]}, {count}>", source, target, shape, strides)

    def add(self, source: DeviceArray, target: DeviceArray) -> None:
        """Add float32 `source` to `target`."""
        self._elementwise("add<float>", source, target, *_four_axes(source, target))

    def fill(self, target: DeviceArray, value: float) -> None:
        self._elementwise("fill<float>", target, target, *_four_axes(target, target), value)

    def _elementwise(
        self,
        kernel: str,
        source: DeviceArray,
        target: DeviceArray,
        shape: list[int],
        strides: list[list[int]],
        value: float = 0,
    ) -> None:
        arrays = (source.pointer, strides[0]), (target.pointer, strides[1])
        arguments = np.array((*arrays, shape, value), COPY)
        grid = (math.prod(shape[:3]), blocks_for(shape[3]), 1)
        moved = target.nbytes if source is target else 2 * target.nbytes
        self.submit(Launch("layout.cu", kernel, grid, arguments, moved))

    def shuffle(self, planes: DeviceArray, image: DeviceArray) -> None:
        self._shuffle(planes, image, to_image=True)

    def unshuffle(self, image: DeviceArray, planes: DeviceArray) -> None:
        self._shuffle(planes, image, to_image=False)

    def _shuffle(self, planes: DeviceArray, image: DeviceArray, to_image: bool) -> None:
        n, u, v, h, w, c = planes.shape
        size = planes.dtype.itemsize
        planes = planes.reshape(n, u, v, h, w * c)
        image = image.reshape(n, h, u, 1, w * v * c).transpose(0, 2, 3, 1, 4)
        if any(array.shape[4] > 1 and array.strides[4] != size for array in (planes, image)):
            raise ValueError("A shuffle needs dense rows.")
        places = [planes.pointer, image.pointer, *planes.strides[:4], *image.strides[:4]]
        run = math.gcd(VECTOR_BYTES, w * size, *places) // size
        arguments = (
            (planes.pointer, planes.strides[:4]),
            (image.pointer, image.strides[:4]),
            (h, u, w // run),
        )
        kernel = f"shuffle<{WORD_TYPES[size]}, {v}, {c}, {run}, {_boolean(to_image)}>"
        grid = (n * h * u, blocks_for(w // run), 1)
        moved = 2 * planes.nbytes
        self.submit(Launch("layout.cu", kernel, grid, np.array(arguments, SHUFFLE), moved))

    def measure_scale(self, frame: Frame, histogram: DeviceArray) -> None:
        """Fills `frame.scale`. `histogram` is OCTAVES + 1 words of scratch."""
        cameras = len(frame.cameras)
        first = frame.cameras[0]
        rows, columns = first.shape[:2]
        exposure = frame.colour.exposure
        assert exposure
        integers = sampling_step(rows, columns), frame.colour.is_integer, *exposure[:3]
        fields = frame_fields(frame), histogram.pointer, integers, exposure[3:]
        arguments = np.array(fields, _scale_struct(cameras))
        self.fill(histogram, 0)
        kernel = f"count_levels<{pixel_type(first.dtype)}, {cameras}>"
        grid = (blocks_for(columns), -(-rows // PEAK_ROWS), cameras)
        self.submit(Launch("frame.cu", kernel, grid, arguments, cameras * first.nbytes))
        decide = f"decide_scale<{cameras}>"
        self.submit(Launch("frame.cu", decide, (1, 1, 1), arguments, histogram.nbytes))

    def convert(
        self,
        raw: RawFrame,
        target: DeviceArray,
        offsets: DeviceArray | None = None,
        samples: DeviceArray | None = None,
    ) -> None:
        """To move the pixels, it needs the camera's `offsets` and float32 (H, W, 4) of scratch."""
        height, width, channels = target.shape
        planes = [
            (*strided(plane), (plane.shape[0] < height, plane.shape[1] < width))
            for plane in (raw.planes * 3)[:3]
        ]
        fields = (
            planes,
            (target.pointer, (*target.strides, 0)),
            0 if samples is None else samples.pointer,
            0 if offsets is None else offsets.pointer,
            raw.matrix,
            raw.white,
            *raw.curve,
            2 / math.hypot(height, width),
            (height, width, channels, raw.bayer),
        )
        arguments = np.array(fields, INPUT)
        grid = (blocks_for(width), height, 1)
        kind = pixel_type(target.dtype)
        unpack = f"unpack<{kind}, {_boolean(raw.bayer >= 0)}, {_boolean(samples is not None)}>"
        unpacked = target if samples is None else samples
        moved = sum(plane.nbytes for plane in raw.planes) + unpacked.nbytes
        self.submit(Launch("input.cu", unpack, grid, arguments, moved))
        if samples is not None:
            moved = samples.nbytes + target.nbytes
            rows_read = RESAMPLING_TAPS * samples.nbytes
            self.submit(Launch("input.cu", f"resample<{kind}>", grid, arguments, moved, rows_read))

    def shrink(self, camera: DeviceArray, target: DeviceArray, zoom: int) -> None:
        rows, columns, _ = target.shape
        fields = strided(camera), strided(target), (*camera.shape, columns, zoom)
        kernel = f"shrink<{pixel_type(target.dtype)}>"
        grid = (blocks_for(columns), rows, 1)
        moved = camera.nbytes + target.nbytes
        self.submit(Launch("input.cu", kernel, grid, np.array(fields, SHRINK), moved))

    def gather(self, frame: Frame, planes: DeviceArray, non_finite: DeviceArray) -> None:
        cameras, count, rows, columns = planes.shape
        first = frame.cameras[0]
        fields = (frame_fields(frame), strided(planes), non_finite.pointer, (count, rows, columns))
        arguments = np.array(fields, _gather_struct(cameras))
        kernel = f"gather<{pixel_type(first.dtype)}, {cameras}>"
        grid = (blocks_for(columns), rows, cameras)
        moved = cameras * first[:rows, :columns].nbytes + planes.nbytes
        self.submit(Launch("frame.cu", kernel, grid, arguments, moved))

    def scatter(
        self,
        frame: Frame,
        planes: DeviceArray,
        slots: NDArray[Any],
        target: DeviceArray,
        non_finite: DeviceArray,
    ) -> None:
        cameras = len(frame.cameras)
        rows, columns = target.shape[1:3]
        scale = rows // planes.shape[2]
        enlarges = _boolean(scale > 1)
        kernel = f"scatter<{pixel_type(target.dtype)}, {cameras}, {SLOTS_PER_LAUNCH}, {enlarges}>"
        for first in range(0, len(slots), SLOTS_PER_LAUNCH):
            chosen = slots[first : first + SLOTS_PER_LAUNCH]
            arguments = np.zeros((), _scatter_struct(cameras))
            arguments["frame"] = frame_fields(frame)
            arguments["planes"] = strided(planes)
            arguments["target"] = strided(target[first:])
            arguments["non_finite"] = non_finite.pointer
            arguments["sizes"] = (planes.shape[1] // scale**2, scale, columns)
            arguments["slots"][: len(chosen)] = chosen
            grid = (blocks_for(columns), rows, len(chosen))
            moved = len(chosen) * (planes[0].nbytes + target[0].nbytes)
            self.submit(Launch("frame.cu", kernel, grid, arguments, moved))


def blocks_for(threads: int) -> int:
    return -(-threads // BLOCK)


def pixel_type(dtype: np.dtype[Any]) -> str:
    return PIXEL_TYPES[dtype.str[1:]]


def _boolean(value: bool) -> str:
    return "true" if value else "false"


def strided(array: Array) -> tuple[int, Sequence[int]]:
    return address_of(array), array.strides


def colour_fields(colour: ColourTransform) -> tuple[Any, ...]:
    levels = colour.white, colour.fixed_scale.limit
    return colour.to_planes, colour.to_pixels, colour.channels, levels


def frame_fields(frame: Frame) -> tuple[Any, ...]:
    return (
        [strided(camera) for camera in frame.cameras],
        colour_fields(frame.colour),
        (*frame.cameras[0].shape[:2], frame.top, frame.left),
        0 if frame.scale is None else frame.scale.pointer,
    )


def _four_axes(source: DeviceArray, target: DeviceArray) -> tuple[list[int], list[list[int]]]:
    """The shape and both arrays' strides, with the target's densest axis last and made long."""
    if (source.shape, source.dtype) != (target.shape, target.dtype):
        raise ValueError(f"Cannot copy {source} to {target}.")
    described = zip(target.shape, source.strides, target.strides, strict=True)
    axes = sorted((axis for axis in described if axis[0] > 1), key=lambda axis: -abs(axis[2]))
    while len(axes) > 1:
        (outer, *outer_strides), (inner, *strides) = axes[-2:]
        if outer_strides != [inner * s for s in strides] or blocks_for(outer * inner) > 65535:
            break
        axes[-2:] = [(outer * inner, strides[0], strides[1])]
    if len(axes) > 4:
        raise ValueError(f"Cannot copy {target}: it has more than four separate axes.")
    shape, *both = map(list, zip(*[(1, 0, 0)] * (4 - len(axes)), *axes, strict=True))
    return shape, both
