"""Turns a step's completions into rewards. Rows that end early are read while the rest decode."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from drgrpo.config import Config
from drgrpo.data import Problem
from drgrpo.data.prompts import prompt_text
from drgrpo.rewards.scoring import Rewards
from drgrpo.rollout import Rollout
from drgrpo.rollout.text import completion_texts, token_lists


class Graded(NamedTuple):
    question: str
    answer: str
    completion: str
    tokens: int
    finished: bool
    correct: bool
    reward: float
    parts: dict[str, float]
    messages: list[dict[str, Any]] | None = None


class Read(NamedTuple):
    text: str
    ids: list[int]
    finished: bool
    verdict: tuple[bool, float]


class Grading:
    def __init__(
        self, problems: Sequence[Problem], rewards: Rewards, tokenizer: Any, config: Config
    ) -> None:
        self._rewards, self._tokenizer, self._config = rewards, tokenizer, config
        size = config.rollout.group_size
        self._problems = [problem for problem in problems for _ in range(size)]
        asked = [prompt_text(problem, config.prompt) for problem in problems]
        self._asked = [prompt for prompt in asked for _ in range(size)]
        self._read: dict[int, Read] = {}

    def read(self, rows: list[int], part: Rollout) -> None:
        """On the main thread, because math-verify's time limits are signals."""
        texts = completion_texts(part, self._tokenizer)
        for row, text, ids, finished in zip(
            rows, texts, token_lists(part), part.finished.tolist(), strict=True
        ):
            verdict = self._rewards.built_in(text, self._problems[row].answer, finished)
            self._read[row] = Read(text, ids, finished, verdict)

    def finish(self, step: int) -> list[Graded]:
        """A user's function gets the whole step in one call, as it may compare rows."""
        rows = [self._read[row] for row in range(len(self._problems))]
        texts, ids, finished, verdicts = map(list, zip(*rows, strict=True))
        state: dict[str, Any] = {"step": step - 1, "steps": self._config.steps, "graded": verdicts}
        scores = self._rewards(self._problems, self._asked, texts, ids, finished, **state)
        return [
            Graded(
                question=problem.question,
                answer=problem.answer,
                completion=texts[row],
                tokens=len(ids[row]),
                finished=finished[row],
                correct=scores.correct[row],
                reward=scores.total[row],
                parts={name: values[row] for name, values in scores.parts.items()},
                messages=problem.messages,
            )
            for row, problem in enumerate(self._problems)
        ]
