"""Loads a user's reward function and calls it the way TRL's GRPOTrainer does."""

import asyncio
import functools
import hashlib
import importlib
import inspect
import math
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Self

from drgrpo.config.reward import RewardFunction
from drgrpo.data import Problem
from drgrpo.errors import UserError


@dataclass(frozen=True)
class Batch:
    problems: Sequence[Problem]
    prompts: Sequence[str]
    completions: Sequence[str]
    completion_ids: Sequence[Sequence[int]]
    step: int
    steps: int
    metrics: dict[str, float] = field(default_factory=dict)

    def arguments(self, rows: Sequence[int], messages: bool) -> dict[str, Any]:
        """Fresh lists each time, so that a function which edits them harms no other."""

        def spoken(role: str, texts: Sequence[str]) -> list[Any]:
            return [[{"role": role, "content": texts[i]}] if messages else texts[i] for i in rows]

        problems = [self.problems[i] for i in rows]
        columns = {name for problem in self.problems for name in problem.extra}
        return {
            "solution": [problem.answer for problem in problems],  # unless a column has this name
            **{name: [problem.extra.get(name) for problem in problems] for name in columns},
            "question": [problem.question for problem in problems],
            "answer": [problem.answer for problem in problems],
            "prompts": spoken("user", self.prompts),
            "completions": spoken("assistant", self.completions),
            "completion_ids": [list(self.completion_ids[i]) for i in rows],
            "trainer_state": SimpleNamespace(global_step=self.step, max_steps=self.steps),
            "log_metric": lambda name, value: self.metrics.update({name: float(value)}),
            "log_extra": lambda column, values: None,
        }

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
    def load(cls, entry: RewardFunction) -> Self:
        return cls(_load(entry), entry.name, entry.weight, entry.messages)

    @classmethod
    def wrap(cls, function: Callable[..., Any]) -> Self:
        named = getattr(function, "func", function)  # through functools.partial
        return cls(function, getattr(named, "__name__", type(named).__name__))

    def __call__(self, batch: Batch) -> list[float]:
        rows = range(len(batch.completions))
        offered = batch.arguments([], self.messages)
        for name, parameter in self.parameters.items():
            starred = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter.default is parameter.empty and not starred and name not in offered:
                raise self._fault(f"needs {name!r}, which is none of {sorted(offered)}")
        try:
            values = self._call(batch, rows)
        except Exception as error:
            raise self._fault(self._explain(error, batch)) from error
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(rows):
            raise self._fault(
                f"returned {values!r:.80}, not a list of {len(rows)} rewards, one per completion"
            )
        return [self._checked(value, batch, row) for row, value in enumerate(values)]

    def _call(self, batch: Batch, rows: Sequence[int]) -> Any:
        arguments = batch.arguments(rows, self.messages)
        if not any(p.kind is p.VAR_KEYWORD for p in self.parameters.values()):
            arguments = {name: arguments[name] for name in self.parameters if name in arguments}
        values = self.function(**arguments)
        if inspect.iscoroutine(values):
            with ThreadPoolExecutor(1) as pool:  # a notebook's own thread already runs a loop
                return pool.submit(asyncio.run, values).result()
        return list(values) if inspect.isgenerator(values) else values

    def _checked(self, value: Any, batch: Batch, row: int) -> float:
        if value is None:  # TRL's way to say that a function does not apply to a sample
            return 0.0
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise self._fault(f"returned {value!r:.80} for {batch.describe(row)}")
        return float(value)

    def _explain(self, error: Exception, batch: Batch) -> str:
        """Finds the sample at fault by calling the function on each one alone."""
        text = f"raised {_summary(error)}"
        for row in range(len(batch.completions)):
            try:
                self._call(batch, [row])
            except Exception as alone:
                if repr(alone) == repr(error):
                    text += f" on {batch.describe(row)}"
                    break
        if "string indices" in str(error) and not self.messages:
            text += "; if it reads chat messages, give it `messages: true`"
        return text

    def _fault(self, what: str) -> UserError:
        return UserError(f"the reward function {self.name} {what}")


def _load(entry: RewardFunction) -> Callable[..., Any]:
    is_file = entry.source.endswith(".py")
    path = Path(entry.source).expanduser().resolve()
    if is_file and not path.is_file():
        raise UserError(f"reward.functions: there is no file {path}")
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that a user's file never hides a library
    try:
        module = _run_file(path) if is_file else importlib.import_module(entry.source)
    except Exception as error:
        raise UserError(
            f"reward.functions: importing {entry.source} raised {_summary(error)}"
        ) from error
    function = getattr(module, entry.name, None)
    if not callable(function):
        raise UserError(f"reward.functions: {entry.source} has no function {entry.name}")
    return function


def _run_file(path: Path) -> ModuleType:
    """Runs each version of a file once. Python's own caches can miss a quick edit."""
    source = path.read_bytes()
    name = f"drgrpo_reward_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _summary(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = frame.filename == __file__ or frame.filename.startswith("<")
    place = "" if ours else f" at {Path(frame.filename).name}:{frame.lineno}"
    return f"{type(error).__name__} ({' '.join(str(error).split()):.300}){place}"


def source_of(function: Any) -> str:
    """A function's text or, where there is none (a REPL), its bytecode and constants."""
    if isinstance(function, functools.partial):
        bound = repr((function.args, function.keywords))
        return source_of(function.func) + re.sub(r" at 0x\w+", "", bound)
    try:
        return inspect.getsource(function if inspect.isroutine(function) else type(function))
    except (OSError, TypeError):
        code = getattr(function, "__code__", None)
        if code is None:
            return type(function).__qualname__
        constants = [constant for constant in code.co_consts if not inspect.iscode(constant)]
        return repr((code.co_code, code.co_names, constants))
