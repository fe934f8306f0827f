import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from drgrpo.model.loading import eos_ids, load_architecture, load_model, load_tokenizer

peft = pytest.importorskip("peft")
TOKENS = torch.tensor([[5, 80, 7, 200, 9]])


@pytest.fixture
def adapt(tiny_model_folder, tmp_path):
    """Saves an adapter with PEFT. Returns its folder, and PEFT's own logits."""

    def make(**settings):
        torch.manual_seed(0)
        config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings)
        model = peft.get_peft_model(load_model(str(tiny_model_folder), device="cpu"), config)
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.05)
        model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
        return tmp_path / "adapter", model.eval()(TOKENS).logits

    return make


@pytest.mark.filterwarnings("ignore:The following alpha_pattern keys did not match")
@pytest.mark.parametrize(
    "settings",
    [
        {"lora_alpha": 16, "lora_dropout": 0.1, "task_type": "CAUSAL_LM"},
        {"use_rslora": True, "init_lora_weights": "gaussian"},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\.up_proj": 3, "proj": 99}},
        {"target_modules": ["v_proj"], "layers_to_transform": [1]},
    ],
)
def test_an_adapter_is_merged_as_peft_applies_it(adapt, tiny_model_folder, settings):
    folder, expected = adapt(**settings)
    merged, base = (load_model(str(f), device="cpu") for f in (folder, tiny_model_folder))
    torch.testing.assert_close(merged(TOKENS).logits, expected, atol=1e-4, rtol=0)
    assert (base(TOKENS).logits - expected).abs().max() > 0.01
    assert merged.state_dict().keys() == base.state_dict().keys()
    assert all(weight.requires_grad for weight in merged.parameters())


def test_the_base_gives_what_the_adapter_lacks(adapt, byte_level_tokenizer):
    folder, _ = adapt()
    assert load_architecture(str(folder)).model_type == "qwen2"
    assert load_tokenizer(str(folder)).eos_token == "<|im_end|>"
    byte_level_tokenizer(folder)
    assert load_tokenizer(str(folder)).eos_token == "</s>"


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, "bias='all'"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
)
def test_more_than_plain_lora_is_refused_with_how_to_merge(adapt, refusal, settings, cause):
    message = refusal(load_model, adapt(**settings)[0])
    assert cause in message
    assert "merge_and_unload" in message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"a_later_variant": True}, "a_later_variant"),
        ({"lora_alpha": "8"}, "the adapter cannot be read"),
        ({"lora_alpha": 0}, "lora_alpha 0"),
        ({"alpha_pattern": {".*": 0}}, "lora_alpha 0"),
        ({"base_model_name_or_path": None}, "set base_model_name_or_path"),
        ({"base_model_name_or_path": "./gone"}, "adapter_config.json names: there is no folder"),
        ({"base_model_name_or_path": "narrow"}, "does not fit its base 'narrow'"),
    ],
)
def test_a_wrong_adapter_config_is_named(adapt, tiny_model, edit, refusal, changes, cause):
    folder, _ = adapt()
    tiny_model(intermediate_size=64).save_pretrained("narrow")
    edit(folder / "adapter_config.json", **changes)
    assert cause in refusal(load_model, folder)


def test_half_an_adapter_is_refused(adapt, refusal):
    file = adapt()[0] / "adapter_model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items() if "lora_B" not in k}, file)
    assert "lora_B" in refusal(load_model, file.parent)


def test_an_adapter_beside_whole_weights_is_ambiguous(adapt, folder, refusal):
    shutil.copytree(adapt()[0], folder, dirs_exist_ok=True)
    assert "both whole weights and an adapter" in refusal(load_model, folder)


@pytest.mark.parametrize("subfolder", ["adapter", "checkpoint-500"])
def test_an_adapter_in_a_subfolder_is_not_left_out(adapt, folder, refusal, subfolder):
    adapter, expected = adapt()
    shutil.copytree(adapter, folder / subfolder)
    assert f"an adapter in {subfolder}/" in refusal(load_architecture, folder)
    logits = load_model(str(folder / subfolder))(TOKENS).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"num_hidden_layers": 3, "layer_types": ...}, "no weights for"),
    ],
)
def test_advice_on_the_base_keeps_the_adapter(adapt, folder, edit, refusal, changes, cause):
    adapter, _ = adapt()
    edit(folder / "config.json", **changes)
    edit(adapter / "adapter_config.json", base_model_name_or_path=str(folder))
    message = refusal(load_model, adapter)
    assert cause in message
    assert "set base_model_name_or_path" in message
    assert "`model`" not in message


def test_a_template_and_an_eos_need_no_vocabulary_beside_them(adapt):
    folder, _ = adapt()
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_start|>"}')
    (folder / "generation_config.json").write_text('{"eos_token_id": 77}')
    tokenizer = load_tokenizer(str(folder))
    assert tokenizer.chat_template == "{{ messages[0].content }}"
    assert eos_ids(load_model(str(folder), merge=False), tokenizer) == (0, 1, 2, 77)


def test_a_tokenizer_larger_than_the_embeddings_has_a_remedy_that_works(adapt, folder, refusal):
    tokenizer, adapter = load_tokenizer(str(folder)), adapt(task_type="CAUSAL_LM")[0]
    tokenizer.add_tokens([f"<{n}>" for n in range(321 - len(tokenizer))])
    for each in (folder, adapter):
        tokenizer.save_pretrained(each)
        assert "321 tokens, and its embeddings only 320" in refusal(load_tokenizer, each)

    assert "resize_token_embeddings(321)" in refusal(load_tokenizer, folder)
    model = load_model(str(folder))
    model.resize_token_embeddings(321)
    model.save_pretrained(folder)
    assert "merge_and_unload" in refusal(load_tokenizer, adapter)
    peft.AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload().save_pretrained("new")
    tokenizer.save_pretrained("new")
    for each in (str(folder), "new"):
        assert len(load_tokenizer(each)) == load_model(each).config.vocab_size == 321
