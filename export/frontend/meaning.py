"""Which reading of a module is the right one, by what each makes of a scene with known views.

With trained weights, the right one comes close to the truth, and the wrong ones do not.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from lfrt.core.aliases import Arrays, Size
from lfrt.core.metrics import psnr
from lfrt.export.checks.cases import luma_in
from lfrt.export.checks.known_scene import BORDER, KnownScene
from lfrt.export.frontend.adapter import Adapter
from lfrt.export.frontend.borrowing import attributes_restored
from lfrt.export.frontend.hints import Hints
from lfrt.export.frontend.readings import Reading
from lfrt.export.planes import graph_inputs, graph_outputs
from lfrt.model import DENSE, VIEWS, Description, Port

SCENE_SIZES = ((32, 44), (32, 64), (32, 32), (64, 64))
CLEAR_DB = 1.5  # by which one reading must beat another
MEANINGLESS_DB = 6  # under the plain result
RECOGNISABLE_DB = 24  # a picture of anything else scores far less on the known scene
SAME_DB = 55  # between two readings' results, away from the edges
# A map's likeness to the true disparity, from 0 to 1, counts as this many decibels less one half.
LIKENESS_DB = 12
SHIFT = 8  # pixels; a multiple of the usual strides
FOLLOWS = 0.75  # the likeness of a shifted scene's detail to the shifted result's


@dataclass(frozen=True)
class ScoredReading:
    description: Description
    scene: KnownScene
    result: NDArray[Any]
    gain: float  # decibels over the plain result

    @property
    def is_meaningful(self) -> bool:
        if self.description.makes_map:
            return self.gain > 0
        return self.gain > -MEANINGLESS_DB or self.scene.score(self.result) > RECOGNISABLE_DB

    @property
    def layouts(self) -> tuple[Any, ...]:
        input_port = self.description.inputs[0]
        output_port = self.description.outputs[0]
        return self.description.grid, input_port.pattern, output_port.pattern, output_port.key

    def in_words(self) -> str:
        if self.description.makes_map:
            return f"{self.scene.likeness(self.result):.0%} like the true disparity"
        return f"{self.gain:+.1f} dB on the plain result"


class Judge:
    def __init__(self, module: nn.Module, hints: Hints) -> None:
        self._module = module
        self._hints = hints
        self._results: dict[bytes, Any] = {}  # many readings call the module alike

    def remaining(self, readings: Sequence[Reading]) -> list[ScoredReading]:
        """The one that is right, or else all that may be."""
        outcomes = _distinct(
            [found for reading in readings if (found := self._best_variant(reading))]
        )
        meaningful = [outcome for outcome in outcomes if outcome.is_meaningful]
        # A picture that is like the truth is no map, however well it follows the disparity.
        meaningful = [
            outcome for outcome in meaningful if not outcome.description.makes_map
        ] or meaningful
        if not meaningful:
            return _by_convention(self._in_right_layouts(outcomes))
        best = max(outcome.gain for outcome in meaningful)
        close = [outcome for outcome in meaningful if outcome.gain > best - CLEAR_DB]
        # A network for one picture takes a mosaic too, and makes much the same of it.
        close = [outcome for outcome in close if outcome.description.each_view] or close
        return _by_convention(self._in_right_layouts(close))

    def _in_right_layouts(self, outcomes: list[ScoredReading]) -> list[ScoredReading]:
        """This cannot tell a picture from a map, so both stay if either follows the scene."""
        if len(outcomes) < 2:
            return outcomes
        right = {outcome.layouts for outcome in outcomes if self._follows_a_shift(outcome)}
        return [outcome for outcome in outcomes if outcome.layouts in right] or outcomes

    def _run(self, description: Description, inputs: Arrays) -> NDArray[Any] | None:
        adapter = Adapter(self._module, description)
        planes = torch.tensor(graph_inputs(inputs, description)[VIEWS])
        arguments = adapter.arguments(planes)
        facts = [(tensor.shape, tensor.numpy().tobytes()) for tensor in arguments]
        key = hashlib.sha256(
            repr((facts, description.constants, description.grid)).encode()
        ).digest()
        try:
            with torch.no_grad(), attributes_restored(self._module):
                if key not in self._results:
                    self._results[key] = adapter.call_with(arguments, planes.shape[2:])
                dense = adapter.results(self._results[key], planes)[0].numpy()
            return graph_outputs({DENSE: dense}, description, planes.shape[2:])[DENSE]
        except Exception:  # the user's code may raise anything at another size
            return None

    def _outcome(self, description: Description, size: Size) -> ScoredReading | None:
        scene = KnownScene(description, size)
        if (result := self._run(description, scene.inputs)) is None:
            return None
        if description.makes_map:
            gain = LIKENESS_DB * (scene.likeness(result) - 0.5)
        else:
            gain = scene.score(result) - scene.plain_score(result)
        return ScoredReading(description, scene, result, gain)

    def _best_variant(self, reading: Reading) -> ScoredReading | None:
        """White is at 1, and views run row by row, unless another way is clearly better."""
        outcomes = (self._outcome(reading.description, s) for s in (*SCENE_SIZES, reading.size))
        if (best := next(filter(None, outcomes), None)) is None:
            return None
        size = best.scene.size
        if not self._hints.cameras and (places := _camera_places(best)):
            best = self._outcome(replace(best.description, camera_places=places), size) or best
        for vary in (self._in_levels, self._column_by_column):
            for variant in vary(best.description):
                found = self._outcome(variant, size)
                # A residual network does nothing to values far above its own, which scores 0.
                does_something = found and (found.gain > 1 or not best.is_meaningful)
                if (
                    found
                    and does_something
                    and found.is_meaningful
                    and found.gain > best.gain + CLEAR_DB
                ):
                    best = found
        return best

    def _in_levels(self, description: Description) -> Iterator[Description]:
        def in_levels(ports: Sequence[Port]) -> tuple[Port, ...]:
            return tuple(p if p.colour == "map" else replace(p, range=255) for p in ports)

        if self._hints.range is None:
            inputs = in_levels(description.inputs)
            outputs = in_levels(description.outputs)
            yield replace(description, inputs=inputs, outputs=outputs)

    def _column_by_column(self, description: Description) -> Iterator[Description]:
        def swapped(ports: Sequence[Port]) -> tuple[Port, ...]:
            first, *others = ports
            layout = re.sub("[uv]", lambda axis: "uv"[axis[0] == "u"], first.pattern)
            return replace(first, layout=layout), *others

        rows, columns = description.grid.cameras
        if rows == columns > 1 and not (self._hints.layout or self._hints.result_layout):
            inputs = swapped(description.inputs)
            outputs = swapped(description.outputs)
            yield replace(description, inputs=inputs, outputs=outputs)

    def _follows_a_shift(self, outcome: ScoredReading) -> bool:
        """In the right layouts, the result moves with the scene, whatever the weights."""
        description = outcome.description
        scale = outcome.description.scale
        ports = {port.name: port.scale for port in description.inputs[1:]}
        shift, margin = (SHIFT, BORDER) if min(outcome.scene.size) >= 4 * SHIFT else (2, 1)
        inputs = {
            name: np.roll(array, shift * ports.get(name, 1), (0, 1) if name in ports else (2, 3))
            for name, array in outcome.scene.inputs.items()
        }
        if (moved := self._run(description, inputs)) is None:
            return False
        expected = np.roll(outcome.result, shift * scale, (2, 3))
        unwrapped = slice((shift + margin) * scale, -margin * scale)
        inner = np.s_[:, :, unwrapped, unwrapped]
        details = [
            np.diff(np.nan_to_num(result[inner]), axis=3).ravel() for result in (moved, expected)
        ]
        if not all(detail.size and np.ptp(detail) for detail in details):
            return True
        return bool(np.corrcoef(*details)[0, 1] > FOLLOWS)


def _by_convention(outcomes: list[ScoredReading]) -> list[ScoredReading]:
    """Among readings that no test tells apart, those that the field's networks always mean."""

    def is_usual(description: Description) -> bool:
        grid = description.grid
        is_one_of_many = grid.view_count == 1 < grid.camera_count
        if is_one_of_many and description.scale > 1:  # as a MacPI of the result also looks
            return False
        if grid.adds_views or description.scale > 1:
            return not description.makes_map
        return description.makes_map or not is_one_of_many

    return [outcome for outcome in outcomes if is_usual(outcome.description)] or outcomes


