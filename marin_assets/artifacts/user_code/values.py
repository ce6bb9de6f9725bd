"""A global's value as a digest: containers by their items, functions by what they hold, objects as pickle sees them."""

import collections
import contextlib
import copyreg
import dataclasses
import decimal
import functools
import hashlib
import pathlib
import re
import sys
import typing
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.user_code import syntax, value_kinds
from marin_assets.artifacts.user_code.environment import Environment
from marin_assets.artifacts.user_code.modules import is_library_module
from marin_assets.artifacts.user_code.project import Global, Placed, Project

_MAX_OBJECTS = 200_000
"""Inside one object of a library, or on cycles. Plain data has no limit."""
_EMPTY_AT_FIRST = (int, float, str, list, set, dict)


@dataclass(frozen=True)
class Rules:
    module: str
    """The module that has the global."""
    is_volatile: bool
    """Whether the value was made from something that differs in every process."""
    is_unordered: bool
    """Whether it was made by going through a set."""
    with_state: bool = False
    """Whether to take in what changes as code runs: caches, counters, iterators and random generators."""
    with_libraries: bool = False
    """Whether to take in the insides of libraries' objects, and the order of dicts, which a library may choose."""


@dataclass
class Description:
    digest: str = ""
    names: set[Global] = field(default_factory=set)
    """The top-level functions and classes in it. They are only named in the digest."""
    statements: set[Placed] = field(default_factory=set)
    """Where its other functions and classes are defined."""
    modules: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    """The files of functions in it whose modules cannot be imported by name."""
    has_state: bool = False
    has_libraries: bool = False
    has_unhashable: bool = False
    has_order: bool = False
    """Whether it holds items whose order is left out, by these rules or by the narrowest."""
    is_partial: bool = False
    """Whether it holds something that may have more to it than was described, as a class has."""
    depends_on_attributes: bool = False


class _UnhashableError(Exception):
    pass


