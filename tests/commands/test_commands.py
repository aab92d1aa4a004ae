import importlib.util
import json
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from safetensors.torch import load_file

import lfrt
from lfrt.commands import doctor
from lfrt.commands.table import COMMANDS
from lfrt.core.crops import luma_of
from lfrt.core.metrics import psnr
from lfrt.core.resizing import enlarge, shrink
from lfrt.core.scenes.generator import generate
from tests.support.commands import WITH_CHECKOUT, run_lfrt
from tests.support.networks import tiny_vslfafe

SMALL = ("--model", "vslfafe-small")


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(run_lfrt, capsys)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    path = tmp_path_factory.mktemp("scenes") / "[bold]scene :smile:"
    lfrt.write(path, generate((1, 3), 60, 70, views=9))
    return path


def test_run_takes_the_corners_of_the_central_grid_and_says_so(command, scene):
    status, out, _ = command("run", scene, "-o", "out", *SMALL)
    assert status == 0
    assert "corners of its central 7x7" in out
    assert "Running vslfafe-small on" in out
    assert np.array_equal(lfrt.read("out")[::6, ::6], lfrt.read(scene)[1::6, 1::6])


def test_run_options(command, scene, tmp_path):
    command("run", scene, "-o", "all.npy", *SMALL)
    command("run", scene, "-o", "two", "--select", "3,0", "3,6", "--tile", 16, *SMALL)
    command("run", scene, "-o", "paper.npy", "--tiling", "paper", "--memory-limit", "1GB", *SMALL)
    every = np.load("all.npy").astype(int)
    assert sorted(p.name for p in (tmp_path / "two").iterdir()) == [
        "view_03_00.png",
        "view_03_06.png",
    ]
    assert np.abs(lfrt.read("two")[0] - every[3, ::6]).max() <= 1
    assert 0 < np.abs(np.load("paper.npy") - every).mean() < 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run nowhere -o out", "Cannot read nowhere"),
        ("run corners.npy -o corners.npy", "overwrites nothing"),
        ("run corners.npy -o corners.npy/out", "Cannot write"),
        ("run corners.npy -o out --model nothing", "is not a bundle"),
        ("run corners.npy -o out --select 3", "ROW,COLUMN"),
        ("run corners.npy -o out --memory-limit 1KB", "Raise the limit"),
        ("run corners.npy -o out --device cuda:99", "is not there"),
        ("run corners.npy -o out.exr", "does not write .exr"),
        ("run corners.npy -o out --rig nothing.json", "Cannot read the rig"),
        ("align corners.npy -o rig.json", "too little texture"),
        ("profile --gpu voodoo", "voodoo"),
        ("eval corners.npy", "no ground truth"),
        ("bench --size large", "512x512"),
        ("build vslfafe-small -o out --precision fp8", "does not build fp8"),
        ("build vslfafe-small -o out --target sm61 sm89", "sm61"),
        ("build corners.npy -o out", "not a whole checkpoint"),
        ("train -o out --network big", "no network 'big'"),
        ("train -o out --device cuda:99", "cannot use the device"),
        ("train corners.npy -o out", "no ground truth"),
    ],
)
def test_an_error_is_one_line_and_leaves_nothing(command, tmp_path, arguments, message):
    np.save("corners.npy", np.zeros((2, 2, 8, 8, 3), np.uint8))
    status, _, err = command(*arguments.split())
    assert status == 1
    assert message in err
    assert len([line for line in err.strip().splitlines() if not line.startswith("[")]) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["corners.npy"]


def test_eval_beats_the_blend_and_keeps_names_as_text(command, scene):
    report = json.loads(command("eval", scene, "--json", *SMALL).out)
    assert report["mean"]["psnr"] > report["mean"]["blend_psnr"] + 3
    assert report["mean"]["ssim"] < report["mean"]["ssim_range_2"] < 1
    assert scene.name in command("eval", scene, *SMALL).out


