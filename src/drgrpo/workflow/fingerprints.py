"""Quick hashes that tell whether code, data or a model has changed.

They are taken at every start, over gigabytes of weights, so they use XXH3. Records use SHA-256.
"""

import hashlib
import json
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import xxhash

MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".model", ".txt", ".jinja")


def of_value(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def of_files(files: Iterable[Path]) -> str:
    """Takes in names and contents, but neither times nor the folder that holds the files."""
    return of_value([(file.name, _of_content(file, file.stat().st_ctime_ns)) for file in files])


def source_files(sources: Iterable[str]) -> list[Path]:
    """The files under paths such as `drgrpo/data`, wherever the package is installed."""
    files: set[Path] = set()
    for source in sources:
        package, _, inner = source.partition("/")
        spec = find_spec(package)
        assert spec and spec.origin
        path = Path(spec.origin).parent / inner
        files.update(file for file in (path, *path.rglob("*")) if _is_source(file))
    return sorted(files, key=lambda file: file.parts[::-1])


def model_files(model: str) -> list[Path]:
    """The files behind the `model` setting: none for a hub name."""
    return sorted(file for file in Path(model).glob("*") if file.suffix in MODEL_SUFFIXES)


def _is_source(file: Path) -> bool:
    """Leaves out bytecode and editors' swap and backup files."""
    scratch = file.name.startswith((".", "#")) or file.name.endswith("~")
    return file.is_file() and not scratch and "__pycache__" not in file.parts


@cache
def _of_content(file: Path, changed: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
