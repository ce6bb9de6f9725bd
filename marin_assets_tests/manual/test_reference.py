import inspect
import re
import runpy

import click
import pytest

import marin_assets
from marin_assets import ResourceConfig, StepRunner, TokenizedCache
from marin_assets.cli import commands
from marin_assets_tests.manual.test_examples import DOCS, PAGES, PATHS, WRITTEN
from marin_assets_tests.support.project import CHECKOUT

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
    assert [name for name in dir(marin_assets) if f"| [`{name}`](" not in PAGES["api"]] == []
    reference = " ".join("".join(text for page, text in PAGES.items() if page not in WRITTEN).split())
    reference = reference.replace("( ", "(").replace(", )", ")")
    values = [getattr(marin_assets, name) for name in marin_assets.__all__]
    functions = [*METHODS, *(value for value in values if callable(value) and value.__name__ not in NEVER_CALLED)]
    assert [text for text in map(signature, functions) if text not in reference] == []


def test_the_reference_is_current():
    pages = runpy.run_path(str(CHECKOUT / "scripts/write_reference.py"))["pages"]()
    assert [path.name for path, text in pages.items() if path.read_text() != text] == [], "run `make reference`"
    assert set(DOCS.glob("reference/*")) <= pages.keys()


def test_every_command_and_option_is_in_the_manual():
    manual = "".join(PAGES[page] for page in WRITTEN)
    for name, command in commands.commands.items():
        for leaf in command.commands.values() if isinstance(command, click.Group) else [command]:
            assert re.search(rf"(marin-assets |`){name}\b", manual)
            options = [each for each in leaf.params if isinstance(each, click.Option)]
            assert [option.opts for option in options if not any(each in manual for each in option.opts)] == []
            assert [option.opts for option in options if not option.help] == []


def test_every_page_is_on_the_front_page_and_in_the_navigation():
    navigation = re.findall(r" (\S+)\.md$", (CHECKOUT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert sorted(navigation) == sorted(PAGES.keys() - {"README"})
    assert [page for page in WRITTEN if f"]({page}.md)" not in PAGES["index"]] == ["README", "index"]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = PATHS[page].parent / target if target else PATHS[page]
        assert path.exists(), target
        if anchor:
            prose = re.sub(r"^```.*?^```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)
            headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
