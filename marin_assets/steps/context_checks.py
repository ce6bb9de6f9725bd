"""The checks of a `@step`: which can be declared before it runs, and what the results of its shards come to.

Only the run shows which checks are made and which of them block, so each result says that itself, in `blocking`.
"""

import ast
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from marin_assets.artifacts.graph.checks import FILES_INTACT, Check, CheckResults
from marin_assets.errors import shorten_list

ALL_CHECKS = Check("all_checks_passed", "Every check that the step's function made has passed.", blocking=False)
RESERVED_CHECKS = (FILES_INTACT.name, "build_succeeded", ALL_CHECKS.name)


def is_check_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_]+", name) is not None


@functools.cache
def declared_checks(function: Callable[..., Any]) -> tuple[Check, ...]:
    """Those whose names the function itself spells out, and the one that sums up all."""
    try:
        nodes = list(ast.walk(ast.parse(inspect.getsource(function))))
    except (OSError, SyntaxError):
        nodes = []
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "context.check"]
    given = [node for call in calls for node in (*call.args[:1], *(k.value for k in call.keywords if k.arg == "name"))]
    names = {str(node.value) for node in given if isinstance(node, ast.Constant) and is_check_name(node.value)}
    description = f"A check that the function {function.__name__} makes."
    return *(Check(name, description, blocking=False) for name in sorted(names - {*RESERVED_CHECKS})), ALL_CHECKS


def severity(result: Mapping[str, Any]) -> int:
    """0 if it passed, 1 for a warning, 2 if it stops the commit."""
    return 0 if result["passed"] else 1 + result["blocking"]


def combine_checks(shards: Sequence[CheckResults]) -> CheckResults:
    """Each check gets its worst result, from the first shard that has it."""
    results: CheckResults = {}
    for name in dict.fromkeys(name for checks in shards for name in checks):
        made = {shard: checks[name] for shard, checks in enumerate(shards) if name in checks}
        shard, worst = max(made.items(), key=lambda item: severity(item[1]))
        results[name] = worst | ({"message": f"{worst['message']} (shard {shard})"} if len(shards) > 1 else {})
    failed = [name for name, result in results.items() if not result["passed"]]
    message = f"{len(results) - len(failed)} of {len(results)} passed" if results else "the function made no checks"
    message += f"; {shorten_list(failed, 10)} failed" if failed else ""
    is_blocked = any(results[name]["blocking"] for name in failed)
    return results | {ALL_CHECKS.name: {"passed": not failed, "message": message, "blocking": is_blocked}}
