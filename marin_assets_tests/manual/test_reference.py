import inspect
import re

import click
import pytest

import marin_assets
from marin_assets import ResourceConfig, StepRunner, TokenizedCache
from marin_assets.cli import commands
from marin_assets_tests.manual.test_examples import PAGES, PATHS

METHODS = [
    StepRunner.run,
    TokenizedCache.open,
    *(getattr(ResourceConfig, f"with_{n}") for n in ("cpu", "gpu", "tpu", "device")),
]
NEVER_CALLED = ("ArtifactStep", "Checkpoint", "LevanterCheckpoint", "MarinError", "ResourceConfig", "TokenizedCache")


def signature(function):
    given = inspect.signature(function).parameters.values()
    parameters = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return f"{function.__qualname__}{inspect.Signature(parameters)}"


def test_the_reference_has_every_public_name_with_its_signature():
    """Programs rely on these. A line may gain arguments with defaults, and change in no other way."""
    reference, values = " ".join(PAGES["api"].split()), [getattr(marin_assets, name) for name in marin_assets.__all__]
    assert [name for name in dir(marin_assets) if not re.search(rf"\b{name}\b", reference)] == []
    functions = [*METHODS, *(value for value in values if callable(value) and value.__name__ not in NEVER_CALLED)]
    assert [text for text in map(signature, functions) if text not in reference] == []


def test_every_command_and_option_is_in_the_manual():
    manual = "".join(PAGES.values())
    for name, command in commands.commands.items():
        for leaf in command.commands.values() if isinstance(command, click.Group) else [command]:
            assert re.search(rf"(marin-assets |`){name}\b", manual)
            options = [each.opts for each in leaf.params if isinstance(each, click.Option)]
            assert [spellings for spellings in options if not any(each in manual for each in spellings)] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = PATHS[page].parent / target if target else PATHS[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
