"""What is known of calls into Python and into libraries. One that is not known is taken to matter."""

import collections
import re
import sys

from marin_assets.artifacts.user_code.actions import CALL, Call, Chain, is_alias

SETS_LIBRARY_STATE = "sets library state"
"""As `random.seed(1)` does. Any function may depend on that."""
READS_OUTSIDE = "reads outside"
"""The result may depend on more than the source and the environment, such as a file."""
READS_FILE = "reads a file"
READS_ENVIRONMENT = "reads the environment"
READS_ARGUMENTS = "reads the command line"
VOLATILE = "volatile"
"""The result differs in every process: a time, a random number or a temporary path."""
UNORDERED = "unordered"
"""The order of the result is chance, as that of a set or of a folder's files is."""
MAKES_HANDLES = "makes handles"
MAKES_RUNNER = "makes a runner"


def _any_of(names: str) -> re.Pattern[str]:
    """Matches a dotted name that starts with one of these."""
    return re.compile(rf"({'|'.join(names.split())})(\.|$)")


_HARMLESS = _any_of(
    r"argparse atexit bisect builtins dataclasses faulthandler functools gc heapq json\.dump logging loguru "
    r"marin_assets os\.(chdir|makedirs|mkdir|remove|system|unlink) pathlib pickle\.dump pprint pytest shutil signal "
    r"subprocess sys\.(exit|path|stderr|stdout) time\.sleep traceback typing warnings"
)
_PURE = _any_of(
    r"abc builtins(?!\.(open|input|eval|exec|__import__)) collections contextlib copy dataclasses datetime decimal "
    r"enum fractions functools io\.(String|Bytes)IO itertools logging marin_assets math numpy\.random operator "
    r"os\.(environ|getenv) queue random re string threading types typing"
)
_PURE_METHODS = {name for kind in (str, bytes, dict, list, set, collections.deque, re.Pattern) for name in dir(kind)}
_PURE_METHODS |= {"__post_init__", "__call__", "debug", "info", "warning", "error"}
_SETTER = re.compile(
    r"set(_|[A-Z]|context|locale|err|recursion|default.)|"
    r"(manual_)?seed$|register|load_dotenv$|install|enable|disable|patch|.*_limit$"
)
_GLOBAL_GENERATOR = re.compile(r"(numpy\.)?random\.(?!default_rng)[a-z]\w+$")
_VOLATILE = _any_of(
    r"builtins\.(id|hash) os\.(getpid|getppid|getcwd|urandom|uname|cpu_count) platform secrets socket\.get\w+ tempfile "
    r"time\.(time|monotonic|perf_counter|process_time)(_ns)? time\.(localtime|gmtime|ctime|strftime) uuid\.uuid[1467] "
    r"(\w+\.)+(now|utcnow) (datetime\.datetime|pandas\.Timestamp)\.today random\.SystemRandom torch\.rand\w* "
    r"threading\.get_ident"
)
_SEEDED_BY_CHANCE = ("Random", "default_rng", "RandomState", "SeedSequence", "PCG64")
_READERS = re.compile(r"(read|(safe_)?load)(_(?!dotenv)\w+|lines?|txt)?$|from_?file$|genfromtxt$")
_WRITE_MODE = re.compile(r"[bt]?[wax][bt+]{0,2}$|r[bt]?\+")
_LISTINGS = {"listdir", "scandir", "walk", "glob", "iglob", "rglob", "iterdir"}
_LISTINGS |= {"get_vocab", "get_added_vocab", "as_completed", "imap_unordered"}


def is_setting(target: Chain, is_method: bool) -> bool:
    """Whether changing this part of a library may change what the library computes."""
    if is_method and len(target) == 1:
        return False  # A function such as `numpy.append`.
    is_builtin = target[0] == "builtins" and len(target) == 2 and not is_method
    return is_builtin or (is_alias(target) and not _HARMLESS.match(".".join(target)))


def opens_to_read(call: Call) -> bool:
    return call.function[-1] == "open" and not any(map(_WRITE_MODE.match, call.strings))


def traits_of_method(name: str) -> set[str]:
    """Of a method whose class is not the user's."""
    reads_file = bool(_READERS.match(name))
    found = {READS_OUTSIDE: name not in _PURE_METHODS, UNORDERED: name in _LISTINGS, READS_FILE: reads_file}
    return {trait for trait, holds in found.items() if holds}


def _is_set(name: Chain) -> bool:
    value = sys.modules.get(name[0])
    for part in name[1:]:
        value = getattr(value, "__dict__", {}).get(part) if not isinstance(value, set | frozenset) else value
    return isinstance(value, set | frozenset)


def traits_of_read(name: Chain, shows_order: bool) -> set[str]:
    found = {
        READS_ENVIRONMENT: name[0] == "os" and name[1:2] in (("environ",), ("environb",), ("getenv",)),
        READS_ARGUMENTS: name[:2] == ("sys", "argv"),
        UNORDERED: shows_order and (name[-1] in _LISTINGS or name[:2] == ("builtins", "set") or _is_set(name)),
    }
    return {trait for trait, holds in found.items() if holds}


def traits_of_call(name: Chain, call: Call) -> set[str]:
    dotted = ".".join(name)
    last = next(part for part in reversed(name) if part != CALL)
    draws = bool(_GLOBAL_GENERATOR.match(dotted))
    is_for_effect = (call.is_for_effect and not call.is_decorator) or bool(_SETTER.match(last))
    found = {
        SETS_LIBRARY_STATE: draws or (is_for_effect and is_alias(name[:-1] or name) and not _HARMLESS.match(dotted)),
        READS_OUTSIDE: not _PURE.match(dotted) and last != "__init_subclass__" and not call.is_decorator,
        VOLATILE: draws or bool(_VOLATILE.match(dotted)) or (last in _SEEDED_BY_CHANCE and not call.arguments),
        READS_FILE: bool(_READERS.match(last)),
        MAKES_HANDLES: name[0] == "marin_assets" and not call.is_decorator,
        MAKES_RUNNER: name[0] == "marin_assets" and "StepRunner" in name,
    }
    return {trait for trait, holds in found.items() if holds}