class Describer:
    """Describes one value. The subclass in `code_values` adds the user's functions, classes and their instances."""

    def __init__(self, project: Project, environment: Environment, rules: Rules, is_exposed: bool) -> None:
        """`is_exposed` says that a function reads the value itself, and not something made from it."""
        self.project, self.rules, self.found = project, rules, Description()
        self._environment, self._source = environment, project.source(rules.module).text
        self._is_inner, self._in_library = not is_exposed, False
        self._within: dict[int, int] = {}
        self._memo: dict[tuple[int, bool, bool], tuple[Any, Any]] = {}
        self._cycle_to, self._objects = sys.maxsize, 0

    def run(self, value: Any) -> Description:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                self.found.digest = storage.hash_json(self.describe(value))
            except (RecursionError, _UnhashableError):
                return Description(has_unhashable=True)
        return self.found

    @property
    def is_root(self) -> bool:
        return len(self._within) == 1

    def describe(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self._environment.portable(value, self._source)
        if value is None or value is Ellipsis or kind in (bool, int, float, complex):
            return syntax.constant(value)
        if id(value) in self._within:
            self._cycle_to = min(self._cycle_to, self._within[id(value)])
            return ["cycle", len(self._within) - self._within[id(value)]]
        if (key := (id(value), self._is_inner, self._in_library)) in self._memo:
            return self._memo[key][1]
        depth, outer_cycle, self._cycle_to = len(self._within), self._cycle_to, sys.maxsize
        self._within[id(value)] = depth
        try:
            described = ["object", storage.hash_json(self._parts(value))]
        finally:
            del self._within[id(value)]
            is_on_cycle, self._cycle_to = self._cycle_to < depth, min(outer_cycle, self._cycle_to)
        self._objects += is_on_cycle or self._in_library
        if self._objects > _MAX_OBJECTS:
            raise _UnhashableError
        if not is_on_cycle:
            self._memo[key] = value, described  # Keeping the value keeps its id from being used again.
        return described

    def each(self, items: Iterable[Any], is_ordered: bool = True) -> list[Any]:
        described = [self.describe(item) for item in list(items)]
        return described if is_ordered else sorted(map(storage.hash_json, described))

    def unhashable(self) -> Any:
        if self._in_library:
            raise _UnhashableError  # What holds a socket or a file is a connection, and not a value.
        self.found.has_unhashable = True
        return None

    def inner(self, value: Any) -> Any:
        """Something that an object keeps to itself, such as the time at which it was made."""
        if self.rules.is_volatile and not callable(value):
            return self.unhashable()
        with self._inside():
            return self.describe(value)

    def state(self, describe: Callable[[], Any]) -> Any:
        self.found.has_state = True
        with self._inside():
            return describe() if self.rules.with_state and not self.rules.is_volatile else None

    def of_library(self, describe: Callable[[], Any]) -> Any:
        self.found.has_libraries = True
        if not self.rules.with_libraries:
            return None
        if self._in_library:
            return describe()
        objects = self._objects
        with contextlib.suppress(_UnhashableError, RecursionError), self._inside(is_library=True):
            return self.unhashable() if self.rules.is_volatile else describe()
        self._objects = objects
        return self.unhashable()

    @contextlib.contextmanager
    def _inside(self, is_library: bool = False) -> Iterator[None]:
        before = self._is_inner, self._in_library
        self._is_inner, self._in_library = True, self._in_library or is_library
        try:
            yield
        finally:
            self._is_inner, self._in_library = before

    def of_code(self, value: Any) -> Any:
        """The parts of a function, a class, a module or an instance of the user's. None for anything else."""
        raise NotImplementedError

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple, set, frozenset, dict, bytes, bytearray):
            return [kind.__name__, self.contents(value)]
        if value_kinds.is_annotation(value):
            self.found.has_libraries = True
            return ["annotation", self.each(typing.get_args(value), is_ordered=False)]
        if value_kinds.is_tool(value):
            return self.unhashable() if self._in_library and "lock" in kind.__name__.lower() else "tool"
        try:
            parts = self.of_code(value)
            return self._of_object(value) if parts is None else parts
        except (_UnhashableError, RecursionError):
            raise
        except Exception:  # An object's own methods may raise anything. Pickle's do for files and generators.
            return self.unhashable()

    def contents(self, value: Any) -> Any:
        """What an object has by being a container, a string or a number, or an instance of a subclass of one."""
        if isinstance(value, list | tuple | collections.deque):
            is_chance = self.rules.is_unordered and self._is_inner
            self.found.has_order |= is_chance and len(value) > 1
            return self.each(value, is_ordered=not is_chance)
        if isinstance(value, set | frozenset):
            return self.each(value, is_ordered=False)
        if isinstance(value, dict):
            return self._items(value)
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(self._environment.portable_bytes(bytes(value), self._source)).hexdigest()
        if isinstance(value, str):
            return self.describe(str.__str__(value))
        return self.describe(value.real) if isinstance(value, int | float) else None

    def _items(self, value: Mapping[Any, Any]) -> Any:
        pairs = [[self.describe(key), self.describe(item)] for key, item in list(value.items())]
        self.found.has_order |= len(pairs) > 1
        is_ordered = self.rules.with_libraries and not self.rules.is_unordered and not self._in_library
        return pairs if is_ordered else sorted(map(storage.hash_json, pairs))

    def _of_object(self, value: Any) -> Any:
        kind = self.describe(type(value))
        if isinstance(value, pathlib.PurePath):
            return ["path", self.describe(str(value))]
        if isinstance(value, re.Pattern):
            return [kind, self.describe(value.pattern), int(value.flags)]
        self.found.is_partial |= isinstance(value, decimal.Context | Mapping | collections.deque)
        if isinstance(value, decimal.Context):
            return [kind, value.prec, value.rounding, value.Emin, value.Emax]
        if isinstance(value, functools.partial | functools.partialmethod):
            return [kind, self.each([value.func, value.args, value.keywords])]
        if is_library_module(type(value).__module__):
            return [kind, self._of_ours(value)]
        if value_kinds.is_state(value):
            return self.unhashable() if self._in_library else [kind, self.state(lambda: self._reduced(value))]
        if (array := value_kinds.as_array(value)) is not None:
            is_numpy = value_kinds.package_of(type(value)) == "numpy"
            return self._of_array(array) if is_numpy else self.of_library(lambda: self._of_array(array))
        if isinstance(value, collections.defaultdict):
            # Merely looking a key up adds it, with an empty value.
            filled = {key: item for key, item in value.items() if type(item) not in _EMPTY_AT_FIRST or item}
            return [
                kind,
                self.describe(value.default_factory),
                self._items(filled),
                self.state(lambda: self._items(value)),
            ]
        if isinstance(value, Mapping) and not self._in_library:
            return [kind, self._items(value)]
        if (contents := self.contents(value)) is not None:
            return [kind, contents]
        if type(value).__name__ in ("Namespace", "SimpleNamespace"):
            return [kind, self.describe(vars(value))]
        if value_kinds.is_standard_value(value) and not self._in_library:
            is_day = type(value).__name__ == "date"  # Today's is the same in a worker, and a result may depend on it.
            return [kind, self.unhashable() if self.rules.is_volatile and not is_day else self._reduced(value)]
        return [kind, self.of_library(lambda: self._reduced(value))]

    def _of_array(self, array: Any) -> Any:
        data = self.describe(array.tolist()) if array.dtype.hasobject else hashlib.sha256(array.tobytes()).hexdigest()
        return ["array", str(array.dtype), array.shape, data]

    def _of_ours(self, value: Any) -> Any:
        """A config without its defaults, so that a field of a later release changes nothing. A handle by its name."""
        if hasattr(value, "recipe") or not dataclasses.is_dataclass(value):
            self.found.is_partial |= not hasattr(value, "recipe")
            return [getattr(value, "name", None), getattr(value, "version", None)]
        given = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
        defaults = {each.name: each.default for each in dataclasses.fields(value)}
        return {name: self.describe(item) for name, item in given.items() if item != defaults[name]}

    def _reduced(self, value: Any) -> Any:
        if value_kinds.is_unhashable(value):
            return self.unhashable()
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced
        arguments, state, items, pairs = [*reduced, None, None, None][1:5]
        return [self.describe(arguments), self.describe(state), self.each(items or ()), self._items(dict(pairs or ()))]
