"""Everything that a report shows, measured on the exact pixels."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import RGB_TO_YCBCR, to_unit
from lfrt.core.crops import luma_of
from lfrt.core.errors import Error
from lfrt.evaluation.scoring import Trial, plain_result
from lfrt.runtime.engine import Engine

if TYPE_CHECKING:
    from lfrt.export.frontend.sources import Source

TIMED_SECONDS = 1


@dataclass(frozen=True)
class Findings:
    light_fields: dict[str, NDArray[Any]]  # floats, by their names on the page; the engine's first
    cameras: NDArray[Any]  # what went in
    errors: dict[str, NDArray[Any]]  # the engine's luma less another's, by that one's name
    facts: dict[str, Any]


def examine(
    engine: Engine,
    views: NDArray[Any],
    name: str,
    others: Iterable[Engine],
    source: "Source | None",
    progress: Callable[[str], object] = str,
) -> Findings:
    """`views` is a dense scene, which is then the truth, or else what the model takes."""
    description = engine.manifest.description.on(views.shape[:2])
    grid = description.grid
    if description.makes_map or description.given_inputs or grid.result != grid.scene:
        raise Error(
            "A report shows a light field that is made from views alone. Use `lfrt run` for this "
            "model."
        )
    adds_views = grid.adds_views
    has_truth = views.shape[:2] == grid.result and (adds_views or description.scale > 1)
    trial = Trial.of(views, description, name, strict=False) if has_truth else None
    cameras = trial.cameras if trial else to_unit(views)
    progress(f"Running {engine}")
    result, ms = _timed(engine, cameras)
    fields = {"lfrt": result}
    luma = luma_of(result)
    facts: dict[str, Any] = {
        "scene": name,
        "model": engine.manifest.label,
        "engine": _label(engine),
        "device": engine.gpu_name or "the CPU",
        "ms": ms,
        "scale": description.scale,
        "input_count": grid.camera_count,
        "input_size": list(cameras.shape[2:4]),
        "cameras": grid.is_captured.tolist(),
        "copied": adds_views and description.scale == 1,
        "plain": "Bicubic" if description.scale > 1 else "Cross-fade",
    }
    errors = {}
    points = []

    def quality(made: NDArray[Any]) -> float | None:
        return trial.psnr(made) if trial else None

    if source:
        progress("Running PyTorch")
        given = luma_of(cameras)
        ours = engine(given)
        started = time.perf_counter()
        theirs = source(given)
        its_ms = 1000 * (time.perf_counter() - started)
        errors["PyTorch"] = ours - theirs
        levels = 255 * np.abs(ours - theirs)
        facts["fidelity"] = {"moved": float(np.mean(levels >= 1)), "largest": float(levels.max())}
        db = quality(_with_luma_moved(result, theirs - ours))
        points.append({"name": "PyTorch, without lfrt", "ms": its_ms, "db": db})
    if trial:
        fields["Truth"] = to_unit(trial.stored)
        errors["Truth"] = luma.clip(0, 1) - trial.truth
        facts |= {
            "psnr": trial.psnr(result),
            "ssim": trial.ssim(result)[0],
            "plain_psnr": trial.psnr(trial.baseline()),
            "each_psnr": trial.psnr_of_each(result).tolist(),
            "border": trial.border,
        }
    else:
        fields[facts["plain"]] = plain_result(cameras, description)
    points.append({"name": _label(engine), "ms": ms, "db": quality(result), "shown": True})
    for other in others:
        with other:
            if _label(other) != _label(engine):
                progress(f"Timing {other}")
                made, ms = _timed(other, cameras)
                points.append({"name": _label(other), "ms": ms, "db": quality(made)})
    return Findings(fields, cameras, dict(reversed(errors.items())), facts | {"points": points})


def _with_luma_moved(views: NDArray[Any], change: NDArray[Any]) -> NDArray[Any]:
    """Chroma stays, since equal changes of R, G and B move only luma."""
    in_pixels = change if views.ndim == 4 else change[..., None] / np.float32(RGB_TO_YCBCR[0].sum())
    return np.asarray(views + in_pixels)


def _label(engine: Engine) -> str:
    return f"lfrt on {engine.backend}, {engine.precision.upper()}"


def _timed(engine: Engine, cameras: NDArray[Any]) -> tuple[NDArray[Any], float]:
    """The first frame is not timed, since it may compile kernels."""
    deadline = time.perf_counter() + TIMED_SECONDS
    engine(cameras)
    engine.reset_stats()
    result = engine(cameras)
    while time.perf_counter() < deadline:
        engine(cameras)
    return result, engine.stats.times["frame"].p50
