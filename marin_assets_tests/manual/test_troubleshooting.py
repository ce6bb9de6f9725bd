"""A reader finds an entry of docs/troubleshooting.md by the words of a message, so those must stay the real ones."""

import re

import pytest

from marin_assets.artifacts.graph.handle import lineage
from marin_assets.compute import watchdog
from marin_assets.steps.training.estimate import WILL_NOT_FIT
from marin_assets.training.metrics import DIVERGED
from marin_assets_tests.support.project import CHECKOUT

CONSTANTS = {"{DIVERGED}": DIVERGED, "{WILL_NOT_FIT}": WILL_NOT_FIT, "{_VARIABLE}": watchdog._VARIABLE}


def as_printed(source):
    """With the strings that are split over lines joined, and the constants that hold a message's words filled in."""
    source = re.sub(r'"\n +f?"', "", source)
    for field, words in CONSTANTS.items():
        source = source.replace(field, words)
    return source


@pytest.fixture(scope="module")
def sources():
    paths = [CHECKOUT / "Makefile", *CHECKOUT.glob("scripts/*.sh"), *CHECKOUT.glob("marin_assets/**/*.py")]
    return [as_printed(path.read_text()) for path in paths]


def occurs(message, sources):
    """Whether one file has all the words around the message's `<placeholders>`."""
    parts = sorted(re.split(r"<[^>]+>", message), key=len, reverse=True)
    return any(all(part in source for part in parts) for source in sources)


def test_every_quoted_message_is_in_the_source(sources):
    page = (CHECKOUT / "docs/troubleshooting.md").read_text()
    messages = "".join(re.findall(r"^```text\n(.*?)^```", page, re.MULTILINE | re.DOTALL)).splitlines()
    assert len(messages) > 50
    assert [message for message in messages if not occurs(message, sources)] == []


def test_a_reworded_message_is_noticed(sources):
    assert occurs("<name> appears with two versions", sources)
    assert not occurs("<name> appears with several versions", sources)
    assert not occurs("<name> appears with two versions, <cause> the disk is full", sources)


def test_the_experiment_of_the_concepts_page_is_the_one_in_its_diagram():
    """Its block is marked `py`, as the examples that `test_examples.py` builds already cover the same calls."""
    (code,) = re.findall(r"^```py\n(.*?)^```", (CHECKOUT / "docs/concepts.md").read_text(), re.MULTILINE | re.DOTALL)
    exec(code, names := {})
    drawn = re.findall(r">(\S+@dev)<", (CHECKOUT / "docs/concepts.svg").read_text())
    assert [str(handle) for handle in lineage([names["build"]()])] == drawn
