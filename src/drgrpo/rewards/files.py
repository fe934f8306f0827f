"""Imports a user's file under a name that holds its path, so that a spawned worker can too.

The file's own name would not do: it may be a library's, or no module name at all.
"""

import hashlib
import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType

__path__: list[str] = []  # which makes this a package


def module_name(file: Path) -> str:
    """Each version of a file has its own, so that it runs once and an edit takes effect."""
    return f"{__name__}.{bytes(file).hex()}_{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}"


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Python's cache of bytecode can miss a quick edit."""
        return self.source_to_code(self.get_data(self.path), self.path)


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, module = name.rpartition(".")
        if package != __name__:
            return None
        file = os.fsdecode(bytes.fromhex(module.partition("_")[0]))
        return spec_from_file_location(name, file, loader=_Loader(name, file))


sys.meta_path.append(_Finder())
