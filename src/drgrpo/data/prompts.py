"""Turns problems into the tokens that the model is prompted with."""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from drgrpo.config.data import PromptConfig
from drgrpo.data import Problem
from drgrpo.errors import UserError

# Not str.format: templates are full of other braces, as in \boxed{}.
PLACEHOLDER = re.compile(r"\{(?:question|extra\.([^{}]+))\}")
# Llama 3's chat template would put today's date in every prompt, and no run could be repeated.
CHAT_DATE = "26 Jul 2024"
BATCH = 1024  # the tokenizer's working memory is many times that of the ids


def prompt_text(problem: Problem, config: PromptConfig) -> str:
    """The user's message: the template, filled in."""

    def fill(placeholder: re.Match[str]) -> str:
        column = placeholder[1]
        if column is None:
            return problem.question
        if column not in problem.extra:
            raise UserError(
                f"prompt.template uses {placeholder[0]}, but the problem {problem.question[:60]!r} "
                f"has no such column; its extra columns are {sorted(problem.extra)}"
            )
        return str(problem.extra[column])

    return PLACEHOLDER.sub(fill, config.template)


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


def _encode(problems: Sequence[Problem], tokenizer: Any, config: PromptConfig) -> list[list[int]]:
    if not problems:
        return []
    texts = [prompt_text(problem, config) for problem in problems]
    chat = config.chat and tokenizer.chat_template is not None
    if chat:
        texts = _in_chat_template(texts, tokenizer, config)
    elif config.system:
        texts = [f"{config.system}\n\n{text}" for text in texts]
    # A chat template writes its own BOS token.
    return tokenizer(texts, add_special_tokens=not chat, verbose=False)["input_ids"]


def _in_chat_template(texts: list[str], tokenizer: Any, config: PromptConfig) -> list[str]:
    system = [] if config.system is None else [{"role": "system", "content": config.system}]
    try:
        return tokenizer.apply_chat_template(
            [[*system, {"role": "user", "content": text}] for text in texts],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=config.thinking,
            date_string=CHAT_DATE,
        )
    except TemplateError as error:
        raise UserError(
            f"the model's chat template failed ({error}): unset prompt.system, or set prompt.chat "
            "to false"
        ) from error
