import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from drgrpo.model.loading import eos_ids, load_model, load_tokenizer
from drgrpo.model.saving import save_model
from drgrpo.rollout import Engine

LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.fixture
def save(folder, tmp_path):
    """Saves the model that is in `folder`. Returns it, its tokenizer and the new folder."""

    def again(**options):
        model, tokenizer = load_model(str(folder), device="cpu"), load_tokenizer(str(folder))
        (tmp_path / "saved").mkdir()
        save_model(model, tokenizer, tmp_path / "saved", **options)
        return model, tokenizer, tmp_path / "saved"

    return again


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("scaling", [None, LINEAR])
def test_rope_is_also_written_where_version_4_looks(folder, edit, save, scaling):
    edit(folder / "config.json", rope_parameters={"rope_theta": 1e6, **(scaling or {})})
    model, _, saved = save()
    config = read(saved / "config.json")
    assert (config["rope_theta"], config["rope_scaling"]) == (1e6, scaling)
    assert load_model(str(saved)).config.rope_parameters == model.config.rope_parameters


def test_yarns_two_lengths_are_saved_in_the_ratio_of_its_factor(folder, edit, save):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    edit(folder / "config.json", rope_scaling=yarn, max_position_embeddings=64)
    assert read(save()[2] / "config.json")["max_position_embeddings"] == 256


def test_the_tokenizer_is_described_in_version_4s_words(save):
    _, tokenizer, saved = save()
    config = read(saved / "tokenizer_config.json")
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert "extra_special_tokens" not in config
    assert config["chat_template"] == tokenizer.chat_template
    chat = [{"role": "user", "content": "2 + 2?"}]
    for again in (load_tokenizer(str(saved)), AutoTokenizer.from_pretrained(saved)):
        assert again.apply_chat_template(chat) == tokenizer.apply_chat_template(chat)
        assert set(again.all_special_ids) == set(tokenizer.all_special_ids) == {0, 1, 2}


def test_every_eos_is_saved_wherever_it_was_named(folder, edit, save):
    edit(folder / "config.json", eos_token_id=7)
    edit(folder / "generation_config.json", eos_token_id=0)
    *_, saved = save()
    for file in ("config.json", "generation_config.json"):
        assert read(saved / file)["eos_token_id"] == [0, 2, 7]


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generate_gives_the_answers_that_were_scored(folder, edit, save, file):
    edit(folder / "config.json", eos_token_id=list(range(3, 20)))
    edit(folder / file, repetition_penalty=1.5, no_repeat_ngram_size=1, num_beams=2, min_length=30)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    model, tokenizer, saved = save()
    prompts = [[token, token + 1] for token in range(30, 54)]
    engine = Engine(model, vocab_size=len(tokenizer), eos_ids=eos_ids(model, tokenizer))
    scored = engine.generate(prompts, 1, 12, temperature=0)
    assert 0 < scored.finished.sum() < len(prompts)

    theirs = AutoModelForCausalLM.from_pretrained(saved)
    tokens = theirs.generate(torch.tensor(prompts), max_new_tokens=12)[:, 2:]
    written = torch.arange(12) < scored.lengths[:, None]
    assert torch.equal(tokens, torch.where(written, scored.tokens, tokenizer.pad_token_id))
    theirs.save_pretrained("again")  # which refuses a generation config that contradicts itself


def test_other_weights_can_be_saved_in_the_models_place(folder, save):
    doubled = {k: 2 * v for k, v in load_file(folder / "model.safetensors").items()}
    *_, saved = save(weights=doubled)
    loaded = load_model(str(saved), device="cpu")
    torch.testing.assert_close(dict(loaded.named_parameters()), doubled, atol=0, rtol=0)


def test_a_head_of_its_own_is_not_saved_as_tied(folder, save):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    save_file(weights | {"lm_head.weight": torch.ones(320, 128)}, folder / "model.safetensors")
    *_, saved = save()
    assert read(saved / "config.json")["tie_word_embeddings"] is False
    assert load_model(str(saved)).lm_head.weight.eq(1).all()


@pytest.mark.parametrize(
    ("turn", "stops"),
    [
        ("{{ m.content }}<|done|>\n", (0, 2, 259)),
        ("{{ m.content }} <|done|><|im_start|>", (0, 2, 259)),
        ("<|im_start|>{{ m.role }} {{ m.content }}\n", (0, 1, 2)),  # the next turn's start ends it
        ("{{ m.role }}: {{ m.content }}\n\n", (0, 2)),
        ("{{ raise_exception('one turn only') }}", (0, 2)),
    ],
)
def test_the_token_that_ends_a_turn_stops_sampling_and_the_saved_model(
    folder, tmp_path, turn, stops
):
    model, tokenizer = load_model(str(folder)), load_tokenizer(str(folder))
    tokenizer.add_tokens(["<|done|>"])
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}"
    assert eos_ids(model, tokenizer) == stops
    save_model(model, tokenizer, tmp_path)
    assert load_model(str(tmp_path)).generation_config.eos_token_id == list(stops)
