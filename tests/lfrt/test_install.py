import os
import shutil
import subprocess

import pytest

import lfrt
from lfnets.scenes import generate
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


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.11", "3.12"])
def test_the_base_install_runs_the_shipped_model_without_torch(tmp_path, version):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=clean)

    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    shutil.copytree(
        CHECKOUT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build")
    )
    lfrt.write(tmp_path / "scene", generate(0, 32, 32))
    run(python(version), "-m", "venv", "venv").check_returncode()
    run("venv/bin/pip", "install", "./source").check_returncode()
    assert run("venv/bin/python", "-c", "import torch").returncode
    assert "on onnxruntime" in run("venv/bin/lfrt", "run", "scene", "-o", "out").stdout
    assert lfrt.read(tmp_path / "out").shape == (7, 7, 32, 32, 3)
    for command in ("doctor", "verify guided", "bench --size 32x32"):
        run("venv/bin/lfrt", *command.split()).check_returncode()
    assert "'.[export]'" in run("venv/bin/lfrt", "build", "guided", "-o", "bundle").stderr
