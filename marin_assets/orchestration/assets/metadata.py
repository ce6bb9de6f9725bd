"""What the UI shows for a materialization."""

import base64
import datetime
import re
from collections.abc import Mapping
from typing import Any

import dagster as dg

from marin_assets import visuals
from marin_assets.artifacts.planning.decision import Decision
from marin_assets.orchestration.display import format_count, format_metric, format_rows, format_size, printable, unit_of
from marin_assets.redaction import redact

_FILES_SHOWN = 20
_CHART_WIDTH = 640
_LARGE_COUNT, _LONG_SECONDS = 1_000_000, 100

_INLINE_MARKUP = re.compile(
    r"[*~\[<\\]|&#?\w+;"
    r"|(?<![^\W_])_|_(?![^\W_])"  # An underscore inside a word is no emphasis.
    r"|https?://|www\.|@(?![\d.]+[,;:)]*$)[\w-]*\.[\w.-]",  # Addresses become links, but not `name@2026.06.28`.
    re.IGNORECASE,
)
_BLOCK_MARKUP = re.compile(r"[#>+-]|\d+[.)]$")


def as_plain_text(text: str) -> str:
    """For what the UI never renders as Markdown: the descriptions of schedules and sensors, and a table's cells."""
    return " ".join(printable(text).split())


def as_markdown_text(text: str) -> str:
    """For the descriptions of assets and checks, which some pages render as Markdown and others show as they are.

    An escape would show on the latter, and does not stop an address from becoming a link. So ordinary words stay as
    they are, and a word that could be markup becomes a code span. The text's own backticks become quotes.
    """

    def literal(index: int, word: str) -> str:
        if not (_INLINE_MARKUP.search(word) or (index == 0 and _BLOCK_MARKUP.match(word))):
            return word
        code = word.rstrip(".,;:")
        return f"`{code}`{word[len(code) :]}"

    return " ".join(literal(index, word) for index, word in enumerate(as_plain_text(text).replace("`", "'").split()))


def _table(table: visuals.Visual) -> dg.MetadataValue:
    columns = list(map(as_plain_text, table["columns"]))
    records = [dg.TableRecord(dict(zip(columns, map(as_plain_text, row), strict=False))) for row in format_rows(table)]
    return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(column) for column in columns]))


def _typed(name: str, value: Any) -> Any:
    if visuals.visual_type(value) == "chart":
        picture = base64.b64encode(visuals.chart_svg(value, _CHART_WIDTH).encode()).decode()
        title = re.sub(r"[\W_]+", " ", name)
        return dg.MetadataValue.md(f"![{title}](data:image/svg+xml;base64,{picture})")
    if visuals.visual_type(value) == "table":
        return _table(value)
    if unit_of(name, value) == "flops":
        return format_metric(name, value)
    if isinstance(value, float):
        return float(f"{value:.5g}")
    is_link = name == "wandb_url" and str(value).startswith(("http://", "https://"))
    return dg.MetadataValue.url(value) if is_link else value


def _in_words(name: str, value: Any) -> dict[str, str]:
    """The UI plots only numbers and prints them bare, so one that is hard to read gets a second entry."""
    unit = unit_of(name, value)
    if unit == "bytes":
        return {name.replace("bytes", "size"): format_metric(name, value)}
    if unit == "seconds" and value >= _LONG_SECONDS:
        return {name.replace("seconds", "time"): format_metric(name, value)}
    is_large_count = unit is None and type(value) is int and value >= _LARGE_COUNT
    return {f"{name}_rounded": format_count(value)} if is_large_count else {}


def _applies(value: Any) -> bool:
    return bool(value["rows"]) if visuals.visual_type(value) == "table" else value not in (None, "", [], {})


def summary_metadata(summary: Mapping[str, Any]) -> dict[str, Any]:
    """A step's metrics, tables and charts as Dagster's metadata."""
    metadata = {}
    for name, value in redact(dict(summary)).items():
        if _applies(value):
            metadata[name] = _typed(name, value)
            metadata |= {key: text for key, text in _in_words(name, value).items() if key not in summary}
    return metadata


def materialization_metadata(decision: Decision, seconds: float | None) -> dict[str, Any]:
    """`seconds` is None for a cache hit, which still shows how long the build once took."""
    record = decision.record
    assert record is not None
    started, finished = (datetime.datetime.fromisoformat(record.provenance[time]) for time in ("started", "finished"))
    files = [
        [name or record.location, format_size(file["size"])] for name, file in list(record.files.items())[:_FILES_SHOWN]
    ]
    build = {
        "version": record.version,
        "build_seconds": round((finished - started).total_seconds(), 1),
        "built_by": record.provenance["user"],
        "bytes": record.size,
        "file_count": len(record.files),
        "files": visuals.table(["file", "size"], files),
    }
    return {
        "cached": seconds is None,
        **summary_metadata(record.summary),
        "path": dg.MetadataValue.path(redact(decision.path)),
        **summary_metadata(build),
        "config": dg.MetadataValue.json(redact(record.config)),
    }
