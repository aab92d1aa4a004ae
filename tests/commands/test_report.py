"""The page, in headless Chromium. Set LFRT_SCREENSHOTS to a folder to look at it."""

import itertools
import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import sync_playwright

import lfrt
from lfrt.core import disparity
from lfrt.core.scenes.generator import generate
from lfrt.core.scenes.textures import noise
from tests.support.commands import run_lfrt
from tests.support.networks import Lambda

MARKUP = "<img src=x onerror=\"document.title='taken'\">&amp; $js <!--<script>"
OFFLINE = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as driver:
        no_names = "--host-resolver-rules=MAP * ~NOTFOUND"
        yield driver.chromium.launch(executable_path=chromium, args=[*OFFLINE.split(), no_names])


@pytest.fixture
def opened(browser, capsys, tmp_path, request):
    page = browser.new_page(viewport={"width": 1200, "height": 1000}, offline=True, has_touch=True)
    faults = []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda sent: sent.url.startswith(("file:", "data:")) or faults.append(sent))

    def opened(scene, *options):
        outcome = run_lfrt(capsys, "report", scene, "-o", tmp_path / "report.html", *options)
        assert outcome.status == 0, outcome.err
        page.goto((tmp_path / "report.html").as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield opened
    if folder := os.environ.get("LFRT_SCREENSHOTS"):
        for width in (1200, 390):
            page.set_viewport_size({"width": width, "height": 900})
            page.wait_for_timeout(200)
            page.screenshot(path=Path(folder, f"{request.node.name}-{width}.png"), full_page=True)
    page.close()
    assert not faults


def controls_of(page):
    values = [page.input_value(f"#{name}") for name in ("left", "right", "wipe", "focus", "line")]
    return *values, page.inner_text("#error-title"), page.inner_text("#place")


def swipe(page, across, down):
    """With a finger, from the picture's middle. It rests before it lifts, so nothing is flung."""
    box, touch = page.locator("#picture").bounding_box(), page.context.new_cdp_session(page)
    for step, kind in enumerate(["touchStart", *["touchMove"] * 10]):
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        point = {"x": x + across * step / 10, "y": y + down * step / 10}
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    page.wait_for_timeout(300)
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_a_dense_scene(opened, tmp_path):
    lfrt.write(tmp_path / MARKUP, generate((1, 7), 72, 96))
    page = opened(tmp_path / MARKUP, "--model", "vslfafe-small")
    assert (page.inner_text("h1"), page.title()) == (MARKUP, f"{MARKUP} · lfrt report")
    assert page.locator("#left option").all_inner_texts() == ["lfrt", "PyTorch", "Truth"]
    cells = page.locator("#grid button").all_inner_texts()
    mean = np.mean([float(cell) for cell in cells if cell != "cam"])
    assert (len(cells), cells.count("cam")) == (49, 4)
    assert mean == pytest.approx(float(page.inner_text("#headline dd").split()[0]), abs=0.06)
    counts = [
        page.locator(f"#{part} figure").count()
        for part in ("inputs", "error", "fidelity", "slices", "disparity")
    ]
    assert counts == [4, 1, 1, 4, 2]
    worst = min(float(cell) for cell in cells if cell != "cam")
    assert page.inner_text("#error-title").endswith(f"at {worst} dB: the worst")
    assert page.locator("#chart circle").count() == page.locator("#points tr").count() - 1 >= 3

    def picture():
        return page.evaluate("document.getElementById('picture').toDataURL()")

    page.click("[title='View 3, 3']")
    page.keyboard.press("ArrowUp")
    assert page.get_attribute("#grid :focus", "title") == "View 2, 3"
    assert page.locator("#grid button[tabindex='0']").count() == 1
    page.locator("#picture").scroll_into_view_if_needed()
    seen, box = [picture()], page.locator("#picture").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def drag(across, down):
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x + across, y + down)
        page.mouse.up()

    drag(300, 65)
    assert (
        page.get_attribute("#grid [aria-pressed=true]", "title"),
        page.input_value("#wipe"),
    ) == ("View 3, 6", "0.5")
    seen.append(picture())
    drag(1, 1)  # a click, by a hand that is not quite steady
    assert "in focus" in page.inner_text("#place")
    for slider, value in (("#wipe", "0.2"), ("#focus", "1"), ("#focus", "0")):
        page.fill(slider, value)
        seen.append(picture())
    page.fill("#focus", page.get_attribute("#focus", "min"))
    assert page.inner_text("#place") == "View 3, 6"
    page.select_option("#right", "PyTorch")
    assert len({*seen, picture()}) == 6
    page.fill("#wipe", "1")
    assert (page.is_visible("#left-name"), page.is_visible("#right-name")) == (True, False)

    page.fill("#focus", "0.7")
    page.fill("#line", "0.1")
    before = controls_of(page), picture()
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("body[data-ready]")
    assert (controls_of(page), picture()) == before

    answer = page.inner_text("#fidelity-answer")
    assert answer.startswith("No.") == (page.inner_text("#headline div:nth-child(4) dd") == "0%")

    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_timeout(200)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("#chart text").first.bounding_box()["height"] >= 12
    centres = [
        (float(c.get_attribute("cx")), float(c.get_attribute("cy")))
        for c in page.locator("#chart circle").all()
    ]
    assert all(math.dist(*pair) > 22 for pair in itertools.combinations(centres, 2))
    points = json.loads(page.text_content("#data"))["points"]
    scores = [point["db"] for point in sorted(points, key=lambda point: point["ms"])]
    assert centres[np.argmax(scores)][1] == min(down for _, down in centres)


