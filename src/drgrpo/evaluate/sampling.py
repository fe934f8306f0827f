"""Has a model answer problems, and grades what it wrote."""

from collections.abc import Sequence
from typing import Any

from drgrpo.config import Config
from drgrpo.data import Problem
from drgrpo.data.prompts import encode_prompts, prompt_text
from drgrpo.errors import UserError
from drgrpo.evaluate.rows import FORMAT, is_graded, regrade, verdict
from drgrpo.progress import progress
from drgrpo.rewards.checkers import GRADER
from drgrpo.rewards.functions import CompletionError
from drgrpo.rewards.scoring import BUILT_IN, Rewards
from drgrpo.rollout import Engine
from drgrpo.rollout.text import completion_texts, token_lists


def answer(
    engine: Engine,
    tokenizer: Any,
    problems: Sequence[Problem],
    config: Config,
    max_new_tokens: int,
    rewards: Rewards | None = None,
    step: int = 0,
) -> list[dict[str, Any]]:
    """One graded row per problem, from greedy decoding, rewarded as after `step` steps."""
    prompts = encode_prompts(problems, tokenizer, config.prompt)
    with progress("Answering", len(prompts)) as advance:
        rollout = engine.generate(prompts, 1, max_new_tokens, temperature=0.0, on_progress=advance)
    ends = zip(rollout.lengths.tolist(), rollout.finished.tolist(), strict=True)
    rows: list[dict[str, Any]] = []
    for problem, text, (length, finished) in zip(
        problems, completion_texts(rollout, tokenizer), ends, strict=True
    ):
        row = {
            "format": FORMAT,
            "index": len(rows),
            "question": problem.question,
            "answer": problem.answer,
            "completion": text,
            "tokens": length,
            "finished": finished,
            "grader": GRADER,
            "marker": config.reward.marker,
            "checker": config.reward.checker,
        }
        row["strict"], row["lenient"] = regrade(row)
        rows.append(row | ({"messages": problem.messages} if problem.messages else {}))
    if rewards:
        _add_rewards(rows, token_lists(rollout), problems, config, rewards, step)
    return rows


def sample(
    engine: Engine,
    tokenizer: Any,
    problems: Sequence[Problem],
    config: Config,
    count: int,
    max_new_tokens: int,
    temperature: float,
    first_row: int = 0,
) -> list[list[str]]:
    """`count` completions of each problem, on the same random numbers for every model."""
    prompts = encode_prompts(problems, tokenizer, config.prompt)
    with progress("Sampling", len(prompts) * count) as advance:
        rollout = engine.generate(
            prompts,
            count,
            max_new_tokens,
            temperature,
            config.seed,
            first_row=first_row,
            on_progress=advance,
        )
    texts = completion_texts(rollout, tokenizer)
    return [texts[start : start + count] for start in range(0, len(texts), count)]


def _add_rewards(
    rows: list[dict[str, Any]],
    ids: list[list[int]],
    problems: Sequence[Problem],
    config: Config,
    rewards: Rewards,
    step: int,
) -> None:
    asked = [prompt_text(problem, config.prompt) for problem in problems]
    texts, finished = ([row[key] for row in rows] for key in ("completion", "finished"))
    steps = max(config.steps, 1)  # a user's schedule may divide by it
    try:
        scores = rewards(problems, asked, texts, ids, finished, step=step, steps=steps)
    except CompletionError as error:
        raise UserError(
            f"{error}. That was on validation or test problems, which get one completion each: "
            "have it return None for any that it cannot judge"
        ) from error
    names = (BUILT_IN, *rewards.functions)  # not what they log, which is a mean over the batch
    for index, row in enumerate(rows):
        row["reward"] = verdict(scores.total[index])
        row["rewards"] = {name: verdict(scores.parts[name][index]) for name in names}
        if not is_graded(row):
            row["strict"] = row["lenient"] = None
