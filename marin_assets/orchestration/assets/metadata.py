"""What the UI shows for a materialization."""

import base64
import datetime
import re
from typing import Any

import dagster as dg

from marin_assets import visuals
from marin_assets.artifacts.planning.decision import Decision
from marin_assets.orchestration.display import format_size
from marin_assets.redaction import redact

_FILES_SHOWN = 20


def as_markdown_text(text: str) -> str:
    """Dagster renders Markdown, and a user's text must stay text: no markup, no links, and all on one line."""
    return re.sub(
        r"[^\w\s,;'\"%]|_",
        lambda match: f"&#{ord(match[0])};" if match[0].isascii() else match[0],
        " ".join(redact(text).split()),
    )


def _markdown_table(table: visuals.Visual) -> dg.MetadataValue:
    rows = [
        [as_markdown_text(visuals.format_value(cell)) for cell in row] for row in [table["columns"], *table["rows"]]
    ]
    rows.insert(1, ["---"] * len(table["columns"]))
    return dg.MetadataValue.md("\n".join(f"| {' | '.join(row)} |" for row in rows))


def _typed(name: str, value: Any) -> Any:
    if visuals.visual_type(value) == "chart":
        picture = base64.b64encode(visuals.chart_svg(value).encode()).decode()
        return dg.MetadataValue.md(f"![{name.replace('_', ' ')}](data:image/svg+xml;base64,{picture})")
    if visuals.visual_type(value) == "table":
        return _markdown_table(value)
    if isinstance(value, float):
        return float(f"{value:.5g}")
    return dg.MetadataValue.url(value) if name.endswith("_url") else value


def materialization_metadata(decision: Decision, seconds: float | None) -> dict[str, Any]:
    """`seconds` is None for a cache hit, which still shows how long the build once took."""
    record = decision.record
    assert record is not None
    started, finished = (datetime.datetime.fromisoformat(record.provenance[time]) for time in ("started", "finished"))
    files = [
        [name or record.location, format_size(file["size"])] for name, file in list(record.files.items())[:_FILES_SHOWN]
    ]
    return {
        "cached": seconds is None,
        **{name: _typed(name, value) for name, value in redact(record.summary).items()},
        "path": dg.MetadataValue.path(redact(decision.path)),
        "version": record.version,
        "build_seconds": round((finished - started).total_seconds(), 1),
        "built_by": record.provenance["user"],
        "bytes": record.size,
        "file_count": len(record.files),
        "files": _markdown_table(visuals.table(["file", "size"], files)),
        "config": dg.MetadataValue.json(redact(record.config)),
    }
