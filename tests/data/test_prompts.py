import pytest
from pydantic import ValidationError
from transformers import AutoTokenizer

from drgrpo.config.data import PromptConfig
from drgrpo.data import Problem
from drgrpo.data.prompts import encode_prompts, prompt_text
from drgrpo.errors import UserError


@pytest.fixture
def tokenizer(tiny_model_folder):
    return AutoTokenizer.from_pretrained(tiny_model_folder)


def rendered(tokenizer, **settings):
    config = PromptConfig(template="Q: {question}", **settings)
    return tokenizer.decode(encode_prompts([Problem("why?", 1)], tokenizer, config)[0])


def test_a_chat_prompt_ends_where_the_assistant_starts(tokenizer):
    assert rendered(tokenizer, system="Be brief.") == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nQ: why?<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def test_a_base_model_gets_plain_text(tokenizer):
    assert rendered(tokenizer, chat=False) == "Q: why?"
    tokenizer.chat_template = None
    assert rendered(tokenizer, system="Be brief.") == "Be brief.\n\nQ: why?"


def test_the_chat_template_gets_a_fixed_date_and_the_thinking_switch(tokenizer):
    tokenizer.chat_template = "{{ date_string }} {{ enable_thinking }}"
    assert rendered(tokenizer) == "26 Jul 2024 False"
    assert rendered(tokenizer, thinking=True).endswith("True")


def test_a_chat_template_that_refuses_is_explained(tokenizer):
    tokenizer.chat_template = "{{ raise_exception('No system role') }}"
    with pytest.raises(UserError, match=r"No system role.*prompt\.system"):
        rendered(tokenizer, system="Be brief.")


def test_other_braces_are_text_in_the_template_and_in_the_question():
    config = PromptConfig(template=r"{extra.hint}: {question} \boxed{} \boxed{answer}")
    problem = Problem(r"{extra.hint} \1", "42", {"hint": "Add"})
    assert prompt_text(problem, config) == r"Add: {extra.hint} \1 \boxed{} \boxed{answer}"


def test_a_template_needs_the_question_and_real_columns():
    with pytest.raises(ValidationError, match="must hold"):
        PromptConfig(template="{problem}")
    with pytest.raises(UserError, match=r"extra\.hnt.*\['hint'\]"):
        prompt_text(Problem("q", 1, {"hint": ""}), PromptConfig(template="{question}{extra.hnt}"))


def test_a_long_prompt_is_an_error_not_cut(tokenizer):
    config = PromptConfig(template="{question}", chat=False, max_tokens=4)
    assert len(encode_prompts([Problem("abcd", 1)], tokenizer, config)[0]) == 4
    with pytest.raises(UserError, match=r"1 of 2 .* longest 5: raise prompt\.max_tokens"):
        encode_prompts([Problem("abcd", 1), Problem("abcde", 1)], tokenizer, config)
