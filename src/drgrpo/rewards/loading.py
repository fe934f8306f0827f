"""Loads a function that the config names: a reward, a loss or an advantage."""

import importlib
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

from drgrpo.errors import UserError
from drgrpo.rewards.files import module_name

# What to catch around a user's code. Let through, its sys.exit(0) would look like success.
FAILURES = (Exception, SystemExit)
NO_PLACE = (f"{Path(__file__).parents[1]}/", "<")  # our own files, and code with no file
LIBRARIES = tuple(f"{sysconfig.get_path(kind)}/" for kind in ("stdlib", "purelib", "platlib"))
_moved_to: dict[Path, Path] = {}  # by our own working folder


def load_function(spec: str, setting: str) -> Callable[..., Any]:
    """`spec` is file.py:name or package.module:name. An error names `setting`."""
    source, _, name = spec.rpartition(":")
    if not source or not name.isidentifier():
        raise UserError(f"{setting}: {spec!r} must look like file.py:name or package.module:name")
    is_file = source.endswith(".py")
    path = Path(source).expanduser().resolve()
    if is_file and not path.is_file():
        raise UserError(f"{setting}: there is no file {path}")
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that a user's file never hides a library
    try:
        with users_folder():
            module = importlib.import_module(module_name(path) if is_file else source)
    except FAILURES as error:
        raise UserError(f"{setting}: importing {source} raised {describe_error(error)}") from error
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{setting}: {source} has no function {name}")
    return function


@contextmanager
def users_folder() -> Iterator[None]:
    """The user's code keeps its own working folder, so its os.chdir moves none of our files."""
    ours = Path.cwd()
    with chdir(ours):
        with suppress(OSError):  # it may have been a temporary one
            os.chdir(_moved_to.get(ours, ours))
        try:
            yield
        finally:
            with suppress(OSError):
                _moved_to[ours] = Path.cwd()


def describe_error(error: BaseException) -> str:
    """One line, with the place in the user's code or, if that is installed, where it was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(NO_PLACE + LIBRARIES)]
    file, line, *_ = (own or frames)[-1]
    place = "" if file.startswith(NO_PLACE) else f" at {Path(file).name}:{line}"
    return f"{type(error).__name__} ({' '.join(str(error).split()):.300}){place}"


def is_users(code: Any) -> bool:
    """Whether a function or a module is the user's own, rather than ours or a library's."""
    if inspect.isfunction(code):
        file = code.__code__.co_filename
    else:
        file = getattr(code, "__file__", None) or getattr(code, "__name__", "")
        if not file.endswith((".py", "__main__")):  # a notebook's module has no file
            return False
    return not file.startswith((NO_PLACE[0], "<frozen", *LIBRARIES))
