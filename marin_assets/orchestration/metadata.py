"""What the UI shows for a materialization."""

import re
from typing import Any

import dagster as dg

from marin_assets.artifacts.secrets import redact
from marin_assets.orchestration.events import Finished


def as_markdown_text(text: str) -> str:
    """Dagster renders descriptions as Markdown, and a user's text must stay text."""
    return re.sub(r"([\\`*_\[\]<>&|~#!])", r"\\\1", redact(text))


def materialization_metadata(event: Finished) -> dict[str, Any]:
    record = event.decision.record
    assert record is not None
    return {
        "cached": event.seconds is None,
        "path": dg.MetadataValue.path(redact(event.decision.path)),
        "version": record.version,
        **redact(record.summary),
        "bytes": record.size,
        **({} if event.seconds is None else {"seconds": round(event.seconds, 1)}),
        "config": dg.MetadataValue.json(redact(record.config)),
    }
