"""The ways through a module that frames of different sizes take, each with its condition."""

import ast
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lfrt.export.frontend.tape.fitting import Fit, IrregularError, Size, agrees, fit
from lfrt.export.frontend.tape.running import Run, TooLongError, run_blank
from lfrt.export.frontend.tape.sites import Key, line_of
from lfrt.runtime.bundle.sizes import holds

Shapes = Callable[[Size], Sequence[Sequence[int]]]

# No side is another's multiple, and they differ by amounts that tell H, W and H·W apart.
FITTED_SIZES = ((9, 11), (13, 18), (20, 15))
SURVEYED_SIZES = ((64, 64), (1080, 1920), (4099, 37), (30, 4096), (255, 322), (5, 4))
SIDES = (*range(4, 41), 48, 63, 64, 65, 96, 100, 128, 256, 376, 512, 541, 720, 1080, 1920, 4096)
MOST_OPERATIONS = 30_000
MOST_SYMBOLIC_OPERATIONS = 1500  # PyTorch's own exporter would take minutes for more
MOST_PATHS, GRANULARITIES = 24, (1, 2, 4, 8, 16, 32)


@dataclass
class Path:
    conditions: list[str]  # any of them leads here; "True" if every size does
    decisions: dict[Key, bool]  # those that depend on the size
    sizes: Sequence[Size]  # at which it was run, under those decisions
    granularity: int  # it runs, under those decisions, on sides that this divides
    example: Size  # a size that takes this path by itself
    calls: dict[Key, Sequence[Any] | None] = field(
        default_factory=dict
    )  # each one's fitted arguments
    loops: set[Any] = field(default_factory=set)  # sites that run more often on larger frames
    grows: bool = False  # one of those is a real loop, and no slice that PyTorch left out
    irregular: str = ""  # why some argument follows no fit, if one does not

    @property
    def condition(self) -> str | None:
        return (
            None
            if "True" in self.conditions
            else " or ".join(f"({c})" if len(self.conditions) > 1 else c for c in self.conditions)
        )

    @property
    def fits(self) -> dict[Key, Sequence[Any] | None]:
        return {
            k: v for k, v in self.calls.items() if v is None or any(isinstance(a, Fit) for a in v)
        }


def find_paths(
    module: nn.Module, shapes: Shapes, multiple: int, wanted: Sequence[Size] = ()
) -> list[Path]:
    """Raises IrregularError if the module depends on the size in a way that cannot be stated."""
    paths: list[Path] = []
    first = _rounded(FITTED_SIZES, multiple)[0]
    budget, explored, too_long = MOST_OPERATIONS, 0, math.inf
    samples = [first, *wanted, *(_rounded([size], multiple)[0] for size in SURVEYED_SIZES)]
    for size in itertools.chain(samples, _uncovered(paths, multiple)):
        if math.prod(size) >= too_long:  # the budget would end that run as well
            explored += not any(holds(path.condition, *size) for path in paths)
            continue
        known = next((path for path in paths if holds(path.condition, *size)), None)
        try:
            run = run_blank(module, shapes(size), budget=budget, survey=size != first)[0]
        except Exception as error:  # the user's code may refuse a size, or loop for too long
            if size == first:
                raise
            explored += not known
            too_long = math.prod(size) if isinstance(error, TooLongError) else too_long
        else:
            if size == first:
                budget = 3 * len(run.calls) + 3000
            if known is None:
                explored, known = explored + 1, _follow(module, shapes, multiple, run, size)
                twin = next(
                    (p for p in paths if p.calls == known.calls and not known.irregular), None
                )
                if twin:
                    twin.conditions += known.conditions
                else:
                    paths.append(known)
                known = twin or known
            _compare(known, run, size)
            if known.irregular and len(known.calls) > MOST_SYMBOLIC_OPERATIONS:
                raise IrregularError(known.irregular)
        if explored >= MOST_PATHS:
            break
    return paths


