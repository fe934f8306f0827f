"""Two runs side by side: the settings that differ, and their trained models problem by problem."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from drgrpo.audit.manifest import MANIFEST
from drgrpo.audit.redact import hashed
from drgrpo.config.load import DEFAULTS, flatten
from drgrpo.errors import UserError
from drgrpo.evaluate.rows import Row
from drgrpo.evaluate.scores import summarise
from drgrpo.evaluate.wording import in_words
from drgrpo.records.files import read_rows
from drgrpo.records.record import Record, current_records
from drgrpo.records.scores import PROBLEMS, current_scores
from drgrpo.rewards.checkers import GRADER
from drgrpo.stages.changes import shaping

TRAINED = ("steps", "further_from", "best_step")  # what settings alone do not say
HASHED = re.compile(r"\[question [0-9a-f]{16}\]")
REWARD_FILES = "the rewards' files"


class Compared:
    def __init__(self, folder: Path) -> None:
        self.folder, self.records = folder, current_records(folder)
        if "train" not in self.records:
            raise UserError(f"{folder} has no record of a finished training: run train there first")
        train = self.records["train"]
        self.settings: dict[str, Any] = {}
        for record in filter(None, (self.records.get("evaluate"), train)):
            self.settings |= shaping(record.stage, DEFAULTS | dict(flatten(record.config)))
        self.fingerprints, self.format = train.fingerprints, train.format
        self.trained = {name: train.details.get(name) for name in TRAINED}

    def rows(self, record: Record) -> list[Row]:
        """As today's grader reads them, and with the questions hashed as an export's are."""
        path = self.folder / record.stage / "after.jsonl"
        try:
            rows: list[Row] = [
                {"reward": None, "rewards": {}}
                | row
                | {"grader": GRADER, "question": _as_exported(row["question"])}
                for row in read_rows(path)
            ]
        except (ValueError, KeyError, TypeError):
            rows = []
        if len(rows) != record.details["problems"]:
            raise UserError(f"{path} is damaged: see drgrpo audit {self.folder}")
        return rows

    def scores(self) -> dict[str, Record]:
        """What `drgrpo score` found of its model, by the problems. An export has no rows of it."""
        return {
            record.fingerprints[PROBLEMS]: record
            for record in current_scores(self.folder, self.records["train"])
            if record.inputs and not (self.folder / MANIFEST).exists()
        }

    def curves(self) -> tuple[str, list[dict[str, Any]]]:
        """The metrics, under a label with the card, since minutes depend on it."""
        card = self.records["train"].hardware.gpu or "the CPU"
        return f"{self.folder}, on {card}", read_rows(self.folder / "train" / "metrics.jsonl")

    @property
    def test_split(self) -> str | None:
        data = self.records.get("prepare_data")
        return data.outputs.get("test.jsonl") if data else None


def compare(first: Path, second: Path, plot: Path | None = None) -> list[str]:
    a, b = Compared(first), Compared(second)
    if plot:
        from drgrpo.report.minutes import plot_minutes

        plot_minutes(dict(run.curves() for run in (a, b)), plot)
    differences = [f"  {line}" for line in _differences(a, b)]
    heading = "These differ, from A to B:" if differences else "Their settings are the same."
    return [f"A is {first}", f"B is {second}", heading, *differences, *_scores(a, b)]


def _differences(a: Compared, b: Compared) -> Iterator[str]:
    for name in _differing(a.settings, b.settings):
        yield f"{name}: {_shown(a.settings[name])} to {_shown(b.settings[name])}"
    for name in _differing(a.trained, b.trained):
        if name != "steps" or any(run.trained[name] != run.settings[name] for run in (a, b)):
            yield f"{name}, as trained: {_shown(a.trained[name])} to {_shown(b.trained[name])}"
    if a.format == b.format:  # only then can their fingerprints be compared
        yield from _differing(a.fingerprints, b.fingerprints)


def _scores(a: Compared, b: Compared) -> Iterator[str]:
    ours, theirs = a.scores(), b.scores()
    shared = [(ours[problems], theirs[problems]) for problems in ours if problems in theirs]
    if missing := [str(run.folder) for run in (a, b) if "evaluate" not in run.records]:
        if not shared:
            yield (
                f"No test scores are compared: evaluate has not finished in {' or '.join(missing)}."
                " To compare them on a file, give it to `drgrpo score` with each."
            )
    else:
        yield from _test_scores(a, b)
    for first, second in shared:
        pairs = _pairs(a.rows(first), b.rows(second))
        yield from _paired(pairs, first, second, f"problems of {first.config['data']}")


def _test_scores(a: Compared, b: Compared) -> Iterator[str]:
    first, second = a.records["evaluate"], b.records["evaluate"]
    ours, theirs = a.rows(first), b.rows(second)
    pairs = _pairs(ours, theirs)
    if not len(pairs) == len(ours) == len(theirs):
        sizes = f"A has {len(ours):,}, B has {len(theirs):,}, and {len(pairs):,} can be paired"
        yield f"The test problems differ: {sizes}. Give both the same data and dataset settings."
    elif a.test_split != b.test_split:
        yield "The test problems differ in their order, other columns or earlier turns."
    if pairs:
        yield from _paired(pairs, first, second, "test problems")


def _paired(pairs: list[tuple[Row, Row]], a: Record, b: Record, what: str) -> Iterator[str]:
    """Only what means the same in both."""
    changed = _differing(*(DEFAULTS | dict(flatten(record.config)) for record in (a, b)))
    weighed_alike = not any(name.startswith("reward.") for name in changed)
    (ours, theirs), alike, notes = pairs[0], dict[str, Any](), []
    if ours.get("pass_at") != theirs.get("pass_at") or "evaluation.pass_at_temperature" in changed:
        alike["pass_at"] = None
        if "pass_at" in {*ours, *theirs}:
            notes.append("pass@k and avg@k are left out, as they were not sampled alike.")
    if judged_apart := ours.get("scorer") != theirs.get("scorer"):
        alike["checker"] = None
        notes.append("Accuracy is left out, as reward.accuracy differs.")
    summary = summarise(
        *(
            [{k: row[k] for k in row if k != "scorer" or not judged_apart} | alike for row in rows]
            for rows in zip(*pairs, strict=True)
        )
    )
    summary["rewards"] = {
        name: means
        for name, means in summary["rewards"].items()
        if "gain" in means and (weighed_alike or name not in ("reward", "reward/answer"))
    }
    yield f"The trained models, from A to B, paired on {len(pairs):,} {what}:"
    yield from [f"  {score}" for score in in_words(summary)] or ["  They share no score."]
    yield from notes
    if summary["rewards"] and not weighed_alike:
        yield "The total reward is left out, as the reward's settings differ."
    if summary["rewards"] and REWARD_FILES in _differing(a.fingerprints, b.fingerprints):
        yield "Each run was scored by its own version of the rewards' files."


def _pairs(ours: list[Row], theirs: list[Row]) -> list[tuple[Row, Row]]:
    """Chats can share their last turn, so only its place can pair a question that is repeated."""
    keys = [[(row["question"], row["answer"]) for row in rows] for rows in (ours, theirs)]
    if keys[0] == keys[1]:
        return list(zip(ours, theirs, strict=True))
    counts, by_key = list(map(Counter, keys)), dict(zip(keys[1], theirs, strict=True))
    return [
        (row, by_key[key])
        for key, row in zip(keys[0], ours, strict=True)
        if counts[0][key] == counts[1][key] == 1
    ]


def _differing(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    return [name for name in ours if name in theirs and ours[name] != theirs[name]]


def _as_exported(question: str) -> str:
    return question if HASHED.fullmatch(question) else hashed(question)


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
