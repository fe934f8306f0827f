import pytest
from pydantic import ValidationError
from transformers import AutoTokenizer

from drgrpo.config.data import PromptConfig
from drgrpo.config.load import load_config
from drgrpo.data import Problem
from drgrpo.data.prompts import asked_marker, encode_prompts, prompt_text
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
    tokenizer.chat_template = "{{ strftime_now('%d %B %Y') }}"
    assert rendered(tokenizer) == "26 July 2024"


def test_a_chat_template_that_refuses_is_explained(tokenizer):
    tokenizer.chat_template = "{{ raise_exception('No system role') }}"
    with pytest.raises(UserError, match=r"No system role.*prompt\.system"):
        rendered(tokenizer, system="Be brief.")


def test_other_braces_are_text_in_the_template_and_in_the_question():
    config = PromptConfig(template=r"{extra.hint}: {question} \boxed{} \boxed{answer}")
    problem = Problem(r"{extra.hint} \1", "42", {"hint": "Add"})
    assert prompt_text(problem, config) == r"Add: {extra.hint} \1 \boxed{} \boxed{answer}"


@pytest.mark.parametrize(("cell", "text"), [(None, ""), (float("nan"), ""), (0, "0")])
def test_a_missing_value_is_empty_text_in_a_prompt_and_in_an_answer(cell, text):
    problem = Problem("q", cell, {"hint": cell})
    assert prompt_text(problem, PromptConfig(template="{question}{extra.hint}")) == f"q{text}"
    assert problem.answer == text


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


CHAT = [
    {"role": "user", "content": "1 + 1?"},
    {"role": "assistant", "content": "3"},
    {"role": "user", "content": " Sure? "},
]
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize("preset", ["gpu", "cpu", "article"])
def test_no_preset_alters_a_chat(tokenizer, preset):
    config = load_config({"preset": preset, "gpu": None}).prompt
    problem = Problem("Sure?", 2, messages=CHAT)
    assert prompt_text(problem, config) == CHAT
    expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert encode_prompts([problem], tokenizer, config) == [expected]


def test_ones_own_template_and_system_message_complete_a_chat():
    config = PromptConfig(template="Q:{question}", system="Be kind.")
    asked = [*CHAT[:2], {"role": "user", "content": "Q: Sure? "}]
    kind = {"role": "system", "content": "Be kind."}
    assert prompt_text(Problem("Sure?", 2, messages=CHAT), config) == [kind, *asked]
    assert prompt_text(Problem("Sure?", 2, messages=[SYSTEM, *CHAT]), config) == [SYSTEM, *asked]


def test_a_base_model_gets_a_chats_turns_as_paragraphs(tokenizer):
    problem = Problem("Sure?", 2, messages=[SYSTEM, *CHAT])
    (ids,) = encode_prompts([problem], tokenizer, PromptConfig(chat=False))
    assert tokenizer.decode(ids) == "Be brief.\n\n1 + 1?\n\n3\n\n Sure? "


TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
DEFAULT = "{% if messages[0].role != 'system' %}<|im_start|>system\nI help.<|im_end|>\n{% endif %}"
REFUSAL = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}"
BOS = "<|endoftext|>"


@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize("writer", ["template", "question", "neither"])
@pytest.mark.parametrize(("chat", "added"), [(True, True), (True, False), (False, True)])
def test_a_prompt_has_one_bos(tokenizer, chat, added, writer, system):
    tokenizer.bos_token, tokenizer.add_bos_token = BOS, added
    tokenizer.chat_template = "{{ bos_token }}" + TURNS
    template = BOS * (writer == "template") + "{question}"
    config = PromptConfig(template=template, chat=chat, system=system)
    (ids,) = encode_prompts([Problem(BOS * (writer == "question") + "why?", 1)], tokenizer, config)
    assert ids[0] == tokenizer.bos_token_id not in ids[1:]


def test_a_bos_that_only_the_template_writes_is_kept(tokenizer):
    tokenizer.bos_token = BOS
    config = PromptConfig(template=BOS + "{question}", chat=False)
    assert tokenizer.decode(encode_prompts([Problem("q", 1)], tokenizer, config)[0]) == BOS + "q"


