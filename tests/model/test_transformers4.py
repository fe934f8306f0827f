"""Saved folders, read by transformers 4 in another environment."""

import os
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from drgrpo.model.loading import load_model, load_tokenizer
from drgrpo.model.saving import save_model

PYTHON = os.environ.get("TRANSFORMERS4_PYTHON")
READER = Path(__file__).with_name("read_folders.py")
OLD_LENGTH = {"original_max_position_embeddings": 64, "factor": 4.0}
ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "llama3": {**OLD_LENGTH, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": OLD_LENGTH,
}

pytestmark = pytest.mark.skipif(
    not PYTHON, reason="set TRANSFORMERS4_PYTHON to a Python that has torch and transformers 4"
)


def assert_read_alike(model, tokenizer, folder):
    folder.mkdir()
    save_model(model, tokenizer, folder)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([PYTHON, READER, folder], env=environment, capture_output=True, text=True)
    if "model type `qwen3`" in done.stderr:
        pytest.skip("Qwen3 came with transformers 4.51")
    assert done.returncode == 0, done.stderr
    version = tuple(map(int, done.stdout.split(".")[:2]))
    assert version[0] == 4
    if version < (4, 51) and model.config.rope_parameters["rope_type"] == "yarn":
        pytest.skip("this version does not read YaRN's original length, from any model")

    reader = runpy.run_path(str(READER))
    old, new = load_file(folder / "read.safetensors"), reader["read"](folder)
    torch.testing.assert_close(old, new, atol=1e-4, rtol=0)
    chat = tokenizer.apply_chat_template(reader["CHAT"], tokenize=False, add_generation_prompt=True)
    assert old["tokens"][0, : len(tokenizer.encode(chat))].tolist() == tokenizer.encode(chat)
    torch.testing.assert_close(old["logits"], model(old["tokens"]).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama"])
def test_tiny_models(tiny_model, folder, byte_level_tokenizer, tmp_path, family, rope):
    if family == "llama":
        byte_level_tokenizer(folder, add_bos_token=True, pad_token="<pad>")
    parameters = {"rope_type": rope, "rope_theta": 5e5, **ROPES[rope]}
    model = tiny_model(family, head_dim=32, max_position_embeddings=128, rope_parameters=parameters)
    assert_read_alike(model, load_tokenizer(str(folder)), tmp_path / "saved")


def test_a_real_model(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert_read_alike(load_model(name, device="cpu"), load_tokenizer(name), tmp_path / "saved")
