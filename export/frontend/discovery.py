"""What a module takes and returns: as it states, as the user says, or as a test shows."""

from collections.abc import Sequence

from torch import nn

from lfrt.core.aliases import Size
from lfrt.core.errors import Error
from lfrt.export.frontend.hints import NO_HINTS, Hints, as_options
from lfrt.export.frontend.meaning import Judge, ScoredReading
from lfrt.export.frontend.readings import readings_of
from lfrt.export.frontend.research_code import unwrapped
from lfrt.export.frontend.sources import Source
from lfrt.model import Description

MAX_LISTED = 8


class AmbiguityError(Error):
    """Several readings fit a module, and no test tells them apart."""

    def __init__(self, name: str, outcomes: Sequence[ScoredReading], command: str = "") -> None:
        self._name = name
        self._outcomes = sorted(outcomes, key=lambda outcome: -outcome.gain)[:MAX_LISTED]
        super().__init__(
            f"{name} can be read in several ways, and a scene with known views does not tell "
            "which is right. Choose one:",
            [f"{command}{as_options(o.description)}  # {o.in_words()}" for o in self._outcomes],
        )

    def for_command(self, command: str) -> "AmbiguityError":
        return AmbiguityError(self._name, self._outcomes, f"{command} ")


def source_for(
    module: nn.Module,
    name: str,
    hints: Hints = NO_HINTS,
    description: Description | None = None,
    sizes: Sequence[Size] = (),
    *,
    is_tested: bool = True,
) -> Source:
    """The module itself, made ready for inference on the CPU. It may carry a `description`.

    Unless `is_tested`, the most usual reading that fits is taken. That is for a known convention,
    and for random weights, whose pictures mean nothing.
    """
    network = unwrapped(module).cpu().float().eval()
    carried = getattr(network, "description", None)
    description = description or (carried if isinstance(carried, Description) else None)
    if description is None:
        return Source(name, network, _found(network, name, hints, sizes, is_tested))
    grid = description.grid
    stated = {
        "layout": description.inputs[0].layout,
        "grids": (grid.cameras, grid.result),
        "scale": description.scale,
    }
    said = {field: value for field, value in vars(hints).items() if value and field != "views"}
    said |= {"grids": hints.grids} if hints.views else {}
    if any(value != stated.get(field) for field, value in said.items()):
        raise Error(f"{name} states its own layout, views and scale. Leave those options out.")
    return Source(name, network, description)


def _found(
    module: nn.Module, name: str, hints: Hints, sizes: Sequence[Size], is_tested: bool
) -> Description:
    fitting = readings_of(module, name, hints, sizes)
    if not is_tested:
        return next(fitting).description
    readings = list(fitting)
    outcomes = Judge(module, hints).remaining(readings)
    if len(outcomes) > 1:
        raise AmbiguityError(name, outcomes)
    return outcomes[0].description if outcomes else readings[0].description
