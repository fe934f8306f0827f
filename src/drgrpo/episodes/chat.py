"""The tokens between a model's turns, as its chat template writes them.

An episode is never rendered again: a template may drop earlier thoughts or respell a call, and
tokens may merge. So the new messages are rendered after a made-up turn, which is then cut off.
"""

import operator
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from jinja2 import TemplateError
from tokenizers import Tokenizer

from drgrpo.config.data import PromptConfig
from drgrpo.data import Problem
from drgrpo.data.prompts import (
    MASK,
    USER_PROBE,
    Added,
    any_of,
    encode_prompts,
    masked,
    renderer,
)
from drgrpo.episodes.calls import BARE, TAGGED, Call, read_turn
from drgrpo.episodes.environments import Environments
from drgrpo.errors import UserError

TURN = {"role": "assistant", "content": "\udc00"}  # in no other text
PROBE = '\n "\udc01" \n'
CALL = Call("probe_name", {"probe_key": "probe_value"})


class Told(NamedTuple):
    """What the model is told between two of its turns."""

    role: str
    content: str
    name: str = ""  # of the tool

    def saying(self, content: str) -> "Told":
        return Told(self.role, content, self.name)

    def message(self) -> dict[str, Any]:
        named = {"name": self.name} if self.role == "tool" else {}
        return {"role": self.role, **named, "content": self.content}


# The system message goes with them, as SmolLM3 reads from it whether the model is to think.
Between = tuple[str | None, tuple[Told, ...]]


class Chat:
    """Refuses a model whose template cannot serve these environments."""

    def __init__(self, tokenizer: Any, config: PromptConfig, environments: Environments) -> None:
        if not (config.chat and tokenizer.chat_template):
            raise UserError(
                "Tools and environments need a chat template: choose a chat `model`, and leave "
                "prompt.chat true"
            )
        self.tokenizer, self.config, self.environments = tokenizer, config, environments
        self._render, backend = renderer(tokenizer, config), tokenizer.backend_tokenizer
        template, added = str(tokenizer.chat_template), tokenizer.added_tokens_decoder.values()
        self._marks = any_of(t.content for t in added if t.special or _is_tag(t.content, template))
        self._plain = Tokenizer(backend.model)  # it knows no added token
        self._plain.normalizer, self._plain.pre_tokenizer = (
            backend.normalizer,
            backend.pre_tokenizer,
        )
        self._frame = lru_cache(1024)(self._find_frame)  # rendering takes longer than a quick tool

        schemas = [*environments.schemas.values()]
        self.form = self._form_of_calls(max(schemas, key=len)) if any(schemas) else None
        self.between([(None, (Told("tool" if self.form else "user", "probe"),))])
        # prompt.max_tokens is for a problem. Its tools come on top, and as much again for `reset`.
        probes = [Problem("", "")] * (1 + len(schemas))
        loose = PromptConfig(max_tokens=2**20)
        alone, *listing = encode_prompts(probes, tokenizer, loose, [*map(Added, [(), *schemas])])
        self.room = max(0, max(map(len, listing)) - len(alone))
        self.room += config.max_tokens * bool(environments.factories)

    def prompts(self, problems: Sequence[Problem], added: Sequence[Added]) -> list[list[int]]:
        config = self.config.model_copy(update={"max_tokens": self.config.max_tokens + self.room})
        return encode_prompts(problems, self.tokenizer, config, added)

    def between(self, asked: Sequence[Between]) -> list[list[int]]:
        """From the token that ends the model's turn, to the opening of its next."""
        texts = [self._text(*each) for each in asked]
        encode = self.tokenizer.backend_tokenizer.encode_batch_fast
        whole = encode(["" if MASK in text else text for text in texts], add_special_tokens=False)
        return [
            self._as_text(text) if MASK in text else encoded.ids
            for text, encoded in zip(texts, whole, strict=True)
        ]

    def _text(self, system: str | None, told: tuple[Told, ...]) -> str:
        contents = [masked(each.content, self._marks) for each in told]
        if frame := self._frame(system, tuple(Told(each.role, PROBE, each.name) for each in told)):
            return "".join(map(operator.add, frame, [*contents, ""]))
        return self._rendered(system, map(Told.saying, told, contents))

    def _find_frame(self, system: str | None, probes: tuple[Told, ...]) -> list[str] | None:
        """What the template writes around the messages, unless it trims or quotes their text."""
        frame = self._rendered(system, probes).split(PROBE)
        return frame if len(frame) == len(probes) + 1 else None

    def _rendered(self, system: str | None, told: Iterable[Told]) -> str:
        opening = [] if system is None else [{"role": "system", "content": system}]
        chat = [*opening, USER_PROBE, TURN, *map(Told.message, told)]
        try:
            (text,) = self._render([chat], add_generation_prompt=True)
        except TemplateError as error:
            raise UserError(f"The model's chat template refuses a second turn ({error})") from error
        return text.partition(TURN["content"])[2]

    def _as_text(self, text: str) -> list[int]:
        """The template's own marks become their tokens, and masked ones are spelt out."""
        ids: list[int] = []
        for piece in self._marks.split(text):
            reader = self._plain if MASK in piece else self.tokenizer.backend_tokenizer
            ids += reader.encode(piece.replace(MASK, ""), add_special_tokens=False).ids
        return ids

    def _form_of_calls(self, schemas: list[Any]) -> re.Pattern[str]:
        function = {"type": "function", "function": CALL._asdict()}
        calling = {"role": "assistant", "content": "", "tool_calls": [function]}
        try:
            (asking,) = self._render([[USER_PROBE]], tools=schemas, add_generation_prompt=True)
            (called,) = self._render([[USER_PROBE, calling]], tools=schemas)
            (bare,) = self._render([[USER_PROBE]], add_generation_prompt=True)
        except TemplateError:
            asking = called = bare = ""
        if asking == bare:
            raise UserError(
                "The model's chat template has no tools: choose a `model` that calls them, such as "
                "ibm-granite/granite-4.0-350m, or give the environment only reset and reply"
            )
        turn = called.partition(USER_PROBE["content"])[2]
        # SmolLM3's template asks for tagged calls, but writes none itself.
        if (CALL.name not in turn and "<tool_call>" in asking) or read_turn(turn, TAGGED)[1] == [
            CALL
        ]:
            return TAGGED
        if any(read_turn(piece, BARE)[1] == [CALL] for piece in self._marks.split(turn)):
            return BARE
        raise UserError(
            "The model's chat template writes calls in a form that drgrpo cannot read: it reads "
            "JSON, alone or in <tool_call> tags. Choose another `model`"
        )


def _is_tag(token: str, template: str) -> bool:
    """Such as </tool_response>, which Granite and Qwen do not call special."""
    return bool(token.strip()) and token in template