def test_eval_scores_each_scene_in_a_folder(command, tmp_path):
    (tmp_path / "set").mkdir()
    for seed, name in enumerate(("a", "b.npy")):
        lfrt.write(tmp_path / "set" / name, generate(seed, 64, 64))
    report = json.loads(command("eval", "set", "--json", *SMALL).out)
    assert [row["scene"] for row in report["scenes"]] == ["a", "b.npy"]


def test_eval_agrees_with_an_independent_scorer(command, shared):
    found = importlib.util.spec_from_file_location("baselines", shared / "tools/baselines.py")
    baselines = importlib.util.module_from_spec(found)
    exec(found.loader.get_source("baselines"), vars(baselines))
    cotton = shared / "data/tune/cotton"
    truth, ours = baselines.luma(cotton), json.loads(command("eval", cotton, "--json", *SMALL).out)
    with lfrt.load("vslfafe-small") as engine:
        dense = engine(truth[::6, ::6])
    theirs = [baselines.score(f, truth) for f in (lambda _, u, v: dense[u, v], baselines.blend)]
    assert [ours["mean"]["psnr"], ours["mean"]["blend_psnr"]] == pytest.approx(theirs, abs=0.01)


def test_verify_passes_its_own_source_and_fails_another(command, tiny):
    for seed in (0, 1):
        torch.save(tiny_vslfafe(seed).state_dict(), f"{seed}.pth")
        status, out, _ = command(
            "verify", tiny.path, "--source", f"{seed}.pth", "--json", "--precision", "fp32"
        )
        assert (status, json.loads(out)["passed"]) == (seed, not seed)


def test_random_weights_are_marked_wherever_they_are_used(command, scene, caplog):
    assert "RANDOM WEIGHTS" in command("build", "vslfafe-small", "--random-weights", "-o", "b").out
    assert "RANDOM WEIGHTS" in command("run", scene, "-o", "out", "--model", "b").out
    assert json.loads(command("eval", scene, "--model", "b", "--json").out)["random_weights"]
    assert command("verify", "b", "--source", "vslfafe-small").status == 0


def test_bench_names_what_ran(command, monkeypatch):
    monkeypatch.setattr("lfrt.commands.bench.SECONDS_EACH", 0)
    report = json.loads(
        command("bench", "--size", "24x16", "--device", "cpu", "--json", *SMALL).out
    )
    assert {row["backend"] for row in report["engines"]} >= {"onnxruntime", "torch"}
    for row in report["engines"]:
        assert (row["device"], row["speedup"]) == ("cpu", report["pytorch"]["ms"] / row["p50_ms"])
    [fastest] = (row for row in report["engines"] if "stock" in row)
    # Our own kernels have no stock export, so their peer is the fastest library.
    assert fastest["backend"].replace("numba", "openvino") in fastest["stock"]["protocol"]


def test_doctor(command, monkeypatch):
    status, out, _ = command("doctor")
    assert (status, "onnxruntime on cpu: works" in out) == (0, True)
    monkeypatch.setattr(doctor, "_version", lambda package: "1.0")
    monkeypatch.setattr(doctor, "_try", lambda *_: {"works": True})
    status, _, err = command("doctor", "--json")
    assert (status, "both installed" in err) == (1, True)


