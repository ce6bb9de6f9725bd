import dataclasses
import hashlib

import pytest

from marin_assets import visuals
from marin_assets.cli.report import render
from marin_assets_tests.support.steps import shout, write
from marin_assets_tests.support.ui import browser_page

LONG = "llama-150m-on-fineweb_edu-with-a-long-name-learning_rate-0.003-weight_decay-0.1-warmup-1000-" + "W" * 40
CHART = visuals.chart({f"{LONG}-{run}": [(0, 9.0), (120_000, 2.0 + run)] for run in (1, 2)}, x="step", y="loss")
SUMMARY = {
    "flops": 844480000000.0,
    "tokens_per_second": 12345,
    f"validation_loss/{LONG}": 2.5,
    "sample": "Once upon a time. " * 20,
    "results": visuals.table(
        ["entry", "optimizer.learning_rate", "bits_per_byte", "hardware_flops", "parameters", "devices"],
        [[LONG, 0.003, 1.2345, 3e15, 150_000_000, "8 x NVIDIA H100"]],
    ),
    "loss_curves": CHART,
}
FAULTS = """() => {
    const faults = [], page = document.documentElement, box = each => each.getBoundingClientRect();
    if (page.scrollWidth > page.clientWidth) faults.push("the page scrolls sideways");
    for (const text of [...document.querySelectorAll("svg text")].filter(each => box(each).width)) {
        const frame = box(text.closest("a")?.querySelector("rect") ?? text.closest("svg")), own = box(text);
        if (own.left < frame.left || own.right > frame.right || own.bottom > frame.bottom)
            faults.push(`sticks out: ${text.textContent}`);
        if (12 * text.getScreenCTM().a < 10) faults.push(`too small: ${text.textContent}`);
    }
    for (const label of document.querySelectorAll("dt, td, th")) {
        const range = document.createRange();
        range.selectNodeContents(label);
        if (label.textContent.length < 25 && box(range).height > 30) faults.push(`broken: ${label.textContent}`);
    }
    return faults;
}"""


@pytest.fixture
def report(project):
    last = shout(name=f"checkpoints/{LONG}", version="dev", source=write(name=f"raw/{LONG}", version="dev", note=LONG))
    project.build(last)
    first, second = project.plan(last).values()
    record = dataclasses.replace(second.record, summary=SUMMARY)
    return render(LONG, [first, dataclasses.replace(second, record=record)])


@pytest.mark.slow
def test_long_names_stay_readable_on_a_phone_and_on_a_desk(report):
    with browser_page() as page:
        page.set_content(report.replace("<details>", "<details open>"))
        for width in (375, 700, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(FAULTS) == [], width
            assert page.locator("polyline:visible").count() == 2
            assert page.get_by_text("844 GFLOP").is_visible()
            assert page.get_by_text("3 PFLOP").is_visible()


@pytest.mark.parametrize("label", [LONG, "a b,, c//", "語" * 50, ""])
def test_a_wrapped_label_keeps_every_character(label):
    lines = visuals.label_lines(label, 20)
    assert "".join(lines) == label
    assert max(map(len, lines)) <= (10 if "語" in label else 20)


def test_the_picture_that_steps_store_has_the_bytes_of_earlier_releases():
    assert hashlib.sha256(visuals.chart_svg(CHART).encode()).hexdigest()[:16] == "8070012f8c9bca07"
