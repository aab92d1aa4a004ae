"""Assertions for your own test suite. They need the `export` extra.

def test_engine():
    lfrt.testing.assert_parity("bundle/", my_module)
    lfrt.testing.assert_faster("bundle/", my_module, times=4)
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import nn

from lfrt.evaluation import timing
from lfrt.evaluation.contenders import like_bundle
from lfrt.evaluation.parity import against_source
from lfrt.export.checks.cases import generated_views, luma_in
from lfrt.export.frontend.borrowing import borrowed
from lfrt.export.frontend.discovery import source_for
from lfrt.export.frontend.sources import Source
from lfrt.runtime.bundle.folder import Bundle, open_bundle
from lfrt.runtime.bundle.gates import Check
from lfrt.runtime.loading import load


@contextmanager
def _source(bundle: Bundle, module: nn.Module) -> Iterator[Source]:
    description = bundle.manifest.description.of_the_module
    with borrowed(module):
        yield like_bundle(
            source_for(module, type(module).__name__, description=description), bundle
        )


def assert_parity(
    bundle: str | os.PathLike[str], module: nn.Module, **settings: Any
) -> list[Check]:
    """The engine matches the module at odd sizes, whole and tiled. `settings` go to `lfrt.load`."""
    __tracebackhide__ = True
    opened = open_bundle(bundle)
    with load(bundle, **settings) as engine, _source(opened, module) as source:
        checks = against_source(opened, engine, source)
    if missed := ["  ".join(check.row()) for check in checks if not check.passed]:
        raise AssertionError("\n".join([f"{engine} differs from the module:", *missed]))
    return checks


def assert_faster(
    bundle: str | os.PathLike[str],
    module: nn.Module,
    times: float = 1,
    size: tuple[int, int] = (128, 128),
    **settings: Any,
) -> float:
    """The engine is this many times as fast as the module with the paper's tiling, in this run."""
    __tracebackhide__ = True
    with load(bundle, **settings) as engine, _source(open_bundle(bundle), module) as source:
        views = luma_in(generated_views(source.description, size))
        engine.warm_up(size, dtype=np.float32, channels=None)
        ours = float(np.median(timing.milliseconds(lambda: engine(views), 0.5, least=3)))
        ratio: float = timing.paper_protocol(source, views, engine.device)["ms"] / ours
    if ratio < times:
        raise AssertionError(f"{engine} is {ratio:.2f} times as fast as the module, not {times}.")
    return ratio
