"""Fingerprints of the user's files and of our own code.

These hashes are taken at every start, over gigabytes of weights, so they are XXH3.
"""

import ast
import json
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from hashlib import file_digest
from pathlib import Path

import xxhash

import drgrpo_kernels
from drgrpo_kernels.source import hash_source, meaning

PACKAGE, KERNELS = Path(__file__).parents[1], Path(drgrpo_kernels.__file__).parent
# Code that carries results without shaping them. Settings are compared by their values.
PLUMBING = ("config", "errors", "gpu", "progress", "records", "tracking")


def of_files(files: Sequence[Path]) -> str:
    """A name counts only where it gives a file its role, as in a folder of splits."""
    named = len(files) > 1 and files[0].suffix != ".py"
    return of_value([(file.name * named, of_file(file)) for file in files])


def of_file(file: Path, verbatim: bool = False) -> str:
    """A Python file counts by its meaning, unless `verbatim`."""
    return _of_file(file.absolute(), file.stat().st_ctime_ns, verbatim)


def of_source(text: str) -> str:
    """Of a user's function or file. What does not parse counts as it is written."""
    with suppress(SyntaxError, ValueError):
        text = meaning(ast.parse(textwrap.dedent(text)))
    return of_value(text)


@cache
def of_code(*entries: str) -> str:
    """Of the functions `module:name`, and of every definition of ours that they lead to."""
    found, seen = set[str](), set[str]()
    waiting = {entry.replace(":", ".") for entry in entries}
    while waiting:
        seen.add(dotted := waiting.pop())
        package, *parts = dotted.split(".")
        if package == KERNELS.name:  # which finds its sources by name, so all of it counts
            found.add(_of_kernels())
        elif package == PACKAGE.name and parts and parts[0] not in PLUMBING:
            statements, names = _definition(*_locate(parts))
            found.update(map(_meaning, statements))
            waiting |= {*names} - seen
    return of_value(sorted(found))


def _locate(parts: list[str]) -> tuple[Path, str | None]:
    """The file that a dotted name lies in, and the name there. None stands for all of it."""
    path = PACKAGE
    while parts and (path / parts[0] / "__init__.py").exists():
        path, parts = path / parts[0], parts[1:]
    if parts and (path / f"{parts[0]}.py").exists():
        return path / f"{parts[0]}.py", next(iter(parts[1:]), None)
    return path / "__init__.py", next(iter(parts), None)


@cache
def _definition(path: Path, name: str | None) -> tuple[list[ast.stmt], list[str]]:
    """What defines `name` or runs on import, and the dotted names that this uses."""
    body, scope = _parse(path)
    statements = [node for node in body if name is None or getattr(node, "name", name) == name]
    used = [name or "", *(dotted for node in statements for dotted in _names(node))]
    split = (dotted.partition(".") for dotted in used)
    return statements, [scope[head] + dot + rest for head, dot, rest in split if head in scope]


@cache
def _parse(path: Path) -> tuple[list[ast.stmt], dict[str, str]]:
    """A module's statements, and the full name behind each name that it defines or imports."""
    tree = ast.parse(path.read_bytes())
    module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    module = module.removesuffix(".__init__")
    scope = {node.name: f"{module}.{node.name}" for node in tree.body if hasattr(node, "name")}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            scope |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
        elif isinstance(node, ast.arg):
            node.annotation = None
    body = tree.body[ast.get_docstring(tree) is not None :]
    return [node for node in body if not isinstance(node, ast.Import | ast.ImportFrom)], scope


def _names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        yield f"{node.value.id}.{node.attr}"
    elif isinstance(node, ast.Name):
        yield node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from _names(child)


_meaning = cache(meaning)


@cache
def _of_kernels() -> str:
    return hash_source(sorted(KERNELS.rglob("[!.#]*.py")))


@cache
def _of_file(file: Path, changed: int, verbatim: bool) -> str:
    if file.suffix == ".py" and not verbatim:
        return of_source(file.read_text("utf-8-sig", "surrogateescape"))
    with file.open("rb") as stream:
        return file_digest(stream, xxhash.xxh3_128).hexdigest()


def of_value(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())
