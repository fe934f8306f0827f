import os
import re
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from drgrpo.errors import UserError
from drgrpo.model.decoder import Decoder
from drgrpo.model.loading import eos_ids, load_architecture, load_model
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


def test_with_the_hub_down_the_cache_is_used_or_the_setting_named(tiny_model_folder, tmp_path):
    cached = tmp_path / "models--someone--cached"
    shutil.copytree(tiny_model_folder, cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    # The libraries read their environment on import, so this needs a process of its own.
    script = """
from drgrpo.model.loading import load_model, load_tokenizer
print(len(load_tokenizer("someone/cached")), load_model("someone/cached").config.model_type)
load_model("someone/else")
"""
    with socket.socket() as hub:
        hub.bind(("127.0.0.1", 0))  # and never listens
        url = f"http://127.0.0.1:{hub.getsockname()[1]}"
        variables = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.stdout == "259 qwen2\n", done.stderr
    assert re.search("UserError: .*'someone/else'.*set `model`", done.stderr.splitlines()[-1])
    assert "Retrying" not in done.stderr


@pytest.mark.parametrize("damage", ["truncated", "incomplete"])
def test_damaged_weights_are_never_replaced_by_random_ones(tiny_model_folder, tmp_path, damage):
    file = shutil.copytree(tiny_model_folder, tmp_path / "model") / "model.safetensors"
    if damage == "truncated":
        file.write_bytes(file.read_bytes()[:5000])
    else:
        save_file({k: v.clone() for k, v in load_file(file).items() if "mlp" not in k}, file)
    with pytest.raises(UserError, match="set `model`"):
        load_model(str(file.parent))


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
