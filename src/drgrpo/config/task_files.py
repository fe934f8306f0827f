"""The local files that a task is read from, so that editing one reruns what depends on it."""

import ast
import json
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from drgrpo.config.data import GENERATED
from drgrpo.config.reward import RewardConfig
from drgrpo.config.schema import Config
from drgrpo.config.update import UpdateConfig

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".model", ".txt", ".jinja")
TOKENIZER = ("tokenizer", "special_tokens", "added_tokens", "vocab", "merges", "chat_template")
FILES: dict[str, Callable[[Config], list[Path]]] = {
    "the data's files": lambda config: data_files(config.data),
    "the tokenizer's files": lambda config: _model_files(config.model, TOKENIZER),
    "the model's config.json": lambda config: _model_files(config.model, "config.json"),
    "the model's files": lambda config: _model_files(config.model),
    "the rewards' files": lambda config: reward_files(config.reward),
    "the objective's files": lambda config: objective_files(config.update),
    "the environment's files": lambda config: source_files(config.environment.functions),
}


def data_suffix(file: Path) -> str:
    """The suffix that tells the format, packed or not."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def data_files(data: str) -> list[Path]:
    """The files behind the `data` setting: none for a hub name or the generator."""
    path = Path(data).expanduser()
    if data == GENERATED or not path.exists():
        return []
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.rglob("*")
        if data_suffix(file) in DATA_SUFFIXES
        and file.is_file()
        and not (file.suffix == ".gz" and file.with_suffix("").exists())  # an unpacked copy
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )


def model_folders(model: str) -> list[Path]:
    """Where a local model's files are: for an adapter, also in its base's folder."""
    with suppress(OSError, ValueError, LookupError, TypeError):  # loading the model explains these
        adapter = json.loads(Path(model, "adapter_config.json").read_bytes())
        return [Path(model), Path(adapter["base_model_name_or_path"])]
    return [Path(model)]


def _model_files(model: str, start: str | tuple[str, ...] = "") -> list[Path]:
    files = (file for folder in model_folders(model) for file in sorted(folder.glob("*")))
    return [file for file in files if file.suffix in MODEL_SUFFIXES and file.name.startswith(start)]


def reward_files(reward: RewardConfig) -> list[Path]:
    return source_files(entry.function for entry in reward.all_functions)


def objective_files(update: UpdateConfig) -> list[Path]:
    return source_files([update.loss, update.advantage or ""])


def source_files(specs: Iterable[str]) -> list[Path]:
    """The files of each `file.py:name` or `module:name`, and those beside them that they import.

    Runs none of them. A name with no source, such as a built-in loss's, has no file.
    """
    sources = filter(None, (spec.rpartition(":")[0] for spec in specs))
    waiting = [
        Path(source).expanduser()
        if source.endswith(".py")
        else _module_file(source, [Path(), *map(Path, sys.path)])
        for source in sources
    ]
    found: list[Path] = []
    while waiting:
        file = waiting.pop(0)
        if file is not None and file.is_file() and not any(map(file.samefile, found)):
            found.append(file)
            waiting += [_module_file(name, [file.parent]) for name in _imports(file)]
    return found


def _module_file(module: str, folders: list[Path]) -> Path | None:
    stem = module.replace(".", "/")
    files = (folder / name for folder in folders for name in (f"{stem}.py", f"{stem}/__init__.py"))
    return next((file for file in files if file.is_file()), None)


def _imports(file: Path) -> list[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return []  # loading the function reports it
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = node.module or ""
            names += [module, *(f"{module}.{alias.name}".lstrip(".") for alias in node.names)]
    return [name for name in names if name]
