"""The largest light field that lfrt reads. 17x17 views of 4K fit, even as doubles."""

import math
from collections.abc import Sequence

from lfrt.core.errors import Error
from lfrt.core.units import format_bytes

MAX_VIEWS = 32  # a side
MAX_SELECTED = 1024  # views that one call makes
MAX_SIDE = 16384  # pixels of one view
EXTERNAL_DATA_KEY = "location"  # ONNX names another file with it, so no stage may hold it
MAX_IMAGE_PIXELS = 2**30  # of one file, as OpenCV has it
MAX_BYTES = 64 * 10**9  # of a file, and of the array that it becomes


def check_field(source: object, shape: Sequence[int], itemsize: int) -> None:
    """(U, V, H, W, ...), from a header: before anything is allocated."""
    if max(shape[:2]) > MAX_VIEWS:
        raise Error(
            f"{source} has {shape[0]}x{shape[1]} views, and the limit is {MAX_VIEWS} a side. "
            "Check that its axes are (U, V, H, W, C)."
        )
    if max(shape[2:4]) > MAX_SIDE:
        raise Error(f"{source} has {shape[3]}x{shape[2]} views, past {MAX_SIDE} a side. Crop them.")
    check_bytes(source, math.prod(shape) * itemsize)


def check_bytes(source: object, count: int) -> None:
    if count > MAX_BYTES:
        raise Error(
            f"{source} takes {format_bytes(count)}, past the limit of {format_bytes(MAX_BYTES)}. "
            "Crop it."
        )
