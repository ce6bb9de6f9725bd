"""What went into a global from outside the source. It stands in for a value, or a part of one, that has no hash."""

import ast
import hashlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from marin_assets.artifacts.user_code import library_calls
from marin_assets.artifacts.user_code.effects import Effects
from marin_assets.artifacts.user_code.environment import Environment
from marin_assets.artifacts.user_code.module_source import Statement
from marin_assets.artifacts.user_code.project import Placed
from marin_assets.artifacts.user_code.reach import Reach

_MAX_PATH_WORDS = 30
"""With more strings than this, they are only tried as whole paths."""
_MAX_SETTINGS_BYTES = 2**20
"""A larger file is data, and is not searched for secrets."""


def history(reach: Reach, statements: Iterable[Placed]) -> Effects:
    """The traits and strings of these statements, and of those that made the globals which they read."""
    found, pending = Effects(), [(each, True) for each in statements]
    seen = set(pending)
    for placed, shows_order in pending:
        traced = reach.effects_of(placed)
        found.traits |= traced.traits - (set() if shows_order else {library_calls.UNORDERED})
        found.strings |= traced.strings
        earlier = reach.made_before(placed, shows_order) - seen
        pending += earlier
        seen |= earlier
    return found


def lookup_call(getter: Placed) -> Placed:
    """A statement that calls a module's `__getattr__`. That stands in for globals, but may be too costly to run."""
    return Placed(getter.module, Statement(ast.parse("__getattr__(name)").body[0], getter.statement.package))


def variables(reach: Reach, environment: Environment, statements: list[Placed]) -> Iterator[Any]:
    """The environment variables and the command line, if the statements read them."""
    past = history(reach, statements)
    if library_calls.READS_ENVIRONMENT in past.traits:
        yield from environment.variables(past.strings - _set_later(reach)).items()
    if library_calls.READS_ARGUMENTS in past.traits and reach.project.entry == "__main__":
        yield [environment.portable(argument) for argument in sys.argv[1:]]


def _set_later(reach: Reach) -> set[str]:
    """The variables that a module imported inside a function sets. They are there only once the code has run."""
    later = (reach.effects(module) for module in reach.modules if module not in reach.imported)
    return {key for traced in later for each in traced.settings for key in each.assigned_keys}


def files(reach: Reach, environment: Environment, statements: list[Placed]) -> Iterator[Any]:
    """The contents of the files that the statements read, as far as their strings spell out the paths."""
    for placed in statements:
        if library_calls.READS_FILE not in reach.effects_of(placed).traits:
            continue
        words = {word for word in history(reach, [placed]).strings if word and word.isprintable()}
        words |= {os.environ[name] for name in environment.variables(words)}
        parts = [word.strip("/") for word in words] if len(words) <= _MAX_PATH_WORDS else []
        names = words | {"/".join(each) for count in (1, 2, 3) for each in itertools.permutations(parts, count)}
        folder = os.path.dirname(reach.project.file(placed.module) or "")
        for start, name in itertools.product([folder, os.path.dirname(folder), ""], names):
            if os.path.isfile(path := os.path.join(start, name)) and os.access(path, os.R_OK):
                yield [os.path.basename(name), _digest(path, environment)]


def _digest(path: str, environment: Environment) -> str:
    with open(path, "rb") as file:
        if os.path.getsize(path) > _MAX_SETTINGS_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        return hashlib.sha256(environment.portable_bytes(file.read())).hexdigest()
