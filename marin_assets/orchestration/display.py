"""Figures and plans as text for people."""

import re
import textwrap
from collections.abc import Sequence

from marin_assets.artifacts.planner import Decision
from marin_assets.artifacts.recipe import Estimate

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a corpus or a model must not drive the terminal."""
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


def estimates(plan: Sequence[Decision]) -> dict[str, Estimate]:
    """What each build in a plan would take."""
    built = {decision.handle.name: decision.path for decision in plan if decision.record}
    pending = (decision.handle for decision in plan if decision.action not in ("cached", "skip"))
    return {handle.name: handle.recipe.estimate(handle.resources, built) for handle in pending}


def format_plan(plan: Sequence[Decision]) -> str:
    lines, estimated = [], estimates(plan)
    for decision in plan:
        estimate = estimated.get(decision.handle.name, Estimate())
        notes = [*([decision.reason] if decision.action != "cached" else []), *estimate.lines]
        notes += [f"warning: {warning}" for warning in (*decision.warnings, *estimate.warnings)]
        lines += [f"{decision.action:<8} {decision.handle}", *(textwrap.indent(note, " " * 11) for note in notes)]
    return "\n".join(lines)
