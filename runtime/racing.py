"""Whether lfrt's own CPU kernels beat a library, for one bundle on this machine.

They mostly do, but not where they leave much to that library, or against a CPU's matrix unit. So
the two are timed once, and the cache remembers the winner.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from lfrt.core import cache
from lfrt.core.aliases import Arrays
from lfrt.core.errors import Error
from lfrt.core.threads import usable_cores
from lfrt.model import VIEWS
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.engine import Engine
from lfrt.runtime.sample import sample_inputs
from lfrt.runtime.starting import cpu_identity
from lfrt.runtime.tiling.planner import OverLimitError

log = logging.getLogger("lfrt")

WINNER = ".winner"
LEAST_FLOPS = 50_000  # for a pixel position. A lighter network has few multiplications to save.
# Of the frame that is timed, unless its sides would pass those below. On a smaller one, every
# tensor would fit the cache, which says little about real frames.
FRAME_FLOPS = 1e12
SIDES = (32, 720)
ONE_VIEW = [(0, 1)]  # of a last stage that is a kernel, and so is the same for both
ROUNDS = 4
PAUSE_SECONDS = 0.02  # the other engine's threads spin for a while after its frame
LONG_SECONDS = 0.3  # a frame that takes this long is timed well enough at the first try
MARGIN = 1.05  # the challenger takes longer to start, so it must win by this much


def is_worth_a_race(bundle: Bundle) -> bool:
    return bundle.manifest.flops() >= LEAST_FLOPS


def challenger_wins(
    bundle: Bundle, conditions: cache.Key, starters: Sequence[Callable[[], Engine | None]]
) -> bool:
    """`starters` give the usual engine and the challenger, or None for one that does not start.

    `conditions` are the settings that they were given.
    """

    def race() -> bytes:
        log.warning(
            "Compiling and timing the CPU kernels for %s. The result is kept for these settings. "
            "To do without, load it with compile=False.",
            bundle.manifest.name,
        )
        usual, challenger = _best_times(bundle, starters)
        return b"challenger" if challenger * MARGIN < usual else b"usual"

    key = {
        "files": bundle.manifest.files,
        **conditions,
        "machine": cpu_identity(),
        "cores": usable_cores(),
    }
    return cache.cached(key, WINNER, race) == b"challenger"


def _best_times(bundle: Bundle, starters: Sequence[Callable[[], Engine | None]]) -> list[float]:
    """On the largest telling frame that both take whole."""
    with ExitStack() as running:
        engines = [engine and running.enter_context(engine) for engine in (s() for s in starters)]
        side = float(np.clip(math.sqrt(FRAME_FLOPS / bundle.manifest.flops()), *SIDES))
        while True:
            frame = _frame_for(bundle, side)
            # This first frame also prepares the stages. Tiles of two sizes would not compare.
            if all(_takes_whole(engine, frame) for engine in reversed(engines)) or side <= SIDES[0]:
                return _times_in_turns(engines, frame)
            side = max(SIDES[0], side / 2)


def _run(engine: Engine, frame: Arrays) -> None:
    engine.raw(frame, 0, ONE_VIEW if engine.manifest.stages[-1].kernel else None)


def _takes_whole(engine: Engine | None, frame: Arrays) -> bool:
    """One that fails for any other reason than memory would fail on a smaller frame too."""
    if engine is None:
        return True
    try:
        _run(engine, frame)
    except Error as error:
        return not isinstance(error, OverLimitError)
    return engine.plan is None or engine.plan.window == engine.plan.frame


def _times_in_turns(engines: Sequence[Engine | None], frame: Arrays) -> list[float]:
    """So that a busy moment of the machine does not fall on only one."""
    best = [math.inf] * len(engines)
    for _ in range(ROUNDS):
        for index, engine in enumerate(engines):
            best[index] = min(best[index], _seconds(engine, frame))
        if min(best) > LONG_SECONDS:
            break
    return best


def _seconds(engine: Engine | None, frame: Arrays) -> float:
    if engine is None:
        return math.inf
    time.sleep(PAUSE_SECONDS)
    started = time.perf_counter()
    try:
        _run(engine, frame)
    except Error:
        return math.inf
    return time.perf_counter() - started


def _frame_for(bundle: Bundle, side: float) -> Arrays:
    """Whole copies of the first reference, to about that side if the bundle takes that."""
    manifest = bundle.manifest
    size = bundle.references()[0].inputs[VIEWS].shape[2:4]
    larger = [length * max(1, round(side / length)) for length in size]
    return sample_inputs(
        bundle, *(size if manifest.size or not manifest.takes(*larger) else larger)
    )
