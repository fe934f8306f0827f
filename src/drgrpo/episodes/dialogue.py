"""One episode's turns, and what its tools and its environment answer."""

import logging
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from drgrpo.data.prompts import Added
from drgrpo.episodes.calls import Call, read_turn, typed
from drgrpo.episodes.chat import Told
from drgrpo.episodes.environments import as_content
from drgrpo.episodes.episode import COUNTS
from drgrpo.episodes.threads import Seat
from drgrpo.errors import EndEpisode
from drgrpo.rewards.loading import describe_error

LONGEST_ERROR = 200  # characters
LONGEST_TOKEN = 32  # characters, on average: a longer result is not even tokenised
MALFORMED = 'Malformed call. Write JSON with "name" and "arguments".'
OVERLONG = "The result is too long."
log = logging.getLogger(__name__)


class Answer(NamedTuple):
    told: Told | None
    failure: str | None = None  # one of FAILURES
    ends: bool = False

    @classmethod
    def failed(cls, to: Told, failure: str, message: str) -> "Answer":
        """In the words that TRL's models are trained on."""
        content = as_content({"error": message[:LONGEST_ERROR]})
        return cls(to.saying(content), failure)


class Dialogue:
    def __init__(
        self, seat: Seat, added: Added, system: str | None, prefill: str, cap: int
    ) -> None:
        self.seat, self.system = seat, system
        self._schemas, self._prefill, self._cap = added.tools, prefill, cap
        self.messages: list[dict[str, Any]] = []  # as reward functions get them
        # As they were written, after what `reset` added to the prompt.
        self.transcript = [{"role": "user", "content": added.text}] if added.text else []
        self.counts = dict.fromkeys(COUNTS, 0)
        self.last_turn, self.finished = "", False
        self.start = self.sampled = 0  # tokens: before this turn, and of the model's in all
        self._asked = Told("user", "")

    def said(self, text: str, end: int, form: re.Pattern[str] | None) -> list[Call | None]:
        """Notes a turn that ran to the token `end`, and returns its calls."""
        self.last_turn, self._prefill = self._prefill + text, ""
        message, calls = read_turn(self.last_turn, form if self._schemas else None)
        self.messages.append(message)
        self.transcript.append({"role": "assistant", "content": self.last_turn})
        self.counts["turns"] += 1
        self.sampled += end - self.start
        return calls

    def ask(self, calls: list[Call | None]) -> bool:
        """Starts on the answer to the last turn, if there is any to give."""
        if calls:
            self.counts["calls"] += len(calls)
            self.seat.submit(self._run, calls)
        elif replies := hasattr(type(self.seat.environment), "reply"):
            self.seat.submit(self._reply, self.messages[-1]["content"])
        return bool(calls) or replies

    def answers(self) -> list[Answer]:
        """Once the seat has settled."""
        if self.seat.closed:
            _warn_once(f"{self._asked.name or 'reply'} timed out, which cuts its episode off")
            return [Answer.failed(self._asked, "timeout", "No answer in time.")]
        return self.seat.result()

    def heard(self, answers: list[Answer]) -> None:
        for told, failure, _ in answers:
            if told:
                self.messages.append(told.message())
                self.transcript.append({"role": told.role, "content": told.content})
            if failure:
                self.counts["failures"] += 1
                self.counts[f"failures_{failure}"] += 1

    # The rest runs on the seat's thread.

    def _reply(self, text: str) -> list[Answer]:
        self._asked, reply = Told("user", ""), self.seat.environment.reply
        return [self._answer(self._asked, lambda: self.seat.call(reply, text))]

    def _run(self, calls: list[Call | None]) -> list[Answer]:
        """In order. Async ones run side by side, and none starts after one has ended it all."""
        started = []
        for call in calls:
            started.append(self._start(call))
            if isinstance(started[-1], Answer) and started[-1].ends:
                break
        return [each if isinstance(each, Answer) else each() for each in started]

    def _start(self, call: Call | None) -> Answer | Callable[[], Answer]:
        seat, tools = self.seat, self.seat.tools
        if call is None:
            return Answer.failed(Told("tool", ""), "malformed", MALFORMED)
        if call.name not in tools:
            unknown = f"Tool {call.name[:40]} not found. Choose from: {', '.join(tools)}."
            return Answer.failed(Told("tool", ""), "unknown", unknown)
        to = self._asked = Told("tool", "", call.name)
        try:
            started = seat.start(tools[call.name], **typed(call, self._schemas))
        except BaseException as error:
            return self._raised(to, error)
        return lambda: self._answer(to, lambda: seat.finish(started))

    def _answer(self, to: Told, result: Callable[[], Any]) -> Answer:
        try:
            value = result()
            if value is None and to.role == "user":
                return Answer(None, ends=True)
            return self._within_limit(to, as_content(value))
        except BaseException as error:
            return self._raised(to, error)

    def _within_limit(self, to: Told, content: str) -> Answer:
        if len(content) > LONGEST_TOKEN * self._cap:
            return Answer.failed(to, "overlong", OVERLONG)
        return Answer(to.saying(content))

    def _raised(self, to: Told, error: BaseException) -> Answer:
        if isinstance(error, EndEpisode):
            last = self._within_limit(to, as_content(error))
            return last._replace(told=last.told if error.args else None, ends=True)
        if not self.seat.closed and (kind := (to.name, type(error))) not in _reported:
            _reported.add(kind)
            log.warning(
                "%s raised %s. The model is told so, and this is counted as a failure",
                to.name or "reply",
                describe_error(error),
            )
        return Answer.failed(to, "raised", str(error) or type(error).__name__)


_reported: set[tuple[str, type]] = set()


@cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)
