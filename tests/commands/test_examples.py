"""The examples and the README, run as a user would run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from lfrt.core.scenes.generator import generate
from tests.support.commands import CHECKOUT, WITH_CHECKOUT


def run_example(name, *arguments):
    command = [sys.executable, CHECKOUT / "examples" / name, *arguments]
    return subprocess.check_output(command, env=WITH_CHECKOUT, text=True)


def test_raw_buffers_of_an_unaligned_rig_become_a_quilt(tmp_path):
    printed = run_example(
        "cameras_to_quilt.py", "--output", tmp_path / "quilt.png", "--size", "192x144"
    )
    assert float(re.search(r"drift: ([\d.]+)", printed)[1]) < 0.35
    assert cv2.imread(str(tmp_path / "quilt.png")).shape == (6 * 144, 8 * 192, 3)


def test_stereo_from_video_files(tmp_path):
    scene = generate((1, 3), 64, 80)[..., ::-1]
    videos = [tmp_path / f"{index}.avi" for index in range(4)]
    for path, view in zip(videos, scene[::6, ::6].reshape(4, 64, 80, 3), strict=True):
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 30, (80, 64))
        for _ in range(6):
            writer.write(view)
        writer.release()
    assert "6 frames, 0 dropped" in run_example(
        "stereo_from_cameras.py", *videos, "--save", tmp_path / "s.avi"
    )
    picture = cv2.VideoCapture(str(tmp_path / "s.avi")).read()[1]
    assert np.abs(picture.astype(int) - np.hstack([scene[3, 1], scene[3, 5]])).mean() < 8


@pytest.mark.parametrize(
    "machine", ["any", pytest.param("with a GPU", marks=pytest.mark.gpu(real=True))]
)
def test_the_gpu_resident_loop(machine):
    printed = run_example("gpu_resident_loop.py")
    assert float(re.search(r"view: ([\d.]+)", printed)[1]) < 5
    assert machine == "any" or "cuda:0" in printed


def test_the_readme(tmp_path):
    """Its `make` and `pip` lines are what CI and `make full-check` themselves run."""
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.S)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = {"cwd": tmp_path, "env": {**WITH_CHECKOUT, "PATH": path}, "check": True}
    subprocess.run(["lfrt", "demo", "--size", "64", "--model", "vslfafe-small"], **settings)
    assert {p.name for p in (tmp_path / "demo").iterdir()} == {
        "animation.gif",
        "bundle",
        "report.html",
        "results.md",
        "scene",
        "views",
    }
    for language, code in blocks:
        lines = [line for line in code.splitlines() if not re.match(r"make|pip|source", line)]
        shell = ["bash", "-ec"] if language == "sh" else ["python", "-c"]
        subprocess.run([*shell, "\n".join(lines)], **settings)
    assert len(list((tmp_path / "out").iterdir())) == 49
    assert len(list((tmp_path / "bundle/engines").glob("*.engine"))) == 5
