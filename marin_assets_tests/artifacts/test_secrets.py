import html
import io
import json
import queue
import random
import re
import unicodedata
from urllib.parse import quote, quote_plus

import pytest
import regex
from click.testing import CliRunner

from marin_assets.artifacts.graph.diff import field_changes
from marin_assets.artifacts.user_code.tracebacks import describe_error
from marin_assets.cli import commands
from marin_assets.cli.report import render
from marin_assets.compute import process
from marin_assets.compute.tpu import startup
from marin_assets.compute.watchdog import Watchdog
from marin_assets.data.readers.records import describe_fields
from marin_assets.orchestration.building.console import Console
from marin_assets.orchestration.display import format_table, printable
from marin_assets.redaction import redactor
from marin_assets.steps.preview import excerpt
from marin_assets.url_credentials import redact_url
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.steps import execute

TOKEN = "QZXJKVW-QZXJKVW-QZXJKVW"
SPELLINGS = {
    "https://me:ab/QZ@host": "https://[hidden]@host",
    "https://me:ab@QZ@host": "https://[hidden]@host",
    "https://me:a@QZ/QZ@host/a": "https://[hidden]@host/a",
    "https://me:/QZ/@host": "https://[hidden]@host",
    "https://me:12/QZ@host": "https://[hidden]@host",
    "https://me:a/QZ?Q#Z@host": "https://[hidden]@host",
    "https://me@mail.org:a/QZ@host": "https://[hidden]@host",
    "redis://:a/QZ@host:6379/0": "redis://[hidden]@host:6379/0",
    "https://me:a%2FQZ@host.org/a/b@rev": "https://[hidden]@host.org/a/b@rev",
    f"https://{'QZ' * 400}@host": "https://[hidden]@host",
    r"https:\/\/me:a\/QZ@host\/a": r"https:\/\/[hidden]@host\/a",
    "zip://*.txt::simplecache::s3://id:a/QZ@bucket/a.zip": "zip://*.txt::simplecache::s3://[hidden]@bucket/a.zip",
    "https://host/a?client_assertion=QZ": "https://host/a?client_assertion=[hidden]",
    "https://host/a?client_secret=QZ&page=2": "https://host/a?client_secret=[hidden]&page=2",
    "url: /a?pwd=QZ&authHeader=QZ&user[pass]=QZ": "url: /a?pwd=[hidden]&authHeader=[hidden]&user[pass]=[hidden]",
    "https://host/a?api%5Fkey=QZ&%74oken=Q'Z": "https://host/a?api%5Fkey=[hidden]&%74oken=[hidden]",
    "https://host/a#access_token=QZ": "https://host/a#access_token=[hidden]",
    "https://host/a?b=1&amp;Secret=QZ": "https://host/a?b=1&amp;Secret=[hidden]",
    r"https://host/a?b=1\u0026jwt=QZ": r"https://host/a?b=1\u0026jwt=[hidden]",
    "jdbc:sqlserver://host;password=QZ": "jdbc:sqlserver://host;password=[hidden]",
    f"https://host/a?code={'QZ' * 10}": "https://host/a?code=[hidden]",
    "https://host/?to=ftp%3A%2F%2Fme%3AQZ%40b": "https://host/?to=ftp%3A%2F%2F[hidden]%40b",
    "https://host/?to=b%253Ftoken%253DQZ": "https://host/?to=b%253Ftoken%253D[hidden]",
}


def released(text):
    """`redact_url` of release 0.1."""
    text = re.sub(r"(?<=://)[^/\s@]{1,500}(?=@)", "[hidden]", text)
    parameter = r"(?i)([?&][\w-]{0,30}(?:token|sig|signature|key|credential|password)=)[^&\s\"']+"
    return re.sub(parameter, r"\1[hidden]", text)


def test_credentials_are_hidden_however_a_url_spells_them():
    assert {url: redact_url(url) for url in SPELLINGS} == SPELLINGS


def test_ordinary_urls_and_code_stay():
    texts = [
        "https://medium.com/@name",
        "hf://datasets/a/b@rev/data.parquet",
        "http://localhost:8000/a@dev",
        "http://minio:9000/bucket/a@dev",
        "https://example.org:8443/logo@2x.png",
        "http://[::1]:80/@name",
        "file://C:/a@b",
        "zip://a.txt::/data/a@dev/b.zip",
        "https://host/a?author=me&keyword=b&tokenizer=c&max_tokens=5&passage=1&code=en&to=a%40b.org#section=2",
        "x = 1;tokens=2 #key=value a@b",
    ]
    assert list(map(redact_url, texts)) == texts


def test_a_label_of_the_release_and_its_url_give_the_same_key():
    parts = [*"://@@?&#;='\" /", "://", "https://", "a", "b.org", "12", "?key=", "&secret=", "%40", "%3Fsig%3D", "::"]
    generator = random.Random(0)
    texts = ("".join(generator.choices(parts, k=generator.randint(1, 14))) for _ in range(3_000))
    for text in [*SPELLINGS, *(f"s3://{text}" for text in texts)]:
        hidden = redact_url(text)
        assert redact_url(released(text)) == redact_url(released(released(text))) == redact_url(hidden) == hidden, text


