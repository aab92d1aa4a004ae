"""What a module takes and returns, found by trying it wherever the user has not said."""

import copy
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import einops
import torch
from torch import Tensor, nn

from lfrt.core.errors import Error, brief
from lfrt.export.frontend.adapter import IMAGE, Adapter, check_layout, from_port
from lfrt.export.frontend.research_code import is_required, unwrapped
from lfrt.export.frontend.sources import OnnxFile, Source
from lfrt.export.frontend.tape.sites import failing_line
from lfrt.model import DENSE, VIEWS, Colour, Description, Port

# From the most usual. A MacPI has a mosaic's shape, so only the user can name it.
TRIED_LAYOUTS = (
    "mosaic", "stack", "b c u v h w", "b u v h w", "b u v c h w", "b c (u v) h w",
    "b (u v) c h w", "b u v h w c", "b c h w u v", "batch",
)  # fmt: skip
TRIED_VIEWS = (2, 5, 7, 3, 9)
TRIED_SIZES = ((11, 13), (16, 24), (32, 32), (32, 64), (64, 64))
RESULT_KEYS = ("sr", "out", "output", "pred", "prediction", "result")


@dataclass(frozen=True)
class Hints:
    """What the user has said. The rest is found."""

    layout: str | None = None
    views: tuple[int, int] | None = None
    scale: int | None = None
    colour: Literal["luma", "rgb"] | None = None
    range: float | None = None
    result: Literal["picture", "map"] | None = None
    key: str | int | None = None

    def __post_init__(self) -> None:
        if self.layout is not None:
            check_layout(self.layout)
        if self.colour not in (None, "luma", "rgb") or self.result not in (None, "picture", "map"):
            raise Error("--colour is luma or rgb, and --result is picture or map.")
        if any(number is not None and not number > 0 for number in (self.scale, self.range)):
            raise Error("--scale is at least 1, and --range is the value of white, such as 255.")
        if self.views is not None:
            Description(
                *self.views,
                outputs=(Port(DENSE, colour="map" if self.result == "map" else "luma"),),
            )


def source_for(
    module: nn.Module,
    name: str,
    hints: Hints = Hints(),
    description: Description | None = None,
    sizes: Sequence[tuple[int, int]] = (),
) -> Source:
    """A copy of the module, on the CPU and ready for inference.

    It may carry its own `description`.
    """
    network = unwrapped(module)
    own = getattr(network, "description", None)
    description = description or (own if isinstance(own, Description) else None)
    try:
        network = copy.deepcopy(network).cpu().float().eval()
    except Exception as error:  # the user's code may hold anything
        raise Error(
            f"Cannot copy {name} ({brief(error)}). Remove that attribute, or detach it."
        ) from error
    if description is None:
        return Source(name, network, describe(network, name, hints, sizes))
    first = description.inputs[0]
    stated = Hints(first.layout, (description.views_in, description.views_out), description.scale)
    if any(value not in (None, getattr(stated, field)) for field, value in vars(hints).items()):
        raise Error(f"{name} states its own layout, views and scale. Leave those options out.")
    return Source(name, network, description)


def describe(
    module: nn.Module, name: str, hints: Hints, sizes: Sequence[tuple[int, int]] = ()
) -> Description:
    """The first description under which the module runs and returns a light field or a map."""
    failures: list[tuple[int, str]] = []
    for side in [hints.views[0]] if hints.views else TRIED_VIEWS:
        for size in [*_own_sizes(module, side), *TRIED_SIZES, *sizes[:1]]:
            for candidate in _inputs(module, hints, side):
                views = torch.rand(
                    candidate.cameras, candidate.planes, *size, generator=torch.Generator()
                )
                port, lines = candidate.inputs[0], _Lines()
                given = f"{side}x{side} views as {port.colour} in the layout {port.layout!r}"
                try:
                    with torch.no_grad(), lines:
                        result = Adapter(module, candidate).call(views)
                except Exception as error:  # the user's code may raise anything
                    failures.append(
                        (
                            lines.count,
                            f"fails on {given}{failing_line(error)} ({brief(error, 160)})",
                        )
                    )
                    continue
                if found := next(_outputs(result, candidate, hints, size), None):
                    return found
                shapes = ", ".join(str(tuple(t.shape)) for _, t in _tensors(result, hints.key))
                shapes = shapes or f"a {type(result).__name__} with no such tensor"
                failures.append((2**62, f"returns {shapes} for {given}, of {size[1]}x{size[0]}"))
    furthest = max(failures, key=lambda failure: failure[0])[1]
    raise Error(f"{name} {furthest}. Set --layout, --colour, --views and --scale to what it does.")


