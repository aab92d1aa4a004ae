import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import lfrt
from lfrt.batch.ledger import Ledger
from lfrt.core.io.images import read_image, write_image
from lfrt.core.scenes.generator import generate
from lfrt.outputs.presenter import Presenter
from tests.support.commands import WITH_CHECKOUT, run_lfrt
from tests.support.folders import contents

QUICK = ("--model", "vslfafe-small", "--backend", "onnxruntime", "--device", "cpu")


@pytest.fixture
def scenes(tmp_path):
    for seed, name in enumerate(["a", "b [red]é", "c.npy"]):
        lfrt.write(tmp_path / "in" / name, generate(seed, 20, 24)[::6, ::6])
    return tmp_path / "in"


@pytest.fixture
def batch(capsys, scenes, tmp_path):
    def batch(*more):
        outcome = run_lfrt(capsys, "batch", scenes, "-o", tmp_path / "out", "--json", *more)
        states = {row["name"]: row["state"] for row in json.loads(outcome.out)["outputs"]}
        assert (outcome.status != 0) == ("failed" in states.values())
        return list(states.values()), outcome.err

    return batch


@pytest.mark.parametrize(
    ("to", "name", "reading"),
    [
        ("views", "a", {}),
        ("npy", "a.npy", {}),
        ("mat", "a.mat", {}),
        ("h5", "a.h5", {"key": "LF"}),
        ("mosaic", "a_mosaic.png", {"layout": "mosaic", "grid": (7, 7)}),
        ("macpi", "a_macpi.png", {"layout": "macpi", "grid": (7, 7)}),
    ],
)
def test_each_form_holds_what_the_engine_makes(batch, scenes, tmp_path, to, name, reading):
    assert batch("--to", to, *QUICK)[0] == ["made"] * 3
    with lfrt.load("vslfafe-small", backend="onnxruntime", device="cpu") as engine:
        expected = engine(lfrt.read(scenes / "a"))
    assert np.array_equal(lfrt.read(tmp_path / "out" / name, **reading), expected)


def test_a_quilt_runs_from_the_bottom_left_to_the_top_right(batch, scenes, tmp_path):
    batch("--to", "quilt", "--force", "--focus", 0, "--near", 1, *QUICK[2:])
    quilt = read_image(tmp_path / "out/a_qs8x6a1.2.png")
    with lfrt.load(backend="onnxruntime", device="cpu") as engine:
        views = engine(lfrt.read(scenes / "a"), select=[(3, 0), (3, 6 / 47), (3, 6)])
    tiles = quilt[-20:, :24], quilt[-20:, 24:48], quilt[:20, -24:]
    assert quilt.shape == (120, 192, 3)
    assert np.abs(np.int16(tiles) - views).max() <= 1


def test_a_quilt_moves_sideways_however_the_views_are_stored(capsys, tmp_path):
    cameras = generate(0, 20, 24)[::6, ::6]
    for order, stored in (("as-stored", cameras), ("swap", cameras.swapaxes(0, 1))):
        lfrt.write(scene := tmp_path / order / "a.npy", stored)
        run_lfrt(
            capsys,
            "batch",
            scene,
            "-o",
            scene.parent / "o",
            "--to",
            "quilt",
            "--orientation",
            order,
            *QUICK,
        )
    assert contents(tmp_path / "as-stored/o") == contents(tmp_path / "swap/o") != {}


def test_a_rerun_does_what_is_missing_changed_or_another_models(batch, scenes, tmp_path, tiny):
    batch(*QUICK)
    first = contents(tmp_path / "out")
    assert batch(*QUICK)[0] == ["skipped"] * 3
    (tmp_path / "out/a/view_03_03.png").unlink()
    (scenes / "c.npy").touch()
    assert batch(*QUICK)[0] == ["made", "skipped", "made"]
    assert contents(tmp_path / "out") == first
    assert batch("--model", tiny.path)[0] == ["made"] * 3
    assert contents(tmp_path / "out") != first


