"""From a source to rewritten graphs, each with the frame sizes for which it is known to be
right."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from lfrt.core.aliases import Progress, Size
from lfrt.core.errors import Error, brief
from lfrt.core.limits import MAX_SIDE
from lfrt.export.checks.cases import generated_case, generated_views, with_images
from lfrt.export.frontend.borrowing import attributes_restored
from lfrt.export.frontend.composing import Traced, in_module_layout, trace_source, traced_size
from lfrt.export.frontend.converted import Converted
from lfrt.export.frontend.evidence import fault, with_evidence
from lfrt.export.frontend.onnx_file import FILE_INPUT, FILE_OUTPUT, OnnxFile, is_of_one_size
from lfrt.export.frontend.sites import failing_line
from lfrt.export.frontend.sources import Source
from lfrt.export.frontend.tracing.sides import IrregularError
from lfrt.export.frontend.tracing.tape import UnsupportedError, ValuesNeededError
from lfrt.export.planes import blank_inputs, graph_inputs
from lfrt.export.rewrite.choice import LARGEST_PROBE, cheaper_graph, unrolled_line
from lfrt.graphs.evaluation import GraphError
from lfrt.graphs.graph import to_proto
from lfrt.runtime.bundle.manifest import AS_TRACED
from lfrt.runtime.bundle.sizes import exactly, holds

MULTIPLES = (1, 2, 4, 8, 16, 32)
PATCHES = (16, 24, 32, 64, 48, 96, 128)
REWRITTEN_SIZE = (9, 11)  # the rewrites hold an index for every value of a tensor
CAMERA_SIZES = ((512, 512), (1080, 1920), (720, 1280), (376, 541), (2160, 3840), (64, 64))
SIDES = (*range(8, 41), 48, 63, 64, 65, 96, 100, 128, 256, 376, 512, 541, 720, 1080, 1920, 4096)
MAX_GRAPHS = 4
MAX_TRACES = 12


def convert(
    source: Source, sizes: Sequence[Size] = (), patch: int | None = None, progress: Progress = str
) -> list[Converted]:
    """With `sizes`, the graphs claim those only. With `patch`, frames are cut into patches."""
    if patch:
        return [_in_patches(source, (patch, patch), progress)]
    if sizes:
        return _for_these_sizes(source, list(dict.fromkeys(sizes)), progress)
    if is_of_one_size(source.network):
        [size] = fixed_sizes(source)[:1]
        if not (dynamic := _make_size_dynamic(source, size)):
            return [_in_patches(source, size, progress)]
        source = dynamic
    try:
        return _for_any_size(source, (), progress)
    except IrregularError as error:
        if len(working_sizes := fixed_sizes(source)) == 1:
            return [_in_patches(source, working_sizes[0], progress)]
        if isinstance(error.__cause__, ValuesNeededError):  # would one size do any better?
            _traced(replace(source, size=working_sizes[0]), working_sizes[0])
        raise Error(
            f"{source.name} cannot be built for every frame size, because {error}. Build it for "
            "your own with --size WIDTHxHEIGHT, or for overlapping patches with --patch 32."
        ) from error


def _for_these_sizes(source: Source, sizes: list[Size], progress: Progress) -> list[Converted]:
    """A large frame gets a general graph if there is one, since only that can be tiled."""
    description = source.description
    is_general = description.parts or description.takes_positions
    wanted = [size for size in sizes if is_general or math.prod(size) > LARGEST_PROBE]
    try:
        general = _for_any_size(source, wanted, progress) if wanted else []
    except IrregularError:
        general = []
    graphs = []
    for converted in general:
        padded = {
            (h, w): (converted.description.padded(h), converted.description.padded(w))
            for h, w in sizes
        }
        if taken := [size for size in sizes if holds(converted.sizes, *padded[size])]:
            graphs.append(replace(converted, sizes=exactly(padded[size] for size in taken)))
            sizes = [size for size in sizes if size not in taken]
    return graphs + [_at_one_size(source, size, progress) for size in sizes]


def _in_patches(source: Source, size: Size, progress: Progress) -> Converted:
    return replace(_at_one_size(source, size, progress), sizes=None, in_patches=True)


def _at_one_size(source: Source, size: Size, progress: Progress) -> Converted:
    progress(f"Tracing at {size[1]}x{size[0]}")
    source = replace(source, size=size)
    _refuse_state(source, size)
    found = None
    try:
        for converted in _rewritten(source, _traced(source, size), size):
            if not (found := fault(converted, size)):
                return replace(converted, sizes=exactly([size]))
    except IrregularError as error:
        found = str(error)
    raise Error(f"{source.name} cannot be built, because {found}.")


def _traced(source: Source, size: Size) -> Traced:
    """Raises IrregularError where a trace for one size might do better."""
    try:
        return trace_source(source, size)
    except (Error, IrregularError):
        raise
    except ValuesNeededError as error:
        if source.size is None:  # they may follow from the size alone
            raise IrregularError(f"it reads a tensor's values{failing_line(error)}") from error
        raise Error(
            f"{source.name} needs a tensor's values in Python{failing_line(error)}. Use tensor "
            "operations only, such as torch.where in place of a branch."
        ) from error
    except UnsupportedError as error:
        raise Error(
            f"{source.name} cannot be built: a graph cannot hold {error}{failing_line(error)}."
        ) from error
    except Exception as error:  # the user's code may raise anything on tensors with no values
        raise IrregularError(
            f"it cannot be traced{failing_line(error)} ({brief(error, 120)})"
        ) from error


def _rewritten(source: Source, traced: Traced, size: Size) -> Iterator[Converted]:
    """The cheaper of the rewritten graph and the traced one, and then the other."""
    step = max(source.granularity, source.description.multiple)
    inputs_at = partial(blank_inputs, source.description, wanted=2)
    if source.description.parts:  # each has been rewritten on its own
        yield Converted(source, traced.graph, traced.fired)
        return
    if not (source.size or unrolled_line(traced.graph)):
        steps = max(2, 8 // step)
        size = REWRITTEN_SIZE if step == 1 else (steps * step, (steps + 1) * step)
    try:
        graphs = cheaper_graph(traced.graph, inputs_at, size, step, fixed=source.size is not None)
    except GraphError as error:
        raise IrregularError(f"its graph does not hold at another size ({brief(error)})") from error
    for graph, rules in graphs:
        yield Converted(source, graph, traced.fired + rules)


def _for_any_size(source: Source, wanted: Sequence[Size], progress: Progress) -> list[Converted]:
    """One graph for each way through the module: for the `wanted` sizes, or else for all."""
    progress("Tracing and rewriting")
    source = _with_multiple(source)
    first = traced_size(source.description)
    _refuse_state(source, first)
    branches = _branches(source, first, wanted)
    graphs = []
    failures = []
    for traced, example in branches[:MAX_GRAPHS]:
        if traced.branch:
            progress(f"Checking it for frames where {traced.branch.condition}")
        try:
            graphs.append(_first_right(_on_branch(source, traced), traced, example))
        except IrregularError as error:
            failures.append(error)
    if failures and not graphs:
        raise failures[0]
    return graphs


def _branches(source: Source, first: Size, wanted: Sequence[Size]) -> list[tuple[Traced, Size]]:
    """Each distinct trace, with a size that takes it."""
    found = {b"": (_traced(source, first), first)}
    if (start := found[b""][0]).branch is None:
        return list(found.values())
    found = {_content(start): (start, first)}
    conditions = [start.branch.condition]
    traces = 1
    for size in _other_sizes(source, wanted, conditions):
        if traces >= MAX_TRACES:
            break
        if unrolled_line(start.graph) and math.prod(size) > LARGEST_PROBE:
            continue
        traces += 1
        try:
            traced = _traced(source, size)
        except IrregularError:  # the module may well refuse this size
            continue
        if traced.branch:
            conditions.append(traced.branch.condition)
            twin, example = found.setdefault(_content(traced), (traced, size))
            if twin is not traced and twin.branch:
                either = f"(({twin.branch.condition}) or ({traced.branch.condition}))"
                twin = twin._replace(branch=twin.branch._replace(condition=either))
                found[_content(twin)] = twin, example
    padded = [tuple(map(source.description.padded, size)) for size in wanted]
    return [
        (traced, example)
        for traced, example in found.values()
        if not padded or any(holds(traced.branch and traced.branch.condition, *s) for s in padded)
    ]


def _content(traced: Traced) -> bytes:
    return bytes(to_proto(traced.graph, {}).SerializeToString())


def _other_sizes(source: Source, wanted: Sequence[Size], conditions: list[str]) -> Iterator[Size]:
    """Those that meet none of the `conditions`, to which the caller adds as it goes. Cameras'
    sizes come first, then the usual sides and those around each number that is compared."""

    def ladder() -> Iterator[Size]:
        numbers = {int(n) for condition in conditions for n in re.findall(r"\d+", condition)}
        near = (n + step for n in numbers for step in (0, 1) if 8 <= n < MAX_SIDE)
        sides = sorted({*SIDES, *near})
        yield from sorted(itertools.product(sides, sides), key=sum)

    for height, width in wanted or itertools.chain(CAMERA_SIZES, ladder(), ladder()):
        size = source.description.padded(height), source.description.padded(width)
        if not any(holds(condition, *size) for condition in conditions):
            yield size


def _on_branch(source: Source, traced: Traced) -> Source:
    """With what the sides must be multiples of, for the branch's trace to run on them."""
    if traced.branch is None:
        return source
    for step in (n for n in MULTIPLES if n >= source.description.multiple):
        candidate = replace(source, branch=traced.branch, granularity=step)
        if _runs_on_odd_multiples(candidate, step) is None:
            return candidate
    raise IrregularError(f"it works at some sizes only, where {traced.branch.condition}")


