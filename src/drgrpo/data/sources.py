"""Resolves the `data` setting to problems, in whatever splits the source comes with."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drgrpo.config.data import GENERATED, DatasetConfig
from drgrpo.config.task_files import DATA_SUFFIXES, data_files
from drgrpo.data.arrow import decoders
from drgrpo.data.columns import to_problems
from drgrpo.data.files import read_file
from drgrpo.data.generate import generate_problems
from drgrpo.data.limits import check_size
from drgrpo.data.problem import Problem
from drgrpo.errors import UserError

log = logging.getLogger(__name__)

Splits = dict[str, list[Problem]]
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}


@dataclass(frozen=True)
class Source:
    splits: Splits  # always has "train"
    revision: str | None = None


def read_source(data: str, config: DatasetConfig, need_answers: bool = True) -> Source:
    path = Path(data).expanduser()
    if data == GENERATED:
        return Source(_generated(config))
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        return Source(_saved_by_datasets(path, config, need_answers))
    if path.is_dir():
        return Source(_folder(path, config, need_answers))
    if path.exists():
        return Source({"train": read_file(path, config, need_answers)})
    if path.suffix.lower() in DATA_SUFFIXES or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", data):
        raise UserError(f"there is no file or folder {path.absolute()}: check `data`")

    from drgrpo.data.hub import load_from_hub  # `datasets` takes seconds to import

    tables, commit = load_from_hub(data, config)
    return Source(_from_tables(tables, data, config, need_answers), commit)


def _generated(config: DatasetConfig) -> Splits:
    """Test comes first, so that it stays the same when the other sizes change."""
    held_out = config.test_size + config.validation_size
    count = held_out + config.generated_train_size
    check_size("dataset.generated_train_size", problems=count)
    problems = generate_problems(count, config.generated_largest_number, config.seed)
    return {
        "train": problems[held_out:],
        "validation": problems[config.test_size : held_out],
        "test": problems[: config.test_size],
    }


def _folder(folder: Path, config: DatasetConfig, need_answers: bool) -> Splits:
    files = data_files(str(folder))
    subsets: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for file in files:
        parents = file.relative_to(folder).parts[:-1]
        if split := _split_named_in(" ".join([*parents, file.stem]), file):
            subset = "/".join(part for part in parents if part.lower() not in SPLIT_NAMES)
            subsets[subset or "."][split].append(file)
        elif len(files) > 1:
            log.warning("Ignoring %s: its name holds none of train, validation and test", file)
    if not subsets and len(files) == 1:
        return {"train": read_file(files[0], config, need_answers)}
    if not subsets:
        raise UserError(
            f"{folder} holds no file such as train.jsonl or train.csv: set `data` to one file"
        )

    subset = config.subset or (next(iter(subsets)) if len(subsets) == 1 else "main")
    if subset not in subsets:
        raise UserError(f"{folder} holds the subsets {sorted(subsets)}: set dataset.subset to one")
    chosen = subsets[subset]
    _require_train(chosen, folder)
    check_size(folder, size=sum(file.stat().st_size for group in chosen.values() for file in group))
    splits = {
        split: [problem for file in group for problem in read_file(file, config, need_answers)]
        for split, group in chosen.items()
    }
    check_size(folder, problems=sum(map(len, splits.values())))
    return splits


def _split_named_in(name: str, file: Path) -> str | None:
    named = {
        SPLIT_NAMES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES
    }
    if len(named) > 1:
        raise UserError(f"{file} could belong to any of {sorted(named)}: rename it")
    return next(iter(named), None)


def _saved_by_datasets(folder: Path, config: DatasetConfig, need_answers: bool) -> Splits:
    import datasets

    try:
        saved = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"`datasets` cannot load {folder} ({error}): check `data`") from error
    tables = saved if isinstance(saved, dict) else {"train": saved}
    return _from_tables(tables, folder, config, need_answers)


def _from_tables(
    tables: dict[str, Any], name: object, config: DatasetConfig, need_answers: bool
) -> Splits:
    _require_train({SPLIT_NAMES.get(split, split): None for split in tables}, name)
    used = {split: table for split, table in tables.items() if split in SPLIT_NAMES}
    size = sum(table.data.nbytes for table in used.values())
    check_size(name, size=size, problems=sum(map(len, used.values())))
    splits: Splits = {}
    for split, table in used.items():
        rows = ((f"{name}, {split} row {number}", row) for number, row in enumerate(table, 1))
        decode = decoders(table.features.arrow_schema)
        problems = to_problems(rows, f"{name}, {split}", config, need_answers, decode)
        splits.setdefault(SPLIT_NAMES[split], []).extend(problems)
    return splits


def _require_train(splits: dict[str, Any], name: object) -> None:
    if "train" not in splits:
        raise UserError(f"{name} has no train split, only {sorted(splits)}: check `data`")
