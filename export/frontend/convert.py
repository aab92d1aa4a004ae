"""From a source to rewritten graphs, each with the frame sizes for which it is known to be
right."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from lfrt.core.errors import Error, brief
from lfrt.export.checks.cases import Case, generated_case
from lfrt.export.frontend import symbolic
from lfrt.export.frontend.adapter import Function
from lfrt.export.frontend.composing import in_own_layout, trace_file, trace_parts
from lfrt.export.frontend.sources import OnnxFile, Source
from lfrt.export.frontend.tape.fitting import IrregularError, Size, UnsupportedError
from lfrt.export.frontend.tape.paths import Path, find_paths
from lfrt.export.frontend.tape.recording import record
from lfrt.export.frontend.tape.sites import failing_line
from lfrt.export.graph import Graph, Values, blank
from lfrt.export.planes import graph_inputs, graph_outputs, positions_input, result_names
from lfrt.export.rewrite.choice import cheaper_graph
from lfrt.model import VIEWS, Description
from lfrt.runtime.bundle.folder import Arrays
from lfrt.runtime.bundle.gates import TIED_FP32_DB
from lfrt.runtime.bundle.manifest import AS_TRACED
from lfrt.runtime.bundle.sizes import exactly, holds

CHECKED_SIZE, TRACED_SIZE, TRACED_VIEWS = (41, 31), (23, 29), 5
MULTIPLES = (1, 2, 4, 8, 16, 32)
PATCHES = (32, 64, 48, 96, 128)
MOST_GRAPHS = 4
SYMBOLIC_SECONDS = 40  # for a module that the quick tracer has already failed on
LARGEST_SYMBOLIC_PIXELS = 160 * 160


@dataclass(frozen=True)
class Converted:
    source: Source
    graph: Graph
    rewrites: Counter[str]
    sizes: str | None = None  # the condition under which it is right
    in_patches: bool = False

    @property
    def description(self) -> Description:
        return self.source.description

    @property
    def fp32_floor(self) -> float | None:
        """An arg-max or a nearest pixel may go either way at a near-tie, so PSNR judges those."""
        ties = any(
            node.operator == "ArgMax"
            or (node.operator, node.attributes.get("mode")) == ("GridSample", "nearest")
            for node in self.graph.nodes
        )
        return TIED_FP32_DB if ties else None

    def probe(self, height: int, width: int, wanted: int) -> Values:
        """Every tensor's shape, and the values of those that no pixel changes."""
        return self.graph.outline(
            _blank_inputs(self.description, self.source.size or (height, width), wanted), [VIEWS]
        )

    def run(self, inputs: Arrays, graph: Graph | None = None) -> Arrays:
        values = (graph or self.graph).run(graph_inputs(inputs, self.description))
        return graph_outputs(values, self.description, inputs[VIEWS].shape[2:4])

    def fault(self, case: Case) -> str | None:
        try:
            check = case.compare(self.run(case.reference.inputs), self.fp32_floor)
        except (Error, ValueError) as error:
            return (
                f"its graph does not run at another size ({brief(error.__cause__ or error, 160)})"
            )
        return (
            None
            if check.passed
            else f"its graph differs by {check.error:.1e} of the range on {check.case}"
        )


def _blank_inputs(description: Description, size: Size, wanted: int | None) -> Values:
    shape = (description.cameras, description.planes, *map(description.padded, size))
    return {VIEWS: blank(shape)} | positions_input(description, wanted)


def convert(
    source: Source,
    sizes: Sequence[Size] = (),
    patch: int | None = None,
    progress: Callable[[str], object] = str,
) -> list[Converted]:
    """With `sizes`, the graphs claim those only.

    With `patch`, other frames are cut into patches.
    """
    if patch:
        return [
            replace(_at_one_size(source, (patch, patch), progress), sizes=None, in_patches=True)
        ]
    general: list[Converted] = []
    try:
        progress("Finding how the network depends on the frame's size")
        general = _for_any_size(_with_multiple(source, sizes), sizes, progress)
    except IrregularError as error:
        own = own_sizes(source)
        if (
            len(own) == 1
            and isinstance(source.network, OnnxFile)
            and (freed := _freed(source, own[0]))
        ):
            return convert(freed, sizes, None, progress)
        if not sizes and len(own) == 1:
            return [replace(_at_one_size(source, own[0], progress), sizes=None, in_patches=True)]
        if not sizes:
            raise Error(
                f"{source.name} cannot be built for every frame size, because {error}. Build it "
                "for "
                "your own with --size WIDTHxHEIGHT, or for overlapping patches with --patch 32."
            ) from error
    if not sizes:
        return general
    graphs, left = [], list(dict.fromkeys(sizes))
    for converted in general:
        padded = {size: tuple(map(converted.description.padded, size)) for size in left}
        if taken := [size for size in left if holds(converted.sizes, *padded[size])]:
            graphs.append(replace(converted, sizes=exactly(padded[size] for size in taken)))  # type: ignore[misc]
            left = [size for size in left if size not in taken]
    return graphs + [_at_one_size(source, size, progress) for size in left]


