"""A model's files, in a folder or on the hub, and one line on why they cannot be read."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import (
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from drgrpo.errors import UserError

CONFIG, GENERATION_CONFIG, WEIGHTS = "config.json", "generation_config.json", "model.safetensors"
REMEDY = "set `model` to a hub name that you can reach or to a checkpoint's folder"
LFS_POINTER = b"version https://git-lfs"


class ModelFiles:
    def __init__(
        self, name: str, revision: str | None = None, *, role: str = "", offline: bool = False
    ) -> None:
        self.name, self.revision, self.offline = name, revision, offline
        self.title = f"the model {name!r}{role}"
        self.folder = Path(name) if Path(name).is_dir() else None
        self.hub_trouble = ""
        if not self.folder:
            if Path(name).exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
                raise self.error(f"there is no folder {Path(name).absolute()}")
            # One request first: with no connection, transformers retries each file for 23 seconds.
            if not offline:
                _, self.hub_trouble = self._ask_hub(CONFIG)
                self.offline = bool(self.hub_trouble)

    def has(self, file: str) -> bool:
        """Downloads nothing."""
        if self.folder:
            return (self.folder / file).is_file()
        cached = isinstance(try_to_load_from_cache(self.name, file, revision=self.revision), str)
        if self.offline:
            return cached
        found, trouble = self._ask_hub(file)
        if trouble and not cached:  # transformers would take the file to be absent
            raise self.error(f"{trouble}, and the cache has no {file}")
        return found or bool(trouble)

    def path(self, file: str) -> Path:
        if not self.has(file):
            raise self.missing(file)
        if self.folder:
            return self.folder / file
        with self.reading(file):
            return Path(hf_hub_download(self.name, file, **self._arguments()))

    def json(self, file: str) -> dict[str, Any]:
        path = self.path(file)
        with self.reading(file):
            return dict(json.loads(path.read_text(encoding="utf-8")))

    def load(self, kind: Any, what: str, **options: Any) -> Any:
        """`kind.from_pretrained`, which never runs the model's own code."""
        with self.reading(what):
            return kind.from_pretrained(
                self.name, trust_remote_code=False, **self._arguments(), **options
            )

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        transformers.logging.disable_progress_bar()  # its bars would break up a stage's own
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # it prints a table of what we say in a line
        try:
            yield
        except Exception as error:  # the libraries raise every kind for a bad file
            if pointers := self._lfs_pointers():
                cause = f"git-LFS pointers stand in place of {', '.join(pointers)}"
                raise self.error(cause, f"run `git lfs pull` there, or {REMEDY}") from error
            raise self.error(f"{what} cannot be read ({_cause(error)})") from error
        finally:
            transformers.logging.set_verbosity(verbosity)

    def missing(self, what: str, remedy: str = REMEDY) -> UserError:
        if self.hub_trouble:
            return self.error(f"{self.hub_trouble}, and the cache has no {what}")
        return self.error(f"it has no {what}", remedy)

    def error(self, cause: str, remedy: str = REMEDY) -> UserError:
        return UserError(f"Cannot load {self.title}: {cause}; {remedy}.")

    def _ask_hub(self, file: str) -> tuple[bool, str]:
        try:
            get_hf_file_metadata(hf_hub_url(self.name, file, revision=self.revision))
        except Exception as error:  # of whichever HTTP client this version of the library uses
            return False, _hub_trouble(error)
        return True, ""

    def _arguments(self) -> dict[str, Any]:
        return {"revision": self.revision, "local_files_only": self.offline}

    def _lfs_pointers(self) -> list[str]:
        files = sorted(self.folder.glob("*")) if self.folder else []
        small = [file for file in files if file.is_file() and file.stat().st_size < 1024]
        return [file.name for file in small if file.read_bytes().startswith(LFS_POINTER)]


def _hub_trouble(error: BaseException) -> str:
    """Why a request failed, or "" when the answer only means that there is no such file."""
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if not isinstance(error, errors.HfHubHTTPError):
        return f"the hub cannot be reached ({type(error).__name__})"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the hub does not know its `model_revision`"
    if type(error) is errors.RepositoryNotFoundError:
        return "it is neither a folder nor a model that the hub shows you (see `hf auth login`)"
    status = error.response.status_code
    if status in (401, 403):
        return f"the hub refused it ({status}: if it is gated, ask for access and `hf auth login`)"
    return "" if status == 404 else f"the hub answered {status}"


def _cause(error: BaseException) -> str:
    """transformers reports a refusal as a lost connection, so the hub's own error comes first."""
    inner: BaseException | None = error
    while inner and not isinstance(inner, errors.HfHubHTTPError):
        inner = inner.__cause__
    text = (inner and _hub_trouble(inner)) or " ".join(str(error).split()) or type(error).__name__
    return text[:300].rstrip(".")
