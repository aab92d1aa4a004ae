"""The CUDA kernels behind the same signatures as their twins.

Each dtype here mirrors a struct of the CUDA source, field for field.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.kernels.arrays import DeviceArray
from lfrt.kernels.buffers import Development
from lfrt.kernels.pixels import SLOT, Frame

BLOCK = 256
VECTOR_BYTES = 16
SLOTS_PER_LAUNCH = 49
PEAK_ROWS = 16
PIXEL_TYPES = {"u1": "unsigned char", "u2": "unsigned short", "f2": "Half", "f4": "float"}
WORD_TYPES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long"}


def _struct(**fields: Any) -> np.dtype[Any]:
    return np.dtype(list(fields.items()), align=True)


STRIDED = _struct(data="u8", strides=("i8", 4))
CAMERA = _struct(data="u8", strides=("i8", 3))
COLOUR = _struct(
    to_planes=("f4", (3, 4)), to_pixels=("f4", (3, 4)), channels="i4", levels=("f4", 4)
)
COPY = _struct(source=STRIDED, target=STRIDED, shape=("i4", 4), value="f4")
PLANE = _struct(data="u8", strides=("i8", 2), shifts=("i4", 2))
DEVELOP = _struct(
    planes=(PLANE, (3,)),
    target=STRIDED,
    offsets="u8",
    matrix=("f4", (3, 4)),
    white="f4",
    sizes=("i4", 4),
)
SHUFFLE = _struct(planes=STRIDED, image=STRIDED, sizes=("i4", 3))


@cache
def _frame_structs(cameras: int) -> tuple[np.dtype[Any], np.dtype[Any]]:
    frame = _struct(cameras=(CAMERA, (cameras,)), colour=COLOUR, geometry=("i4", 4), peak="u8")
    tail = {"non_finite": "u8", "sizes": ("i4", 3)}
    return (
        _struct(frame=frame, planes=STRIDED, **tail),
        _struct(
            frame=frame, planes=STRIDED, target=STRIDED, **tail, slots=(SLOT, SLOTS_PER_LAUNCH)
        ),
    )


class Launch(NamedTuple):
    source: str  # a file of kernels/cuda
    kernel: str  # a C++ name, with its template arguments
    grid: tuple[int, int, int]  # blocks of BLOCK threads
    arguments: NDArray[Any]  # the kernel's one struct


class Launcher:
    def __init__(self, submit: Callable[[Launch], None]) -> None:
        self._submit = submit

    def copy(self, source: DeviceArray, target: DeviceArray) -> None:
        """Copy between arrays of one shape and dtype, with any strides."""
        shape, strides = _four_axes(source, target)
        size, count = target.dtype.itemsize, 1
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
        grid = (math.prod(shape[:3]), _blocks(shape[3]), 1)
        self._submit(Launch("layout.cu", kernel, grid, np.array((*arrays, shape, value), COPY)))

    def shuffle(self, planes: DeviceArray, image: DeviceArray) -> None:
        self._weave(planes, image, "true")

    def unshuffle(self, image: DeviceArray, planes: DeviceArray) -> None:
        self._weave(planes, image, "false")

    def _weave(self, planes: DeviceArray, image: DeviceArray, to_image: str) -> None:
        n, u, v, h, w, c = planes.shape
        size = planes.dtype.itemsize
        planes, image = planes.reshape(n, u, v, h, w * c), image.reshape(n, h, u, 1, w * v * c)
        image = image.transpose(0, 2, 3, 1, 4)
        if any(array.shape[4] > 1 and array.strides[4] != size for array in (planes, image)):
            raise ValueError("A shuffle needs dense rows.")
        places = [planes.pointer, image.pointer, *planes.strides[:4], *image.strides[:4]]
        run = math.gcd(VECTOR_BYTES, w * size, *places) // size
        arguments = (
            (planes.pointer, planes.strides[:4]),
            (image.pointer, image.strides[:4]),
            (h, u, w // run),
        )
        kernel = f"shuffle<{WORD_TYPES[size]}, {v}, {c}, {run}, {to_image}>"
        grid = (n * h * u, _blocks(w // run), 1)
        self._submit(Launch("layout.cu", kernel, grid, np.array(arguments, SHUFFLE)))

    def brightest(self, frame: Frame) -> None:
        cameras, (rows, columns) = len(frame.cameras), frame.cameras[0].shape[:2]
        self.fill(frame.peak, 0)
        kernel = f"brightest<{PIXEL_TYPES[frame.cameras[0].dtype.str[1:]]}, {cameras}>"
        struct = np.array(_frame(frame), _frame_structs(cameras)[0]["frame"])
        grid = (_blocks(columns), -(-rows // PEAK_ROWS), cameras)
        self._submit(Launch("frame.cu", kernel, grid, struct))

    def develop(
        self,
        source: Development,
        _: object,
        camera: int,
        offsets: DeviceArray | None,
        target: DeviceArray,
    ) -> None:
        height, width, channels = target.shape
        planes = [
            (p.pointer, p.strides, (p.shape[0] < height, p.shape[1] < width))
            for p in (source.planes * 3)[:3]
        ]
        series = 0 if offsets is None else offsets[camera].pointer
        arguments = (
            planes,
            (target.pointer, (*target.strides, 0)),
            series,
            source.matrix,
            source.white,
            (height, width, channels, source.bayer),
        )
        kernel = f"develop<{PIXEL_TYPES[target.dtype.str[1:]]}>"
        self._submit(
            Launch("frame.cu", kernel, (_blocks(width), height, 1), np.array(arguments, DEVELOP))
        )

    def gather(self, frame: Frame, planes: DeviceArray, non_finite: DeviceArray) -> None:
        cameras, count, rows, columns = planes.shape
        arguments = (_frame(frame), _strided(planes), non_finite.pointer, (count, rows, columns))
        kernel = f"gather<{PIXEL_TYPES[frame.cameras[0].dtype.str[1:]]}, {cameras}>"
        struct = np.array(arguments, _frame_structs(cameras)[0])
        self._submit(Launch("frame.cu", kernel, (_blocks(columns), rows, cameras), struct))

    def scatter(
        self,
        frame: Frame,
        planes: DeviceArray,
        slots: NDArray[Any],
        target: DeviceArray,
        non_finite: DeviceArray,
    ) -> None:
        cameras, (rows, columns) = len(frame.cameras), target.shape[1:3]
        scale = rows // planes.shape[2]
        kernel = f"scatter<{PIXEL_TYPES[target.dtype.str[1:]]}, {cameras}, {SLOTS_PER_LAUNCH}>"
        for first in range(0, len(slots), SLOTS_PER_LAUNCH):
            chosen = slots[first : first + SLOTS_PER_LAUNCH]
            struct = np.zeros((), _frame_structs(cameras)[1])
            struct["frame"], struct["planes"] = _frame(frame), _strided(planes)
            struct["target"], struct["non_finite"] = _strided(target[first:]), non_finite.pointer
            struct["sizes"] = (planes.shape[1] // scale**2, scale, columns)
            struct["slots"][: len(chosen)] = chosen
            self._submit(Launch("frame.cu", kernel, (_blocks(columns), rows, len(chosen)), struct))


def _blocks(threads: int) -> int:
    return -(-threads // BLOCK)


def _strided(array: DeviceArray) -> tuple[int, Sequence[int]]:
    return array.pointer, array.strides


def _frame(frame: Frame) -> tuple[Any, ...]:
    colour = frame.colour
    levels = colour.white, *colour.usual, colour.most_gain
    return (
        [_strided(camera) for camera in frame.cameras],
        (colour.to_planes, colour.to_pixels, colour.channels, levels),
        (*frame.cameras[0].shape[:2], frame.top, frame.left),
        0 if frame.peak is None else frame.peak.pointer,
    )


def _four_axes(source: DeviceArray, target: DeviceArray) -> tuple[list[int], list[list[int]]]:
    """The shape and both arrays' strides, with the target's densest axis last and made long."""
    if (source.shape, source.dtype) != (target.shape, target.dtype):
        raise ValueError(f"Cannot copy {source} to {target}.")
    described = zip(target.shape, source.strides, target.strides, strict=True)
    axes = sorted((axis for axis in described if axis[0] > 1), key=lambda axis: -abs(axis[2]))
    while len(axes) > 1:
        (outer, *outer_strides), (inner, *strides) = axes[-2:]
        if outer_strides != [inner * s for s in strides] or _blocks(outer * inner) > 65535:
            break
        axes[-2:] = [(outer * inner, strides[0], strides[1])]
    if len(axes) > 4:
        raise ValueError(f"Cannot copy {target}: it has more than four separate axes.")
    shape, *both = map(list, zip(*[(1, 0, 0)] * (4 - len(axes)), *axes, strict=True))
    return shape, both
