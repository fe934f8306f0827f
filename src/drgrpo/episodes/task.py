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
from drgrpo.episodes.chat import Chat
from drgrpo.episodes.environments import MOST_AT_ONCE, Environments
from drgrpo.episodes.episode import Episode
from drgrpo.episodes.seeding import seeded
from drgrpo.episodes.turns import Draw, Said, play_turns
from drgrpo.errors import UserError
from drgrpo.progress import progress
from drgrpo.rewards.functions import CompletionError
from drgrpo.rewards.scoring import Rewards
from drgrpo.rollout import Engine, Rollout
from drgrpo.rollout.stops import StopStrings
from drgrpo.rollout.text import completion_texts, token_lists


class Played(NamedTuple):
    episodes: list[Episode]  # a problem's are adjacent
    prompts: list[list[int]]  # of each group, or of each row if an environment made them differ
    rollout: Rollout
    seconds: dict[str, float]  # by metric


def chat_of(config: Config, tokenizer: Any, environments: Environments) -> Chat | None:
    """None is for episodes of one turn."""
    return Chat(tokenizer, config.prompt, environments) if environments.used else None


@dataclass(frozen=True)
class Task:
    config: Config
    engine: Engine
    tokenizer: Any
    rewards: Rewards
    chat: Chat | None = None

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
        started = time.perf_counter()
        if self.chat:
            said = play_turns(self.engine, self.chat, problems, draw, self.stop, on_progress)
        else:
            said = self._one_turn(problems, prompts, draw, on_progress)
        rolled_out = time.perf_counter()

        # A user's function gets all the rows in one call, as it may compare them.
        asked = [problem for problem in problems for _ in range(draw.group_size)]
        with seeded(f"{draw.seed} {draw.first_row} {step}"):
            scores = self.rewards(
                asked,
                said.shown,
                said.texts,
                said.ids,
                said.finished,
                step=step,
                steps=max(self.config.steps, 1),  # a user's schedule may divide by it
                group_size=draw.group_size,
                right=said.right,
                verdicts_only=verdicts_only,
                turns=[each.messages for each in said.dialogues],
                environments=[each.seat.environment for each in said.dialogues if each.seat.made],
            )
        parts = [{name: of[row] for name, of in scores.parts.items()} for row in range(len(asked))]
        columns = asked, said.texts, said.tokens, said.finished, scores.right, scores.total, parts
        episodes = list(map(Episode, *columns, repeat(scores.logged)))
        for row, each in enumerate(said.dialogues):
            episodes[row] = episodes[row]._replace(turns=each.transcript, counts=each.counts)
        rewarding = time.perf_counter() - rolled_out
        seconds = {"seconds_rollout": rolled_out - started, "seconds_reward": rewarding}
        return Played(episodes, said.prompts, said.rollout, seconds)

    def _one_turn(
        self,
        problems: Sequence[Problem],
        prompts: list[list[int]],
        draw: Draw,
        on_progress: Callable[[int], None] | None,
    ) -> Said:
        read: list[Any] = [None] * (len(problems) * draw.group_size)

        def grade(rows: list[int], part: Rollout) -> None:
            """While the others decode, and on this thread: math-verify's time-outs are signals."""
            said = completion_texts(part, self.tokenizer), token_lists(part), part.finished.tolist()
            for row, text, ids, finished in zip(rows, *said, strict=True):
                problem = problems[row // draw.group_size]
                text = prefill(problem, self.config.prompt) + text
                read[row] = text, ids, len(ids), finished, self.rewards.grade(text, problem)

        rollout = self.engine.generate(
            prompts, **draw._asdict(), stop=self.stop, on_progress=on_progress, on_finished=grade
        )
        shown = [prompt_text(problem, self.config.prompt, self.tokenizer) for problem in problems]
        shown = [prompt for prompt in shown for _ in range(draw.group_size)]
        texts, ids, tokens, finished, right = zip(*read, strict=True)
        return Said(prompts, rollout, shown, texts, ids, tokens, finished, right)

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
        some = MOST_AT_ONCE // draw.group_size if self.chat else len(problems)
        episodes: list[Episode] = []
        with progress(label, len(prompts) * draw.group_size) as advance:
            for at in (slice(start, start + some) for start in range(0, len(problems), some)):
                part = draw._replace(first_row=draw.first_row + len(episodes))
                played = self.play(problems[at], prompts[at], part, step, advance, verdicts_only)
                episodes += played.episodes
        return episodes
