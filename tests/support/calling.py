"""A tiny model that calls tools at random: each of its calls is one token."""

import json

import pytest
import torch

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for t in tools %}{{ t.function.name }} {% endfor %}"
    "<tool_call><|im_end|>\n{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CALLS = [
    f"<tool_call>{json.dumps({'name': 'double', 'arguments': {'number': number}})}</tool_call>"
    for number in (1, 2)
]


@pytest.fixture(scope="session")
def caller(tiny_model, tiny_model_folder, tmp_path_factory):
    """Its folder. It draws little else than EOS, its two calls, and two digits."""
    from drgrpo.model.loading import load_tokenizer

    tokenizer = load_tokenizer(str(tiny_model_folder))
    tokenizer.add_tokens(CALLS)
    tokenizer.chat_template = TEMPLATE
    model = tiny_model(tie_word_embeddings=False)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 30  # so that the head's first column is a bias
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[tokenizer.convert_tokens_to_ids([*CALLS, "2", "4"]), 0] = 1.5
        model.lm_head.weight[tokenizer.eos_token_id, 0] = 1.55
    folder = tmp_path_factory.mktemp("caller")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
