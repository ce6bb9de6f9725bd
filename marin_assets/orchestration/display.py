"""Sizes, durations and tables as text."""

import re
from collections.abc import Sequence

from marin_assets.redaction import redact, redactor

# The joiners U+200C and U+200D are not among them: Persian, Indic scripts and emoji are spelled with those.
_CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f"
    r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"  # Unicode's Bidi_Control, which reorders what is around it
    r"\u2028\u2029\u206a-\u206f\ufff9-\ufffb]"  # Line breaks, and controls of shaping and annotation
)


def printable(text: str) -> str:
    """Text as a terminal or a report may show it. An older record may hold secrets that its release did not know."""
    return without_controls(redact(text))


def without_controls(text: str) -> str:
    """Text from a corpus or a model must not send control codes to the terminal, nor reorder what is around it."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text.encode(errors="replace").decode())


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 1000 or unit == "TB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns, fit to print. The last one may run over several lines."""
    hide = redactor()
    rows = [[without_controls(hide(cell)) for cell in row] for row in rows]
    widths = [max(len(row[column]) for row in rows) + 2 for column in range(len(rows[0]) - 1)] if rows else []
    lines = []
    for *cells, last in rows:
        start = "".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
        lines.append((start + last.replace("\n", "\n" + " " * len(start))).rstrip())
    return "\n".join(lines)
