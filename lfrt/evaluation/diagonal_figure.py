"""PSNR along the diagonal views, as Shabbir, Alam and Mukati plot it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lfrt.core.cache import library_caches
from lfrt.core.errors import Error, require
from lfrt.core.io.atomic import refuse_existing, staged

SUFFIXES = (".png", ".svg", ".pdf")
PANELS_ACROSS = 4


def check_figure(path: Path) -> Any:
    """Refuse before the slow work. Returns the drawing library."""
    refuse_existing(path)
    if path.suffix.lower() not in SUFFIXES:
        raise Error(f"{path} is not a figure's name. End it in {', '.join(SUFFIXES)}.")
    with library_caches({"MPLCONFIGDIR": "matplotlib"}):  # it lists the fonts as it is imported
        return require("matplotlib.figure", "figures", "--figure")


def draw_diagonals(path: Path, scenes: Sequence[tuple[str, Mapping[str, list[float]]]]) -> None:
    across = min(PANELS_ACROSS, len(scenes))
    down = -(-len(scenes) // across)
    figure = check_figure(path).Figure((3.6 * across, 3.2 * down), layout="constrained")
    for number, (name, curves) in enumerate(scenes, 1):
        panel = figure.add_subplot(down, across, number, xlabel="view", ylabel="Y PSNR (dB)")
        panel.set_title(name, parse_math=False)
        panel.grid(alpha=0.3)
        for (label, scores), marker in zip(curves.items(), "s^o", strict=False):
            panel.plot([f"{n},{n}" for n in range(len(scores))], scores, marker=marker, label=label)
    figure.legend(handles=figure.axes[0].lines, loc="outside upper center", ncols=3, frameon=False)
    with staged(path) as scratch:
        figure.savefig(scratch, dpi=150)
