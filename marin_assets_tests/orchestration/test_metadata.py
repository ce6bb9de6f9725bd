import itertools

import dagster as dg
import pytest
from markdown_it import MarkdownIt

from marin_assets import visuals
from marin_assets.orchestration.assets.metadata import as_markdown_text, summary_metadata
from marin_assets.orchestration.display import format_metric
from marin_assets_tests.support.project import wait_until
from marin_assets_tests.support.ui import Webserver, browser_page

ORDINARY = "Tokens of raw/my_text-1.5@2026.06.28 (50% of it), by a@dev & gs://b/c.jsonl: 1,024 > 3!"
MARKUP = "# **a** _b_ ~c~ <img src=x> ![d](http://127.0.0.1/e) www.f.invalid g@h.invalid &amp; http://i.invalid"


def test_an_ordinary_description_is_left_as_it_is():
    assert as_markdown_text(ORDINARY) == ORDINARY
    assert as_markdown_text("Counts `words`\nin data/*.txt.") == "Counts 'words' in `data/*.txt`."


def test_no_text_becomes_markup_or_loses_a_character():
    parser = MarkdownIt().enable(["strikethrough", "table"])
    pieces = [*"*_`\\[<>#-+|!. \na", "1.", "~~", "&amp;", "](a)", "<b>", "---"]
    for text in [MARKUP, *map("".join, itertools.product(pieces, repeat=3))]:
        if text.strip():
            start, inline, _ = parser.parse(as_markdown_text(text))
            assert start.type == "paragraph_open", text
            assert {token.type for token in inline.children} <= {"text", "code_inline"}, text
            assert "".join(token.content for token in inline.children) == " ".join(text.replace("`", "'").split())


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("flops", 844480000000.0, "844 GFLOP"),
        ("hardware_flops", 999.9e9, "1 TFLOP"),
        ("flops", 0, "0 FLOP"),
        ("flops", float("nan"), "nan"),
        ("flops", "many", "many"),
        ("scored_bytes", 2_500_000, "2.5 MB"),
        ("training_seconds", 7200.0, "2.0 h"),
        ("data_seconds", 0.0031, "0.0031 s"),
        ("tokens", 844480000000, "844,480,000,000"),
        ("tokens_per_second", 123456.7, "123,457"),
        ("loss/held_out_bytes", 2.5, "2.5"),
        ("bits_per_bytes", 2.5, "2.5"),
    ],
)
def test_a_metric_is_shown_in_the_unit_that_its_name_gives(name, value, shown):
    assert format_metric(name, value) == shown


def test_what_people_plot_stays_a_number_and_gets_words_beside_it():
    numbers = {"final_loss": 2.5, "steps": 0, "tokens": 2_620_000_000, "bytes": 1_200_000, "training_seconds": 7200.0}
    nothing = {"note": None, "sample": "", "files": visuals.table(["file"], [])}
    assert summary_metadata({**numbers, **nothing, "flops": 844480000000.0}) == {
        **numbers,
        "flops": "844 GFLOP",
        "tokens_rounded": "2.62 billion",
        "size": "1.2 MB",
        "training_time": "2.0 h",
    }
    assert summary_metadata({"size": 3, "bytes": 5}) == {"size": 3, "bytes": 5}


def test_a_summary_holds_no_markup_and_no_links_but_that_to_wandb():
    table = visuals.table(["entry", "model_flops"], [[MARKUP, 3e15]])
    links = {"my_url": "http://a.invalid", "wandb_url": "http://b.invalid"}
    metadata = summary_metadata({"results": table, **links})
    assert metadata.pop("results").records[0].data == {"entry": MARKUP, "model_flops": "3 PFLOP"}
    assert metadata == {"my_url": "http://a.invalid", "wandb_url": dg.MetadataValue.url("http://b.invalid")}


EXPERIMENT = f'''
    from pathlib import Path
    from marin_assets import step

    @step
    def ordinary(output):
        """{ORDINARY}"""
        Path(output, "a.txt").write_text({MARKUP!r})

    @step
    def marked(output, *, source):
        """{MARKUP}"""
        Path(output, "a.txt").write_text("a")

    def build():
        return marked(name="marked", version="dev", source=ordinary(name="raw-1.0/ordinary", version="dev"))
'''


@pytest.mark.slow
def test_the_printed_address_shows_the_whole_graph_in_plain_text_and_materializes_without_a_warning(project):
    project.write("exp.py", EXPERIMENT)
    server = Webserver(project, "marin-assets", "ui", "exp.py", "--port", "{port}")
    (address,) = (line for line in server.log.read_text().splitlines() if line.startswith(server.url))
    with browser_page() as page:
        page.add_init_script("""localStorage.setItem("asset-node-facets", '["description"]')""")  # Off by default.
        page.goto(address)
        for text in (ORDINARY, MARKUP):
            page.get_by_text(text, exact=True).wait_for()
        page.get_by_role("button", name="Materialize all").click()
        wait_until(lambda: server.run_statuses() == ["SUCCESS"], pause=0.5)
        page.goto(f"{server.url}/assets")
        page.get_by_text(ORDINARY, exact=True).wait_for()
        page.goto(f"{server.url}/assets/raw-1.0/ordinary")
        page.get_by_role("cell", name=MARKUP, exact=True).wait_for()
        description = page.locator(".dagster-markdown p").first
        assert (description.inner_text(), description.locator("*").count()) == (ORDINARY, 0)
        page.goto(f"{server.url}/assets/marked")
        assert (description.inner_text(), description.locator(":not(code)").count()) == (MARKUP, 0)
