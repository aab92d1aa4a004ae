"""What the user has said about a module, and a description in the user's own terms."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lfrt.core.errors import Error
from lfrt.core.grid import Grid, GridShape, as_shape, shape_text
from lfrt.export.frontend.adapter import check_layout
from lfrt.model import Description, Port

EACH = "each"
IMAGE_INPUT = "image"
MAP_INPUT = "map"

Views = tuple[int | GridShape, int | GridShape] | Literal["each"]


@dataclass(frozen=True)
class Hints:
    """The rest is found."""

    layout: str | None = None
    views: Views | None = None
    scale: int | None = None
    colour: Literal["luma", "rgb"] | None = None
    range: float | None = None
    result: Literal["picture", "map"] | None = None
    key: str | int | None = None
    cameras: tuple[int, ...] = ()
    result_layout: str | None = None
    inputs: Mapping[str, Any] = field(default_factory=dict)  # "image", "map" or a constant

    def __post_init__(self) -> None:
        for layout in filter(None, (self.layout, self.result_layout)):
            check_layout(layout)
        if self.colour not in (None, "luma", "rgb") or self.result not in (None, "picture", "map"):
            raise Error("--colour is luma or rgb, and --result is picture or map.")
        if any(number is not None and not number > 0 for number in (self.scale, self.range)):
            raise Error("--scale is at least 1, and --range is the value of white, such as 255.")
        if self.grids:
            Grid.of(*self.grids, self.cameras)

    @property
    def grids(self) -> tuple[GridShape, GridShape] | None:
        """Of the views that go in, and of those that come out."""
        if self.views is None:
            return None
        cameras, result = (1, 1) if isinstance(self.views, str) else self.views
        return as_shape(cameras), as_shape(result)


NO_HINTS = Hints()


def in_words(description: Description) -> str:
    def port_words(port: Port, views: GridShape) -> str:
        kind = (
            "maps" if port.colour == "map" else f"views of {port.colour} from 0 to {port.range:g}"
        )
        place = "" if port.key is None else f", item {port.key!r} of its result"
        return f"{shape_text(views)} {kind}, as {port.layout!r}{place}"

    grid = description.grid
    input_words = port_words(description.inputs[0], grid.cameras)
    for port in description.inputs[1:]:
        input_words += (
            f", and the {MAP_INPUT if port.colour == 'map' else IMAGE_INPUT} {port.name!r}"
        )
    output_words = port_words(description.outputs[0], grid.result)
    if description.scale > 1:
        output_words += f", {description.scale} times larger"
    if description.camera_places:
        output_words += f", with the cameras at {', '.join(map(str, description.camera_places))}"
    words = f"It takes {input_words}. It makes {output_words}."
    return f"{words} It runs on each view." if description.each_view else words


def as_options(description: Description) -> str:
    """The options of `lfrt build` that name this reading and no other."""
    input_port = description.inputs[0]
    output_port = description.outputs[0]
    grid = description.grid
    views = (
        EACH if description.each_view else f"{shape_text(grid.cameras)}:{shape_text(grid.result)}"
    )
    options = {
        "--views": views,
        "--cameras": ",".join(map(str, description.camera_places)) or None,
        "--scale": description.scale if description.scale > 1 else None,
        "--layout": input_port.layout,
        "--colour": input_port.colour,
        "--range": f"{input_port.range:g}",
        "--result": "map" if description.makes_map else "picture",
        "--result-layout": output_port.layout,
        "--key": output_port.key,
    }
    return shlex.join(str(w) for pair in options.items() if pair[1] is not None for w in pair)
