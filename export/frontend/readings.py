"""Every reading of a module that fits its shapes, from the most usual."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import einops
import torch
from torch import Tensor, nn

from lfrt.core.aliases import Size
from lfrt.core.errors import Error, brief
from lfrt.core.grid import GridShape, shape_text
from lfrt.export.frontend.adapter import (
    IMAGE,
    ONE,
    Adapter,
    from_port,
    further_parameters,
    is_info,
    output_views,
)
from lfrt.export.frontend.borrowing import attributes_restored
from lfrt.export.frontend.hints import IMAGE_INPUT, MAP_INPUT, Hints
from lfrt.export.frontend.onnx_file import OnnxFile
from lfrt.export.frontend.research_code import is_required
from lfrt.export.frontend.sites import failing_line
from lfrt.model import DENSE, VIEWS, ColourKind, Constant, Description, Port

GRID_LAYOUTS = (
    "mosaic", "macpi", "stack", "b (c u v) h w", "b c u v h w", "b u v h w", "b u v c h w",
    "b c (u v) h w", "b (u v) c h w", "b u v h w c", "b c h w u v", "batch",
)  # fmt: skip
NEW_VIEW_LAYOUTS = ("b (n c) h w", "b (c n) h w", "b n c h w", "b c n h w", "(b n) c h w")
PICTURE_LAYOUTS = (IMAGE, "b h w c", "b h w", "h w")
TRIED_CAMERAS = (2, 5, 7, 3, 9, 1)
TRIED_RESULTS = (7, 8, 9, 5)
LARGEST_SCALE = 8
# No side is a multiple of 3, 5 or 7, so that a module for such a grid refuses the others.
TRIED_SIZES = ((11, 13), (16, 32), (32, 32), (32, 64), (64, 64))
RESULT_KEYS = ("sr", "out", "output", "pred", "prediction", "result")


class Reading(NamedTuple):
    description: Description
    size: Size  # of views on which it runs


class _Failure(NamedTuple):
    layers: int  # that ran before it. The one that got furthest is the true one.
    words: str


def readings_of(
    module: nn.Module, name: str, hints: Hints, sizes: Sequence[Size] = ()
) -> Iterator[Reading]:
    """Raises if there is none."""
    further = _further_arguments(module, name, hints)
    failures: list[_Failure] = []
    is_found = False
    for cameras in [hints.grids[0]] if hints.grids else [(n, n) for n in TRIED_CAMERAS]:
        for size in [*_file_sizes(module, cameras), *sizes[:1], *TRIED_SIZES]:
            has_run = False
            for candidate in _inputs(hints, cameras, further):
                result, failure = _tried(module, candidate, size)
                found = [] if failure else list(_outputs(result, candidate, hints, size))
                yield from (Reading(description, size) for description in found)
                has_run = has_run or bool(found)
                failures += [] if found else [failure or _misfit(result, candidate, hints, size)]
            is_found = is_found or has_run
            if has_run:
                break
    if not is_found:
        furthest = max(failures, key=lambda failure: failure.layers).words
        raise Error(
            f"{name} {furthest}. Set --layout, --colour, --views and --scale to what it does."
        )


def _further_arguments(module: nn.Module, name: str, hints: Hints) -> dict[str, Any]:
    """What each argument after the views is. A lone one may well be a second image."""
    parameters = further_parameters(module)
    if unknown := hints.inputs.keys() - {parameter.name for parameter in parameters}:
        raise Error(f"The `forward` of {name} has no argument {min(unknown)!r}. Check --input.")
    needed = [
        parameter.name
        for parameter in parameters
        if is_required(parameter) and not is_info(parameter)
    ]
    unexplained = [argument for argument in needed if argument not in hints.inputs]
    if len(unexplained) > 1:
        raise Error(
            f"The `forward` of {name} takes {len(needed) + 1} arguments. The first gets the views. "
            f"Say what {', '.join(unexplained)} are, each with --input NAME=image, NAME=map or "
            "NAME=VALUE. If it takes something else, wrap it in a module that makes that."
        )
    return dict.fromkeys(unexplained, IMAGE_INPUT) | dict(hints.inputs)


def _file_sizes(module: nn.Module, cameras: GridShape) -> list[Size]:
    if not (isinstance(module, OnnxFile) and module.has_one_size):
        return []
    height, width = module.shape[-2:]
    return [(height, width), (max(1, height // cameras[0]), max(1, width // cameras[1]))]


def _inputs(hints: Hints, cameras: GridShape, further: Mapping[str, Any]) -> Iterator[Description]:
    """Their outputs are still open."""
    layouts = PICTURE_LAYOUTS[:2] if cameras == ONE else GRID_LAYOUTS
    colours: Sequence[ColourKind] = [hints.colour] if hints.colour else ("luma", "rgb")
    kinds = {
        n: k for n, k in further.items() if isinstance(k, str) and k in (IMAGE_INPUT, MAP_INPUT)
    }
    values = {name: value for name, value in further.items() if name not in kinds}
    scales = dict.fromkeys([hints.scale or 1, 1, 2, 4]) if kinds else [1]
    forms: Sequence[Any] = ("python", "tensor", "plane") if values else ("python",)
    result = hints.grids[1] if hints.grids else (7, 7) if cameras == (2, 2) else cameras
    for layout, colour in itertools.product([hints.layout] if hints.layout else layouts, colours):
        port = Port(VIEWS, layout, colour, hints.range or 1)
        if not (hints.layout or _is_plausible(port)) or (
            colour == "rgb" and "c" not in port.pattern
        ):
            continue
        for scale, form in itertools.product(scales, forms):
            images = [
                Port(name, IMAGE, "map" if kind == MAP_INPUT else colour, port.range, scale)
                for name, kind in kinds.items()
            ]
            yield Description(
                _plainly(cameras),
                _plainly(result),
                inputs=(port, *images),
                camera_places=hints.cameras,
                constants=tuple(Constant(name, value, form) for name, value in values.items()),
            )


def _is_plausible(port: Port) -> bool:
    """Only colour is ever kept on the last axis."""
    return port.channels > 1 or not port.pattern.endswith("c")


def _plainly(shape: GridShape) -> int | GridShape:
    return shape[0] if shape[0] == shape[1] else shape


class _LayerCounter(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count += getattr(func, "__name__", "").startswith(("conv", "linear"))
        return result


def _input_in_words(candidate: Description) -> str:
    port = candidate.inputs[0]
    return (
        f"{shape_text(candidate.grid.cameras)} views as {port.colour} in the layout {port.layout!r}"
    )


def _tried(module: nn.Module, candidate: Description, size: Size) -> tuple[Any, _Failure | None]:
    planes = torch.rand(candidate.cameras, candidate.planes, *size, generator=torch.Generator())
    layers = _LayerCounter()
    try:
        with torch.no_grad(), attributes_restored(module), layers:
            return Adapter(module, candidate).call(planes), None
    except Exception as error:  # the user's code may raise anything
        words = f"fails on {_input_in_words(candidate)}{failing_line(error)} ({brief(error, 160)})"
        return None, _Failure(layers.count, words)


def _misfit(result: object, candidate: Description, hints: Hints, size: Size) -> _Failure:
    shapes = ", ".join(str(tuple(tensor.shape)) for _, tensor in _tensors(result, hints.key))
    shapes = shapes or f"a {type(result).__name__} with no such tensor"
    return _Failure(
        2**62, f"returns {shapes} for {_input_in_words(candidate)}, of {size[1]}x{size[0]}"
    )


def _tensors(result: object, key: str | int | None) -> list[tuple[Any, Tensor]]:
    """Where just one has a usual name for a result, that is the result."""
    if isinstance(result, Tensor):
        return [(None, result)]
    if isinstance(result, Mapping):
        items = list(result.items())
    else:
        items = list(enumerate(result)) if isinstance(result, list | tuple) else []
    found = [(k, v) for k, v in items if isinstance(v, Tensor) and key in (None, k, str(k))]
    named = [item for item in found if str(item[0]).lower() in RESULT_KEYS]
    return named if len(named) == 1 else found


def _outputs(
    result: object, candidate: Description, hints: Hints, size: Size
) -> Iterator[Description]:
    first = candidate.inputs[0]
    cameras = candidate.grid.cameras
    grids = [candidate.grid.result]
    if not hints.grids and cameras != ONE:
        grids += [cameras, *((n, n) for n in TRIED_RESULTS if n > cameras[0])]
    scales = [hints.scale] if hints.scale else range(1, LARGEST_SCALE + 1)
    shapes = itertools.product(dict.fromkeys([*grids, ONE]), scales)
    for (views, scale), (key, tensor) in itertools.product(shapes, _tensors(result, hints.key)):
        try:
            sized = _with_result(candidate, views, scale, hints)
        except Error:  # the cameras cannot stand on that grid
            continue
        layouts = [first.layout, *GRID_LAYOUTS] if views != ONE else [*PICTURE_LAYOUTS]
        layouts += NEW_VIEW_LAYOUTS if sized.grid.adds_views and scale == 1 else ()
        colours: Sequence[ColourKind] = [first.colour, "luma" if first.colour == "rgb" else "rgb"]
        for layout in [hints.result_layout] if hints.result_layout else dict.fromkeys(layouts):
            for colour in colours:
                port = Port(DENSE, layout, colour, first.range, key=key)
                if not (hints.result_layout or layout == first.layout or _is_plausible(port)):
                    continue
                if not _fits(tensor, port, output_views(port, sized), scale, size):
                    continue
                ports = [] if hints.result == "map" else [port]
                if port.channels == 1 and hints.result != "picture":
                    # One plane of a view's own size, from many views, is most often a disparity.
                    is_usual = views == ONE != cameras and scale == 1
                    ports.insert(
                        0 if is_usual else len(ports), replace(port, colour="map", range=1)
                    )
                yield from (replace(sized, outputs=(output,)) for output in ports)


def _with_result(candidate: Description, views: GridShape, scale: int, hints: Hints) -> Description:
    cameras = candidate.grid.cameras
    places = hints.cameras if views != ONE else ()
    is_uneven = 1 < cameras[0] < views[0] and (views[0] - 1) % (cameras[0] - 1)
    if is_uneven and not places:  # a start, from which the cameras are looked for
        places = tuple(round(n * (views[0] - 1) / (cameras[0] - 1)) for n in range(cameras[0]))
    runs_on_each = (
        views == cameras == ONE and hints.views in (None, "each") and not candidate.inputs[1:]
    )
    return replace(
        candidate,
        views_out=_plainly(views),
        scale=scale,
        camera_places=places,
        each_view=runs_on_each,
    )


def _fits(tensor: Tensor, port: Port, views: GridShape, scale: int, size: Size) -> bool:
    expected = (views[0] * views[1], port.channels * scale**2, *size)
    if tensor.numel() != torch.Size(expected).numel():
        return False
    try:
        return from_port(tensor, port, views, scale).shape == expected
    except (einops.EinopsError, RuntimeError):
        return False
