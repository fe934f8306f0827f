"""Saved folders, read by transformers 4 in another process."""

import os
import runpy
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from drgrpo.model.loading import load_tokenizer
from drgrpo.model.saving import save_model

READER = Path(__file__).with_name("read_folders.py")
OLD_LENGTH = {"original_max_position_embeddings": 64, "factor": 4.0}
ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "llama3": {**OLD_LENGTH, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": OLD_LENGTH,
}


@pytest.mark.skipif("TRANSFORMERS4" not in os.environ, reason=".ci/run shows how to set it up")
def test_every_family_and_rope_is_read_alike(tiny_model, folder, byte_level_tokenizer, tmp_path):
    saved = {}
    for family, rope in product(["qwen2", "qwen3", "llama"], ROPES):
        if family == "llama":
            byte_level_tokenizer(folder, add_bos_token=True, pad_token="<pad>")
        parameters = {"rope_type": rope, "rope_theta": 5e5, **ROPES[rope]}
        model = tiny_model(
            family, head_dim=32, max_position_embeddings=128, rope_parameters=parameters
        )
        path, tokenizer = tmp_path / f"{family}-{rope}", load_tokenizer(str(folder))
        path.mkdir()
        save_model(model, tokenizer, path)
        saved[path] = model, tokenizer

    environment = os.environ | {"PYTHONPATH": os.environ["TRANSFORMERS4"]}
    command = [sys.executable, READER, *saved]
    assert subprocess.check_output(command, env=environment, text=True).startswith("4.")

    reader = runpy.run_path(str(READER))
    for path, (model, tokenizer) in saved.items():
        old = load_file(path / "read.safetensors")
        torch.testing.assert_close(old, reader["read"](path), atol=1e-4, rtol=0)
        torch.testing.assert_close(old["logits"], model(old["tokens"]).logits, atol=1e-4, rtol=0)
        chat = tokenizer.encode(
            tokenizer.apply_chat_template(
                reader["CHAT"], tokenize=False, add_generation_prompt=True
            )
        )
        assert old["tokens"][0, : len(chat)].tolist() == chat
