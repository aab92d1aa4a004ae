"""Which files of a folder are its views, and where each sits on the grid."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from lfrt.core.errors import Error

Item = TypeVar("Item")
Numbered = dict[Path, tuple[int, ...]]

COORDINATES = re.compile(r"(_-?\d+\.\d+){2}_?$")  # the Stanford archive appends camera positions
# As whole words only: "conference" and "display" name scenes.
COMPANIONS = re.compile(
    r"(?<![a-z])(gt)?(depth|disp(arit(y|ie))?|mask|preview|thumb(nail)?|normal|conf(idence)?)"
    r"(map)?s?(?![a-z])"
)
# A minus after a letter, a digit or a dot only separates: view-1-2 has no negative number.
NUMBER = re.compile(r"(?:(?<![a-z\d.])[-+])?\d+")
AXIS_LETTER_NUMBER = re.compile(r"(?:(?<![\d.])[-+])?\d+")  # u-1_v0, where others have no minus
ROW_AND_COLUMN = re.compile(
    r"^view_-?\d+_-?\d+$|(?<![a-z])(r|row|u|y|c|col|column|x)\W?_?\d+[\W_]*(c|col|column|v|x|r|row|y)\W?_?\d+$"
)
TWO_INDICES = re.compile(r"(?:^|[\W_])(\d+)[\W_](\d+)$")
COLUMN_FIRST = re.compile(r"(?<![a-z])(c|col|column)[\W_]*\d+[\W_]*(r|row)[\W_]*\d+$")
LONGEST_ROW = 9  # that needs no grid to be named
HOW_TO_NAME = "Name the views by row and column, as in view_00_06.png."


def arrange(folder: Path, files: Iterable[Path], grid: tuple[int, int] | None) -> list[list[Path]]:
    """Rows of view files. Numbers order the views, whatever their padding or first value."""
    files = list(files)
    if grid in (None, (2, 2)) and (corners := by_corner(files)):
        return corners
    if grid in (None, (1, 2)) and (sides := by_side(files)):
        return [sides]
    views = _largest_family(folder, files)
    fields = list(zip(*views.values(), strict=True))
    varying = [index for index, field in enumerate(fields) if len(set(field)) > 1]
    stem = next(iter(views)).stem.lower()
    names_both = len(fields) > 1 and bool(ROW_AND_COLUMN.search(stem))  # even if it is a single row
    if len(varying) == 1 and grid is None and (pair := TWO_INDICES.search(stem)):
        # In cam0_0001, the second number is a frame's.
        start_alike = len(pair[1]) == len(pair[2]) and min(fields[-2]) == min(fields[-1])
        names_both = names_both or (start_alike and varying[0] >= len(fields) - 2)
    if len(varying) > 1 or names_both:
        row, column = varying[-2:] if len(varying) > 1 else (-2, -1)  # a counter may come first
        if COLUMN_FIRST.search(stem):
            row, column = column, row
        rows = _by_row_and_column(folder, {f: (n[row], n[column]) for f, n in views.items()})
    elif varying:
        rows = _by_count(folder, {file: (n[varying[0]],) for file, n in views.items()}, grid)
    else:
        raise Error(f"{folder} holds no numbered set of views. {HOW_TO_NAME}")
    if grid and grid != (len(rows), len(rows[0])):
        raise Error(
            f"{folder} holds {len(rows)}x{len(rows[0])} views, not {grid[0]}x{grid[1]}. "
            "Leave the grid out."
        )
    return rows


def by_corner(files: list[Path]) -> list[list[Path]] | None:
    """Four files with names like `top-left.jpg`."""
    places = itertools.product(
        ("(top|upper|up|t|u)", "(bottom|lower|down|b|l)"), ("(left|l)", "(right|r)")
    )
    patterns = [
        rf"(?<![a-z])({level}[\W_]*{side}|{side}[\W_]+{level})(?![a-z])" for level, side in places
    ]
    found = [[file for file in files if re.search(p, _words_of(file))] for p in patterns]
    each_once = len(files) == 4 and all(len(named) == 1 for named in found)
    return _in_rows([named[0] for named in found], 2) if each_once else None


def by_side(files: list[Path]) -> list[Path] | None:
    """Two files with names like `left.jpg` and `IMG_R.jpg`."""
    patterns = (r"(?<![a-z])(left|l)(?![a-z])", r"(?<![a-z])(right|r)(?![a-z])")
    found = [[file for file in files if re.search(p, _words_of(file))] for p in patterns]
    each_once = len(files) == 2 and found[0] != found[1] and all(len(named) == 1 for named in found)
    return [named[0] for named in found] if each_once else None


def _words_of(file: Path) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", file.stem).lower()


def usual_grid(cameras: int) -> tuple[int, int]:
    """A square if they fill one, and else a row. More than a row's are a square with gaps."""
    side = math.isqrt(cameras)
    return (1, cameras) if side**2 != cameras and cameras <= LONGEST_ROW else (side, side)


