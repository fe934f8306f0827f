"""Calls a user's reward function the way TRL's GRPOTrainer does."""

import asyncio
import functools
import inspect
import math
import os
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Self

from drgrpo.config.reward import RewardFunction
from drgrpo.data import Problem
from drgrpo.errors import UserError
from drgrpo.rewards.loading import FAILURES, describe_error, load_function, users_folder

Prompt = str | Sequence[Mapping[str, Any]]  # a user's message, or a whole chat


class CompletionError(UserError):
    """A function failed on what it was given, and not by its signature or its result's form."""


class Answer(str):
    """Text that also equals the data's own value, which a function written for TRL expects."""

    _value: Any

    @classmethod
    def of(cls, problem: Problem) -> str:
        if problem.original_answer is None:
            return problem.answer
        answer = cls(problem.answer)
        answer._value = problem.original_answer
        return answer

    def __eq__(self, other: object) -> bool:
        return str(self) == other or self._value == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def copied(value: Any) -> Any:
    if not isinstance(value, str | int | float):
        with suppress(TypeError):  # what cannot be copied, such as a connection, is shared
            return deepcopy(value)
    return value


@dataclass(frozen=True)
class Batch:
    problems: Sequence[Problem]
    prompts: Sequence[Prompt]
    completions: Sequence[str]
    completion_ids: Sequence[Sequence[int]]
    step: int
    steps: int
    metrics: dict[str, list[float]] = field(default_factory=dict)
    turns: Sequence[Prompt] = ()  # of episodes with several: all that followed the prompt
    environments: Sequence[Any] = ()

    def arguments(self, rows: Sequence[int], messages: bool) -> dict[str, Any]:
        """Each completion has its own copy of every value, so that an edit harms nothing else."""

        def spoken(role: str, said: Prompt, row: int) -> Any:
            if not isinstance(said, str):
                return [{key: copied(part) for key, part in message.items()} for message in said]
            chat = messages or not isinstance(self.prompts[row], str)
            return [{"role": role, "content": said}] if chat else said

        def log_metric(name: str, value: float) -> None:
            self.metrics.setdefault(name, []).append(float(value))

        def completion(row: int) -> Any:
            whole = self.turns and (messages or not isinstance(self.prompts[row], str))
            return spoken("assistant", self.turns[row] if whole else self.completions[row], row)

        problems = [self.problems[i] for i in rows]
        columns = {name for problem in self.problems for name in problem.extra}
        return {
            # A column with one of these three names takes its place.
            "solution": list(map(Answer.of, problems)),
            "original_answer": [
                each.answer if each.original_answer is None else copied(each.original_answer)
                for each in problems
            ],
            "question": [problem.question for problem in problems],
            **{name: [copied(each.extra.get(name)) for each in problems] for name in columns},
            "answer": list(map(Answer.of, problems)),
            "prompts": [spoken("user", self.prompts[i], i) for i in rows],
            "completions": list(map(completion, rows)),
            "completion_ids": [list(self.completion_ids[i]) for i in rows],
            "trainer_state": SimpleNamespace(global_step=self.step, max_steps=self.steps),
            "log_metric": log_metric,
            "log_extra": lambda column, values: None,
        } | ({"environments": [self.environments[i] for i in rows]} if self.environments else {})

    def describe(self, row: int) -> str:
        question, completion = self.problems[row].question, self.completions[row]
        return f"the completion {completion[:200]!r} of the question {question[:200]!r}"


class UserReward:
    def __init__(
        self, function: Callable[..., Any], name: str, weight: float = 1.0, messages: bool = False
    ) -> None:
        self.function, self.name, self.weight, self.messages = function, name, weight, messages
        self.parameters = inspect.signature(function).parameters

    @classmethod
    def load(cls, entry: RewardFunction, setting: str) -> Self:
        function = load_function(entry.function, setting)
        return cls(function, entry.name, entry.weight, entry.messages)

    @classmethod
    def wrap(cls, function: Callable[..., Any]) -> Self:
        named = getattr(function, "func", function)  # through functools.partial
        return cls(function, getattr(named, "__name__", type(named).__name__))

    def __call__(self, batch: Batch) -> list[float]:
        """NaN stands for the function's None."""
        rows = range(len(batch.completions))
        offered = batch.arguments([], self.messages)
        for name, parameter in self.parameters.items():
            starred = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter.default is parameter.empty and not starred and name not in offered:
                raise self._fault(f"needs {name!r}, which is none of {sorted(offered)}")
        try:
            values = self._call(batch, rows)
        except FAILURES as error:
            if "string ind" in str(error) and not self.messages and self._reads_messages(batch):
                self.messages = True
                return self(batch)
            raise self._fault(self._explain(error, batch), CompletionError) from error
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(rows):
            raise self._fault(
                f"returned {values!r:.80}, not a list of {len(rows)} rewards, one per completion"
            )
        return [self._checked(value, batch, row) for row, value in enumerate(values)]

    @users_folder()
    def _call(self, batch: Batch, rows: Sequence[int]) -> Any:
        arguments = batch.arguments(rows, self.messages)
        if not any(p.kind is p.VAR_KEYWORD for p in self.parameters.values()):
            arguments = {name: arguments[name] for name in self.parameters if name in arguments}
        values = self.function(**arguments)
        if inspect.isawaitable(values):
            values = start_awaiting(values).result()
        return list(values) if inspect.isgenerator(values) else values

    def _reads_messages(self, batch: Batch) -> bool:
        """Whether it indexes a string by a key whatever the model wrote, and not just in JSON."""
        neutral = ["Some text."] * len(batch.completions)
        try:
            self._call(replace(batch, completions=neutral, metrics={}), range(len(neutral)))
        except FAILURES as error:
            return "string indices" in str(error)
        return False

    def _checked(self, value: Any, batch: Batch, row: int) -> float:
        if value is None:  # TRL's way to say that a function does not apply to a sample
            return math.nan
        with suppress(Exception):  # such as text, or an array of several numbers
            if math.isfinite(value):
                return float(value)
        raise self._fault(f"returned {value!r:.80} for {batch.describe(row)}", CompletionError)

    def _explain(self, error: BaseException, batch: Batch) -> str:
        """Finds the sample at fault by calling the function on each one alone."""
        text = f"raised {describe_error(error)}"
        for row in range(len(batch.completions)):
            try:
                self._call(batch, [row])
            except FAILURES as alone:
                if repr(alone) == repr(error):
                    text += f" on {batch.describe(row)}"
                    break
        return text

    def _fault(self, what: str, kind: type[UserError] = UserError) -> UserError:
        return kind(f"the reward function {self.name} {what}")


def start_awaiting(awaitable: Awaitable[Any]) -> Future[Any]:
    loop = _event_loop(os.getpid())
    return asyncio.run_coroutine_threadsafe(asyncio.wait_for(awaitable, None), loop)


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One a process, as a semaphore or a client belongs to the first loop that uses it.

    It has its own thread, because a notebook's thread already runs a loop.
    """
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            # asyncio stops the loop for these before it hands them to whoever awaits the task.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=serve, name="rewards", daemon=True).start()
    return loop
