"""Plays episodes of several turns. A row keeps its cache while it waits, and the others decode.

A row that paused in one burst rejoins after the next. If its answer is late, the others wait for
it only as long as `Patience` says. So quick tools give the same batches in every run.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from drgrpo.data import Problem
from drgrpo.data.messages import Messages
from drgrpo.data.prompts import Added, prefill, prompt_text
from drgrpo.episodes.chat import Between, Chat
from drgrpo.episodes.dialogue import OVERLONG, Answer, Dialogue
from drgrpo.episodes.seeding import seeded
from drgrpo.episodes.threads import Patience
from drgrpo.rewards.loading import users_folder
from drgrpo.rollout import Engine, Rollout
from drgrpo.rollout.decoding import Decoding
from drgrpo.rollout.episode import Episode as Row
from drgrpo.rollout.sampling import Sampling
from drgrpo.rollout.stops import StopStrings
from drgrpo.rollout.text import texts_of

IDLE = 0.002  # seconds between looks at late rows, while no other decodes


class Draw(NamedTuple):
    """How to sample, in the words of `Engine.generate`."""

    group_size: int
    max_new_tokens: int
    temperature: float
    seed: int = 0
    top_k: int | None = None
    top_p: float = 1.0
    first_row: int = 0


class Said(NamedTuple):
    """Episodes before their rewards. From `shown` on, there is an entry for each."""

    prompts: list[list[int]]
    rollout: Rollout
    shown: Sequence[str | Messages]  # the prompt, as reward functions get it
    texts: Sequence[str]  # the last turn
    ids: Sequence[list[int]]  # all that follow the prompt
    tokens: Sequence[int]  # how many of them were sampled
    finished: Sequence[bool]
    right: Sequence[bool | None] | None = None  # if they are graded already
    dialogues: Sequence[Dialogue] = ()


def play_turns(
    engine: Engine,
    chat: Chat,
    problems: Sequence[Problem],
    draw: Draw,
    stop: StopStrings | None,
    on_progress: Callable[[int], None] | None,
) -> Said:
    size, cap, environments = draw.group_size, draw.max_new_tokens, chat.environments
    asked = [problem for problem in problems for _ in range(size)]
    # One seed for a group, so that an environment which draws its problem draws the same one.
    seeds = [f"reset {draw.seed} {draw.first_row + row - row % size}" for row in range(len(asked))]
    with users_folder(), seeded(f"turns {draw.seed} {draw.first_row}"):
        seats, openings = zip(*environments.seat(asked, seeds), strict=True)
        # Rows that share a prompt: a group, unless its environments opened in different words.
        shared = all(text == openings[row - row % size] for row, text in enumerate(openings))
        size = size if shared else 1
        added = [
            Added(environments.schemas[environments.kind(problem)], text)
            for problem, text in zip(asked[::size], openings[::size], strict=True)
        ]
        prompts = chat.prompts(asked[::size], added)
        settings = Sampling(float(draw.temperature), draw.top_k, draw.top_p)
        decoding = engine.start(prompts, size, cap, settings, draw.seed, draw.first_row, stop)

        turns, shown = Turns(decoding, chat, on_progress), []
        for first, prompt, more in zip(range(0, len(asked), size), prompts, added, strict=True):
            shown += [more.to(prompt_text(asked[first], chat.config, chat.tokenizer))] * size
            system = _system(shown[-1], chat.config.system)
            for row, seat in zip(
                decoding.add(prompt, [cap] * size), seats[first : first + size], strict=True
            ):
                opening = prefill(asked[first], chat.config)
                turns.dialogues[row] = Dialogue(seat, more, system, opening, cap)
        turns.run()

    rows, dialogues = list(turns.dialogues), list(turns.dialogues.values())
    return Said(
        prompts,
        Rollout.of(rows, cap, engine.device, extended=True),
        shown,
        texts=[each.last_turn for each in dialogues],
        ids=[row.tokens.tolist() for row in rows],
        tokens=[each.sampled for each in dialogues],
        finished=[each.finished for each in dialogues],
        dialogues=dialogues,
    )


class Turns:
    def __init__(
        self, decoding: Decoding, chat: Chat, on_progress: Callable[[int], None] | None
    ) -> None:
        self.dialogues: dict[Row, Dialogue] = {}
        self._decoding, self._chat, self._on_progress = decoding, chat, on_progress
        self._waiting: list[Row] = []
        self._patience = Patience()
        self._between: dict[Between, list[int]] = {}  # a group is often told the same

    def run(self) -> None:
        while True:
            for paused in self._decoding.run():
                self._rejoin()
                self._hear(paused)
            if not self._waiting:
                return
            if not self._rejoin():
                time.sleep(IDLE)

    def _hear(self, rows: list[Row]) -> None:
        """Reads the turns that have just ended, and hands them to their seats."""
        dialogues = list(map(self.dialogues.__getitem__, rows))
        ends = [len(row.tokens) - (row.finished and not row.stopped) for row in rows]  # less EOS
        ids = [
            r.tokens[d.start : end].tolist()
            for r, d, end in zip(rows, dialogues, ends, strict=True)
        ]
        for row, dialogue, text in zip(
            rows, dialogues, texts_of(ids, self._chat.tokenizer), strict=True
        ):
            calls = dialogue.said(text, len(row.tokens), self._chat.form)
            if row.finished and dialogue.ask(calls):
                self._waiting.append(row)
            else:
                self._end(row, row.finished)

    def _rejoin(self) -> bool:
        """Goes on with the rows that have their answers. Returns whether there were any."""
        answered: dict[Row, list[Answer]] = {}
        for row in self._waiting:
            if self._patience.settled(self.dialogues[row].seat):
                answered[row] = self.dialogues[row].answers()
        self._waiting = [row for row in self._waiting if row not in answered]

        going_on = {
            row: answers for row, answers in answered.items() if self._goes_on(row, answers)
        }
        self._render([self._key(*each) for each in going_on.items()])
        for row, answers in going_on.items():
            tokens, dialogue = self._fitted(row, answers), self.dialogues[row]
            dialogue.heard(answers)
            if tokens is None:
                self._end(row, finished=False)
            else:
                self._decoding.extend(row, tokens)
                dialogue.start = len(row.tokens)
        return bool(answered)

    def _goes_on(self, row: Row, answers: list[Answer]) -> bool:
        dialogue, most = self.dialogues[row], self._chat.environments.config.max_turns
        timed_out = dialogue.seat.closed
        if timed_out or dialogue.counts["turns"] == most or any(each.ends for each in answers):
            dialogue.heard(answers)
            self._end(row, finished=not timed_out)
            return False
        return True

    def _fitted(self, row: Row, answers: list[Answer]) -> list[int] | None:
        """Their tokens, if they leave room for a turn. Errors replace the longest to make it."""
        while True:
            self._render([key := self._key(row, answers)])
            tokens = self._between[key]
            tokens = tokens[1:] if tokens[0] == row.tokens[-1] else tokens  # it ended its own turn
            if len(row.tokens) + len(tokens) < row.limit:
                return tokens
            longest = max(key[1], key=lambda told: len(told.content))
            error = Answer.failed(longest, "overlong", OVERLONG)
            if error.told is None or len(error.told.content) >= len(longest.content):
                return None
            answers[key[1].index(longest)] = error

    def _key(self, row: Row, answers: list[Answer]) -> Between:
        return self.dialogues[row].system, tuple(each.told for each in answers if each.told)

    def _render(self, keys: list[Between]) -> None:
        if new := [key for key in dict.fromkeys(keys) if key not in self._between]:
            self._between.update(zip(new, self._chat.between(new), strict=True))

    def _end(self, row: Row, finished: bool) -> None:
        self.dialogues[row].finished = finished
        self._decoding.release(row)
        if self._on_progress:
            self._on_progress(1)


def _system(prompt: str | Messages, configured: str | None) -> str | None:
    if isinstance(prompt, str) or prompt[0]["role"] != "system":
        return configured
    return prompt[0]["content"]