def _first_right(source: Source, traced: Traced, example: Size) -> Converted:
    line = unrolled_line(traced.graph)
    failure = IrregularError(
        f"it loops over pixels in Python at {line}, and not just to change their layout"
    )
    for converted in _rewritten(source, traced, example):
        try:
            return with_evidence(converted, traced.graph, example)
        except IrregularError as error:
            failure = error
        except Error as error:  # the module itself fails on a thin frame
            failure = IrregularError(str(error).partition(". Set --layout")[0])
    raise failure


def _runs_on_odd_multiples(source: Source, multiple: int) -> Error | None:
    """Such sides show up any larger number that it needs. Returns the failure, if there is one."""
    rows, columns = (multiple * (max(2, side // multiple) | 1) for side in (9, 13))
    try:
        for size in ((rows, columns + 2 * multiple), (columns + multiple, rows + multiple)):
            generated_case(source, size, exact=True)
    except Error as error:
        return error
    return None


def _with_multiple(source: Source) -> Source:
    """Find what the sides must be multiples of."""
    failures = []
    stated = source.description.multiple
    for multiple in [stated] if stated > 1 else MULTIPLES:
        candidate = replace(source, description=replace(source.description, multiple=multiple))
        if not (failure := _runs_on_odd_multiples(candidate, multiple)):
            return candidate
        failures.append(failure)
    if not fixed_sizes(source):  # then it is the description that is wrong
        raise failures[0]
    cause = str(failures[0]).partition(". Set --layout")[0]
    raise IrregularError(f"it runs at some sizes only: {cause}")


def _refuse_state(source: Source, size: Size) -> None:
    """A graph has no memory of the frame before."""
    description = source.description
    views = with_images(generated_views(description, size), description)
    planes, *positions = map(torch.tensor, graph_inputs(views, description, 2).values())
    expected = source.run(planes.numpy(), *(tensor.numpy() for tensor in positions))[0]
    with torch.no_grad(), attributes_restored(source.network):
        source.adapter(1 - planes, *positions)
        again = source.adapter(planes.clone(), *positions)[0]
    if not torch.allclose(again, torch.tensor(expected), 1e-4, 1e-5, equal_nan=True):
        raise Error(
            f"{source.name} gives another result for the same frame the second time. Remove its "
            "randomness, or the state that it keeps between frames."
        )


def fixed_sizes(source: Source) -> list[Size]:
    """Up to two sizes at which it runs, among its file's or those of usual training patches."""
    tried = [(side, side) for side in PATCHES]
    if isinstance(source.network, OnnxFile) and source.network.has_one_size:
        height, width = source.network.shape[-2:]
        rows, columns = source.description.grid.cameras
        tried = list(dict.fromkeys([(height, width), (height // rows, width // columns)]))
    found: list[Size] = []
    for size in tried:
        try:
            generated_case(source, size, exact=True)
        except Error:
            continue
        found.append(size)
        if len(found) == 2:
            break
    return found


def _make_size_dynamic(source: Source, size: Size) -> Source | None:
    """A file of one size, as a source of any size. That holds if the rewrites take every operator,
    since each of them then treats every pixel alike."""
    fixed = replace(source, size=size)
    for converted in _rewritten(fixed, trace_source(fixed, size), size):
        rules = converted.rewrites
        if rules and not any(AS_TRACED in rule for rule in rules) and not fault(converted, size):
            assert isinstance(source.network, OnnxFile)
            graph = in_module_layout(
                converted.graph, source.description, None, (FILE_INPUT, FILE_OUTPUT)
            )
            return replace(source, network=OnnxFile(graph, [0] * len(source.network.shape)))
    return None
