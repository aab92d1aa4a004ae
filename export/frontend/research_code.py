"""A researcher's module, made and called with no edit to it."""

import argparse
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lfrt.core.errors import Error, brief
from lfrt.export.frontend.sites import failing_line

BASICLFSR_OPTIONS = ("angRes", "angRes_in", "angRes_out", "scale_factor")


class OnDevice(TorchFunctionMode):
    """Whatever the code sends to a GPU goes to this device instead."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def _moved(self, value: object) -> Any:
        to_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return self.device if to_gpu else value

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.cuda:
            return args[0].to(self.device)
        if func is Tensor.type and "cuda" in str(args[1:]):  # as in x.type(torch.cuda.FloatTensor)
            return args[0].to(self.device, getattr(args[1], "dtype", torch.float32))
        return func(
            *map(self._moved, args), **{k: self._moved(v) for k, v in (kwargs or {}).items()}
        )


def is_required(parameter: inspect.Parameter) -> bool:
    variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not variadic


def takes_options(factory: Callable[..., Any]) -> bool:
    """Whether its one argument is an object of options, as in BasicLFSR's `get_model(args)`."""
    required = [p.name for p in inspect.signature(factory).parameters.values() if is_required(p)]
    return len(required) == 1 and required[0] in ("args", "opt", "cfg", "config")


def follows_basiclfsr(
    model: str, factory: Callable[..., Any], arguments: Mapping[str, Any]
) -> bool:
    """Whether it asks its options for the views or the scale, under BasicLFSR's names."""
    if not takes_options(factory):
        return False
    asked: list[str] = []

    class Options(argparse.Namespace):
        def __getattr__(self, name: str) -> Any:
            asked.append(name)
            raise AttributeError(name)

    with suppress(Error):
        _guarded(model, lambda: factory(Options(**arguments)))
    return factory.__name__ == "get_model" or not set(asked).isdisjoint(BASICLFSR_OPTIONS)


def _guarded(model: str, action: Callable[[], Any], seed: int = 0) -> Any:
    try:
        # Research code often parses the command line as it is imported.
        with mock.patch.object(sys, "argv", [model]), torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            with OnDevice(torch.device("cpu")):
                return action()
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        lacks_import = isinstance(error, ImportError)
        remedy = (
            "Install what it imports."
            if lacks_import
            else "Give what it needs with --arg NAME=VALUE."
        )
        raise Error(
            f"Cannot make {model}{failing_line(error)} ({type(error).__name__}: {brief(error)}). "
            f"{remedy}"
        ) from error


def find_factory(model: str) -> Callable[..., Any]:
    """It may import what lies beside it, in the current folder, or at its repository's root."""
    where, _, name = model.rpartition(":")
    file = Path(where).resolve()
    is_file = where.endswith(".py")
    root = [folder for folder in file.parents if (folder / ".git").exists()][:1]
    sys.path[:0] = map(str, [file.parent, Path.cwd(), *root] if is_file else [Path.cwd()])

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


def make_module(
    model: str, factory: Callable[..., Any], arguments: Mapping[str, Any]
) -> tuple[nn.Module, bool]:
    """The network, and whether its weights are random. BasicLFSR's `args` holds the arguments."""

    def make() -> Any:
        return (
            factory(argparse.Namespace(**arguments))
            if takes_options(factory)
            else factory(**arguments)
        )

    with (
        mock.patch.object(torch, "load", wraps=torch.load) as loads,
        mock.patch.object(torch, "manual_seed", wraps=torch.manual_seed) as seeds,
        mock.patch.object(
            nn.Module, "load_state_dict", autospec=True, side_effect=nn.Module.load_state_dict
        ) as fills,
    ):
        network = _guarded(model, make)
    if not isinstance(network, nn.Module):
        raise Error(f"{model} returns a {type(network).__name__}. It must return an nn.Module.")
    if loads.called or fills.called or not any(True for _ in network.parameters()):
        return unwrapped(network), False
    twin = _guarded(model, make, seed=1)
    pairs = zip(network.parameters(), twin.parameters(), strict=False)
    # A factory that seeds itself gives the same random weights every time.
    return unwrapped(network), seeds.call_count > 1 or (
        twin is not network and not all(a.equal(b) for a, b in pairs)
    )


def unwrapped(network: nn.Module) -> nn.Module:
    while isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        network = network.module
    inner: nn.Module = getattr(network, "_orig_mod", network)
    return inner
