"""Hashing, reading and writing the files of a run."""

import hashlib
import json
import lzma
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from drgrpo.errors import UserError


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    """The SHA-256 of a JSON value, whatever its key order and spacing."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def files_under(folder: Path) -> Iterator[Path]:
    """Leaves out hidden files and logs, which may still grow after a stage has ended."""
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.is_file() and not hidden and path.suffix != ".log":
            yield path


def hash_folder(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): sha256(path) for path in files_under(folder)}


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, even after a kill or on a full disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Waits for the lock, or gives the refusal. It ends with its holder, however that dies."""
    try:
        lock = FileLock(path).acquire(timeout=1 if refusal else -1)  # outlasts `is_locked`
    except Timeout:
        raise UserError(refusal) from None
    with lock:
        yield


def is_locked(path: Path) -> bool:
    try:
        with FileLock(path, blocking=False):
            return False
    except OSError as error:  # such as a run that we may only read
        return isinstance(error, Timeout)


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Reads JSON Lines, or the compressed parts that an export keeps. No file gives no rows."""
    if path.exists():
        content = path.read_bytes()
    else:
        parts = sorted(path.parent.glob(f"{path.name}*.xz"))
        content = b"".join(lzma.decompress(part.read_bytes()) for part in parts)
    # Split as bytes: str.splitlines would also cut at a U+2028 inside a completion.
    return [json.loads(line) for line in content.splitlines() if line.strip()]
