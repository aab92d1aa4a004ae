"""Where each form applies. A rule only proposes; a proposal that changes the values is dropped."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from lfrt.export.frontend.tracing import forms
from lfrt.export.frontend.tracing.sides import example_of

MOVES = set("_unsafe_view clone expand permute reshape transpose unsqueeze view".split())
SCALES = {"div", "mul"}


class Proposal(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def _name(node: object) -> str:
    """`aten.max.dim` is "max". An unfold or a fold is known by what it was."""
    if not isinstance(node, Node):
        return ""
    return str(node.meta["was"][0] if "was" in node.meta else getattr(node.target, "_opname", ""))


def _arguments(node: Any) -> Sequence[Any]:
    return list(node.meta["was"][1] if "was" in node.meta else node.args)


def _behind(node: Any, passing: set[str]) -> Any:
    while _name(node) in passing:
        node = node.args[0]
    return node


def _shape(node: object) -> list[int]:
    return list(map(example_of, node.meta["val"].shape)) if isinstance(node, Node) else []


def search(node: Node) -> Iterator[Proposal]:
    product = _behind(node.args[0], MOVES) if node.target is torch.ops.aten.max.dim else None
    if product and _name(product) == "bmm":
        unfolded = [_behind(side, MOVES | SCALES) for side in product.args]
        if all(_name(side) == "unfold" and _arguments(side)[1] == [3, 3] for side in unfolded):
            first, second = (_arguments(side)[0] for side in unfolded)
            yield Proposal(forms.chunked_search, (second, first))
            yield Proposal(forms.chunked_search, (first, second))


def transfer(node: Node) -> Iterator[Proposal]:
    chosen = _arguments(node)[0] if _name(node) == "fold" else None
    if chosen and _name(chosen) == "gather":
        unfolded, match = (_behind(chosen.args[index], MOVES) for index in (0, 2))
        if _name(unfolded) == "unfold":
            value, _, stride = _arguments(unfolded)
            yield Proposal(forms.gathered_transfer, (value, match, _arguments(node)[1], stride[0]))


def shuffles(node: Node) -> Iterator[Proposal]:
    if _name(node) == "pixel_unshuffle" and _name(node.args[0]) == "pixel_shuffle":
        yield Proposal(torch.clone, (_arguments(node.args[0])[0],))


def grids(node: Node) -> Iterator[Proposal]:
    """On either side of a convolution over each pixel's grid of views."""
    if _name(node) not in MOVES or any(_name(reader) in MOVES for reader in node.users):
        return
    source = _behind(node, MOVES)
    before, after = _shape(source), _shape(node)
    if len(before) != 4 or len(after) != 4 or before[1] != after[1]:
        return
    is_convolved = any(_name(reader) == "convolution" for reader in node.users)
    if is_convolved and before[0] == after[2] * after[3] > 1:
        yield Proposal(forms.into_grids, (source,))
    if _name(source) == "convolution" and _name(source.args[0]) == "into_grids":
        yield Proposal(forms.out_of_grids, (source, _arguments(source.args[0])[0]))


RULES = {
    "search → in chunks of queries": search,
    "unfold, gather and fold → nine gathers and a shuffle": transfer,
    "pixel shuffle and its inverse removed": shuffles,
    "views ↔ grids → one transpose of whole channel runs": grids,
}
