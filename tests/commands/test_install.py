import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import distributions

import pytest

import lfrt
from lfrt.core.scenes.generator import generate
from tests.support.commands import CHECKOUT


def python(version):
    """From the PATH, or else from pyenv."""
    found = [shutil.which(f"python{version}")]
    if shutil.which("pyenv"):
        root = subprocess.check_output(["pyenv", "root"], text=True).strip()
        found += CHECKOUT.joinpath(root).glob(f"versions/{version}.*/bin/python")
    working = [
        p for p in found if p and not subprocess.run([p, "-V"], capture_output=True).returncode
    ]
    return working[0] if working else pytest.skip(f"needs Python {version}")


NETWORK = """
from torch import nn
def net():
    return nn.Conv2d(4, 49, 3, padding=1)
"""


@pytest.mark.parametrize(
    ("version", "is_thorough"),
    [
        ("{}.{}".format(*sys.version_info), False),
        *(pytest.param(version, True, marks=pytest.mark.slow) for version in ("3.11", "3.12")),
    ],
)
def test_it_installs_outside_the_checkout(tmp_path, version, is_thorough):
    """From a wheel. The thorough form also takes a git URL, the exporter and more commands."""

    def run(command, status=0):
        done = subprocess.run(
            shlex.split(command), cwd=tmp_path, capture_output=True, text=True, env=clean
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    def install(origin, extra=""):
        run("venv/bin/pip uninstall --yes lfrt")
        run(f"venv/bin/pip install --no-compile -c source/constraints.txt 'lfrt{extra} @ {origin}'")

    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    unwanted = shutil.ignore_patterns(
        ".*", "build", "demo", "demo-*", "runs", "*.egg-info", "__pycache__"
    )
    shutil.copytree(CHECKOUT, tmp_path / "source", ignore=unwanted)
    for command in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@localhost commit -m all",
    ):
        run(f"git -C source {command}")
    lfrt.write(tmp_path / "scene", generate(0, 24, 24))
    (tmp_path / "net.py").write_text(NETWORK)
    run(f"{python(version)} -m venv venv")
    run("venv/bin/pip wheel --no-deps ./source")
    [wheel] = tmp_path.glob("*.whl")
    packed = set(zipfile.ZipFile(wheel).namelist())
    assert {
        "lfrt/kernels/cuda/layout.cu",
        "lfrt/nets/weights/guided.safetensors",
        "lfrt/report/page.js",
    } < packed
    modules = (tmp_path / "source/lfrt").rglob("*.py")
    assert {str(path.relative_to(tmp_path / "source")) for path in modules} < packed
    assert {name.split("/")[0] for name in packed if "dist-info" not in name} == {"lfrt", "export"}
    assert [name for name in packed if name.startswith("export/")] == ["export/build_engine.py"]
    origins = {"wheel": wheel.as_uri()}
    if is_thorough:
        origins["git"] = f"git+file://localhost{tmp_path}/source"

    for name, origin in origins.items():
        install(origin)
        run("venv/bin/python -c 'import torch'", status=1)
        said = run(f"venv/bin/lfrt run scene -o {name} --model guided --model lfttsr-small")
        assert "on onnxruntime" in said
        assert lfrt.read(tmp_path / name).shape == (7, 7, 96, 96, 3)
    # A camera program may use these names for its own modules, with or without lfrt.
    for name in ("runtime.py", "kernels.py", "calibration/own.py", "export/own.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("MINE = 1")
    mine = "import runtime, kernels, calibration.own, export.own; runtime.MINE, kernels.MINE"
    run(f"venv/bin/python -c '{mine}; import lfrt; lfrt.load(compile=False).close()'")
    run("venv/bin/lfrt run scene -o loop.gif")
    if is_thorough:
        for command in (
            "doctor",
            "bench --size 16x16 --model vslfafe-small",
            "batch scene -o many",
        ):
            run(f"venv/bin/lfrt {command}")
    assert "'.[export]'" in run("venv/bin/lfrt build guided -o bundle", status=1)
    for name, origin in origins.items() if is_thorough else ():
        install(origin, "[export]")
        model = "net.py:net --layout stack --precision fp32"
        run(f"venv/bin/python -m export.build_engine {model} -o {name}-bundle")
        run(f"venv/bin/lfrt verify {name}-bundle")
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.skipif(not any(distributions(name="lfrt")), reason="needs lfrt to be installed")
def test_this_install_builds_from_any_folder(tmp_path):
    """The development install is editable, which maps folders in a way of its own."""
    command = [sys.executable, "-I", "-m", "export.build_engine", "--help"]
    assert "--precision" in subprocess.check_output(command, cwd=tmp_path, text=True)