def _largest_family(folder: Path, files: Iterable[Path]) -> Numbered:
    """The biggest set of files whose names differ only in their numbers."""
    stems = {file: COORDINATES.sub("", file.stem.lower()) for file in files}
    families: dict[str, Numbered] = {}
    for number in (NUMBER, AXIS_LETTER_NUMBER):
        found: dict[str, Numbered] = defaultdict(dict)
        for file, stem in stems.items():
            name = number.sub("#", stem) + file.suffix.lower()
            found[name][file] = tuple(map(int, number.findall(stem)))
        families = found if len(found) < len(families) or not families else families
    if not families:
        raise Error(f"{folder} holds no images. Name the folder that has one image for each view.")
    names = [name for name in families if not COMPANIONS.search(name) and len(families[name]) > 1]
    first, *others = sorted(names or families, key=lambda name: -len(families[name]))
    if others and len(families[others[0]]) == len(families[first]) > 1:
        raise Error(
            f"{folder} holds two sets of views, {first} and {others[0]}. Keep one in each folder."
        )
    return families[first]


def _by_row_and_column(folder: Path, views: Numbered) -> list[list[Path]]:
    files = _one_each(views)
    rows, columns = (sorted(set(axis)) for axis in zip(*files, strict=True))
    for axis, numbers in (("rows", rows), ("columns", columns)):
        if not _evenly_spaced(numbers):
            raise Error(f"{folder} has only view {axis} {numbers}. Add the missing views.")
    for row, column in itertools.product(rows, columns):
        if (row, column) not in files:
            raise Error(f"{folder} lacks the view in row {row}, column {column}. Add it.")
    return [[files[row, column] for column in columns] for row in rows]


def _by_count(folder: Path, views: Numbered, grid: tuple[int, int] | None) -> list[list[Path]]:
    numbered = sorted(_one_each(views).items())
    height, width = grid or usual_grid(len(numbered))
    if height * width != len(numbered):
        shape = f"{height}x{width}" if grid else "square"
        raise Error(
            f"{folder} holds {len(numbered)} views, which do not fill a {shape} grid. "
            "Add the missing ones, or give the grid."
        )
    numbers = _in_rows([number for (number,), _ in numbered], width)
    if len(numbered) > 4 and not all(map(_evenly_spaced, [*numbers, *zip(*numbers, strict=True)])):
        raise Error(f"The view numbers in {folder} have gaps. Add the missing views.")
    return _in_rows([file for _, file in numbered], width)


def _one_each(views: Numbered) -> dict[tuple[int, ...], Path]:
    files: dict[tuple[int, ...], Path] = {}
    for file, place in views.items():
        if files.setdefault(place, file) != file:
            raise Error(
                f"{files[place]} and {file.name} are the same view. Keep one scene in each folder."
            )
    return files


def _evenly_spaced(numbers: Iterable[int]) -> bool:
    return len({after - before for before, after in itertools.pairwise(numbers)}) <= 1


def _in_rows(items: list[Item], width: int) -> list[list[Item]]:
    return [items[start : start + width] for start in range(0, len(items), width)]
