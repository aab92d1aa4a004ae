"""`Grid`: the views that a model takes and makes, and where its cameras stand among them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error
from lfrt.core.limits import MAX_VIEWS

GridShape = tuple[int, int]  # rows and columns of views


def as_shape(given: Any, most: int = MAX_VIEWS) -> GridShape:
    """One number is a square."""
    sides = (given, given) if np.ndim(given) == 0 else given
    if np.shape(sides) != (2,) or not all(n in range(1, most + 1) for n in sides):
        raise Error(f"A grid is rows and columns, each from 1 to {most}, not {given}.")
    return int(sides[0]), int(sides[1])


def shape_text(shape: Sequence[int]) -> str:
    return f"{shape[0]}x{shape[1]}"


def holds_shape(outer: Sequence[int], inner: Sequence[int]) -> bool:
    return outer[0] >= inner[0] and outer[1] >= inner[1]


@dataclass(frozen=True)
class Grid:
    """The `scene` is the smallest grid that holds both the cameras and the result."""

    camera_rows: tuple[int, ...]  # the scene's rows on which cameras stand
    camera_columns: tuple[int, ...]
    result: GridShape  # where it is smaller than the scene, it lies at the centre

    @classmethod
    def of(
        cls, cameras: int | GridShape, result: int | GridShape, places: Sequence[int] = ()
    ) -> Self:
        """The cameras stand at `places` on each axis that gains views, or else evenly from end
        to end."""
        taken = as_shape(cameras)
        made = as_shape(result)
        if places and holds_shape(taken, made):
            raise Error("--cameras is for a network that adds views. Leave it out.")
        rows, columns = (_places(taken[axis], made[axis], places) for axis in (0, 1))
        return cls(rows, columns, made)

    @property
    def cameras(self) -> GridShape:
        return len(self.camera_rows), len(self.camera_columns)

    @property
    def scene(self) -> GridShape:
        return max(self.cameras[0], self.result[0]), max(self.cameras[1], self.result[1])

    @property
    def camera_count(self) -> int:
        return math.prod(self.cameras)

    @property
    def view_count(self) -> int:
        return math.prod(self.result)

    @property
    def adds_views(self) -> bool:
        return self.result == self.scene != self.cameras

    @property
    def is_captured(self) -> NDArray[np.bool_]:
        """For each view of the scene."""
        marks = np.zeros(self.scene, bool)
        marks[np.ix_(self.camera_rows, self.camera_columns)] = True
        return marks

    @property
    def order_of_new_then_captured(self) -> list[int]:
        """For each view of the scene, its index where the new views are followed by the cameras."""
        return list(np.argsort(np.argsort(self.is_captured.ravel(), kind="stable")).tolist())

    def captured(self, scene: NDArray[Any]) -> NDArray[Any]:
        """The cameras' views of a scene."""
        return scene[np.ix_(self.camera_rows, self.camera_columns)]

    def truth(self, scene: NDArray[Any]) -> NDArray[Any]:
        """The views of a scene that the result stands for."""
        top, left = np.subtract(self.scene, self.result) // 2
        return scene[top : top + self.result[0], left : left + self.result[1]]

    def within(self, stored: GridShape) -> tuple[list[int], list[int]]:
        """The cameras' rows and columns in a stored grid: their own, or one that holds a scene."""
        if stored == self.cameras:
            return list(range(stored[0])), list(range(stored[1]))
        top, left = (np.subtract(stored, self.scene) // 2).tolist()
        return [top + row for row in self.camera_rows], [left + c for c in self.camera_columns]

    def among_cameras(self, position: Sequence[float]) -> NDArray[Any]:
        """A result's row and column, counted in cameras. It stops at the outer ones."""
        in_scene = np.add(position, np.subtract(self.scene, self.result) / 2)
        axes = zip(in_scene, (self.camera_rows, self.camera_columns), strict=True)
        return np.array([np.interp(at, places, range(len(places))) for at, places in axes])

    def neighbours(self, position: Sequence[float]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The numbers of the four cameras around a result's view, and their bilinear weights."""
        place = self.among_cameras(position)
        last = np.subtract(self.cameras, 1)[:, None]
        rows, columns = np.minimum(place.astype(int)[:, None] + (0, 1), last)
        down, right = place % 1
        weights = np.outer((1 - down, down), (1 - right, right))
        return (rows[:, None] * self.cameras[1] + columns).ravel(), weights.ravel()

    def blend_weights(self) -> NDArray[np.float32]:
        """(views, cameras): each view as a bilinear blend of the cameras."""
        around = map(self.neighbours, np.ndindex(self.result))
        return np.array([np.bincount(*each, self.camera_count) for each in around], np.float32)

    def blend(self, cameras: NDArray[Any]) -> NDArray[Any]:
        """The plainest result."""
        flat = cameras.reshape(self.camera_count, -1)
        return np.reshape(self.blend_weights() @ flat, (*self.result, *cameras.shape[2:]))


def _places(cameras: int, views: int, named: Sequence[int]) -> tuple[int, ...]:
    if cameras >= views:
        return tuple(range(cameras))
    if named:
        if len(named) != cameras or list(named) != sorted(set(named) & set(range(views))):
            raise Error(f"--cameras needs {cameras} rising places from 0 to {views - 1}.")
        return tuple(named)
    if cameras == 1:
        return ((views - 1) // 2,)
    if (views - 1) % (cameras - 1):
        raise Error(
            f"{cameras} cameras do not stand evenly on {views} views. Choose others, as in "
            "--views 2:7 or 3:9, or name their places with --cameras."
        )
    return tuple(range(0, views, (views - 1) // (cameras - 1)))


CORNERS_OF_7X7 = Grid.of(2, 7)