def test_a_phone(opened, tmp_path):
    lfrt.write(tmp_path / "scene", generate((1, 7), 72, 96))
    page = opened(tmp_path / "scene", "--model", "vslfafe-small", "--no-compare")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowRight")
    assert page.inner_text("#place") == page.get_attribute("#grid [aria-pressed=true]", "title")
    for width, height in ((320, 568), (740, 340), (390, 700)):
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator("#picture").bounding_box()["height"] < height

    page.locator("#picture").evaluate("(picture) => picture.scrollIntoView({ block: 'center' })")
    page.locator("#picture").tap()
    before, scrolled = controls_of(page), page.evaluate("scrollY")
    assert "in focus" in before[-1]
    swipe(page, 4, -150)
    assert (controls_of(page), page.evaluate("scrollY") > scrolled + 100) == (before, True)
    page.locator("#picture").evaluate("(picture) => picture.scrollIntoView({ block: 'center' })")
    swipe(page, 150, 4)
    assert page.inner_text("#place").endswith(", 6")

    page.locator("#worst").evaluate("(button) => button.scrollIntoView()")
    page.tap("#worst")
    box = page.locator("#error-box").bounding_box()
    assert box["y"] > -1 and box["y"] + box["height"] < 701
    assert page.inner_text("#error-title").endswith("the worst")


def test_four_photographs_have_no_truth_to_score_against(opened, tmp_path):
    lfrt.write(tmp_path / "four", generate((1, 7), 30, 41)[::6, ::6])
    page = opened(tmp_path / "four", "--no-compare")
    assert page.locator("#right option").all_inner_texts() == ["lfrt", "Cross-fade"]
    assert "Cross-fade" in page.inner_text("#plain-note")
    assert "dB" not in page.inner_text("main")
    assert page.locator("#headline dt").all_inner_texts() == ["Time for one frame"]
    assert page.is_hidden("#fidelity-section")
    assert "no true views" in page.inner_text("#summary")


def test_a_model_that_enlarges_luma(opened, tmp_path):
    lfrt.write(tmp_path / "luma.npy", generate((1, 7), 42, 50)[..., 1])
    page = opened(tmp_path / "luma.npy", "--model", "lfttsr-small", "--no-compare")
    assert "48×40" in page.inner_text("#subtitle")  # noqa: RUF001
    assert "cam" not in page.inner_text("#grid")


def test_a_grey_scene_too_small_for_the_papers_border(opened, tmp_path):
    lfrt.write(tmp_path / "grey", generate((1, 7), 20, 24)[..., :1])
    page = opened(tmp_path / "grey", "--model", "vslfafe-small")
    assert "border" not in page.inner_text("#subtitle")
    assert page.inner_text("#headline dt") == "Closeness to the truth"


@pytest.mark.parametrize("rows", [range(-3, 4), [0]])
def test_the_disparity_of_a_plane(rows):
    texture = noise(np.random.default_rng(0), 80, 0.8) / 8
    views = [[np.roll(texture, (2 * u, 2 * v), (0, 1)) for v in range(-3, 4)] for u in rows]
    assert np.abs(disparity.estimate(np.array(views))[12:-12, 12:-12] + 2).max() < 0.03


@pytest.mark.slow
def test_a_real_scene_of_512x512_is_under_15_mb(opened, shared, tmp_path):
    opened(shared / "data/test/bicycle")
    assert (tmp_path / "report.html").stat().st_size < 15e6


def test_a_row(opened, tmp_path):
    def forward(x):
        along = torch.linspace(0, 1, 5).view(5, 1, 1)
        return x[:, :1] * (1 - along) + x[:, 1:] * along

    lfrt.build(Lambda(forward), tmp_path / "b", views="1x2:1x5", layout="stack", precision="fp32")
    lfrt.write(tmp_path / "row", generate(0, 60, 70, (1, 5)))
    page = opened(tmp_path / "row", "--model", tmp_path / "b")
    cells = page.locator("#grid button").all_inner_texts()
    assert [cell == "cam" for cell in cells] == [True, False, False, False, True]
    assert page.locator("#inputs figcaption").all_inner_texts() == ["Left camera", "Right camera"]
    assert (page.locator("#slices figure").count(), page.is_visible("#focus")) == (2, True)
    page.locator("#grid button").nth(3).press("ArrowDown")
    assert page.inner_text("#error-title").startswith("View 0, ")
