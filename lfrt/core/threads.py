"""Work that releases the GIL, spread over the cores that this process may use."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item")

SMALLEST_COPY = 4 * 2**20  # bytes that repay starting a thread


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def for_each(work: Callable[[Item], object], items: Iterable[Item]) -> None:
    """The threads last for one call, so a forked process inherits none."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(work, items))


def copy_in_threads(source: NDArray[Any], target: NDArray[Any]) -> None:
    """One thread cannot fill the memory bus, least of all while it touches new pages."""
    pieces = min(usable_cores(), target.nbytes // SMALLEST_COPY)
    if pieces < 2:
        target[...] = source
        return
    axis = next((axis for axis, side in enumerate(target.shape) if side >= 4 * pieces), 0)
    parts = zip(*(np.array_split(each, pieces, axis) for each in (target, source)), strict=True)
    for_each(lambda part: np.copyto(*part), parts)
