"""A kept completion: one row of before.jsonl or after.jsonl.

It holds the problem (`index`, `question`, `answer`, a chat's `messages`), the `completion` with its
count of `tokens` and whether it `finished`, and the `strict` and `lenient` grades with the
`marker`, `checker` (null with the grader off) and `grader` version behind them.
Reward functions add the total `reward` and the unweighted `rewards`,
and pass@k adds the `samples`. With reward.accuracy, `scorer` names the one of the `rewards` that
judges, and `samples_right` has its verdicts on the samples. With tools or an environment, the
`completion` is the last turn, the `transcript` has them all, and `counts` the calls and failures.
"""

from collections.abc import Mapping
from typing import Any

from drgrpo.answers import grading
from drgrpo.episodes.episode import Episode
from drgrpo.errors import UserError
from drgrpo.records.migrate.rows import EARLIER_GRADERS, evaluation_row
from drgrpo.rewards import checkers
from drgrpo.rewards.scoring import Rewards, says_right

FORMAT = 1
Row = Mapping[str, Any]


def as_row(index: int, episode: Episode, rewards: Rewards) -> dict[str, Any]:
    config, marker = rewards.config, rewards.marker(episode.problem)
    row = {"format": FORMAT, "index": index} | episode.transcript() | {"tokens": episode.tokens}
    checker = config.checker.replace("auto", "builtin") if config.grades else None
    row |= {"grader": checkers.GRADER, "marker": marker, "checker": checker}
    row |= episode.rewards() if rewards.functions else {}
    row |= {"scorer": rewards.scorer} if rewards.scorer else {}
    row["strict"], row["lenient"] = regrade(row) if is_graded(row) else (None, None)
    return row


def regrade(row: Row) -> tuple[bool, bool]:
    """The strict and the lenient grade of a row's completion, by the rules that first graded it."""
    row = _readable(row)
    matches = EARLIER_GRADERS.get(row["grader"], checkers).matches
    graded = row["completion"], row["answer"], row["checker"]
    lenient = matches(*graded, None)
    return lenient and matches(*graded, row["marker"]), lenient


def verdict(row: Row) -> bool | None:
    """Whether it is right: by the user's scorer, or else by its stored lenient grade."""
    return says_right(row["rewards"][row["scorer"]]) if "scorer" in row else row["lenient"]


def right_samples(row: Row) -> int:
    if "scorer" in row:
        return sum(map(bool, row["samples_right"]))
    return sum(regrade({**row, "completion": sample})[1] for sample in row["samples"])


def is_formatted(row: Row) -> bool:
    """Whether the completion gives some answer in the strict format."""
    row = _readable(row)
    grader = EARLIER_GRADERS.get(row["grader"], grading)
    return grader.is_formatted(row["completion"], row["answer"], row["marker"])


def is_graded(row: Row) -> bool:
    """Not with the grader off, nor with no answer where reward functions judge it instead."""
    return bool(evaluation_row(row)["checker"] and (row["answer"] or "rewards" not in row))


def reward_values(row: Row) -> dict[str, float | None]:
    """The total and its unweighted parts, named as in training's metrics. None is no verdict."""
    if "rewards" not in row:
        return {}
    return {"reward": row["reward"]} | {f"reward/{k}": v for k, v in row["rewards"].items()}


def _readable(row: Row) -> Row:
    row = evaluation_row(row)
    if row["grader"] > checkers.GRADER or row["format"] > FORMAT:
        raise UserError("these completions were written by a newer drgrpo: upgrade to read them")
    return row
