"""Resolves the `data` setting to problems, in whatever splits the source comes with."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drgrpo.config.data import GENERATED, DatasetConfig
from drgrpo.config.task_files import DATA_SUFFIXES, data_files, data_suffix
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
UNREAD_TABLES = (".xlsx", ".xls", ".ods", ".numbers", ".txt", ".arrow", ".feather", ".pkl", ".zip")
CUT = "set dataset.cut_test=true to cut a test split from the training problems"
FEWEST_PLACEHOLDERS = 10  # fewer problems may well share one answer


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
    if data_suffix(path) in DATA_SUFFIXES or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", data):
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
    unnamed = []
    for file in files:
        parents = file.relative_to(folder).parts[:-1]
        named = _splits_named_in(" ".join([*parents, file.stem]))
        if len(named) > 1:
            raise UserError(f"{file} could belong to any of {sorted(named)}: rename it")
        if named:
            subset = "/".join(part for part in parents if not _splits_named_in(part))
            subsets[subset or "."][named.pop()].append(file)
        else:
            unnamed.append(file)
    found = {split for splits in subsets.values() for split in splits}
    for file in sorted(folder.glob("[!.]*.*")):
        if data_suffix(file) in UNREAD_TABLES and _splits_named_in(file.stem) - found:
            raise UserError(f"{file} cannot be read: save it as one of {', '.join(DATA_SUFFIXES)}")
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
    if config.cut_test:
        chosen.pop("test", None)
    elif "test" not in chosen:
        for other in subsets.values():
            if "test" in other and "train" not in other:
                raise UserError(f"{other['test'][0]} is not beside train: move it there, or {CUT}")
        kinds = set(map(data_suffix, chosen["train"]))  # another kind is usually about the data
        if like := [file for file in unnamed if data_suffix(file) in kinds]:
            raise UserError(f"{like[0]} may be the test split: name it `test`, or {CUT}")
    for file in unnamed:
        log.warning("Ignoring %s: its name holds none of train, validation and test", file)
    if orphans := sorted(name for name in subsets if "train" not in subsets[name]):
        log.warning("Ignoring the subsets %s: put their files beside those of train", orphans)
    check_size(folder, size=sum(file.stat().st_size for group in chosen.values() for file in group))

    def read(split: str, strict: bool) -> list[Problem]:
        return [problem for file in chosen[split] for problem in read_file(file, config, strict)]

    splits = {"train": read("train", need_answers)}
    for split in sorted(chosen.keys() - {"train"}):
        problems = read(split, False)
        if not _answers_are_hidden(problems, splits["train"], split, chosen[split][0]):
            # Read again only for the error, which names the line.
            whole = all(map(_has_plain_answer, problems))
            splits[split] = problems if whole or not need_answers else read(split, True)
    check_size(folder, problems=sum(map(len, splits.values())))
    return splits


def _splits_named_in(name: str) -> set[str]:
    return {SPLIT_NAMES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES}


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
    """Their user cannot edit these, so rows to train on that cannot be used are left out."""
    chosen = _choose_tables(list(tables), name)
    if config.cut_test:
        chosen.pop("test", None)
    used = [tables[table] for group in chosen.values() for table in group]
    check_size(name, size=sum(table.data.nbytes for table in used), problems=sum(map(len, used)))

    def read(table: str, strict: bool) -> list[Problem]:
        rows = ((f"{name}, {table} row {n}", row) for n, row in enumerate(tables[table], 1))
        decode = decoders(tables[table].features.arrow_schema)
        return to_problems(rows, f"{name}, {table}", config, strict, decode)

    splits: Splits = {}
    for split, table in [(key, table) for key, group in chosen.items() for table in group]:
        problems, where = read(table, False), f"{name}, {table}"
        if split != "train" and _answers_are_hidden(problems, splits["train"], split, where):
            continue
        usable = [p for p in problems if not need_answers or _has_plain_answer(p)]
        if split == "test" and len(usable) < len(problems):
            usable = []  # it is scored whole or not at all, and reading it strictly names the row
        if usable and (lost := len(problems) - len(usable)):
            log.warning("%s: leaving out %d problems with no usable answer", where, lost)
        splits.setdefault(split, []).extend(usable or read(table, True))
    return splits


def _choose_tables(tables: list[str], name: object) -> dict[str, list[str]]:
    """Train first. A name such as test_sft counts where no table is simply called test."""
    chosen = {}
    for split in dict.fromkeys(SPLIT_NAMES.values()):
        exact = [table for table in tables if SPLIT_NAMES.get(table) == split]
        if group := exact or [table for table in tables if _splits_named_in(table) == {split}]:
            chosen[split] = group
            if not exact:
                log.info("%s: the %s split is %s", name, split, " and ".join(group))
    _require_train(chosen if "train" in chosen else tables, name)
    if unused := [table for table in tables if not any(table in g for g in chosen.values())]:
        log.warning("%s: ignoring the splits %s", name, ", ".join(unused))
    return chosen


def _has_plain_answer(problem: Problem) -> bool:
    return bool(problem.answer) and not isinstance(problem.original_answer, list | dict)


def _answers_are_hidden(
    held_out: list[Problem], train: list[Problem], split: str, name: object
) -> bool:
    """Benchmarks blank them, or put in a placeholder such as -1. No test is replaced unasked."""
    first, *others = {problem.answer for problem in held_out}
    taught = {problem.answer for problem in train}
    placeholder = len(held_out) >= FEWEST_PLACEHOLDERS and first not in taught
    hidden = not others and (placeholder if first else any(taught))
    if hidden and split == "test":
        raise UserError(f"{name} cannot be scored, as every answer is {first!r}: {CUT}")
    if hidden:
        log.warning("%s cannot be used: its answers are hidden or missing (all %r)", name, first)
    return hidden


def _require_train(splits: Iterable[str], name: object) -> None:
    if "train" not in splits:
        raise UserError(f"{name} has no train split, only {sorted(splits)}: check `data`")
