"""Findings as one file, with the pictures compressed to fit a budget."""

import base64
import itertools
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from string import Template
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from lfrt.core import disparity
from lfrt.core.colour import from_unit
from lfrt.core.crops import luma_of
from lfrt.core.display.parallax import parallax_of
from lfrt.report.findings import Findings

BYTES_A_PIXEL = 52  # of all the pictures together, as text: 13.6 MB for 512x512 views
LEAST_BYTES = 4_000_000
QUALITIES = (95, 90, 85, 80, 70, 60, 45, 30, 15, 1)
FULL_SCALE_PERCENTILE = 99.5
LEAST_ERROR_SCALE = 0.05 / 255  # or mere rounding would fill a map, and the budget, with noise
BAD_DISPARITY = 0.07  # as in the HCI benchmark's BadPix
THUMBNAIL_SIDE = 400
BYTE = np.dtype(np.uint8)


def render(findings: Findings) -> str:
    fields = findings.light_fields
    rows, columns, height, width = fields["lfrt"].shape[:4]
    scales = {name: _full_scale(error) for name, error in findings.errors.items()}
    largest = {name: np.abs(error).max((2, 3)) for name, error in findings.errors.items()}
    # PyTorch's picture is the engine's less this signed difference, so no compression lies between
    # them. It is stored on a scale that is fine near zero, and still holds the largest.
    reach = max(
        1.0, float(np.arcsinh(np.max(largest.get("PyTorch", 0)) / scales.get("PyTorch", 1)))
    )
    errors = (
        0.5 + np.arcsinh(e / scales[n]) / (2 * reach) if n == "PyTorch" else np.abs(e) / scales[n]
        for n, e in findings.errors.items()
    )
    pictures = _within_budget([from_unit(stack, BYTE) for stack in (*fields.values(), *errors)])
    data = findings.facts | {
        "rows": rows,
        "columns": columns,
        "width": width,
        "height": height,
        "inputs": {
            name: _encoded(_thumbnail(view), 85) for name, view in _outer_views(findings.cameras)
        },
        "views": dict(zip(fields, pictures, strict=False)),
        "errors": dict(zip(scales, pictures[len(fields) :], strict=True)),
        "error_scales": scales,
        "error_reach": reach,
        "largest_errors": {name: each.tolist() for name, each in largest.items()},
        "disparity": _consistency(fields) if columns > 2 and rows in (1, columns) else None,
    }
    assets = {
        name: files(__package__).joinpath(f"page.{name}").read_text("utf-8")
        for name in ("html", "css", "js")
    }
    # With no "<" in the data, no name can end its script element.
    return Template(assets.pop("html")).substitute(
        assets, data=json.dumps(data).replace("<", "\\u003c")
    )


def _outer_views(cameras: NDArray[Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """The corners of a grid, or the ends of a row or a column, by their names."""
    rows = {"top": 0, "bottom": -1} if cameras.shape[0] > 1 else {"": 0}
    columns = {"left": 0, "right": -1} if cameras.shape[1] > 1 else {"": 0}
    for row, column in itertools.product(rows, columns):
        yield f"{row} {column}".strip() or "only", cameras[rows[row], columns[column]]


def _full_scale(error: NDArray[Any]) -> float:
    """A few large errors would leave the rest of a map black."""
    top = np.percentile(np.abs(error[:, :, ::4, ::4]), FULL_SCALE_PERCENTILE)
    return max(float(top), LEAST_ERROR_SCALE)


def _thumbnail(view: NDArray[Any]) -> NDArray[Any]:
    shrink = min(1, THUMBNAIL_SIDE / max(view.shape[:2]))
    return cv2.resize(
        from_unit(view, BYTE), None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA
    )


def _encoded(picture: NDArray[Any], quality: int) -> str:
    as_opencv = picture[..., ::-1] if picture.ndim == 3 else picture
    data = cv2.imencode(".webp", as_opencv, [cv2.IMWRITE_WEBP_QUALITY, quality])[1]
    return f"data:image/webp;base64,{base64.b64encode(data.tobytes()).decode()}"


def _within_budget(stacks: list[NDArray[Any]]) -> list[list[str]]:
    """One quality for all, so that a wipe compares like with like."""
    rows, columns, height, width = stacks[0].shape[:4]
    budget = max(LEAST_BYTES, BYTES_A_PIXEL * height * width)
    with ThreadPoolExecutor() as pool:

        def encoded(views: Any, quality: int) -> list[str]:
            return list(pool.map(lambda view: _encoded(view, quality), views))

        for quality in QUALITIES:
            sample = encoded([stack[rows // 2, 0] for stack in stacks], quality)
            if rows * columns * sum(map(len, sample)) > budget and quality != QUALITIES[-1]:
                continue
            pictures = [encoded(stack.reshape(-1, *stack.shape[2:]), quality) for stack in stacks]
            if sum(len(picture) for stack in pictures for picture in stack) <= budget:
                break
    return pictures


def _consistency(fields: dict[str, NDArray[Any]]) -> dict[str, Any]:
    rough = parallax_of(fields["lfrt"])
    swept = min(-3, rough.low - 1), max(3, rough.high + 1)
    maps = {
        n: disparity.estimate(luma_of(fields[n]), *swept) for n in ("lfrt", "Truth") if n in fields
    }
    low, high = np.add(np.percentile([*maps.values()][-1], (1, 99)), (-0.1, 0.1))
    shades = {name: from_unit((each - low) / (high - low), BYTE) for name, each in maps.items()}
    found: dict[str, Any] = {
        "range": [float(low), float(high)],
        "near": rough.near,
        "levels": _encoded(shades["lfrt"], 95),
        "maps": {
            n: _encoded(cv2.applyColorMap(s, cv2.COLORMAP_VIRIDIS)[..., ::-1], 85)
            for n, s in shades.items()
        },
    }
    if "Truth" in maps:
        apart = np.abs(maps["lfrt"] - maps["Truth"])
        found |= {"median": float(np.median(apart)), "bad": float(np.mean(apart > BAD_DISPARITY))}
    return found
