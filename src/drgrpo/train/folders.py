"""Writes a folder so that it is whole or absent, whenever the process dies or the disk fills."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from drgrpo.errors import UserError


@contextmanager
def whole_folder(target: Path) -> Iterator[Path]:
    """Yields a scratch folder that replaces `target` only once it is complete and on disk."""
    scratch = target.with_name("partial")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir(parents=True)
        yield scratch
        for path in [*scratch.iterdir(), scratch]:
            _flush(path)
        shutil.rmtree(target, ignore_errors=True)
        scratch.rename(target)
        _flush(target.parent)
    except Exception as error:
        # safetensors and tokenizers are written in Rust, and give the cause only as text.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        raise write_failure(target, error) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_failure(path: Path, error: Exception) -> UserError:
    return UserError(
        f"Could not write {path} ({error}): free some disk space, or lower train.keep_checkpoints."
    )


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
