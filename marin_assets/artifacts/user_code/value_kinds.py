"""Sorting the objects of Python and of libraries by how much of a value they have."""

import argparse
import collections.abc
import contextvars
import io
import logging
import os
import random
import sys
import threading
import types
from typing import Any

_TOOLS = (logging.Filterer, logging.LoggerAdapter, type(threading.Lock()), type(threading.RLock()))
_TOOLS += (threading.Condition, threading.Semaphore, threading.Event)  # type: ignore[assignment]
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_STATE = (collections.abc.Iterator, random.Random, io.IOBase, threading.local, contextvars.ContextVar)
_VALUE_MODULES = {"argparse", "array", "builtins", "collections", "datetime", "decimal", "fractions", "ipaddress"}
_VALUE_MODULES |= {"operator", "string", "textwrap", "types", "uuid", "zoneinfo"}


def package_of(thing: Any) -> str:
    """The top-level package of a function or class. Its module within that changes from one version to the next."""
    module = getattr(thing, "__module__", None)
    return module.partition(".")[0].lstrip("_") if isinstance(module, str) else ""


def is_tool(value: Any) -> bool:
    """Whether it has no value that a result could depend on, as a logger or a lock has none."""
    kind, streams = type(value), (os.environ, sys.stdin, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    is_field = kind.__name__ == "_tuplegetter" or issubclass(kind, _FIELDS)
    is_plain = kind is object or package_of(kind) == "loguru" or issubclass(kind, _TOOLS)
    return is_field or is_plain or any(value is stream for stream in streams)


def is_annotation(value: Any) -> bool:
    kind = type(value)
    return package_of(kind) in ("typing", "typing_extensions") or kind in (types.GenericAlias, types.UnionType)


def is_state(value: Any) -> bool:
    """Whether merely using it changes it, as with an iterator or a random generator."""
    return issubclass(type(value), _STATE) or type(value).__module__.startswith("numpy.random")


def is_standard_value(value: Any) -> bool:
    """Whether it is one of Python's own that are pickled the same in every process."""
    return package_of(type(value)) in _VALUE_MODULES


def is_unhashable(value: Any) -> bool:
    """Whether its pickled form says how the program was started, and not what the object is."""
    kind = type(value)
    has_addresses = package_of(kind) == "pydantic_core" and kind.__name__.startswith("Schema")
    return has_addresses or issubclass(
        kind, argparse.ArgumentParser | argparse.Action | types.FrameType | types.CodeType
    )


def as_array(value: Any) -> Any:
    """A NumPy array or scalar, if that is all there is to the value."""
    numpy, package = sys.modules.get("numpy"), package_of(type(value))
    if numpy is None or package not in ("numpy", "jax", "jaxlib", "torch") or not hasattr(value, "dtype"):
        return None
    if type(value).__name__ == "PRNGKeyArray":
        value = sys.modules["jax"].random.key_data(value)
    return numpy.asarray(value) if hasattr(value, "__array__") and not hasattr(value, "mask") else None
