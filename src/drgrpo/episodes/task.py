"""Has the model attempt problems, and scores each attempt: in training, validation and tests."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

from drgrpo.config import Config
from drgrpo.data import Problem
from drgrpo.data.prompts import encode_prompts, prefill, prompt_text
from drgrpo.episodes.episode import Episode
from drgrpo.episodes.seeding import seeded
from drgrpo.errors import UserError
from drgrpo.progress import progress
from drgrpo.rewards.functions import CompletionError
from drgrpo.rewards.scoring import Rewards
from drgrpo.rollout import Engine, Rollout
from drgrpo.rollout.stops import StopStrings
from drgrpo.rollout.text import completion_texts, token_lists


class Draw(NamedTuple):
    """How to sample, in the words of `Engine.generate`."""

    group_size: int
    max_new_tokens: int
    temperature: float
    seed: int = 0
    top_k: int | None = None
    top_p: float = 1.0
    first_row: int = 0


class Played(NamedTuple):
    episodes: list[Episode]  # a problem's are adjacent
    rollout: Rollout
    seconds: dict[str, float]  # by metric


@dataclass(frozen=True)
class Task:
    config: Config
    engine: Engine
    tokenizer: Any
    rewards: Rewards

    @cached_property
    def stop(self) -> StopStrings | None:
        strings = self.config.rollout.stop
        return StopStrings(self.tokenizer, strings) if strings else None

    def play(
        self,
        problems: Sequence[Problem],
        prompts: list[list[int]],
        draw: Draw,
        step: int,
        on_progress: Callable[[int], None] | None = None,
        verdicts_only: bool = False,
    ) -> Played:
        """`step` counts the updates made so far. `verdicts_only` is as for `Rewards`."""
        asked = [problem for problem in problems for _ in range(draw.group_size)]
        read: list[Any] = [None] * len(asked)

        def grade(rows: list[int], part: Rollout) -> None:
            """While the others decode, and on this thread: math-verify's time-outs are signals."""
            said = completion_texts(part, self.tokenizer), token_lists(part), part.finished.tolist()
            for row, text, ids, finished in zip(rows, *said, strict=True):
                text = prefill(asked[row], self.config.prompt) + text
                read[row] = text, ids, finished, self.rewards.grade(text, asked[row])

        started = time.perf_counter()
        rollout = self.engine.generate(
            prompts, **draw._asdict(), stop=self.stop, on_progress=on_progress, on_finished=grade
        )
        rolled_out = time.perf_counter()

        # A user's function gets all the rows in one call, as it may compare them.
        texts, ids, finished, right = zip(*read, strict=True)
        shown = [prompt_text(problem, self.config.prompt, self.tokenizer) for problem in problems]
        with seeded(f"{draw.seed} {draw.first_row} {step}"):
            scores = self.rewards(
                asked,
                [prompt for prompt in shown for _ in range(draw.group_size)],
                texts,
                ids,
                finished,
                step=step,
                steps=max(self.config.steps, 1),  # a user's schedule may divide by it
                group_size=draw.group_size,
                right=right,
                verdicts_only=verdicts_only,
            )
        parts = [{name: of[row] for name, of in scores.parts.items()} for row in range(len(asked))]
        columns = asked, texts, map(len, ids), finished, scores.right, scores.total, parts
        episodes = list(map(Episode, *columns, repeat(scores.logged)))
        rewarding = time.perf_counter() - rolled_out
        seconds = {"seconds_rollout": rolled_out - started, "seconds_reward": rewarding}
        return Played(episodes, rollout, seconds)

    def answer(self, problems: Sequence[Problem], max_new_tokens: int, step: int) -> list[Episode]:
        """One greedy episode of each held-out problem."""
        try:
            return self._held_out("Answering", problems, Draw(1, max_new_tokens, 0.0), step)
        except CompletionError as error:
            raise UserError(
                f"{error}. That was on validation or test problems, which get one completion each: "
                "have it return None for any that it cannot judge"
            ) from error

    def sample(self, problems: Sequence[Problem], draw: Draw, step: int) -> list[list[Episode]]:
        """A group of each, for pass@k: of the user's functions, only the scorer sees them."""
        episodes = self._held_out("Sampling", problems, draw, step, verdicts_only=True)
        size = draw.group_size
        return [episodes[start : start + size] for start in range(0, len(episodes), size)]

    def _held_out(
        self,
        label: str,
        problems: Sequence[Problem],
        draw: Draw,
        step: int,
        verdicts_only: bool = False,
    ) -> list[Episode]:
        prompts = encode_prompts(problems, self.tokenizer, self.config.prompt)
        with progress(label, len(prompts) * draw.group_size) as advance:
            return self.play(problems, prompts, draw, step, advance, verdicts_only).episodes
