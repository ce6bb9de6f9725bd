"""Sizes, durations and tables as text."""

import re
from collections.abc import Sequence

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a corpus or a model must not send control codes to the terminal."""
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
    """Aligned columns. The last one may run over several lines."""
    widths = [max(len(row[column]) for row in rows) + 2 for column in range(len(rows[0]) - 1)] if rows else []
    lines = []
    for *cells, last in rows:
        start = "".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
        lines.append((start + last.replace("\n", "\n" + " " * len(start))).rstrip())
    return "\n".join(lines)
