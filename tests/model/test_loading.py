import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from drgrpo.errors import UserError
from drgrpo.model.decoder import Decoder
from drgrpo.model.loading import eos_ids, load_architecture, load_model, load_tokenizer
from drgrpo.model.packing import pack


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gpt2", {}, "family 'gpt2'"),
        ("qwen3_moe", {}, "family 'qwen3_moe'"),
        ("llama", {"attention_bias": True}, "biases"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 0}, "sliding-window"),
    ],
)
def test_other_models_are_refused_by_name_from_their_config(tmp_path, family, changes, cause):
    AutoConfig.for_model(family, **changes).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"{cause}.*`model`"):
        load_architecture(str(tmp_path))


def test_a_missing_model_gives_one_line_that_names_the_setting(tmp_path):
    with pytest.raises(UserError, match=r"no folder .*absent.*set `model`") as caught:
        load_model(str(tmp_path / "absent"))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("damage", ["truncated", "incomplete"])
def test_damaged_weights_are_never_replaced_by_random_ones(folder, refusal, damage):
    file = folder / "model.safetensors"
    if damage == "truncated":
        file.write_bytes(file.read_bytes()[:5000])
    else:
        save_file({k: v.clone() for k, v in load_file(file).items() if "mlp" not in k}, file)
    assert "set `model`" in refusal(load_model, folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vocab_size": 300}, "embed_tokens.weight is [320, 128], where config.json gives [300,"),
        ({"intermediate_size": 64}, "down_proj.weight is [128, 256], where config.json gives"),
        ({"num_hidden_layers": 1, "layer_types": None}, "no place for model.layers.1."),
        ({"num_hidden_layers": 3, "layer_types": None}, "no weights for model.layers.2."),
        ({"model_type": "llama"}, "no place for model.layers.0.self_attn.k_proj.bias"),
        ({"tie_word_embeddings": False}, "no weights for lm_head.weight"),
    ],
)
def test_weights_that_do_not_fit_their_config_are_refused(folder, edit, refusal, changes, cause):
    edit(folder / "config.json", **changes)
    assert cause in refusal(load_model, folder)


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"hidden_size": "128"}, "hidden_size"),
        ({"vocab_size": 320.0}, "vocab_size"),
        ({"intermediate_size": None}, "intermediate_size"),
        ({"intermediate_size": -1}, "intermediate_size"),
        ({"rms_norm_eps": "1e-6"}, "rms_norm_eps"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"rope_parameters": ..., "rope_theta": "1e6"}, "rope_theta"),
        ({"rope_parameters": ..., "rope_theta": None}, "rope_theta"),
        ({"rope_scaling": {"rope_type": "linear", "factor": "2"}}, "config.json"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"rope_parameters": ..., "rope_tehta": 1e6}, "'rope_tehta' but no 'rope_theta'"),
        ({"rms_norm_eps": ..., "rms_norm_esp": 0.1}, "'rms_norm_esp' but no 'rms_norm_eps'"),
        ({"model_type": ...}, "model_type"),
    ],
)
def test_a_mistyped_config_field_is_named(folder, edit, refusal, changes, field):
    edit(folder / "config.json", **changes)
    assert field in refusal(load_architecture, folder)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("text", ['{"eos_token_id": [2, 0],}', "[2]", '{"eos_token_id": "2"}'])
def test_a_settings_file_that_cannot_be_read_is_never_skipped(folder, refusal, file, text):
    (folder / file).write_text(text)
    assert re.search(f"{file}|its weights cannot be read", refusal(load_model, folder))


@pytest.mark.parametrize(
    ("load", "file"),
    [
        (load_model, "model.safetensors"),
        (load_model, "pytorch_model.bin"),
        (load_model, "config.json"),
        (load_tokenizer, "tokenizer.json"),
    ],
)
def test_a_git_lfs_pointer_is_named(folder, refusal, load, file):
    (folder / "model.safetensors").unlink()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    (folder / file).write_text(pointer)
    assert f"in place of {file}; run `git lfs pull`" in refusal(load, folder)


def test_another_head_beside_the_weights_is_left_out(folder):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    save_file(weights | {"v_head.summary.weight": torch.ones(1)}, folder / "model.safetensors")
    assert dict(load_model(str(folder)).named_parameters()).keys() == weights.keys()


def test_both_of_qwens_eos_ids_are_found(tiny_model_folder):
    assert eos_ids(load_model(str(tiny_model_folder))) == (0, 2)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama"])
def test_a_sharded_checkpoint_packed_scores_like_transformers(tiny_model, tmp_path, family):
    saved = tiny_model(family, tie_word_embeddings=False)
    saved.save_pretrained(tmp_path, max_shard_size="400KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    decoder = Decoder(load_model(str(tmp_path), device="cpu"), torch.float32)
    prompts, groups = [[5, 6, 7], [9]], [[[1, 2, 3, 4], [8]], [[30, 31]]]
    packed = pack(prompts, groups, "cpu")
    assert len(packed.tokens) == 4 + 4, "each prompt once, and no completion's last token"

    expected = [
        saved(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        for prompt, group in zip(prompts, groups, strict=True)
        for completion in group
    ]
    logits = decoder(packed)[packed.predictors] @ decoder.head.T
    torch.testing.assert_close(logits, torch.cat(expected), atol=1e-4, rtol=0)
