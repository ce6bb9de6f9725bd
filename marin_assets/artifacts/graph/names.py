"""What a name and a version may look like. These rules keep each artifact inside the prefix and out of others."""

import datetime
import re

from marin_assets.fields import reject
from marin_assets.redaction import redacted_start

DEV = "dev"
USERS_FOLDER = "users"
MAX_NAME_LENGTH = 200

_SEGMENT = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_CALENDAR = re.compile(r"([0-9]{4})\.([0-9]{2})\.([0-9]{2})(\.[0-9]{1,9})?")


def is_segment(text: str) -> bool:
    return _SEGMENT.fullmatch(text) is not None


def is_calendar(version: str) -> bool:
    match = _CALENDAR.fullmatch(version)
    if match is None:
        return False
    try:
        datetime.date(*map(int, match.groups()[:3]))
    except ValueError:
        return False
    return True


def version_order(version: str) -> tuple[int, ...]:
    """Sorts calendar versions by date and number, and `dev` after them all."""
    return tuple(map(int, version.split("."))) if is_calendar(version) else (10_000,)


def next_version(version: str) -> str:
    """`2026.06.28` is followed by `2026.06.28.1`."""
    return f"{version[:10]}.{int(version[11:] or 0) + 1}"


def check_version(version: object) -> None:
    if not isinstance(version, str) or not (version == DEV or is_calendar(version)):
        reject("version", version, "'dev' or a date such as '2026.06.28' or '2026.06.28.1'")


def check_name(name: object) -> None:
    if not isinstance(name, str) or not all(map(is_segment, name.split("/"))):
        reject("name", name, "words of letters, digits, '_', '-' and '.', joined by '/', such as 'checkpoints/small'")
    if len(name) > MAX_NAME_LENGTH:
        reject("name", redacted_start(name, 40) + "...", f"at most {MAX_NAME_LENGTH} characters long")
    first, *rest = name.split("/")
    if first.lower() == USERS_FOLDER:
        reject("name", name, f"outside '{USERS_FOLDER}/', which holds everyone's dev versions")
    if any(map(is_calendar, rest)):
        reject("name", name, "free of parts that look like a version")