def _rounded(sizes: Sequence[Size], multiple: int) -> list[Size]:
    """To multiples. Small ones stay distinct."""
    if multiple > 2 and sizes is FITTED_SIZES:
        least = max(2, 8 // multiple)
        return [
            ((least + a) * multiple, (least + b) * multiple) for a, b in ((0, 1), (1, 4), (3, 2))
        ]
    return [(-(-h // multiple) * multiple, -(-w // multiple) * multiple) for h, w in sizes]


def _uncovered(paths: list[Path], multiple: int) -> Iterator[Size]:
    """Sizes that no path so far takes, among usual ones and those around each number compared."""
    if any(path.condition is None for path in paths):
        return
    numbers = {int(n) for path in paths for n in re.findall(r"\d+", path.condition or "")}
    sides = sorted({*SIDES, *(n + step for n in numbers for step in (0, 1) if 4 <= n <= 16384)})
    for size in sorted(set(_rounded(list(itertools.product(sides, sides)), multiple)), key=sum):
        if not any(holds(path.condition, *size) for path in paths):
            yield size


def _follow(module: nn.Module, shapes: Shapes, multiple: int, run: Run, example: Size) -> Path:
    """Run the same way at three small sizes, and fit every number that varies."""
    forced = {key: decision.outcome for key, decision in run.decisions.items()}
    for granularity in (step for step in GRANULARITIES if step >= multiple):
        sizes = _rounded(FITTED_SIZES, granularity)
        try:
            runs = [
                run
                if size == example
                else run_blank(module, shapes(size), forced, budget=MOST_OPERATIONS)[0]
                for size in sizes
            ]
            break
        except TooLongError:
            raise
        except Exception:  # this way through the module does not work at these sizes
            continue
    else:
        line = line_of(next(iter(run.decisions))) if run.decisions else "its start"
        raise IrregularError(f"it works at some sizes only, from {line}")
    sides = [fit([each.sides.get(key) for each in runs], sizes) for key in runs[0].sides]
    path = Path([], {}, sizes, granularity, example)
    terms = []
    for key, (formula, outcome) in runs[0].decisions.items():
        used = [sides[int(index)] for index in re.findall(r"{(\d+)}", formula)]
        if any(side is None for side in used):
            raise IrregularError(f"it compares a size that lfrt cannot state, at {line_of(key)}")
        term = ast.unparse(ast.parse(formula.format(*sides)))
        if any(isinstance(side, Fit) for side in used) and not _always(term, outcome, multiple):
            terms.append(term if outcome else f"not {term}")
            path.decisions[key] = outcome
    path.conditions = [" and ".join(dict.fromkeys(terms)) or "True"]
    path.loops = {
        site for each in runs for site in each.counts if len({r.counts[site] for r in runs}) > 1
    }
    path.grows = any(len({each.counts[site] for each in runs}) == len(runs) for site in path.loops)
    for key, arguments in runs[0].calls.items():
        seen = [each.calls.get(key, ()) for each in runs]
        loops = key[:2] in path.loops or any(len(each) != len(arguments) for each in seen)
        fitted = (
            None
            if loops
            else [
                fit(values, sizes) if values[0] is not None else 0
                for values in zip(*seen, strict=True)
            ]
        )
        if fitted is not None and None in fitted:
            path.irregular = (
                path.irregular or f"a number follows the size irregularly, at {line_of(key)}"
            )
            fitted = None
        path.calls[key] = fitted
    return path


def _always(term: str, outcome: bool, multiple: int) -> bool:
    """For a check such as `a.shape == b.shape` or `h % 2 == 0`, which no frame fails."""
    comparison = ast.parse(term, mode="eval").body
    assert isinstance(comparison, ast.Compare)
    left, right = ast.unparse(comparison.left), ast.unparse(comparison.comparators[0])
    sizes = _rounded(
        [*FITTED_SIZES, *SURVEYED_SIZES, *((n, n + 1) for n in range(1, 65))], multiple
    )
    return (
        all(holds(f"{left} == {right}", *size) for size in sizes)
        and holds(term, *sizes[0]) == outcome
    )


def _compare(path: Path, run: Run, size: Size) -> None:
    """The run must be the one that the path foretells."""
    for key in run.calls.keys() ^ path.calls.keys():
        if key[:2] not in path.loops and not _moves(key):
            raise IrregularError(
                f"it does other things on {size[1]}x{size[0]} views than on small ones, at "
                f"{line_of(key)}"
            )
    for key, fitted in path.calls.items():
        seen = run.calls.get(key)
        if fitted is None or seen is None:
            continue
        if len(seen) != len(fitted) or not all(
            v is None or agrees(f, v, size) for f, v in zip(fitted, seen, strict=True)
        ):
            path.irregular = (
                path.irregular or f"a number follows the size irregularly, at {line_of(key)}"
            )
    if any(
        key[:2] not in path.loops
        for key in run.calls.keys() ^ path.calls.keys()
        if not _copies(key)
    ):
        path.irregular = path.irregular or f"it slices otherwise on {size[1]}x{size[0]} views"


def _copies(key: Key) -> bool:
    """PyTorch itself chooses among these, by the strides that a size happens to give."""
    return key[1].split(".")[1] in (
        "clone",
        "view",
        "_unsafe_view",
        "alias",
        "detach",
        "lift_fresh",
    )


def _moves(key: Key) -> bool:
    """Indexing leaves out a slice that happens to take a whole axis."""
    return _copies(key) or key[1] == "aten.slice.Tensor"
