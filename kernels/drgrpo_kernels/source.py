"""What Python source means, whatever its comments, docstrings and layout.

The kernel cache and drgrpo's stages both tell changed code by this.
"""

import ast
import hashlib
from collections.abc import Iterable
from pathlib import Path


def meaning(node: object) -> str:
    """Unlike `ast.dump`, the same text under every version of Python."""
    if isinstance(node, list):
        return ",".join(meaning(item) for item in node if not _is_docstring(item))
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return "" if node is None else repr(node)
    fields = ((name, meaning(value)) for name, value in ast.iter_fields(node))
    return f"{type(node).__name__}({' '.join(f'{name}={text}' for name, text in fields if text)})"


def hash_source(files: Iterable[Path]) -> str:
    meanings = [meaning(ast.parse(file.read_bytes())) for file in files]
    return hashlib.sha256("\n".join(meanings).encode()).hexdigest()


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
