import os
from contextlib import suppress
from pathlib import Path

import pytest

from lfrt.catalogue import Spec, open_source
from lfrt.export.build import Options, build_source
from lfrt.kernels.driver import gpu_count, open_gpu
from tests.support import cameras, networks
from tests.support.rig import REHEARSAL, Rig, simulate

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(autouse=True)
def rehearsal(request, monkeypatch):
    """The simulated stand-in for a real GPU, if the test needs one and this is a rehearsal."""
    marker = request.node.get_closest_marker("gpu")
    if marker and os.environ.get(REHEARSAL) and not marker.kwargs.get("real"):
        yield simulate(monkeypatch, None, torch_too=True)
        open_gpu.cache_clear()
    else:
        yield None


def pytest_runtest_setup(item):
    marker = item.get_closest_marker("gpu")
    if marker and not gpu_count() and (marker.kwargs.get("real") or not os.environ.get(REHEARSAL)):
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def slow_entries(tmp_path_factory):
    """Cache entries that pass from test to test, and between the workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "slow-entries"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def own_cache(request, slow_entries, tmp_path_factory, monkeypatch):
    """It starts with only what a subprocess would take many seconds to make again."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("LFRT_CACHE", str(folder))
    kinds = [".numba"] if request.node.get_closest_marker("races") else [".numba", ".winner"]

    def link(source, target):
        for entry in (path for kind in kinds for path in source.glob(f"*{kind}*")):
            with suppress(FileExistsError):
                (target / entry.name).hardlink_to(entry)

    link(slow_entries, folder)
    yield
    link(folder, slow_entries)


@pytest.fixture(autouse=True)
def no_race(request, monkeypatch):
    """Otherwise `auto` would time two back ends for every bundle that a test builds."""
    if request.node.get_closest_marker("races"):
        monkeypatch.setattr("lfrt.runtime.racing.SIDES", (32, 32))
    else:
        monkeypatch.setattr("lfrt.runtime.racing.LEAST_FLOPS", float("inf"))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real light fields in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def scene():
    return cameras.three_planes()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A VS-LFAFE of three stages, with its bundle."""
    return networks.built(networks.tiny_vslfafe(), tmp_path_factory.mktemp("tiny") / "bundle")


@pytest.fixture(scope="session")
def small_int8(tmp_path_factory):
    source, path = open_source(Spec("vslfafe-small")), tmp_path_factory.mktemp("int8") / "bundle"
    return networks.Result(
        path, source, build_source(source, path, Options("int8", fine_tuning_steps=0))
    )


@pytest.fixture(scope="session")
def tensorrt_rtx():
    return pytest.importorskip("tensorrt_rtx", reason="needs the tensorrt-rtx extra")


@pytest.fixture
def simulated(monkeypatch, tensorrt_rtx):
    yield simulate(monkeypatch, tensorrt_rtx)
    open_gpu.cache_clear()


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def rig(request, rehearsal):
    return (
        request.getfixturevalue("simulated") if request.param == "simulated" else rehearsal or Rig()
    )
