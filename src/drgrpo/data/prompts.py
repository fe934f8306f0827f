"""Turns problems into the tokens that the model is prompted with."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from drgrpo.config.data import PromptConfig
from drgrpo.config.load import PRESETS, read_settings
from drgrpo.data.messages import Messages, last_user_turn
from drgrpo.data.problem import Problem, is_missing
from drgrpo.errors import UserError

# Not str.format: templates are full of other braces, as in \boxed{}.
PLACEHOLDER = re.compile(r"\{(?:question|extra\.([^{}]+))\}")
# Llama 3's chat template would put today's date in every prompt, and no run could be repeated.
CHAT_DATE = "26 Jul 2024"
BATCH = 1024  # the tokenizer's working memory is many times that of the ids
# Rendering these shows what a chat template writes around a turn.
SYSTEM_PROBE = {"role": "system", "content": "SYSTEM_PROBE"}
USER_PROBE = {"role": "user", "content": "USER_PROBE"}


def prompt_text(problem: Problem, config: PromptConfig) -> str | Messages:
    """What reward functions see: the template, filled in, or a chat problem's messages."""
    if problem.messages is None:
        return _filled(config.template, problem.question, problem)
    messages = [dict(message) for message in problem.messages]
    if config.template not in _preset_templates():
        asked = messages[last_user_turn(messages)]
        asked["content"] = _filled(config.template, asked["content"], problem)
    if config.system and not _has_system(messages):
        messages.insert(0, {"role": "system", "content": config.system})
    return messages


def encode_prompts(
    problems: Sequence[Problem], tokenizer: Any, config: PromptConfig
) -> list[list[int]]:
    """Never truncates: a prompt over the limit is an error."""
    prompts = _encode(problems, tokenizer, config)
    lengths = [len(prompt) for prompt in prompts if len(prompt) > config.max_tokens]
    if lengths:
        raise UserError(
            f"{len(lengths)} of {len(prompts)} prompts are over {config.max_tokens} tokens, the "
            f"longest {max(lengths)}: raise prompt.max_tokens"
        )
    return prompts


def prompt_lengths(problems: Sequence[Problem], tokenizer: Any, config: PromptConfig) -> list[int]:
    return [
        len(prompt)
        for start in range(0, len(problems), BATCH)
        for prompt in _encode(problems[start : start + BATCH], tokenizer, config)
    ]


def _filled(template: str, question: str, problem: Problem) -> str:
    def fill(placeholder: re.Match[str]) -> str:
        column = placeholder[1]
        if column is None:
            return question
        if column not in problem.extra:
            raise UserError(
                f"prompt.template uses {placeholder[0]}, but the problem {problem.question[:60]!r} "
                f"has no such column; its extra columns are {sorted(problem.extra)}"
            )
        value = problem.extra[column]
        return "" if is_missing(value) else str(value)  # as an empty cell of a CSV file

    return PLACEHOLDER.sub(fill, template)


@functools.cache
def _preset_templates() -> set[str]:
    """These are written for bare questions, and a chat brings its own instructions."""
    presets = (read_settings(path).get("prompt", {}) for path in PRESETS.glob("*.yaml"))
    return {PromptConfig().template, *(PromptConfig(**settings).template for settings in presets)}


def _has_system(messages: Messages) -> bool:
    return messages[0]["role"] in ("system", "developer")


def _as_chat(problem: Problem, config: PromptConfig) -> Messages:
    prompt = prompt_text(problem, config)
    if not isinstance(prompt, str):
        return prompt
    # An empty system turn is one way to displace the template's default.
    has_system = config.system or (config.system == "" and config.default_system)
    system = [{"role": "system", "content": config.system}] if has_system else []
    return [*system, {"role": "user", "content": prompt}]


def _encode(problems: Sequence[Problem], tokenizer: Any, config: PromptConfig) -> list[list[int]]:
    if not problems:
        return []
    chats = [_as_chat(problem, config) for problem in problems]
    templated = config.chat and tokenizer.chat_template is not None

    def encode(chats: list[Messages]) -> list[list[int]]:
        if templated:
            texts = _in_chat_template(chats, tokenizer, config)
        else:
            texts = ["\n\n".join(m["content"] for m in chat if m["content"]) for chat in chats]
        # A chat template writes its own BOS token.
        return tokenizer(texts, add_special_tokens=not templated, verbose=False)["input_ids"]

    bos = tokenizer.bos_token
    with_bos = [m for chat in chats for m in chat if bos and m["content"].lstrip().startswith(bos)]
    if with_bos and encode([[USER_PROBE]])[0][0] == tokenizer.bos_token_id:
        for message in with_bos:
            message["content"] = message["content"].lstrip().removeprefix(bos)
    return encode(chats)


def _in_chat_template(chats: list[Messages], tokenizer: Any, config: PromptConfig) -> list[str]:
    render = functools.partial(
        tokenizer.apply_chat_template,
        tokenize=False,
        enable_thinking=config.thinking,
        date_string=CHAT_DATE,
    )
    try:
        texts = render(chats, add_generation_prompt=True)
    except TemplateError as error:
        raise UserError(
            f"the model's chat template failed ({error}): drop the turns that it refuses, from "
            "the data or prompt.system, or set prompt.chat to false"
        ) from error
    if config.default_system:
        return texts
    opening, kept = _default_opening(render, tokenizer.bos_token or "")
    return [
        text if _has_system(chat) or not text.startswith(opening) else kept + text[len(opening) :]
        for chat, text in zip(chats, texts, strict=True)
    ]


def _default_opening(render: Any, bos: str) -> tuple[str, str]:
    """A template's text up to the end of its default system turn, and the BOS to keep of it."""
    try:
        system, both, bare = render([[SYSTEM_PROBE], [SYSTEM_PROBE, USER_PROBE], [USER_PROBE]])
    except TemplateError:  # it has no system turns
        return "", ""
    user_turn = both.removeprefix(system)
    opening = bare.removesuffix(user_turn)
    if opening == bare or system.startswith(opening):  # the latter opens every chat
        return "", ""
    # SmolLM2's BOS is the token that opens each turn.
    return opening, bos if opening.startswith(bos) and not user_turn.startswith(bos) else ""
