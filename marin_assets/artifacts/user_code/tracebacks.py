"""An exception as one short message."""

import errno
import traceback

from marin_assets.artifacts.user_code.modules import is_project_file
from marin_assets.errors import MarinError, UnknownKeyword
from marin_assets.redaction import redacted_start


def describe_error(error: BaseException, *, with_place: type[MarinError] = UnknownKeyword) -> str:
    """One short message. For an error in the user's own code, and one of ours of that kind, it says where."""
    if isinstance(error, MarinError) and not isinstance(error, with_place):
        return str(error)
    if (isinstance(error, OSError) and error.errno == errno.ENOSPC) or "No space left on device" in str(error):
        return "the disk is full (no space left on device). Free some space and run again; finished work is kept."
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_project_file(frame.filename)]
    frames = [frame for frame in frames if "/marin_assets/" not in frame.filename]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    kind = "" if isinstance(error, MarinError) else f"{type(error).__name__}: "
    return f"{kind}{redacted_start(str(error).strip(), 1000)}".removesuffix(": ") + place
