"""A real Ray cluster, on loopback."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import lfrt
from lfrt.core.scenes.generator import generate
from tests.support.commands import WITH_CHECKOUT, run_lfrt
from tests.support.folders import contents

QUICK = ("--model", "vslfafe-small", "--backend", "onnxruntime", "--device", "cpu")


@pytest.fixture
def cluster():
    with tempfile.TemporaryDirectory() as home, socket.socket() as free:
        # Without this file Ray asks the clouds' metadata addresses, even with its statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = WITH_CHECKOUT | {
            "HOME": home,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it on loopback
        }
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
        free.close()
        command = (
            f"start --head --block --node-ip-address 127.0.0.1 --port {port} --num-cpus 3 "
            "--num-gpus 0 --include-dashboard false --disable-usage-stats "
            "--object-store-memory 100000000"
        )
        ray = [sys.executable, "-m", "ray.scripts.scripts", *command.split()]
        with psutil.Popen(ray, env=environment, stdout=subprocess.PIPE, text=True) as head:
            try:
                assert any("Ray runtime started" in line for line in head.stdout)
                yield f"127.0.0.1:{port}", environment, head
            finally:
                for process in [*head.children(recursive=True), head]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def test_a_killed_worker_changes_no_output(capsys, cluster, tmp_path):
    address, environment, head = cluster
    scene = generate(0, 64, 64, 2)
    for seed in range(24):
        lfrt.write(tmp_path / f"in/{seed}.npy", np.roll(scene, seed, 2))
    (tmp_path / "in/bad.npy").write_text("not an array")
    run_lfrt(capsys, "batch", tmp_path / "in", "-o", tmp_path / "local", *QUICK)
    command = ["lfrt", "batch", "in", "-o", "out", *QUICK, "--ray", address, "--workers", "2"]
    with subprocess.Popen(
        [sys.executable, "-m", *command],
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        while not (busy := writers(head, tmp_path / "out")) and job.poll() is None:
            time.sleep(0.01)
        assert busy, job.stdout.read()
        os.kill(busy[0].pid, signal.SIGKILL)
        assert len(list((tmp_path / "out").glob("[!.]*"))) < 24
        said = job.communicate(timeout=240)[0]
    assert job.returncode == 1
    assert "failed: bad:" in said
    assert "Made 24" in said
    assert contents(tmp_path / "out") == contents(tmp_path / "local")


def writers(head, output):
    """The workers in the middle of a task, once the first output is there."""
    found = []
    for process in head.children(recursive=True) if any(output.glob("[!.]*")) else []:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] if "_RayWorker)).submit" in " ".join(process.cmdline()) else []
    return found


def test_it_starts_no_cluster_of_its_own(capsys, tmp_path):
    lfrt.write(tmp_path / "a", generate(0, 16, 16, 2))
    outcome = run_lfrt(capsys, "batch", tmp_path / "a", "-o", tmp_path / "out", "--ray", "local")
    assert "ray start --head" in outcome.err
