"""A researcher's module, made and called with no edit to it."""

import argparse
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lfrt.core.errors import Error, brief
from lfrt.runtime.bundle.manifest import Geometry


class OnDevice(TorchFunctionMode):
    """Whatever the code sends to a GPU goes to this device instead."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def _moved(self, value: Any) -> Any:
        to_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return self.device if to_gpu else value

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.cuda:
            return args[0].to(self.device)
        return func(
            *map(self._moved, args), **{k: self._moved(v) for k, v in (kwargs or {}).items()}
        )


class Adapted(nn.Module):
    """One tensor in. A `forward(x, info)` gets BasicLFSR's [views in, views out]."""

    def __init__(self, module: nn.Module, geometry: Geometry) -> None:
        super().__init__()
        self.module = module
        second = [*inspect.signature(module.forward).parameters.values(), None, None][1]
        wants_info = second and (_is_required(second) or "info" in second.name.lower())
        self.extra = [[geometry.views_in, geometry.views_out]] if wants_info else []

    def forward(self, x: Tensor) -> Any:
        with OnDevice(x.device):
            return self.module(x, *self.extra)


def _is_required(parameter: inspect.Parameter) -> bool:
    variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not variadic


def takes_options(factory: Callable[..., Any]) -> bool:
    """Whether it is BasicLFSR's `get_model(args)`."""
    required = [p.name for p in inspect.signature(factory).parameters.values() if _is_required(p)]
    return len(required) == 1 and required[0] in ("args", "opt", "cfg", "config")


def _guarded(model: str, action: Callable[[], Any]) -> Any:
    try:
        # Research code often parses the command line as it is imported.
        with mock.patch.object(sys, "argv", [model]), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            with OnDevice(torch.device("cpu")):
                return action()
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise Error(
            f"Cannot make {model} ({type(error).__name__}: {brief(error)}). NAME must return the "
            "network when it is called with no arguments, or with BasicLFSR's `args`."
        ) from error


def find_factory(model: str) -> Callable[..., Any]:
    """It may import what lies beside it or in the current folder."""
    where, _, name = model.rpartition(":")
    file, is_file = Path(where).resolve(), where.endswith(".py")
    sys.path[:0] = [str(folder) for folder in (file.parent, Path.cwd())[not is_file :]]

    def load() -> Any:
        if not is_file:
            return importlib.import_module(where)
        # A package of its own, so that `from .sibling import ...` works too.
        found = importlib.util.spec_from_file_location(
            f"lfrt_user_{abs(hash(file))}", file, submodule_search_locations=[str(file.parent)]
        )
        assert found and found.loader
        module = sys.modules[found.name] = importlib.util.module_from_spec(found)
        found.loader.exec_module(module)
        return module

    factory = _guarded(model, lambda: getattr(load(), name))
    if isinstance(factory, nn.Module) or not callable(factory):
        return lambda: factory
    return factory  # type: ignore[no-any-return]


def make_module(model: str, factory: Callable[..., Any], geometry: Geometry) -> nn.Module:
    options = argparse.Namespace(
        angRes_in=geometry.views_in, angRes_out=geometry.views_out, scale_factor=geometry.scale
    )
    network = _guarded(model, lambda: factory(options) if takes_options(factory) else factory())
    if not isinstance(network, nn.Module):
        raise Error(f"{model} returns a {type(network).__name__}. It must return an nn.Module.")
    while isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        network = network.module
    unwrapped: nn.Module = getattr(network, "_orig_mod", network)
    return unwrapped
