"""Writes a model as a Hugging Face folder, which transformers 4 and 5 read alike."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from drgrpo.model.files import CONFIG, GENERATION_CONFIG, WEIGHTS
from drgrpo.model.loading import eos_ids
from drgrpo.model.tokenizer import TOKENIZER_CONFIG


def save_model(
    model: Any, tokenizer: Any, folder: Path, weights: Mapping[str, Tensor] | None = None
) -> None:
    """Keeps the weights' fp32: bf16 would round most of a short run's change away.

    `weights` are saved in place of `model.named_parameters()`, and are named as those are.
    """
    named = model.named_parameters() if weights is None else weights.items()
    tensors = {name: weight.detach().contiguous() for name, weight in named}
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    stops = save_chat_settings(model, tokenizer, folder)
    _write(folder / CONFIG, _config(model, tensors) | {"eos_token_id": stops})


def save_chat_settings(model: Any, tokenizer: Any, folder: Path) -> int | list[int] | None:
    """The tokenizer with its template, and the generation config, whose EOS ids it returns."""
    generation = _generation_config(model, tokenizer)
    _write(folder / GENERATION_CONFIG, generation)
    _save_tokenizer(tokenizer, folder)
    return generation["eos_token_id"]


def _config(model: Any, weights: dict[str, Tensor]) -> dict[str, Any]:
    config = json.loads(model.config.to_json_string())
    config.pop("auto_map", None)  # names code that was neither run nor copied
    dtype = str(next(iter(weights.values())).dtype).removeprefix("torch.")
    scaling = dict(config["rope_parameters"])
    theta = scaling.pop("rope_theta")
    if scaling["rope_type"] == "yarn" and scaling.get("factor"):
        # transformers 4.51 ignores the factor, and takes the ratio of these two lengths.
        length = scaling["factor"] * scaling["original_max_position_embeddings"]
        config["max_position_embeddings"] = round(length)
    return config | {
        "architectures": [type(model).__name__],
        "dtype": dtype,
        "tie_word_embeddings": "lm_head.weight" not in weights,
        # Where transformers 4 looks. Without them it takes a base of 10,000 and no scaling.
        "rope_theta": theta,
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
        "torch_dtype": dtype,
    }


def _generation_config(model: Any, tokenizer: Any) -> dict[str, Any]:
    """Decodes as evaluation does: greedily, with none of the start model's penalties or cuts."""
    stops = list(eos_ids(model, tokenizer))
    return {
        "bos_token_id": model.generation_config.bos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
        "do_sample": False,
        "suppress_tokens": list(range(len(tokenizer), model.config.vocab_size)) or None,
    }


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    # Before 4.47, transformers finds the chat template only inside the tokenizer's config.
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    config = json.loads((folder / TOKENIZER_CONFIG).read_text(encoding="utf-8"))
    for key in ("auto_map", "is_local", "local_files_only"):
        config.pop(key, None)
    if isinstance(config.get("extra_special_tokens"), list):  # version 4 fails on a list there
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    config |= {
        "tokenizer_class": "PreTrainedTokenizerFast",  # follows tokenizer.json, in both versions
        "model_input_names": ["input_ids", "attention_mask"],  # `generate` refuses token_type_ids
    }
    _write(folder / TOKENIZER_CONFIG, config)


def _write(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")
