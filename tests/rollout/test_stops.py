from unittest.mock import patch

import numpy as np
import pytest
import torch

from drgrpo.errors import UserError
from drgrpo.model.loading import load_model, load_tokenizer
from drgrpo.rollout import Engine, decoding
from drgrpo.rollout.stops import StopStrings
from drgrpo.rollout.text import completion_texts, token_lists


@pytest.fixture(scope="module")
def smol():
    return load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.parametrize(
    ("stop", "text", "kept"),
    [
        ("</answer>", "<answer>6+4+7</answer> ok ok ok", "<answer>6+4+7</answer>"),
        ("wer", "the answers follow", "the answers"),
        ("a\n", "a a\n\nb", "a a\n"),
        ("ꙮ", "many eyes: ꙮ and more", "many eyes: ꙮ"),
        ("<|im_start|>", "one<|im_start|>user", "one<|im_start|>"),
        ("</answer>", "<answer> and </answer", None),
    ],
)
def test_a_stop_may_span_tokens_or_end_inside_one(smol, stop, text, kept):
    stops, ids = StopStrings(smol, [stop]), np.array(smol.encode(text))
    ends = (at + 1 for at in np.flatnonzero(stops.may_end(ids)) if stops.end(ids[: at + 1]))
    assert next((smol.decode(ids[:end]) for end in ends), None) == kept


@pytest.mark.parametrize("steps", [1, 12])
def test_a_row_ends_finished_at_its_first_stop_and_keeps_it(tiny_model_folder, steps):
    tokenizer = load_tokenizer(str(tiny_model_folder))
    engine = Engine(load_model(str(tiny_model_folder), device="cpu"))
    free = token_lists(engine.generate([[5, 6]], 24, 40))
    pairs = (tokenizer.decode(row[at : at + 2]) for row in free for at in range(3, 15))
    spanning = next(t for t in pairs if len(t) == 2 and t.isascii() and t.isalpha())
    strings = ["7", "%", spanning]
    with patch.object(decoding, "burst_size", lambda rows, _: (rows, steps)):
        rollout = engine.generate([[5, 6]], 24, 40, stop=StopStrings(tokenizer, strings))

    def holds(text):
        return any(string in text for string in strings)

    texts = completion_texts(rollout, tokenizer)
    for row, whole in zip(token_lists(rollout), free, strict=True):
        ends = (n for n in range(1, 41) if holds(tokenizer.decode(whole[:n])))
        assert row == whole[: next(ends, None)]
    assert rollout.stopped.tolist() == list(map(holds, texts))
    assert any(text.endswith(spanning) for text in texts) and not rollout.stopped.all()
    assert torch.all(rollout.finished[rollout.stopped])


@pytest.mark.parametrize("strings", ["</answer>", [""], [3]])
def test_a_bad_list_is_named(smol, strings):
    with pytest.raises(UserError, match="list of non-empty texts"):
        StopStrings(smol, strings)
