"""Writes a model as a Hugging Face folder."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from transformers import PreTrainedModel

WEIGHTS = "model.safetensors"


def save_model(model: PreTrainedModel, tokenizer: Any, folder: Path) -> None:
    """Writes a Hugging Face folder, in fp32: bf16 would round most of a short run's change away.

    Not save_pretrained, which refuses some generation configs that from_pretrained accepts.
    """
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})
    model.config.dtype = model.dtype
    model.config.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)