def test_an_interrupted_training_resumes_to_the_same_weights(command, tmp_path):
    torch.save(tiny_vslfafe().state_dict(), "start.pth")
    arguments = (
        "train --from start.pth --recipe paper --generated 2 --patch 8 --steps 150 --threads 1"
    )
    arguments = [*arguments.split(), "--device", "cpu", "-o"]
    program = "from lfrt.commands import train; train.SAVE_SECONDS = 0; import lfrt.__main__"
    process = subprocess.Popen(
        [sys.executable, "-c", program, *arguments, "cut"],
        stderr=subprocess.PIPE,
        text=True,
        env=WITH_CHECKOUT,
    )
    while not (tmp_path / "cut/state.pt").exists() and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert "Repeat the command" in process.communicate()[1]
    assert "Resuming at step" in command(*arguments, "cut").out
    command(*arguments, "whole")
    weights = (load_file(f"{run}/weights.safetensors") for run in ("cut", "whole"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_with_an_example(capsys, command):
    assert "Example:" in run_lfrt(capsys, command, "--help").out


def test_a_model_that_enlarges_is_scored_on_its_scene_shrunk(capsys, tmp_path):
    scene = generate((1, 7), 50, 59)
    lfrt.write(tmp_path / "$a_$", scene)
    arguments = ("--model", "lfttsr-small", "--json", "--figure", tmp_path / "figure.svg")
    [row] = json.loads(run_lfrt(capsys, "eval", tmp_path / "$a_$", *arguments).out)["scenes"]
    truth = luma_of(scene[:, :, :48, :56])
    bicubic, alone, whole = map(np.array, row["diagonal"].values())
    assert bicubic[2] == pytest.approx(
        psnr(enlarge(shrink(truth, 4), 4)[2, 2], truth[2, 2]), abs=0.01
    )
    assert (bicubic < alone).all()
    assert alone.mean() < whole.mean()
    assert "TTSR alone" in (tmp_path / "figure.svg").read_text()


def test_refinement_helps_every_diagonal_view_of_a_real_scene(capsys, shared):
    arguments = ("eval", shared / "data/tune/town", "--model", "lfttsr-small", "--json")
    [row] = json.loads(run_lfrt(capsys, *arguments).out)["scenes"]
    _, alone, whole = map(np.array, row["diagonal"].values())
    assert (alone < whole).all()
    assert row["psnr"] > row["bicubic_psnr"] + 1.5


def test_a_chain_turns_four_small_views_into_49_large_ones(capsys, tmp_path):
    lfrt.write(tmp_path / "four", generate((1, 7), 14, 18, max_disparity=0.3)[::6, ::6])
    models = ("--model", "guided", "--model", "lfttsr-small", "--json")
    said = json.loads(
        run_lfrt(capsys, "run", tmp_path / "four", "-o", tmp_path / "out", *models).out
    )
    assert (said["model"], said["width"]) == ("guided + lfttsr-small", 72)
    assert lfrt.read(tmp_path / "out").shape == (7, 7, 56, 72, 3)


@pytest.mark.parametrize("model", ["guided", "vslfafe-small"])
def test_a_frames_progress_rises_to_one(model):
    shares = []
    with lfrt.load(model, backend="onnxruntime", tile=16) as engine:
        engine.watch(shares.append)
        engine(np.zeros((2, 2, 4, 170), np.float32))
    assert shares == sorted(set(shares))
    assert shares[-1] == 1


def test_four_photographs_are_listed_or_named_by_corner_and_become_an_animation(capsys, tmp_path):
    corners = generate((1, 7), 20, 28)[::6, ::6]
    names = ("Top-Left", "upper right", "cat_bottomleft", "lower_right")
    files = [tmp_path / f"{name}.png" for name in names]
    for file, view in zip(files, corners.reshape(4, 20, 28, 3), strict=True):
        Image.fromarray(view).save(file)
    assert np.array_equal(lfrt.read(tmp_path), corners)
    for output in ("out.npy", "out.gif"):
        run_lfrt(capsys, "run", *files, "-o", tmp_path / output, "--model", "vslfafe-small")
    assert np.array_equal(np.load(tmp_path / "out.npy")[::6, ::6], corners)
    with Image.open(tmp_path / "out.gif") as loop:
        # Frames that show the same view are stored as one.
        assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(loop)) == 24 * 50
        assert loop.n_frames >= 16
    three = run_lfrt(capsys, "run", *files[:3], "-o", tmp_path / "o", "--model", "live")
    assert "holds 1x3 views" in three.err
    refusal = run_lfrt(capsys, "run", *files, "-o", tmp_path / "o", "--model", "lfttsr-small")
    assert "--model live" in refusal.err