def test_it_replaces_nothing_of_the_users(batch, tmp_path, tiny):
    (tmp_path / "out/c").mkdir(parents=True)
    (tmp_path / "out/c/mine.txt").write_text("mine")
    assert batch(*QUICK)[0] == ["made", "made", "failed"]
    (tmp_path / "out/a/notes.txt").write_text("notes")
    assert batch(*QUICK)[0][0] == "skipped"
    states, said = batch("--model", tiny.path)
    assert states == ["failed", "made", "failed"]
    assert "has changed since lfrt wrote it" in said
    assert {"a/notes.txt", "c/mine.txt"} <= contents(tmp_path / "out").keys()


def test_bad_inputs_are_named_and_the_others_finish(batch, scenes, tmp_path):
    (scenes / "a/view_01_01.png").write_bytes(b"torn")
    shutil.copy(scenes / "c.npy", scenes / "C.mat")
    (scenes / "capture.lfr").touch()
    states, said = batch(*QUICK, scenes / "missing")
    assert states == ["failed", "failed", "made", "made", "failed"]
    assert all(words in said for words in ("view_01_01.png", "C.mat", "missing", "capture.lfr"))
    assert sorted(path.name for path in (tmp_path / "out").glob("[!.]*")) == ["b [red]é", "in_c"]


def test_the_output_may_lie_among_the_inputs(capsys, scenes):
    for said in ("Made 3", "Made 0"):
        outcome = run_lfrt(
            capsys, "batch", scenes, "-o", scenes / "out", *QUICK, "--select", "3,0", "3,6"
        )
        assert (outcome.status, outcome.out.splitlines()[-1][:6]) == (0, said)
    assert sorted(contents(scenes / "out/a")) == ["view_03_00.png", "view_03_06.png"]


def test_two_batches_do_not_share_a_folder(capsys, scenes, tmp_path):
    with Ledger(tmp_path / "out").claimed():
        assert "Another batch" in run_lfrt(capsys, "batch", scenes, "-o", tmp_path / "out").err


def test_ten_kills_lose_and_corrupt_nothing(capsys, tmp_path, tiny):
    for seed in range(45):
        lfrt.write(tmp_path / f"in/{seed}.npy", np.roll(generate(0, 16, 16, 2), seed, 2))
    arguments = ["batch", tmp_path / "in", "--orientation", "as-stored", "-o"]
    run_lfrt(capsys, *arguments, tmp_path / "clean", *QUICK)
    run_lfrt(capsys, *arguments, tmp_path / "out", "--model", tiny.path)
    new, old, rng = contents(tmp_path / "clean"), contents(tmp_path / "out"), random.Random(0)

    def of_scene(files, scene):
        return {name: data for name, data in files.items() if name.startswith(f"{scene.name}/")}

    def changed():
        return max(record.stat().st_mtime_ns for record in (tmp_path / "out/.lfrt").glob("*.json"))

    command = [sys.executable, "-m", "lfrt", *arguments, tmp_path / "out", *QUICK]
    for kind in [signal.SIGKILL] * 10 + [signal.SIGINT]:
        before = changed()
        with subprocess.Popen(command, env=WITH_CHECKOUT, stderr=subprocess.PIPE) as process:
            while changed() == before and process.poll() is None:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.015))
            process.send_signal(kind)
            assert b"Traceback" not in process.communicate()[1]
        found = contents(tmp_path / "out")
        for scene in (tmp_path / "out").glob("[!.]*"):
            assert of_scene(found, scene) in (of_scene(new, scene), of_scene(old, scene))
    assert not (tmp_path / "out/.lfrt/scratch").exists()
    last = run_lfrt(capsys, *arguments, tmp_path / "out", *QUICK)
    assert (last.status, contents(tmp_path / "out")) == (0, new)
    assert "Made 45" not in last.out


def test_an_output_belongs_to_its_source_and_not_to_its_name(capsys, tmp_path):
    def run(day):
        return run_lfrt(
            capsys,
            "batch",
            tmp_path / day / "scene.npy",
            "-o",
            tmp_path / "out",
            "--to",
            "npy",
            *QUICK,
        )

    for seed, day in enumerate(("day1", "day2")):
        lfrt.write(tmp_path / day / "scene.npy", generate(seed, 20, 24)[::6, ::6])
        run(day)
    for day, name in (("day1", "scene.npy"), ("day2", "day2_scene.npy")):
        assert np.array_equal(
            np.load(tmp_path / "out" / name)[::6, ::6], np.load(tmp_path / day / "scene.npy")
        )
        assert "1 were up to date" in run(day).out
    (tmp_path / "day1").rename(tmp_path / "moved")
    assert "1 were up to date" in run("moved").out


