"""Has a model answer problems, and grades what it wrote."""

from collections.abc import Sequence
from typing import Any

from drgrpo.config import Config
from drgrpo.data import Problem
from drgrpo.data.prompts import encode_prompts
from drgrpo.evaluate.rows import FORMAT, regrade
from drgrpo.progress import progress
from drgrpo.rewards.checkers import GRADER
from drgrpo.rollout import Engine
from drgrpo.rollout.text import completion_texts


def answer(
    engine: Engine, tokenizer: Any, problems: Sequence[Problem], config: Config, max_new_tokens: int
) -> list[dict[str, Any]]:
    """One graded row per problem, from greedy decoding."""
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
        rows.append(row)
    return rows


def sample(
    engine: Engine, tokenizer: Any, problems: Sequence[Problem], config: Config
) -> list[list[str]]:
    """For each problem, as many sampled completions as the largest k of pass@k."""
    settings = config.evaluation
    count = max(settings.pass_at)
    prompts = encode_prompts(problems, tokenizer, config.prompt)
    with progress("Sampling", len(prompts) * count) as advance:
        rollout = engine.generate(
            prompts,
            count,
            settings.max_new_tokens,
            temperature=settings.pass_at_temperature,
            seed=config.seed,
            on_progress=advance,
        )
    texts = completion_texts(rollout, tokenizer)
    return [texts[start : start + count] for start in range(0, len(texts), count)]
