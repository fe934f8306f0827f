"""A stage's messages go to the terminal and to its log file."""

import errno
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from drgrpo.errors import UserError
from drgrpo.progress import console

PACKAGES = ("drgrpo", "drgrpo_kernels")
UNUSABLE = ("ENOSPC", "EDQUOT", "EACCES", "EROFS", "ENOTDIR", "EEXIST", "ENAMETOOLONG")


class ConsoleHandler(logging.Handler):
    """Prints above the progress bar, and never reads a model's text as markup."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a closed terminal must not end a run
            console.out(self.format(record), highlight=False)


@contextmanager
def in_one_line() -> Iterator[None]:
    """Ends the program with a user's mistake, or with a path that cannot be used."""
    try:
        yield
    except UserError as error:
        sys.exit(f"drgrpo: {error}")
    except OSError as error:
        if errno.errorcode.get(error.errno or 0) not in UNUSABLE:
            raise
        sys.exit(f"drgrpo: cannot use {error.filename or 'the disk'}: {error.strerror}")


def last_mistake(path: Path, since: float) -> str | None:
    """The user's mistake that a log ends with, if it was written after this time."""
    written = path.exists() and path.stat().st_mtime >= since
    lines = path.read_text("utf-8").splitlines() if written else []
    return "".join(lines[-1:]).partition(" ERROR ")[2] or None


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    file = logging.FileHandler(path, encoding="utf-8")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    terminal = ConsoleHandler()
    terminal.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    attached = [(name, handler) for name in PACKAGES for handler in (file, terminal)]
    attached += [("py.warnings", file), ("py.warnings", terminal), ("transformers", file)]
    for name in PACKAGES:
        logging.getLogger(name).setLevel(logging.INFO)
        logging.getLogger(name).propagate = False  # some libraries give the root a handler
    for name, handler in attached:
        logging.getLogger(name).addHandler(handler)
    logging.captureWarnings(True)
    try:
        try:
            yield
        except KeyboardInterrupt:
            raise UserError("Stopped: run the same command again to carry on.") from None
    except BaseException as error:
        # To the file alone: the command line reports it on the terminal.
        trace = None if isinstance(error, UserError) else (type(error), error, error.__traceback__)
        file.handle(logging.LogRecord("drgrpo", logging.ERROR, "", 0, error, None, trace))
        raise
    finally:
        logging.captureWarnings(False)
        for name in PACKAGES:
            logging.getLogger(name).propagate = True
        for name, handler in attached:
            logging.getLogger(name).removeHandler(handler)
        with suppress(OSError):
            file.close()
