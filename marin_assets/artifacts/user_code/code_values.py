"""The values that are code: functions with what they hold, classes, modules, and instances of the user's classes."""

import contextlib
import dataclasses
import enum
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

from marin_assets.artifacts.user_code import value_kinds
from marin_assets.artifacts.user_code.environment import Environment
from marin_assets.artifacts.user_code.module_source import CONSTRUCTORS
from marin_assets.artifacts.user_code.modules import is_library_module, is_project_file
from marin_assets.artifacts.user_code.project import Global, Placed, Project
from marin_assets.artifacts.user_code.values import Describer, Rules

_ACCESSORS = (property, staticmethod, classmethod, functools.cached_property, functools.singledispatchmethod)


class CodeDescriber(Describer):
    def __init__(
        self, project: Project, environment: Environment, rules: Rules, is_exposed: bool, attributes: Collection[str]
    ) -> None:
        """`attributes` are all those that the code which is hashed takes from any object."""
        super().__init__(project, environment, rules, is_exposed)
        self._attributes, self._bound_methods = attributes, set[str]()

    def of_code(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            self.found.modules |= {value.__name__} if self.project.file(value.__name__) else set()
            return ["module", self.project.label(value.__name__)]
        if issubclass(kind, enum.Enum):
            return ["member", self.describe(kind), value.name, self.describe(value.value)]
        if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
            return self._of_method(value)
        if issubclass(kind, _ACCESSORS):
            names = ("fget", "fset", "fdel", "__func__", "func")
            return self.each(getattr(value, name) for name in names if hasattr(value, name))
        if issubclass(kind, type):
            return self._by_name(value) or self._of_class(value)
        if kind is types.FunctionType:
            return self._by_name(value) or self._of_function(value)
        if self._module_of(kind):
            return self._of_instance(value)
        if callable(value) and (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            self.found.has_libraries = True  # The wrapper has settings of its own.
            return self._by_name(value) or self.describe(getattr(value, "__wrapped__", wrapped))
        if (inspect.ismethoddescriptor(value) and hasattr(value, "__objclass__")) or kind.__name__ == "ufunc":
            self.found.is_partial = True
            return value.__name__
        return None

    def _module_of(self, code: Any) -> str | None:
        module = getattr(code, "__module__", None)
        return self.project.own_name(module) if isinstance(module, str) and self.project.file(module) else None

    def _by_name(self, code: Any) -> Any:
        """A top-level function or class counts as a global of its own."""
        module, name = self._module_of(code), getattr(code, "__qualname__", "")
        if (
            module is None
            or self.is_root
            or getattr(sys.modules.get(code.__module__), "__dict__", {}).get(name) is not code
        ):
            return None
        self.found.names.add(Global(module, name))
        return ["global", self.project.label(module), name]

    def _of_method(self, method: Any) -> Any:
        owner, name = method.__self__, getattr(method, "__name__", "")
        if owner is None or isinstance(owner, types.ModuleType):
            return [value_kinds.package_of(method), name]
        self._bound_methods.add(name)
        if not hasattr(method, "__func__") and not isinstance(owner, type) and name.lstrip("_") in _CHANGE_OWNER:
            return [name, self.state(lambda: self.describe(owner))]
        return [self.describe(getattr(method, "__func__", name)), self.inner(owner)]

    def _of_function(self, function: types.FunctionType) -> Any:
        if (body := vars(function).get("step_body")) is not None:
            return self._of_function(body)  # The factory around it is ours, and must not tie the hash to a release.
        code, module = function.__code__, function.__globals__.get("__name__")
        self.found.is_partial = True
        if isinstance(module, str) and self.project.file(module):
            module = self.project.own_name(module)
            located = self.project.source(module).locate(code) if code.co_filename.endswith(".py") else None
            if located is None:
                return [code.co_name, self.unhashable()]
            self.found.statements.add(Placed(module, located[0]))
            identity = located[0].digest_of(located[1])
            return [self.project.label(module), identity, self._held(function, Placed(module, located[0]))]
        if (wrapped := vars(function).get("__wrapped__")) is not None:
            self.found.has_libraries = True
            return self.describe(wrapped)
        if is_project_file(code.co_filename) and not is_library_module(module or ""):
            self.found.files.add(code.co_filename)
        elif not code.co_filename.endswith(".py") and not code.co_filename.startswith("<frozen"):
            return self.unhashable()  # It was generated, as a compiled template is, so its name says nothing.
        name = [value_kinds.package_of(function), function.__qualname__]
        return [name, self.of_library(lambda: self.describe(_cells(function))) if function.__closure__ else None]

    def _held(self, function: types.FunctionType, place: Placed) -> Any:
        """Its defaults, its closure and its attributes."""
        code, defaults = function.__code__, function.__defaults__ or ()
        parameters = reversed(code.co_varnames[: code.co_argcount])
        given = dict(zip(parameters, reversed(defaults), strict=False)) | (function.__kwdefaults__ or {})
        held = {}
        for name, item in sorted((_cells(function) | given).items()):
            if name in place.statement.changed_variables and (name not in given or not _is_fixed(item)):
                held[name] = self.state(functools.partial(self.describe, item))
            else:
                held[name] = self.describe(item) if name in given or _is_fixed(item) else self.inner(item)
        attributes = {name: item for name, item in vars(function).items() if not _is_special(name)}
        return [held, self._of_attributes(attributes, [place], True, lambda function: True)]

    def _definitions(self, kind: type) -> list[Placed]:
        places = []
        for each in kind.__mro__:
            if module := self._module_of(each):
                places += self.project.binders(Global(module, each.__qualname__.partition(".")[0]))
        return places

    def _of_class(self, kind: type) -> Any:
        self.found.is_partial |= self.is_root or self._module_of(kind) is not None
        if not (module := self._module_of(kind)):
            is_ours = is_library_module(kind.__module__)
            return ["class", "marin_assets" if is_ours else value_kinds.package_of(kind), kind.__qualname__]
        places = self._definitions(kind)
        self.found.statements.update(places)
        members = self._members(kind, places)
        self.found.has_libraries |= not all(self._module_of(base) or base is object for base in kind.__mro__)
        return [
            [self.project.label(module), kind.__qualname__, self.each([*kind.__bases__, type(kind)])],
            self._of_attributes({n: item for n, item in members.items() if n[:1] != "_"}, places, False, self._may_run),
            self._of_attributes({n: item for n, item in members.items() if n[:1] == "_"}, places, True, self._may_run),
            self.each(_field_defaults(kind)),
            self.describe(vars(kind).get("_field_defaults")),
            self.describe(inspect.get_annotations(kind)),
            self.each(map(_enum_state, kind.__members__.values())) if issubclass(kind, enum.Enum) else None,
        ]

    def _members(self, kind: type, places: list[Placed]) -> dict[str, Any]:
        """Without what Python and libraries put into a class, which differs from one version to the next."""
        methods = {getattr(function, "name", "") for _, statement in places for function in statement.functions}
        named = {getattr(node, "id", "") for _, statement in places for node in statement.nodes} | methods
        members: dict[str, Any] = {}
        for name, item in vars(kind).items():
            is_function = isinstance(item, (types.FunctionType, *_ACCESSORS)) or hasattr(item, "__wrapped__")
            if _is_special(name):
                is_own = isinstance(item, types.FunctionType) and self._is_in_source(item)
            elif name in methods or name in vars(kind).get("_member_map_", ()):
                is_own = is_function  # A library may wrap the methods of its subclasses in objects of its own.
            elif _as_written(name) in named or (name[:1] != "_" and not callable(item)):
                is_own = True
            else:
                is_own, self.found.depends_on_attributes = _as_written(name) in self._attributes, True
            members |= {name: item} if is_own else {}
        return members

    def _is_in_source(self, function: types.FunctionType) -> bool:
        module = function.__globals__.get("__name__", "")
        return function.__code__.co_filename.endswith(".py") and self.project.file(module) is not None

    def _of_instance(self, value: Any) -> Any:
        kind, attributes = type(value), dict(getattr(value, "__dict__", ()))
        slots = {}
        for each in kind.__mro__:
            for name, member in vars(each).items():
                if isinstance(member, types.MemberDescriptorType) and not _is_special(name):
                    with contextlib.suppress(AttributeError):
                        slots[name] = member.__get__(value)
                elif isinstance(member, functools.cached_property):
                    attributes.pop(name, None)
                    self.found.has_state = True
        places, contents = self._definitions(kind), self.contents(value)
        builtin = next(each for each in kind.__mro__ if not self._module_of(each))
        if (
            contents is None
            and builtin.__basicsize__ > object.__basicsize__ + 16
            and not vars(builtin).get("__slots__")
        ):
            contents = self.of_library(lambda: self._reduced(value))
        attributes.pop("__orig_class__", None)
        return [
            self.describe(kind),
            contents,
            self._of_attributes(attributes, places, False, self._may_run_later),
            self._of_attributes(slots, places, not dataclasses.is_dataclass(value), self._may_run_later),
        ]

    def _may_run(self, method: str) -> bool:
        return _is_special(method) or method in self._attributes or method in self._bound_methods

    def _may_run_later(self, method: str) -> bool:
        return method not in CONSTRUCTORS and self._may_run(method)

    def _of_attributes(
        self, attributes: dict[str, Any], places: list[Placed], is_inner: bool, may_run: Callable[[str], bool]
    ) -> Any:
        """An attribute is state if a method that may run changes it."""
        changed = set()
        for _, statement in places:
            for name, methods in statement.changed_attributes.items():
                self.found.depends_on_attributes = True
                if any(map(may_run, methods)):
                    changed.add(name)
        self.found.has_state |= bool(changed)
        described = []
        for name, item in sorted(attributes.items()) if self.rules.is_unordered else list(attributes.items()):
            if _as_written(name) not in changed:
                described.append([name, self.inner(item) if is_inner else self.describe(item)])
            elif (state := self.state(functools.partial(self.describe, item))) is not None:
                described.append([name, state])
        return described


_CHANGE_OWNER = {"append", "add", "extend", "update", "setdefault", "pop", "setitem__", "write"}


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _as_written(name: str) -> str:
    """Python stores `self.__x` as `_Class__x`."""
    return re.sub(r"^_[^_]\w*?(?=__)", "", name)


def _field_defaults(kind: type) -> list[Any]:
    """Dataclasses, attrs and pydantic each keep them in a table of their own."""
    own = vars(kind)
    fields = [*own.get("__dataclass_fields__", {}).values(), *own.get("__pydantic_fields__", {}).values()]
    found = [getattr(each, name) for each in fields for name in ("default", "default_factory")]
    found += [getattr(each.default, "factory", each.default) for each in own.get("__attrs_attrs__", ())]
    markers = ("dataclasses", "pydantic_core", "attr")
    return [None if value_kinds.package_of(type(item)) in markers else item for item in found]


def _enum_state(member: enum.Enum) -> Any:
    """Its value, and what its `__init__` gave it."""
    cached = vars(type(member))
    return member.value, {name: item for name, item in vars(member).items() if name[:1] != "_" and name not in cached}


def _is_fixed(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float | tuple | frozenset) or callable(value)


def _cells(function: types.FunctionType) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            cells[name] = cell.cell_contents
    return cells