def _camera_places(outcome: ScoredReading) -> tuple[int, ...]:
    """Where the cameras' own views reappear in the result, if that is clearly somewhere else."""
    description = outcome.description
    grid = outcome.description.grid
    if not grid.adds_views or description.makes_map or "n" in description.outputs[0].pattern:
        return ()
    cameras = luma_in(outcome.scene.inputs[VIEWS])
    result = luma_in(outcome.result)
    cells = result.reshape(*grid.result, cameras.shape[2], description.scale, -1, description.scale)
    errors = np.square(cells.mean((3, 5)) - cameras[:, :, None, None]).mean((4, 5))
    errors = np.nan_to_num(errors).reshape(*grid.cameras, -1)
    rows, columns = np.divmod(errors.argmin(2), grid.result[1])
    assumed = np.flatnonzero(grid.is_captured).reshape(*grid.cameras, 1)
    is_clear = (errors.min(2) < np.take_along_axis(errors, assumed, 2)[..., 0] / 2).any()
    places = columns[0]
    is_a_grid = (columns == places).all() and (np.diff(places) > 0).all()
    if grid.cameras[0] > 1:
        is_a_grid = is_a_grid and np.array_equal(rows.T, columns)
    return tuple(places.tolist()) if is_clear and is_a_grid else ()


def _distinct(outcomes: Sequence[ScoredReading]) -> list[ScoredReading]:
    """Of readings that make the same of the same views, the first."""
    kept: list[ScoredReading] = []
    for outcome in outcomes:
        if not any(_is_same(outcome, other) for other in kept):
            kept.append(outcome)
    return kept


def _is_same(first: ScoredReading, second: ScoredReading) -> bool:
    def facts(outcome: ScoredReading) -> tuple[Any, ...]:
        description = outcome.description
        return description.grid, description.makes_map, outcome.result.shape[:4]

    if facts(first) != facts(second):
        return False
    border = min(BORDER * first.description.scale, min(first.result.shape[2:4]) // 4)
    results = [
        outcome.result[:, :, border : -border or None, border : -border or None]
        for outcome in (first, second)
    ]
    if first.result.ndim != second.result.ndim:
        results = list(map(luma_in, results))
    return psnr(results[0], results[1], max(1, float(np.ptp(results[0])))) > SAME_DB
