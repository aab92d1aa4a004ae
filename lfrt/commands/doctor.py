"""`lfrt doctor`: what works on this machine, and what to do about the rest."""

import platform
from importlib import metadata
from typing import Any

import lfrt
from lfrt.commands import options
from lfrt.core import terminal
from lfrt.core.cache import cache_folder
from lfrt.core.errors import Error
from lfrt.kernels.driver import driver_cuda, extra_for, gpu_count
from lfrt.runtime.backends.table import ON_CPU, ON_GPU
from lfrt.runtime.bundle.folder import open_bundle
from lfrt.runtime.starting import reference_checks, start

PACKAGES = (
    "numpy onnxruntime onnxruntime-gpu openvino torch triton onnx onnxscript cuda-bindings "
    "tensorrt tensorrt-rtx numba"
).split()


def doctor(as_json: options.Json = False) -> None:
    """Run the default model on each back end, and name whatever stands in the way.

    Exits with 1 if the install is broken. Example: lfrt doctor
    """
    packages = {name: version for name in PACKAGES if (version := _version(name))}
    gpus = gpu_count()
    places = [*((name, None) for name in ON_CPU), *((name, 0) for name in ON_GPU)]
    with terminal.steps("Trying each back end"):
        backends = [_try(name, gpu) for name, gpu in places]
    problems = []
    if {"onnxruntime", "onnxruntime-gpu"} <= packages.keys():
        problems.append(
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other. "
            "Uninstall both, then install one."
        )
    if not any(backend["works"] for backend in backends):
        problems.append("No back end works. Install lfrt again.")
    facts = {
        "lfrt": lfrt.__version__,
        "python": platform.python_version(),
        "gpus": gpus,
        "driver's CUDA": (cuda := driver_cuda()) or "none",
        "extra for this driver": extra_for("cuda") if cuda else "none",
        "cache": str(cache_folder()),
    }
    if as_json:
        terminal.print_json(
            {**facts, "packages": packages, "backends": backends, "problems": problems}
        )
    else:
        terminal.print_table(("", ""), [*facts.items(), *packages.items()])
        terminal.out.print()
        for backend in backends:
            terminal.out.print(f"{backend['backend']} on {backend['device']}: {backend['detail']}")
    if problems:
        raise Error(" ".join(problems))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _try(backend: str, gpu: int | None) -> dict[str, Any]:
    outcome = {"backend": backend, "device": "cpu" if gpu is None else f"cuda:{gpu}"}
    try:
        bundle = open_bundle()
        precision = "fp32" if gpu is None else "fp16"
        with start(bundle, backend, gpu, precision, checked=False) as engine:
            works = all(check.passed for check in reference_checks(engine, bundle))
    except Error as error:
        return {**outcome, "works": False, "detail": str(error)}
    return {**outcome, "works": works, "detail": "works" if works else "does not reproduce PyTorch"}
