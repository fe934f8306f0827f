"""A model's files, in a folder or on the hub, and one line on why they cannot be read."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import HfApi, constants, snapshot_download
from huggingface_hub.errors import HfHubHTTPError

from drgrpo.errors import UserError

CONFIG, GENERATION_CONFIG, WEIGHTS = "config.json", "generation_config.json", "model.safetensors"
REMEDY = "set `model` to a hub name that you can reach or to a checkpoint's folder"
LFS_POINTER = b"version https://git-lfs"
# Fetched at once. Weights and older vocabularies wait until they are asked for.
SETTINGS = [CONFIG, GENERATION_CONFIG, "adapter_config.json", "*/adapter_config.json"]
SETTINGS += [
    "tokenizer*.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


class ModelFiles:
    def __init__(
        self, name: str, revision: str | None = None, *, role: str = "", offline: bool = False
    ) -> None:
        transformers.logging.disable_progress_bar()  # its bars would break up a stage's own
        self.name, self.revision, self.offline = name, revision, offline
        self.title = f"the model {name!r}{role}"
        self.folder = Path(name)
        self.on_hub = not self.folder.is_dir()
        if self.on_hub:
            if self.folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
                raise self.error(f"there is no folder {self.folder.absolute()}")
            self._outage = None if offline else _outage(name)
            self._download()

    def has(self, file: str) -> bool:
        """Fetches it from the hub, with its shards and their index."""
        if self.on_hub and file not in SETTINGS and not (self.folder / file).is_file():
            self._download(file.replace(".", "*.", 1) + "*")
        return (self.folder / file).is_file()

    def path(self, file: str) -> Path:
        if not self.has(file):
            raise self.missing(file)
        return self.folder / file

    def json(self, file: str) -> dict[str, Any]:
        path = self.path(file)
        with self.reading(file):
            return dict(json.loads(path.read_text(encoding="utf-8")))

    def load(self, kind: Any, what: str, **options: Any) -> Any:
        """`kind.from_pretrained`, which never runs the model's own code."""
        with self.reading(what):
            loaded = kind.from_pretrained(str(self.folder), trust_remote_code=False, **options)
        # Messages and adapters name a model as its user does, not by its place in the cache.
        (loaded[0] if isinstance(loaded, tuple) else loaded).name_or_path = self.name
        return loaded

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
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
        return self.error(f"it has no {what}", remedy)

    def error(self, cause: str, remedy: str = REMEDY) -> UserError:
        return UserError(f"Cannot load {self.title}: {cause}; {remedy}.")

    def _download(self, *more: str) -> None:
        """With no hub, this is what the cache holds."""
        try:
            folder = snapshot_download(
                self.name,
                revision=self.revision,
                allow_patterns=[*SETTINGS, *more],
                local_files_only=self.offline or bool(self._outage),
            )
        except Exception as error:  # of whichever HTTP client this version of the library uses
            raise self.error(
                f"it is no folder, and the hub does not give it ({_cause(self._outage or error)})",
                f"check `model_revision` and `hf auth login`, or {REMEDY}",
            ) from error
        self.folder = Path(str(folder))
        self.revision = self.folder.name  # the commit, so that all files are of one

    def _lfs_pointers(self) -> list[str]:
        files = sorted(self.folder.glob("*"))
        small = [file for file in files if file.is_file() and file.stat().st_size < 1024]
        return [file.name for file in small if file.read_bytes().startswith(LFS_POINTER)]


def _outage(name: str) -> Exception | None:
    """Why the hub gives no answer. `snapshot_download` would wait for one with no time limit."""
    try:
        HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        return None if isinstance(error, HfHubHTTPError) else error
    return None


def _cause(error: BaseException) -> str:
    return (" ".join(str(error).split()) or type(error).__name__)[:300].rstrip(".")