def test_a_released_record_still_counts(capsys, tmp_path):
    """Its recipe is computed here as version 0.1 did it."""
    bundle, scene = Path(__file__).parents[1] / "runtime/format2", tmp_path / "a.npy"
    lfrt.write(scene, generate(0, 8, 8))
    os.utime(scene, ns=(10**18, 10**18))

    def digest(facts):
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    form = {"kind": "npy", "image_format": "png", "select": None}
    reading = {"layout": None, "grid": None, "key": None, "orientation": "auto"}
    settings = digest([[(bundle / "manifest.json").read_text()], [None, False], form, reading])
    (tmp_path / "out/.lfrt").mkdir(parents=True)
    (tmp_path / "out/a.npy").write_text("made before")
    record = {
        "version": 1,
        "output": "a.npy",
        "stamps": {".": "11 0"},
        "recipe": digest([settings, [["a.npy", scene.stat().st_size, 10**18]], "None"]),
    }
    (tmp_path / "out/.lfrt/a.npy.json").write_text(json.dumps(record))
    assert (
        "1 were up to date"
        in run_lfrt(
            capsys, "batch", scene, "-o", tmp_path / "out", "--to", "npy", "--model", bundle
        ).out
    )


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_users_hidden_file_is_never_deleted(batch, scenes, tmp_path, monkeypatch, when):
    batch(*QUICK)
    mine, write = tmp_path / "out/a/.notes", Presenter.write_scene
    (scenes / "a/view_00_00.png").touch()
    if when == "before":
        mine.write_text("mine")
    monkeypatch.setattr(
        Presenter, "write_scene", lambda *given: (mine.write_text("mine"), write(*given))
    )
    assert batch(*QUICK)[0][0] == "failed"
    assert mine.read_text() == "mine"


def test_scenes_are_found_beside_previews_and_videos_and_at_any_depth(capsys, tmp_path):
    scene, names = generate(0, 20, 24)[::6, ::6], ["a.mat", "b.npz", "c", "d.npy", "day/e.h5"]
    for name in names:
        lfrt.write(tmp_path / "in" / name, scene)
        write_image((tmp_path / "in" / name).with_suffix(".png"), scene[0, 0])
        (tmp_path / "in" / name).with_suffix(".mp4").touch()
    outcome = run_lfrt(
        capsys, "batch", tmp_path / "in", "-o", tmp_path / "out", "--to", "npy", *QUICK
    )
    assert (outcome.status, sorted(contents(tmp_path / "out"))) == (
        0,
        [f"{n}.npy" for n in "abcde"],
    )


def test_a_record_covers_a_rigs_gains_and_order(batch, tmp_path):
    for gain, order, state in (
        (1, "as-stored", "made"),
        (1, "as-stored", "skipped"),
        (1.01, "as-stored", "made"),
        (1.01, "swap", "made"),
    ):
        rig = lfrt.Rig((20, 24), np.zeros((4, 2, 12, 12)), np.full((4, 3), gain), order)
        (tmp_path / "rig.json").unlink(missing_ok=True)
        rig.save(tmp_path / "rig.json")
        assert batch("--to", "npy", "--rig", tmp_path / "rig.json", *QUICK)[0] == [state] * 3


def test_an_input_beside_an_earlier_batchs_outputs_is_made(capsys, scenes, tmp_path):
    day = tmp_path / "data/day1"
    day.mkdir(parents=True)
    shutil.copy(scenes / "c.npy", day)
    run_lfrt(capsys, "batch", day, "-o", day, "--to", "mat", *QUICK)
    run_lfrt(capsys, "batch", day.parent, "-o", tmp_path / "out", "--to", "npy", *QUICK)
    assert [Path(name).name for name in contents(tmp_path / "out")] == ["c.npy"]
