"""Reads and writes a LoRA adapter in PEFT's format, and merges it into its base's weights."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from drgrpo.model.files import ModelFiles

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
FACTOR = re.compile(rf"{re.escape(PREFIX)}(model\.layers\..+)\.lora_[AB]\.weight")
REMEDY = (
    "merge it with PEFT, by `AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload()"
    ".save_pretrained(FOLDER)`, add the tokenizer, and set `model` to that folder"
)
# Each release of PEFT adds variants, so any other setting that is on is refused.
UNDERSTOOD = {
    *("base_model_name_or_path", "revision", "lora_alpha", "alpha_pattern", "use_rslora"),
    # The tensors' names and shapes say the same.
    *("r", "rank_pattern", "target_modules", "exclude_modules"),
    *("layers_to_transform", "layers_pattern"),
    # These do not change the weights.
    *("auto_mapping", "peft_version", "task_type", "inference_mode", "lora_dropout"),
    *("megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"),
}
PLAIN_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # the others alter the base
}


class Factors(NamedTuple):
    """A module's weight changes by scale × b @ a."""

    a: Tensor  # [rank, inputs], fp32
    b: Tensor  # [outputs, rank], fp32
    scale: float


@dataclass(frozen=True)
class Adapter:
    base: str
    base_revision: str | None
    modules: dict[str, Factors]  # by name in the base, as model.layers.0.self_attn.q_proj


def read_base(files: ModelFiles) -> tuple[str, str | None]:
    """The name and revision of an adapter's base. No weights are fetched."""
    settings = files.json(ADAPTER_CONFIG)
    for key, value in settings.items():
        if value and key not in UNDERSTOOD and value not in PLAIN_VALUES.get(key, ()):
            raise files.error(f"it is an adapter with {key}={value!r:.80}, not plain LoRA", REMEDY)
    base = settings.get("base_model_name_or_path")
    if not (base and isinstance(base, str)):
        raise files.error("it is an adapter", f"set base_model_name_or_path in {ADAPTER_CONFIG}")
    return base, settings.get("revision")


def read_adapter(files: ModelFiles) -> Adapter:
    base, revision = read_base(files)
    if not files.has(ADAPTER_WEIGHTS):
        raise files.missing(ADAPTER_WEIGHTS, REMEDY)
    settings, path = files.json(ADAPTER_CONFIG), files.path(ADAPTER_WEIGHTS)
    with files.reading(ADAPTER_WEIGHTS):
        tensors = load_file(path)
    modules = {}
    for key in tensors:
        if not (match := FACTOR.fullmatch(key)):
            raise files.error(f"it is an adapter that also changes {key}", REMEDY)
        with files.reading("the adapter"):
            a, b = (tensors[f"{PREFIX}{match[1]}.lora_{part}.weight"].float() for part in "AB")
            modules[match[1]] = Factors(a, b, _scale(settings, match[1], rank=len(a)))
    if not modules:
        raise files.error(f"{ADAPTER_WEIGHTS} holds no weights")
    if not any(factors.scale for factors in modules.values()):
        raise files.error(
            "it is an adapter with lora_alpha 0, which leaves its base as it is",
            f"write the lora_alpha that it was trained with in {ADAPTER_CONFIG}",
        )
    return Adapter(base, revision, modules)


def write_adapter(adapter: Adapter, folder: Path) -> None:
    """All its modules have one rank and one scale."""
    a, _, scale = next(iter(adapter.modules.values()))
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "revision": adapter.base_revision,
        "r": len(a),
        "lora_alpha": scale * len(a),
        "target_modules": sorted({module.rpartition(".")[2] for module in adapter.modules}),
    }
    tensors = {
        f"{PREFIX}{module}.lora_{part}.weight": factor.to("cpu", copy=True)
        for module, factors in adapter.modules.items()
        for part, factor in (("A", factors.a), ("B", factors.b))
    }
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")


@torch.no_grad()
def merge_adapter(model: Any, files: ModelFiles) -> None:
    """Adds in fp32, whatever the model's type."""
    weights = dict(model.named_parameters())
    adapter = read_adapter(files)
    for module, (a, b, scale) in adapter.modules.items():
        weight = weights.get(f"{module}.weight")
        if weight is None or (b.shape, a.shape[1:]) != ((len(weight), len(a)), weight.shape[1:]):
            raise files.error(
                f"it is an adapter whose {module} does not fit its base {adapter.base!r}",
                f"check base_model_name_or_path in {ADAPTER_CONFIG}",
            )
        weight.copy_(torch.addmm(weight.float(), b, a, alpha=scale))


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(alphas, settings["lora_alpha"])
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
