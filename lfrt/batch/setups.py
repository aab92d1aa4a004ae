"""What is measured once for a scene, or for a whole take, before its frames are made."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.batch.job import Job
from lfrt.batch.lags import find_lags
from lfrt.batch.watching import Watcher, thumbnails
from lfrt.capture import NO_RIG, Capture, examined
from lfrt.core import tone
from lfrt.core.encoding import Encoding
from lfrt.core.fitting import Geometry, InOneRowError, can_be_fitted
from lfrt.core.io.takes import Take
from lfrt.core.ordering import AUTO
from lfrt.core.orientation import AS_STORED
from lfrt.core.rig import Rig
from lfrt.outputs.presenter import Presenter
from lfrt.reconstruction import NOTICEABLE_TONE

SUSPICIOUS_LEVELS = 0.015  # between the cameras' mean levels: past it, their tone is measured


@dataclass(frozen=True)
class Setup:
    presenter: Presenter
    take: Take | None = None
    samples: Sequence[
        NDArray[Any]
    ] = ()  # of a take that is shown, on which its staging is measured
    notes: list[str] = field(default_factory=list)
    matches_each_frame: bool = False

    def capture_for(self, cameras: NDArray[Any]) -> Capture:
        """With this frame's own gains, if the cameras flicker."""
        capture = self.presenter.capture
        if not self.matches_each_frame:
            return capture
        known = capture.rig.tone if capture.rig else tone.Tone.neutral(math.prod(cameras.shape[:2]))
        small = thumbnails(cameras, capture.encoding) ** known.exponents[:, None, None, None]
        levels = small.mean((1, 2)) * known.gains
        if (np.ptp(levels, axis=0) <= SUSPICIOUS_LEVELS * levels.mean(0)).all():
            return capture
        difference = tone.measure([cameras], capture.encoding, known=known)
        if difference.size < NOTICEABLE_TONE:
            return capture
        rig = capture.rig or Rig.of(cameras, capture.encoding, Geometry(), difference)
        return replace(capture, rig=rig.with_tone(difference.tone))


def take_setup(job: Job, take: Take, name: str) -> Setup:
    try:
        return _take_setup(job, take, name)
    except InOneRowError as error:
        return _take_setup(job, take.as_row(job.models.row_order(error, name)), name)


def _take_setup(job: Job, take: Take, name: str) -> Setup:
    model = job.models.description(take.grid)
    size = take.size()
    take = take.shrunk(job.form.shrink(model, size, is_take=True))
    samples = take.samples()
    encoding = Encoding.of(
        samples[0] if len(samples) == 1 else np.stack(samples)[:, :, :, ::3, ::3],
        job.running.bits,
        take.facts,
        name,
    )
    is_rig = can_be_fitted(take.grid) and not model.each_view
    lags = find_lags(take, encoding, take.steps(), None) if is_rig else []
    if any(lags):
        take = take.in_step(lags)
    capture, samples = _examined(job, take, encoding, name)
    is_moved = capture.rig is not None and bool(capture.rig.offsets.any())
    if is_rig and not any(lags) and (is_moved or capture.orientation != AS_STORED):
        correct = capture.rig.moved if capture.rig and is_moved else None
        lags = find_lags(take, encoding, take.steps(capture.order), correct)
        if any(lags):
            take = take.in_step(lags)
            capture, samples = _examined(job, take, encoding, name)
    notes = [
        f"{take.camera_name(camera)} is {abs(lag)} frame{'s' * (abs(lag) > 1)} "
        f"{'behind' if lag > 0 else 'ahead of'} the others, and is paired accordingly."
        for camera, lag in enumerate(lags)
        if lag
    ]
    job.form.check_for(model)
    presenter = Presenter(job.form, model, capture, take.grid, size, is_take=True)
    shown = samples if presenter.display else []
    return Setup(presenter, take, shown, notes, can_be_fitted(take.grid) and job.rig != NO_RIG)


def _examined(
    job: Job, take: Take, encoding: Encoding, name: str
) -> tuple[Capture, list[NDArray[Any]]]:
    """A dead or frozen camera would look like a fault of the rig, so such frames are left out."""
    samples = take.samples()
    watcher = Watcher(take.camera_name, encoding)
    sound = [frame for number, frame in enumerate(samples) if watcher.see_cameras(number, frame)]
    rig = job.rig
    orientation = job.reading.orientation
    # The first sample has nothing before it, so alone it does not show that no camera is frozen.
    if len(sound) <= 1 < len(samples):
        sound = samples
        rig = NO_RIG if rig == AUTO else rig
        orientation = AS_STORED if (rig, orientation) == (NO_RIG, AUTO) else orientation
    return examined(sound, encoding, name, rig, orientation, is_rig=True, shrink=take.shrink), sound