def _freed(source: Source, size: Size) -> Source | None:
    """A file of one size, as a source of any size. That holds if the rewrites take every operator,
    since each of them then treats every pixel alike."""
    fixed, description = replace(source, size=size), source.description
    for converted in _rewritten(fixed, trace_file(fixed), Counter(), size):
        whole = converted.rewrites and not any(
            rule.startswith(AS_TRACED) for rule in converted.rewrites
        )
        if whole and not converted.fault(generated_case(fixed, size)):
            network: Any = copy.copy(source.network)
            network.graph = in_own_layout(converted.graph, description, None, ("given", "made"))
            network.shape = [0] * len(network.shape)
            return replace(source, network=network)
    return None


def _with_multiple(source: Source, sizes: Sequence[Size]) -> Source:
    """Find what the sides must be multiples of."""
    failures = []
    for multiple in [source.description.multiple] if source.description.multiple > 1 else MULTIPLES:
        candidate = replace(source, description=replace(source.description, multiple=multiple))
        # Sides that are odd multiples, and so show up any larger number that it needs.
        rows, columns = (multiple * (max(2, side // multiple) | 1) for side in (9, 13))
        try:
            for size in ((rows, columns + 2 * multiple), (columns + multiple, rows + multiple)):
                generated_case(candidate, size, exact=True)
            return candidate
        except Error as error:
            failures.append(error)
    if not (sizes or own_sizes(source)):  # then it is the description that is wrong
        raise failures[0]
    raise IrregularError(
        f"it runs at some sizes only: {str(failures[0]).split('. Set --layout')[0]}"
    )


def own_sizes(source: Source) -> list[Size]:
    """Up to two sizes at which it runs, among those of the usual training patches."""
    side = source.description.views_in
    stated = source.network.shape[-2:] if isinstance(source.network, OnnxFile) else []
    tried = (
        [(stated[0] // n, stated[1] // n) for n in (1, side)]
        if stated and all(stated)
        else [(n, n) for n in (16, 24, *PATCHES)]
    )
    found: list[Size] = []
    for size in tried:
        try:
            generated_case(source, size, exact=True)
            found.append(size)
        except Error:
            pass
        if len(found) == 2:
            break
    return found


def _names(description: Description) -> tuple[list[str], list[str]]:
    return list(_blank_inputs(description, (1, 1), 1)), result_names(description)


def _shapes(description: Description, size: Size) -> list[tuple[int, ...]]:
    return [array.shape for array in _blank_inputs(description, size, TRACED_VIEWS).values()]


def _for_any_size(
    source: Source, wanted: Sequence[Size], progress: Callable[[str], object]
) -> list[Converted]:
    description = source.description
    if isinstance(source.network, OnnxFile):
        return [
            _first_right(source, _rewritten(source, trace_file(source), Counter(), TRACED_SIZE))
        ]
    if description.parts:  # each is traced with symbolic sides, which no branch can depend on
        progress("Tracing each part")
        return [_first_right(source, iter([Converted(source, *trace_parts(source))]))]
    if description.takes_positions:  # their number varies too, which only a symbolic trace states
        progress("Tracing and rewriting")
        size = (description.padded(TRACED_SIZE[0]), description.padded(TRACED_SIZE[1]))
        return [
            _first_right(
                source, iter([Converted(source, *_by_pytorch(source, size, [(2, 3), (0,)], None))])
            )
        ]
    padded = [(description.padded(height), description.padded(width)) for height, width in wanted]
    try:
        paths = find_paths(
            source.adapter, partial(_shapes, description), description.multiple, padded
        )
    except IrregularError:
        raise
    except Exception as error:  # it ran on real tensors, so it wants their values
        raise Error(
            f"{source.name} needs a tensor's values in Python{failing_line(error)} "
            f"({brief(error, 120)}). "
            "Use tensor operations only, such as torch.where in place of a branch."
        ) from error
    if wanted:
        paths = [path for path in paths if any(holds(path.condition, *size) for size in padded)]
    graphs, failures = [], []
    for path in paths[:MOST_GRAPHS]:
        own = replace(source, decisions=path.decisions, granularity=path.granularity)
        progress(
            "Tracing and rewriting"
            + (f", for frames where {path.condition}" if path.condition else "")
        )
        try:
            graphs.append(
                replace(
                    _first_right(own, _candidates(own, path, bool(wanted))), sizes=path.condition
                )
            )
        except IrregularError as error:
            failures.append(error)
    if failures and not graphs:
        raise failures[0]
    return graphs


def _first_right(source: Source, candidates: Iterator[Converted]) -> Converted:
    case, fault = generated_case(source, CHECKED_SIZE), None
    for converted in candidates:
        if not (fault := converted.fault(case)):
            return converted
    raise IrregularError(f"{fault}, as with randomness or state")


def _candidates(source: Source, path: Path, hurried: bool) -> Iterator[Converted]:
    """From the quickest to make. Raises IrregularError when there is no other way left."""
    description, reason = source.description, path.irregular
    if not (reason or _searches(path)):
        try:
            shapes = _shapes(description, path.sizes[0])
            graph, unfitted = record(
                source.adapter, shapes, _names(description), path.fits, source.decisions
            )
            made = False
            for converted in _rewritten(source, graph, Counter(), path.sizes[0], unfitted):
                made = True
                yield converted
            if not made:
                line = next(iter(unfitted.values()))
                raise IrregularError(
                    f"it loops over pixels in Python at {line}, and not just to change their layout"
                )
        except UnsupportedError as error:
            reason = f"lfrt has no general form of {error}"
    example = path.example if path.decisions else tuple(map(description.padded, TRACED_SIZE))
    if path.grows or math.prod(example) > LARGEST_SYMBOLIC_PIXELS or (hurried and reason):
        raise IrregularError(
            reason or "its graph holds at one size only, as with randomness or state"
        )
    try:
        graph, lowered = _by_pytorch(source, (example[0], example[1]), [(2, 3)], SYMBOLIC_SECONDS)
    except Error as error:
        raise IrregularError(
            f"{reason or 'of its Python code'}. {str(error).rstrip('.')}"
        ) from error
    yield from _rewritten(source, graph, lowered, path.sizes[0])


def _searches(path: Path) -> bool:
    """A patch search is lowered from PyTorch's own trace."""
    return {"aten.max.dim", "aten.gather.default"} <= {key[1] for key in path.calls}


def _by_pytorch(
    source: Source, size: Size, varying: symbolic.Varying, seconds: float | None
) -> tuple[Graph, Counter[str]]:
    inputs, outputs = _names(source.description)
    noise = np.random.default_rng(0).random(_shapes(source.description, size)[0], np.float32)
    arguments = [
        torch.tensor(a)
        for a in (noise, *positions_input(source.description, TRACED_VIEWS).values())
    ]
    adapter = source.adapter
    traced, lowered = symbolic.trace(
        Function(adapter, adapter), arguments, varying and varying[: len(inputs)], seconds
    )
    graph = Graph(inputs=inputs, outputs=outputs)
    graph.spliced(traced, inputs, outputs)
    return graph, lowered


def _rewritten(
    source: Source,
    graph: Graph,
    fired: Counter[str],
    size: Size,
    unfitted: Sequence[str] | dict[str, str] = (),
) -> Iterator[Converted]:
    """The cheaper of the rewritten graph and the traced one, and then the other."""

    def inputs_at(size: Size) -> Values:
        return _blank_inputs(source.description, size, 2)

    step = max(source.granularity, source.description.multiple)
    for each, rules in cheaper_graph(
        graph, inputs_at, size, step, set(unfitted), fixed=source.size is not None
    ):
        yield Converted(source, each, fired + rules)


def _at_one_size(source: Source, size: Size, progress: Callable[[str], object]) -> Converted:
    progress(f"Tracing at {size[1]}x{size[0]}")
    source = replace(source, size=size)
    description, case, fired = source.description, generated_case(source, size), Counter[str]()
    if isinstance(source.network, OnnxFile):
        graph = trace_file(source)
    else:
        try:
            graph = record(source.adapter, _shapes(description, size), _names(description), {})[0]
        except Exception:  # PyTorch's own exporter has more operators, and names the true cause
            graph, fired = _by_pytorch(source, size, None, None)
    fault = None
    for converted in _rewritten(source, graph, fired, size):
        if not (fault := converted.fault(case)):
            return replace(converted, sizes=exactly([size]))
    raise Error(f"{source.name} cannot be built: {fault}. Look for randomness, or for state.")
