"""Where each form applies. A rule only proposes; a proposal that changes the values is dropped."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from lfrt.export.frontend.lowering import forms

Values = Mapping[Node, Any]

MOVES = set("clone contiguous expand flatten permute reshape transpose unsqueeze view".split())
SCALES = {"div", "mul"}


class Proposal(NamedTuple):
    replaces: Node
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def _name(node: Any) -> str:
    """`aten.max.dim` is "max"."""
    return getattr(getattr(node, "target", None), "__name__", "").split(".")[0]


def _behind(node: Any, passing: set[str]) -> Any:
    while _name(node) in passing:
        node = node.args[0]
    return node


def _square(*pairs: Any) -> list[int] | None:
    return [pair[0] for pair in pairs] if all(pair[0] == pair[-1] for pair in pairs) else None


def search(node: Node, values: Values) -> Iterator[Proposal]:
    product: Any = node.args[0] if _name(node) == "max" and len(node.args) > 1 else None
    if _name(product) in ("matmul", "bmm"):
        unfolded = [_behind(side, MOVES | SCALES) for side in product.args]
        if all(_name(side) == "im2col" and side.args[1] == [3, 3] for side in unfolded):
            first, second = (side.args[0] for side in unfolded)
            yield Proposal(node, forms.chunked_search, (second, first))
            yield Proposal(node, forms.chunked_search, (first, second))


def transfer(node: Node, values: Values) -> Iterator[Proposal]:
    chosen: Any = node.args[0] if _name(node) == "col2im" else None
    if _name(chosen) == "gather" and _name(unfolded := _behind(chosen.args[0], MOVES)) == "im2col":
        match, stride = _behind(chosen.args[2], MOVES), unfolded.args[4][0]
        yield Proposal(
            node, forms.gathered_transfer, (unfolded.args[0], match, node.args[1], stride)
        )


def fold(node: Node, values: Values) -> Iterator[Proposal]:
    if _name(node) == "col2im" and (layout := _square(*node.args[2:])):
        kernel, dilation, pad, stride = layout
        if dilation == 1 and not kernel % stride:
            yield Proposal(node, forms.shifted_fold, (*node.args[:2], kernel, pad, stride))


def bicubic(node: Node, values: Values) -> Iterator[Proposal]:
    if _name(node) == "upsample_bicubic2d":
        source = node.all_input_nodes[0]
        factor, rest = divmod(values[node].shape[3], values[source].shape[3])
        if factor > 1 and not rest:
            yield Proposal(node, forms.fixed_bicubic, (source, factor))


def sliding_mean(node: Node, values: Values) -> Iterator[Proposal]:
    if _name(node) == "avg_pool2d" and (side := _square(node.args[1])):
        yield Proposal(node, forms.box_filter, (node.args[0], *side))


def shuffles(node: Node, values: Values) -> Iterator[Proposal]:
    if _name(node) == "pixel_unshuffle" and _name(node.args[0]) == "pixel_shuffle":
        yield Proposal(node, torch.clone, (_behind(node, {"pixel_unshuffle"}).args[0],))


def grids(node: Node, values: Values) -> Iterator[Proposal]:
    """On either side of a convolution over each pixel's grid of views."""
    if _name(node) not in MOVES or any(_name(reader) in MOVES for reader in node.users):
        return
    source = _behind(node, MOVES)
    if any(_name(reader) == "conv2d" for reader in node.users):
        yield Proposal(node, forms.into_grids, (source,))
    if _name(source) == "conv2d" and source.args[0].target is forms.into_grids:
        yield Proposal(node, forms.out_of_grids, (source, source.args[0].args[0]))


RULES = {
    "search → in chunks of queries": search,
    "unfold, gather and fold → nine gathers and a shuffle": transfer,
    "fold → shifted cells and a shuffle": fold,
    "bicubic resize → fixed convolution": bicubic,
    "sliding mean → fixed convolution": sliding_mean,
    "pixel shuffle and its inverse removed": shuffles,
    "views ↔ grids → one transpose of whole channel runs": grids,
}
