"""What an engine has done so far."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from lfrt.model import Watch
from lfrt.runtime.devices.base import Report

RECENT_FRAMES = 1000


@dataclass(frozen=True)
class Timing:
    """Milliseconds, over the last thousand frames."""

    p50: float
    p99: float


@dataclass(frozen=True)
class Stats:
    frames: int
    dropped: int  # by `stream`, when the engine or the consumer lagged
    non_finite: int  # frames with NaN or infinity in their input or result
    retries: int  # with smaller tiles, after memory ran out
    out_of_range: int  # frames on which a watched value passed its limit
    watched: dict[str, float]  # what the model's description watches, for the last frame
    times: dict[str, Timing]  # "in", "stage 0" and so on, "out", and their sum, "frame"

    def with_drift(self, measure: Callable[[], float | None]) -> Self:
        """It is no field, so that `dataclasses.asdict` still gives plain numbers."""
        vars(self)["_measure_drift"] = measure
        return self

    @cached_property
    def drift(self) -> float | None:
        """Pixels by which the latest frame's cameras disagree after their rig's correction.

        It is measured when it is read, which takes a fraction of a second. It is None with no rig
        or pixel format, for other cameras than 2x2, and where the frame has too little texture.
        """
        return measure() if (measure := vars(self).get("_measure_drift")) else None

    @property
    def unmatched(self) -> float | None:
        """The share of the last frame on which the cameras agreed at no disparity."""
        return self.watched.get("unmatched")


def chained(before: Stats, latest: Stats) -> Stats:
    """The models before count as one phase. The frame's times are sums, so its p99 is a bound."""
    times = dict(latest.times)
    if "frame" in before.times and "frame" in times:
        earlier = before.times["frame"]
        last = times["frame"]
        times |= {
            "before": earlier,
            "frame": Timing(earlier.p50 + last.p50, earlier.p99 + last.p99),
        }
    return replace(
        latest,
        non_finite=max(before.non_finite, latest.non_finite),
        retries=before.retries + latest.retries,
        out_of_range=before.out_of_range + latest.out_of_range,
        watched=before.watched | latest.watched,
        times=times,
    )


class Recorder:
    def __init__(self, watches: Sequence[Watch], precision: str) -> None:
        self._limits = {w.name: w.limit for w in watches if w.precision in (None, precision)}
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        with self._lock:
            self._counts: Counter[str] = Counter()
            self._watched: dict[str, float] = {}
            self._times: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=RECENT_FRAMES))

    def count(self, event: str) -> None:
        with self._lock:
            self._counts[event] += 1

    def record(self, report: Report, continues: bool = False) -> None:
        """If it `continues` a frame, its times add to that one's, and the worse values stay."""
        with self._lock:
            was_out = continues and self._is_out_of_range()
            before = self._watched if continues else {}
            self._counts["frames"] += not continues
            self._counts["non_finite"] += report.bad_input or report.bad_output
            self._watched = {
                name: max(value, before.get(name, value))
                for name, value in report.watched.items()
                if name in self._limits
            }
            self._counts["out_of_range"] += self._is_out_of_range() and not was_out
            phases = report.milliseconds | {"frame": sum(report.milliseconds.values())}
            for phase, milliseconds in phases.items():
                times = self._times[phase]
                times.append(milliseconds + (times.pop() if continues and times else 0))

    def _is_out_of_range(self) -> bool:
        return any(value > self._limits[name] for name, value in self._watched.items())

    def snapshot(self) -> Stats:
        with self._lock:
            counts = self._counts.copy()
            watched = self._watched
            samples = {phase: list(times) for phase, times in self._times.items()}
        return Stats(
            **{
                n: counts[n] for n in ("frames", "dropped", "non_finite", "retries", "out_of_range")
            },
            watched=watched,
            times={p: Timing(*np.percentile(s, (50, 99)).tolist()) for p, s in samples.items()},
        )
