import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from drgrpo.rollout import Rollout
from drgrpo.rollout.text import completion_texts, token_lists


def rollout_of(rows, finished):
    tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, padding_value=3)
    lengths = torch.tensor(list(map(len, rows)))
    return Rollout(tokens, tokens * 0.0, lengths, torch.tensor(finished), lengths < 0)


@pytest.fixture(scope="module")
def tokenizer(tiny_model_folder):
    return AutoTokenizer.from_pretrained(tiny_model_folder)


@given(st.lists(st.tuples(st.lists(st.integers(0, 258), min_size=1), st.booleans()), min_size=1))
def test_texts_are_the_tokenizers_own_without_the_eos(tokenizer, drawn):
    rows, finished = map(list, zip(*drawn, strict=True))
    rollout = rollout_of(rows, finished)
    assert token_lists(rollout) == rows
    assert completion_texts(rollout, tokenizer) == [
        tokenizer.decode([token for token in row[: len(row) - ended] if token not in (0, 2)])
        for row, ended in drawn
    ]


@pytest.mark.parametrize("cleans", [False, True])
def test_tags_that_are_special_tokens_stay_while_stop_and_padding_go(tiny_model_folder, cleans):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model_folder)
    tokenizer.clean_up_tokenization_spaces = cleans
    tokenizer.add_tokens(["<think>", "</think>", "<answer>", "</answer>"], special_tokens=True)
    text = "<think>3 + 4</think>\n<answer>7</answer>"
    row = [tokenizer.pad_token_id, *tokenizer.encode(text), tokenizer.eos_token_id]
    assert completion_texts(rollout_of([row, row[:-1]], [True, False]), tokenizer) == [text] * 2


@pytest.mark.parametrize(("cleans", "text"), [(False, "yes ."), (True, "yes.")])
def test_a_tokenizer_that_cleans_up_spaces_still_does(cleans, text):
    words = Tokenizer(models.WordLevel({"yes": 0, ".": 1, "stop": 2}, "yes"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, clean_up_tokenization_spaces=cleans)
    assert completion_texts(rollout_of([[2], [0, 1, 2]], [True, True]), tokenizer) == ["", text]