@pytest.mark.parametrize("unit", ["://a:", "a@", "?a=", "?code=", "%25", "a.", ";a", "A"])
def test_long_repetitions_are_searched_to_their_end(unit):
    """With quadratic patterns, this would take hours."""
    text = f"https://{unit * 30_000}/=%40@ https://me:a/QZ@host"
    assert redact_url(text).endswith(" https://[hidden]@host")


def test_a_variables_value_is_hidden_in_each_encoding():
    value = "a/b+c d=\"é\\\\🙂'<&\tz"
    forms = [value, quote(value), quote(value, safe=""), quote_plus(value), quote(quote(value)), html.escape(value)]
    forms += [json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1].replace("/", "\\/")]
    forms += [repr(value)[1:-1], ascii(value)[1:-1], quote(value).lower()]
    assert {redactor({"SERVICE_TOKEN": value})(f"({form})") for form in forms} == {"([hidden])"}


def test_a_secret_is_hidden_before_text_is_cut(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", TOKEN)
    assert describe_error(ValueError("a" * 990 + TOKEN + "b")) == "ValueError: " + "a" * 990 + "[hidden]b"
    assert excerpt("a" * 390 + TOKEN + "bbb") == "a" * 390 + "[hidden]bb..."
    assert excerpt("a" * 380 + " https://me:" + TOKEN.lower() + "@host") == "a" * 380 + " https://[hidden]@ho..."
    assert describe_fields({"a" * 50 + TOKEN: 1}) == repr("a" * 50 + "[hidden]")
    old, new = {"a": "a" * 40 + TOKEN + "a" * 99}, {"a": ""}
    assert "QZ" not in field_changes(old, new, old, new)[0]


@pytest.mark.parametrize("before", [process._MAX_LINE_CHARACTERS - 9, process._MAX_LINE_CHARACTERS - len(TOKEN)])
def test_a_secret_is_hidden_where_an_overlong_line_is_split(before):
    lines, hide = queue.SimpleQueue(), redactor({"SERVICE_TOKEN": TOKEN})
    process._read_lines(io.StringIO("a" * before + TOKEN), lines, hide, Watchdog(0))
    assert "".join(map(hide, iter(lines.get, None))) == "a" * before + "[hidden]"


def test_a_tpu_vm_reports_no_credentials_of_a_package_index(monkeypatch, capsys):
    reported = []
    monkeypatch.setattr(startup, "_metadata", lambda path, text: reported.append(text))
    startup._report(OSError("https://me:a/QZ@QZ@host/simple?client_secret=QZ failed"), {})
    assert reported == capsys.readouterr().err.splitlines()
    assert reported == ["https://[hidden]@host/simple?client_secret=[hidden] failed"]


def test_controls_are_replaced_and_every_script_stays():
    characters = "".join(map(chr, range(0x2100)))
    controls = set(regex.findall(r"[\p{Bidi_Control}\p{Cc}\p{Zl}\p{Zp}]", characters)) - {"\n", "\t"}
    assert set(printable("".join(controls))) == set(format_table([["".join(controls)]])) == {"\ufffd"}
    letters = "".join(each for each in characters if unicodedata.category(each)[0] in "LMN")
    text = f"שלום مرحبا می\u200cخواهم 👩\u200d👧 {letters}"  # noqa: RUF001
    assert printable(text) == text


def test_nothing_that_is_stored_or_shown_holds_a_secret_or_a_control(project, capsys):
    def shown():
        forms = [["show", "a"], ["logs", "a"], ["lineage", "a"], ["show", "a", "--json"], ["logs", "a", "--json"]]
        results = [CliRunner().invoke(commands, form, catch_exceptions=False) for form in forms]
        assert [result.exit_code for result in results] == [0] * len(forms)
        return [*(result.output for result in results), render("a", list(project.plan(handle).values()))]

    secret = "ZQ"[::-1] * 3  # The record holds this file's source.
    text = f"שלום \u202e\u2066 https://me:ab/{secret}@host https://me:ab@{secret}@host /a?client_secret={secret} "
    handle = execute(name="a", version=VERSION, code=f"print('{text}')")
    for event in project.build(handle).events:
        Console().show(event)
    files = [path for path in (project.root / "store").rglob("*") if path.is_file()]
    assert [path for path in files if secret in path.read_text()] == []
    printed = capsys.readouterr().err
    assert "שלום \ufffd\ufffd https://[hidden]@host" in printed

    # As release 0.1 stored them.
    for path in files:
        path.write_text(path.read_text().replace("?client_secret=[hidden]", f"?client_secret={secret}"))
    outputs = shown()
    assert not re.search(f"{secret}|\u202e|\u2066", "".join([printed, *outputs]))
    assert all("שלום \ufffd\ufffd" in outputs[index] for index in (0, 1, -1))
