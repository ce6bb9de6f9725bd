"""What the UI shows for a materialization."""

import re
from typing import Any

import dagster as dg

from marin_assets.artifacts.secrets import redact
from marin_assets.orchestration.events import Finished


def as_markdown_text(text: str) -> str:
    """Dagster renders descriptions as Markdown, and a user's text must stay text."""
    return re.sub(r"([\\`*_\[\]<>&|~#!])", r"\\\1", redact(text))


def _typed(name: str, value: Any) -> Any:
    return dg.MetadataValue.url(value) if name.endswith("_url") else value


def materialization_metadata(event: Finished) -> dict[str, Any]:
    record = event.decision.record
    assert record is not None
    return {
        "cached": event.seconds is None,
        "path": dg.MetadataValue.path(redact(event.decision.path)),
        "version": record.version,
        **{name: _typed(name, value) for name, value in redact(record.summary).items()},
        "bytes": record.size,
        **({} if event.seconds is None else {"seconds": round(event.seconds, 1)}),
        "config": dg.MetadataValue.json(redact(record.config)),
    }
