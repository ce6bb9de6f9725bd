"""Rows of a table that are no data: units such as `,kg,cm` below its header, and totals at its end."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

ROWS_COMPARED = 20

_NUMBER = re.compile(r"[^\w]{0,3}\d[\d\s.,':/+-]*(?:[eE][+-]?\d+)?[^\w]{0,3}")
_NO_VALUE = re.compile(r"[\W_]*|n/?a|nan|null|none", re.IGNORECASE)
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)


def is_units_row(first: Mapping[str, Any], others: Sequence[Mapping[str, Any]], *, lacks_text: bool) -> bool:
    """Whether it has no number, and a label over a column of numbers.

    If it lacks a text, half of that column will do: the rest may be remarks such as `ca. 3`.
    """
    if any(_NUMBER.fullmatch(cell.strip()) for cell in first.values()):
        return False
    columns = ([row[name] for row in others] for name, cell in first.items() if _is_unit(cell.strip()))
    return any(_are_numbers(column, 0.5 if lacks_text else 1) for column in columns)


def _is_unit(cell: str) -> bool:
    return cell.strip("()[]") not in ("", "-", "?") and not (_NO_VALUE.fullmatch(cell) and cell[0].isalpha())


def _are_numbers(cells: list[str], share: float = 1) -> bool:
    values = [cell for cell in map(str.strip, cells) if not _NO_VALUE.fullmatch(cell)]
    return bool(values) and sum(1 for cell in values if _NUMBER.fullmatch(cell)) >= share * len(values)


def is_totals_row(row: Mapping[str, Any]) -> bool:
    """Whether it has such a label, and after it only numbers."""
    label, *others = [cell for cell in map(str.strip, row.values()) if cell] or [""]
    return _TOTAL.fullmatch(label) is not None and _are_numbers(others)


def has_no_text(cell: str) -> bool:
    return not any(map(str.isalnum, cell))
