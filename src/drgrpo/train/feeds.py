"""Where each step's problems come from: a list, a stream that is read as needed, or a source."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Any, NamedTuple

from drgrpo.config import Config
from drgrpo.config.data import MAX_PROBLEMS
from drgrpo.data import Problem
from drgrpo.data.mappings import as_problems, each_problem
from drgrpo.data.prompts import encode_prompts, prompt_lengths
from drgrpo.data.unused import check_columns_are_asked
from drgrpo.episodes.seeding import seeded
from drgrpo.errors import UserError
from drgrpo.rewards.loading import FAILURES, describe_error, users_folder
from drgrpo.train.order import Order
from drgrpo.train.state import Row

Source = Callable[[int, int, list[Row]], Iterable[Any]]
Problems = Iterable[Any] | Source
SOURCE_CODE = "the source's code"  # its fingerprint's name
log = logging.getLogger(__name__)


class Asked(NamedTuple):
    problem: Problem
    prompt: list[int]


def is_lazy(problems: Any) -> bool:
    """Whether they are read as training needs them, rather than before it."""
    if isinstance(problems, Sized):
        return len(problems) > MAX_PROBLEMS
    if isinstance(problems, Iterable):
        return True
    try:
        inspect.signature(problems).bind(1, 1, [])
    except (TypeError, ValueError):
        raise UserError(
            f"`problems` is {problems!r:.80}: pass an iterable of problems, or a function "
            "source(step, count, metrics)."
        ) from None
    return True


def check_problems(problems: list[Problem], config: Config, rewarded: bool) -> None:
    """Of those passed to `fit`. `rewarded` says that there are reward functions."""
    if not problems:
        raise UserError("fit() was given no problems.")
    if not (rewarded or any(problem.answer for problem in problems)):
        raise UserError("Nothing can be rewarded: give the problems answers, or pass `rewards`.")
    check_columns_are_asked(problems, config, rewarded)


class Feed:
    """Deals from a list. `check` refuses problems that training cannot use as the user expects."""

    def __init__(
        self, config: Config, tokenizer: Any, check: Callable[[list[Problem]], None]
    ) -> None:
        self.config, self.tokenizer, self.check = config, tokenizer, check
        self.problems: list[Problem] = []
        self.prompts: list[list[int]] = []
        self.order = Order(0, config.seed, int(config.rollout.revisit * config.rollout.prompts))
        self._chosen: list[int] = []

    def add(self, problems: list[Problem]) -> None:
        if not self.problems:
            self.check(problems)
        self.prompts += encode_prompts(problems, self.tokenizer, self.config.prompt)
        self.problems += problems
        self.order.problems = len(self.problems)

    @property
    def longest(self) -> int:
        """The most tokens that a prompt may have."""
        return max(map(len, self.prompts))

    def take(self, step: int, metrics: Sequence[Row]) -> list[Asked]:
        self._chosen = self.order.take(self.config.rollout.prompts)
        return [Asked(self.problems[i], self.prompts[i]) for i in self._chosen]

    def note(self, mixed: Sequence[bool]) -> None:
        """Which of the problems last taken had rewards that differed."""
        self.order.note(self._chosen, mixed)


class Lazy(Feed):
    """Reads nothing before the first step. After a resume, it reads again what it had read."""

    def __init__(self, given: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.given, self._warned = given, False

    @property
    def longest(self) -> int:
        return self.config.prompt.max_tokens

    def _that_fit(self, problems: list[Problem]) -> list[Problem]:
        """A higher limit would start the run again, so one long prompt must not end it."""
        lengths = prompt_lengths(problems, self.tokenizer, self.config.prompt)
        fitting = [p for p, n in zip(problems, lengths, strict=True) if n <= self.longest]
        report = f"A prompt has {max(lengths)} tokens, and prompt.max_tokens is {self.longest}"
        if not fitting and (len(problems) >= self.config.rollout.prompts or not self.problems):
            raise UserError(f"{report}. None of the last {len(problems)} problems fits.")
        if len(fitting) < len(problems) and not self._warned:
            log.warning("%s: such problems are left out", report)
            self._warned = True
        return fitting


class Stream(Lazy):
    """Deals an iterable's problems as they come. If it ends, later passes are shuffled."""

    def __init__(self, given: Iterable[Any], *arguments: Any) -> None:
        super().__init__(given, *arguments)
        self._unread: Iterator[Problem] = each_problem(
            given, "problems", self.config.prompt.template
        )
        self.order.shuffles_first = False

    def take(self, step: int, metrics: Sequence[Row]) -> list[Asked]:
        count = self.config.rollout.prompts
        while len(self.problems) < self.order.dealt + count:
            with _blaming(f"Reading the problems for step {step}"):
                read = list(islice(self._unread, count))
            if not read:
                break
            if fitting := self._that_fit(read):
                self.add(fitting)
        if not self.problems:
            raise UserError("fit() was given no problems: is the iterator used up?")
        return super().take(step, metrics)


class Called(Lazy):
    """Asks a source for each step's problems, and brings none back."""

    def __init__(self, given: Source, *arguments: Any) -> None:
        super().__init__(given, *arguments)
        self._rows: list[Row] = []  # copies, so that the source cannot edit the run's
        self._asked = 0

    def take(self, step: int, metrics: Sequence[Row]) -> list[Asked]:
        # Earlier steps too, after a resume, as a source may keep a level or a generator.
        for earlier in range(self._asked + 1, step):
            self._ask(earlier, metrics)
        problems, self._asked = self._ask(step, metrics), step
        fitting = self._that_fit(problems)
        if step == 1:
            self.check(fitting)
        prompts = encode_prompts(fitting, self.tokenizer, self.config.prompt)
        return list(islice(cycle(map(Asked, fitting, prompts)), len(problems)))

    def note(self, mixed: Sequence[bool]) -> None:
        pass

    def _ask(self, step: int, metrics: Sequence[Row]) -> list[Problem]:
        config, count, name = (
            self.config,
            self.config.rollout.prompts,
            f"At step {step}, the source",
        )
        if step > 1:
            self._rows.append(dict(metrics[step - 1 - metrics[0]["step"]]))
        with _blaming(name), seeded(f"source {config.seed} {step}"):
            rows = self.given(step, count, list(self._rows))
            if not isinstance(rows, Iterable) or isinstance(rows, str | dict):
                raise UserError(f"{name} returned {rows!r:.80}, not a list of {count} problems.")
            rows = rows if isinstance(rows, Sized) else list(islice(rows, count))
            if len(rows) != count:
                raise UserError(f"{name} returned {len(rows)} problems, but `count` is {count}.")
            return as_problems(rows, f"{name}'s problems", config.prompt.template)


def feed_of(
    problems: Problems, config: Config, tokenizer: Any, check: Callable[[list[Problem]], None]
) -> Feed:
    if isinstance(problems, list):
        feed = Feed(config, tokenizer, check)
        feed.add(problems)
        return feed
    if isinstance(problems, Iterable):
        return Stream(problems, config, tokenizer, check)
    return Called(problems, config, tokenizer, check)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        with users_folder():
            yield
    except FAILURES as error:
        cause = error if isinstance(error, UserError) else f"{name} raised {describe_error(error)}."
        raise UserError(
            f"{str(cause).rstrip('.')}. Mend that, and pass resume=True to keep the steps so far."
        ) from error
