"""Training from Python, with no workflow around it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drgrpo.errors import UserError

if TYPE_CHECKING:
    from drgrpo.data import Problem

DEFAULTS = {"run": "python", "prompt": {"template": "{question}"}}


@dataclass(frozen=True)
class Trained:
    model: Path  # a Hugging Face folder
    metrics: list[dict[str, float]]  # the rows of metrics.jsonl


def fit(
    problems: Iterable["Problem | Mapping[str, Any]"],
    *,
    rewards: Sequence[Callable[..., Any]] = (),
    validation: Iterable["Problem | Mapping[str, Any]"] = (),
    **settings: Any,
) -> Trained:
    """Trains on `problems`: Problems, or mappings with a question and, if need be, an answer.

    `rewards` are added to the built-in answer reward. `settings` are a config file's keys, such
    as model="...", steps=50 or update={"kl": 0.04}. Called again after an interruption, it resumes.
    """
    # Imported here, because the command line and the Snakefile import this package without torch.
    from drgrpo.config.load import load_config, merge
    from drgrpo.rewards.scoring import Rewards
    from drgrpo.train.stage import train_on

    if "data" in settings:
        raise UserError("fit() trains on the problems passed to it: drop the `data` setting.")
    config = load_config(merge(DEFAULTS, settings))
    training, held_out = _as_problems(problems, "problems"), _as_problems(validation, "validation")
    if not training:
        raise UserError("fit() was given no problems.")
    if not (rewards or config.reward.functions or any(problem.answer for problem in training)):
        raise UserError("Nothing can be rewarded: give the problems answers, or pass `rewards`.")
    metrics, checkpoints = train_on(config, training, held_out, Rewards(config.reward, rewards))
    checkpoints.clear()
    return Trained(config.folder("train") / "model", metrics)


def _as_problems(rows: Iterable[Any], name: str) -> list["Problem"]:
    from drgrpo.data import Problem

    problems = []
    for index, row in enumerate(rows):
        if isinstance(row, Mapping) and isinstance(row.get("question"), str):
            extra = {key: row[key] for key in row if key not in ("question", "answer")}
            answer = row.get("answer")
            row = Problem(row["question"], "" if answer is None else answer, extra)
        if not isinstance(row, Problem):
            raise UserError(
                f"{name}[{index}] is {row!r:.80}: expected a Problem, or a mapping "
                'such as {"question": "What is 2 + 2?", "answer": 4}.'
            )
        problems.append(row)
    return problems
