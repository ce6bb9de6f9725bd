"""The errors that are shown to users as one short message, without a traceback."""


class MarinError(RuntimeError):
    """A wrong argument, or a step that failed or was refused. Its message names the cause and, if it can, the fix.

    A wrong argument raises it when the handle or config is made, and is then a `ValueError` too.

    Example:
        try:
            ResourceConfig.with_cpu(ram="plenty")
        except MarinError as error:
            print(error)  # ram must be a size such as '512m' or '16g', not 'plenty'
    """


class ConfigError(MarinError, ValueError):
    """An argument is wrong. Raised when the handle or config is made."""


class UnknownKeyword(ConfigError, TypeError):
    """A call names an argument that does not exist. It is a `TypeError` too, as Python's own would be."""


class Unavailable(MarinError):
    """A source is gone or unreachable. What was already built from it stays valid."""


class Interrupted(BaseException):
    """A worker was asked to stop. Not an `Exception`, so that a step's own handlers let it through."""


class Unreachable(Unavailable):
    """The network failed, so nothing is known about whether the source still exists."""


class ReadFailed(Unreachable, OSError):
    """A request for part of an open file failed. Readers let it through, and do not call the file damaged."""


def check_format(path: str, found: int, known: int) -> None:
    if found > known:
        raise MarinError(f"{path} has format {found}, from a newer marin-assets. Upgrade to read it.")


def shorten_list(items: list[str], limit: int = 3) -> str:
    """For a message: "a, b, c and 5 more"."""
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")