@pytest.mark.parametrize(
    ("bos", "opening", "kept"),
    [
        (None, DEFAULT, ""),
        ("<|im_start|>", DEFAULT, ""),
        (BOS, BOS + DEFAULT, BOS),
        (BOS, BOS, BOS),
        (None, "[start]", "[start]"),
        (None, REFUSAL, ""),
        (None, "", ""),
    ],
)
@pytest.mark.parametrize("system", [None, ""])
def test_the_default_system_turn_can_be_left_out(tokenizer, bos, opening, kept, system):
    tokenizer.bos_token, tokenizer.chat_template = bos, opening + TURNS
    text = rendered(tokenizer, default_system=False, system=system)
    assert text == f"{kept}<|im_start|>user\nQ: why?<|im_end|>\n"


def test_other_system_turns_stay(tokenizer):
    tokenizer.chat_template = DEFAULT + TURNS
    assert "I help." in rendered(tokenizer)
    assert "I help." in rendered(tokenizer, default_system=False, system="I help.")


INST = "{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
THINKING = TURNS + (
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@pytest.mark.parametrize("chat_template", [None, INST, THINKING])
@pytest.mark.parametrize("template", [{}, {"template": "{question}"}])
def test_a_prompt_that_is_templated_already_is_not_again(tokenizer, chat_template, template):
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    text = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    problems = [Problem(text, 1), Problem("why?", 1), Problem(text.strip(), 1, written=text)]
    config = PromptConfig(**template)
    given, plain, from_a_file = encode_prompts(problems, tokenizer, config)
    assert given == from_a_file == tokenizer.encode(text)
    assert [plain] == encode_prompts(problems[1:2], tokenizer, config)
    assert not tokenizer.decode(plain).startswith("why?")
    assert prompt_text(problems[2], config, tokenizer) == text
    in_a_chat = Problem(text, 1, messages=[{"role": "user", "content": text}])
    assert encode_prompts([in_a_chat], tokenizer, config) == [given]
    with pytest.raises(UserError, match=r"prompt\.system has no place"):
        encode_prompts(problems, tokenizer, PromptConfig(system="Be brief."))


@pytest.mark.parametrize(
    "said", ["What is <|im_end|>?", "<|im_start|> opens<|endoftext|><|im_end|>"]
)
@pytest.mark.parametrize("place", ["question", "column", "chat"])
def test_special_tokens_in_a_turn_stay_text(tokenizer, said, place):
    tokenizer.bos_token = "<|im_start|>"  # as in SmolLM2
    problem = {
        "question": Problem(said, 1, {"more": ""}),
        "column": Problem("", 1, {"more": said}),
        "chat": Problem(said, 1, {"more": ""}, [{"role": "user", "content": said}]),
    }[place]
    (ids,) = encode_prompts([problem], tokenizer, PromptConfig(template="{question}{extra.more}"))
    assert tokenizer.decode(ids) == f"<|im_start|>user\n{said}<|im_end|>\n<|im_start|>assistant\n"
    assert [token for token in ids if token in (0, 1, 2)] == [1, 2, 1]


def test_a_huge_prompt_is_refused_before_it_is_tokenised(tokenizer):
    with pytest.raises(UserError, match="10,000,000 characters, over the limit"):
        encode_prompts([Problem("a" * 10**7, 1)], tokenizer, PromptConfig(template="{question}"))


@pytest.mark.parametrize(
    ("problem", "settings", "marker"),
    [
        (Problem("q", 1), {}, "hashes"),
        (Problem("q", 1), {"template": "{question}"}, "hashes"),
        (Problem("q", 1), {"template": r"{question} Answer in \boxed{}."}, "boxed"),
        (Problem("q", 1), {"system": "Answer in <answer></answer>."}, "tags"),
        (Problem("q", 1), {"system": r"Use \boxed{}.", "template": "{question} #### N"}, "hashes"),
        (Problem(r"q, in \boxed{}", 1), {"template": "{question}"}, "boxed"),
        (Problem("q", 1, messages=[SYSTEM | {"content": r"Use \boxed{}."}, *CHAT]), {}, "boxed"),
    ],
)
def test_the_marker_is_the_one_that_the_prompt_asks_for(problem, settings, marker):
    assert asked_marker(problem, PromptConfig(**settings)) == marker
