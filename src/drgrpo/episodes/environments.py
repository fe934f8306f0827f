"""The user's tools and environments, by TRL's contract: made once, and reset for each episode."""

import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Self

from transformers.utils import get_json_schema

from drgrpo.config.environment import EnvironmentConfig
from drgrpo.data import Problem
from drgrpo.data.messages import is_text_part
from drgrpo.data.schemas import Schema
from drgrpo.episodes.seeding import seed_all
from drgrpo.episodes.threads import Patience, Seat
from drgrpo.errors import UserError
from drgrpo.rewards.functions import copied
from drgrpo.rewards.loading import FAILURES, describe_error, load_function, users_folder

Function = Callable[..., Any]
Kind = str | None  # a factory's name. A lone factory has none, and neither do tools alone.
CODE = "the environment's code"  # its fingerprint's name
COLUMN = "environment"
NO_TOOLS = ("reset", "get_reward", "reply")
MOST_AT_ONCE = 4096  # episodes, as each has a thread
log = logging.getLogger(__name__)


class Environments:
    """Makes one of each kind at once, to learn its tools. Leaving a `with` ends the threads."""

    def __init__(
        self, config: EnvironmentConfig, tools: Sequence[Function] = (), factory: Any = None
    ) -> None:
        """`tools` join those that the config names, and `factory` takes the place of its own."""
        factories = factory if isinstance(factory, Mapping) else {None: factory} if factory else {}
        if not (isinstance(tools, list | tuple) and all(map(callable, tools))):
            raise UserError(f"`tools` is {tools!r:.80}: pass a list of functions")
        if not all(map(callable, factories.values())):
            raise UserError(
                f"`environment_factory` is {factory!r:.80}: pass a class, or a function that makes "
                "an environment, or a dict of them"
            )
        self.config = config
        self._tools = [*(load_function(each, "environment.tools") for each in config.tools), *tools]
        self.factories: Mapping[Kind, Function] = factories or {
            kind: load_function(name, "environment.factory")
            for kind, name in config.factories.items()
        }
        self.used = bool(self._tools or self.factories)
        self._seats: dict[Kind, list[Seat]] = defaultdict(list)
        self._playing: dict[int, Seat] = {}  # by their environments' ids
        with users_folder():
            first = {kind: self._take([kind])[0] for kind in self.factories or [None] * self.used}
        self.schemas = {kind: [*map(_schema, seat.tools.items())] for kind, seat in first.items()}
        classes = dict.fromkeys(type(seat.environment) for seat in first.values())
        self.rewards = [self._reward(each) for each in classes if hasattr(each, "get_reward")]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._seats:
            for seat in self._seats.popitem()[1]:
                seat.close()
        self._playing = {}

    def kind(self, problem: Problem) -> Kind:
        if not self.factories or None in self.factories:
            return None
        if (kind := problem.extra.get(COLUMN)) not in list(self.factories):
            raise UserError(
                f"The problem {problem.question[:60]!r} has {kind!r:.60} as its `{COLUMN}`: give "
                f"that column one of {[*self.factories]}"
            )
        return kind

    def check(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            self.kind(problem)
            if problem.messages and not (problem.question or self.factories):
                raise UserError("A chat's last user message is empty: fill it in or remove the row")

    def seat(self, problems: Sequence[Problem], seeds: Sequence[str]) -> list[tuple[Seat, str]]:
        """An environment for each, newly reset, with the text that it adds to the prompt."""
        if len(problems) > MOST_AT_ONCE:
            raise UserError(
                f"With tools or an environment, a step has at most {MOST_AT_ONCE:,} episodes, not "
                f"{len(problems):,}: lower rollout.prompts or rollout.group_size"
            )
        seats = self._take(list(map(self.kind, problems)))
        if not self.factories:
            return [(seat, "") for seat in seats]
        self._playing, patience = {id(seat.environment): seat for seat in seats}, Patience()
        for seat, problem, seed in zip(seats, problems, seeds, strict=True):
            seat.submit(self._reset, seat, problem, seed)
            patience.settled(seat)  # one at a time, as they share the global generators
        with _blaming("The environment's reset"):
            return [(seat, seat.result()) for seat in seats]

    def _take(self, kinds: Sequence[Kind]) -> list[Seat]:
        def each_of(kind: Kind) -> Iterator[Seat]:
            seats = self._seats[kind] = [seat for seat in self._seats[kind] if not seat.closed]
            yield from seats[:]
            while True:
                seats.append(seat := Seat(self.config.timeout))
                seat.tools = {_name(tool): tool for tool in self._tools}
                if self.factories:
                    seat.submit(_make, seat, self.factories[kind])
                    with _blaming("Making an environment"):
                        seat.result()
                yield seat

        pools = {kind: each_of(kind) for kind in set(kinds)}
        return [next(pools[kind]) for kind in kinds]

    def _reset(self, seat: Seat, problem: Problem, seed: str) -> str:
        answer = problem.answer if problem.original_answer is None else problem.original_answer
        chat = problem.messages or [{"role": "user", "content": problem.question}]
        row = {"question": problem.question, "prompt": chat, "answer": answer} | problem.extra
        if None not in self.factories:
            del row[COLUMN]
        if (names := _keywords(type(seat.environment).reset)) is not None:
            row = {name: row[name] for name in row if name in names}
        seed_all(seed)
        text = seat.call(seat.environment.reset, **{name: copied(row[name]) for name in row})
        return "" if text is None else as_content(text)

    def _reward(self, owner: type) -> Function:
        """A class's `get_reward`, as a reward function. A discarded environment has no verdict."""

        def reward(environments: list[Any]) -> list[Any]:
            seats = [self._playing[id(each)] for each in environments]
            asked = [seat for seat in seats if type(seat.environment) is owner and not seat.closed]
            for seat in asked:
                seat.submit(seat.call, seat.environment.get_reward)
            given = {}
            for seat in asked:
                try:
                    given[seat] = seat.result()
                except TimeoutError:
                    if not seat.closed:
                        raise
                    log.warning("%s.get_reward timed out, and gives no verdict", owner.__name__)
            return list(map(given.get, seats))

        reward.__name__ = owner.__name__
        return reward


def as_content(value: Any) -> str:
    """What a user's function returned, as text that a tokenizer takes."""
    if isinstance(value, list) and value and all(map(is_text_part, value)):
        value = "".join(part["text"] for part in value)
    return str(value).encode(errors="replace").decode()


def _make(seat: Seat, factory: Function) -> None:
    made = seat.environment = seat.call(factory)
    owner: Any = type(made)
    if not callable(getattr(owner, "reset", None)):
        raise UserError(f"The environment {made!r:.80} has no `reset`: add reset(self, **row)")
    seat.tools |= {name: getattr(made, name) for name in _tool_names(owner)}
    seat.made = True


@cache
def _tool_names(owner: Any) -> list[str]:
    """From the class, as listing an instance would run its properties."""
    names = (name for name, _ in inspect.getmembers(owner, inspect.isfunction))
    return [name for name in names if not name.startswith("_") and name not in NO_TOOLS]


@cache
def _keywords(function: Function) -> set[str] | None:
    """None is any."""
    parameters = inspect.signature(function).parameters
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else set(parameters)


def _name(tool: Function) -> str:
    return getattr(tool, "__name__", repr(tool))


def _schema(named: tuple[str, Function]) -> Schema:
    name, tool = named
    try:
        schema = get_json_schema(tool)
    except Exception as error:
        raise UserError(
            f"The tool {name} cannot be described to the model ({str(error).rstrip('.')}): give it "
            "type hints, and a docstring with `Args:`. A method that is no tool starts with `_`"
        ) from error
    return schema | {"function": schema["function"] | {"name": name}}


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except FAILURES as error:
        raise UserError(f"{what} raised {describe_error(error)}") from error
