"""How a large frame is shrunk for its geometry, so that memory and the search stay bounded."""

import itertools
from collections.abc import Sequence

MOST_WHOLE_PIXELS = 2560 * 1440  # a frame of up to this many is not shrunk
MOST_SHRUNK_PIXELS = 2048 * 1080


def zoom_for(height: int, width: int) -> int:
    """The frame's sides over those at which its geometry is found."""
    if height * width <= MOST_WHOLE_PIXELS:
        return 1
    return next(n for n in itertools.count(2) if height * width <= MOST_SHRUNK_PIXELS * n * n)


def shrunk_size(size: Sequence[int], zoom: int) -> tuple[int, int]:
    return -(-size[0] // zoom), -(-size[1] // zoom)