class _Lines(torch.overrides.TorchFunctionMode):
    """Counts layers, to tell which failure got furthest and so is the true one."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count += getattr(func, "__name__", "").startswith(("conv", "linear"))
        return result


def _own_sizes(module: nn.Module, side: int) -> list[tuple[int, int]]:
    if not (isinstance(module, OnnxFile) and len(module.shape) > 1 and all(module.shape[-2:])):
        return []
    rows, columns = module.shape[-2:]
    return [(rows, columns), (max(1, rows // side), max(1, columns // side))]


def _inputs(module: nn.Module, hints: Hints, side: int) -> Iterator[Description]:
    second = [*inspect.signature(module.forward).parameters.values(), None, None][1]
    takes_image = second and is_required(second) and "info" not in second.name.lower()
    colours: Sequence[Colour] = [hints.colour] if hints.colour else ("luma", "rgb")
    out, white = hints.views[1] if hints.views else side, hints.range or 1
    for layout, colour in itertools.product(
        [hints.layout] if hints.layout else TRIED_LAYOUTS, colours
    ):
        port = Port(VIEWS, layout, colour, white)
        if port.channels > 1 and "c" not in port.pattern:
            continue
        plain = Description(
            side,
            7 if side == 2 and not hints.views else out,
            inputs=(port,),
            outputs=(Port(DENSE, colour="map"),),
        )
        yield plain
        for scale in dict.fromkeys([hints.scale or 1, 1, 2, 4]) if second and takes_image else ():
            assert second
            yield replace(plain, inputs=(port, Port(second.name, IMAGE, colour, white, scale)))


def _tensors(result: Any, key: str | int | None) -> list[tuple[Any, Tensor]]:
    if isinstance(result, Tensor):
        return [(None, result)]
    items = (
        result.items()
        if isinstance(result, Mapping)
        else enumerate(result)
        if isinstance(result, list | tuple)
        else ()
    )
    found = [
        (k, v) for k, v in items if isinstance(v, Tensor) and (key is None or str(k) == str(key))
    ]
    return sorted(found, key=lambda item: str(item[0]).lower() not in RESULT_KEYS)


def _outputs(
    result: Any, given: Description, hints: Hints, size: tuple[int, int]
) -> Iterator[Description]:
    first, side = given.inputs[0], given.views_in
    sides = [given.views_out] if hints.views else [given.views_out, side, 7, 8, 9, 5]
    scales = [hints.scale] if hints.scale else range(1, 9)
    shapes = [
        *((out, scale) for out in dict.fromkeys(sides) for scale in scales),
        *((1, scale) for scale in scales),
    ]
    for (out, scale), (key, tensor) in itertools.product(shapes, _tensors(result, hints.key)):
        layouts = [first.layout, *TRIED_LAYOUTS] if out > 1 else [IMAGE, "b h w", "h w"]
        for layout, colour in itertools.product(
            layouts, dict.fromkeys([first.colour, "luma", "rgb"])
        ):
            port = Port(DENSE, layout, colour, first.range, key=key)
            if not _fits(tensor, port, out, scale, size):
                continue
            # One plane of a view's own size, from many views, is a disparity or a depth.
            is_map = (
                hints.result == "map"
                if hints.result
                else (out, scale, port.channels) == (1, 1, 1) and side > 1
            )
            try:
                yield replace(
                    given,
                    views_out=out,
                    scale=scale,
                    outputs=(replace(port, colour="map") if is_map else port,),
                )
            except Error:  # the cameras would not sit evenly on that grid
                continue


def _fits(tensor: Tensor, port: Port, side: int, scale: int, size: tuple[int, int]) -> bool:
    expected = (side**2, port.channels * scale**2, *size)
    if tensor.numel() != torch.Size(expected).numel():
        return False
    try:
        return from_port(tensor, port, side, scale).shape == expected
    except (einops.EinopsError, RuntimeError):
        return False


def in_words(description: Description) -> str:
    def words(port: Port, side: int) -> str:
        white = "" if port.colour == "map" else f" from 0 to {port.range:g}"
        place = "" if port.key is None else f", item {port.key!r} of its result"
        return (
            f"{side}x{side} "
            f"{'maps' if port.colour == 'map' else f'views of {port.colour}'}{white}, as "
            f"{port.layout!r}{place}"
        )

    images = "".join(f", and the image {port.name!r}" for port in description.inputs[1:])
    larger = f", {description.scale} times larger" if description.scale > 1 else ""
    taken, made = (
        words(description.inputs[0], description.views_in),
        words(description.outputs[0], description.views_out),
    )
    return f"It takes {taken}{images}. It makes {made}{larger}."
