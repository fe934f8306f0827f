"""Fingerprints of the functions passed to `fit`: their code, and the values they close over."""

import dis
import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from datasets.fingerprint import Hasher

from drgrpo.rewards.loading import is_users

Parts = Iterator[tuple[str, Any]]


class Closures:
    """Follows the user's own functions, classes and modules. A library's count by their names.

    The hasher alone would take the user's by their names too, and one value that it cannot hash
    would hide a change in all the others.
    """

    def __init__(self) -> None:
        self.values: dict[str, str | None] = {}  # None cannot be hashed
        self._code: list[Any] = []
        self._seen: dict[int, Any] = {}  # holds each, so that no other takes its id

    def code_of(self, *functions: Any) -> str:
        """Also adds what they close over to `values`."""
        self._code = [_name(function) for function in functions]
        for function in functions:
            self._follow(_name(function), function)
        return Hasher.hash(repr(self._code))

    def _follow(self, name: str, value: Any) -> None:
        if id(value) not in self._seen:
            for part_name, part in self._parts(name, value):
                self._seen[id(value)] = value
                self._follow(part_name, part)

    def _parts(self, name: str, value: Any) -> Parts:
        """What a value that holds code is made of. Any other is hashed as it is."""
        items: Any = value.items() if isinstance(value, dict) else None
        items = list(enumerate(value)) if isinstance(value, list | tuple) else items
        if isinstance(value, FunctionType):
            yield from self._used_by(value)
        elif inspect.isgenerator(value) and inspect.getgeneratorstate(value) == inspect.GEN_CREATED:
            frame: Any = value.gi_frame
            yield from self._used_in(frame.f_code, frame.f_globals, dict(frame.f_locals), name)
        elif isinstance(value, functools.partial):
            bound = dict(enumerate(value.args)) | value.keywords
            yield from [(name, value.func), *((f"{k} in {name}", v) for k, v in bound.items())]
        elif inspect.ismethod(value):
            yield from [(name, value.__func__), (_name(value.__self__), value.__self__)]
        elif isinstance(value, property | staticmethod | classmethod):
            yield name, value.fget if isinstance(value, property) else value.__func__
        elif callable(value) and inspect.isfunction(getattr(value, "__wrapped__", None)):
            yield name, value.__wrapped__  # a cache around it changes no result
        elif items and any(callable(each) for _, each in items):
            yield from ((f"{name}[{key!r}]", each) for key, each in items)
        elif isinstance(value, type) and is_users(inspect.getmodule(value)):
            yield from ((name, base) for base in value.__bases__)
            own = {k: v for k, v in vars(value).items() if _is_written(k, v)}
            yield from ((f"{key} in {value.__name__}", each) for key, each in own.items())
        elif is_users(inspect.getmodule(type(value))):
            slots = {key: getattr(value, key, None) for key in getattr(value, "__slots__", ())}
            own = getattr(value, "__dict__", {}) | slots | dict(items or ())
            yield from [(name, type(value)), *((f"{k} in {name}", v) for k, v in own.items())]
        elif not inspect.ismodule(value):
            while name in self.values:
                name += "'"
            self.values[name] = None
            with suppress(Exception):  # such as for a connection
                self.values[name] = Hasher.hash(value)

    def _used_by(self, function: FunctionType) -> Parts:
        used = dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})
        used = {f"the default {key}": value for key, value in used.items()}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # not yet assigned
                used[name] = cell.cell_contents
        if is_users(function):
            return self._used_in(function.__code__, function.__globals__, used, function.__name__)
        self._code.append(function.__qualname__)
        return ((f"{name} in {function.__name__}", value) for name, value in used.items())

    def _used_in(self, body: CodeType, scope: dict, used: dict, owner: str) -> Parts:
        """`used`, and what the code takes from its global `scope`."""
        code = [*_instructions(body)]
        names = [name for operation, name in code if operation.startswith(("LOAD", "IMPORT"))]
        loaded = (name for operation, name in code if operation == "LOAD_GLOBAL")
        used |= {name: scope[name] for name in loaded if name in scope}
        for module in [each for each in used.values() if inspect.ismodule(each) and is_users(each)]:
            used |= {f"{module.__name__}.{n}": vars(module)[n] for n in names if n in vars(module)}
        self._code.append(code)
        return ((f"{name} in {owner}", value) for name, value in used.items())


def _instructions(code: CodeType) -> Iterator[tuple[str, str]]:
    """What runs, which neither a comment nor a later edit of the file changes."""
    yield "ARGUMENTS", repr(code.co_varnames)
    for each in dis.get_instructions(code):
        if isinstance(each.argval, CodeType):
            yield from _instructions(each.argval)
        elif isinstance(each.argval, frozenset):  # whose order differs between processes
            yield each.opname, repr(sorted(map(repr, each.argval)))
        else:
            yield (
                each.opname,
                repr(each.argval) if each.opcode in dis.hasconst else str(each.argval),
            )


def _name(value: Any) -> str:
    value = getattr(value, "func", value)  # through functools.partial
    return getattr(value, "__name__", type(value).__name__)


def _is_written(name: str, member: Any) -> bool:
    """Rather than put into a class by Python."""
    return isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
