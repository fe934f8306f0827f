"""Each family of models, as data. Decoding, prefill and training all follow from it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

# Each weight of our layer, and the transformers parameters stacked in it. A model may lack some.
PARTS = {
    "attention_norm": ["input_layernorm.weight"],
    "qkv": [f"self_attn.{x}_proj.weight" for x in "qkv"],
    "qkv_bias": [f"self_attn.{x}_proj.bias" for x in "qkv"],
    "query_norm": ["self_attn.q_norm.weight"],
    "key_norm": ["self_attn.k_norm.weight"],
    "out": ["self_attn.o_proj.weight"],
    "mlp_norm": ["post_attention_layernorm.weight"],
    "gate_up": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "down": ["mlp.down_proj.weight"],
}


class Multipliers(NamedTuple):
    embedding: float = 1.0
    scores: float | None = None  # in place of 1 / √(head size)
    residual: float = 1.0  # of what each half of a layer adds
    logits: float = 1.0


class Family(NamedTuple):
    """The functions read a transformers config."""

    name: str
    parts: Mapping[str, list[str]] = PARTS
    mlp_width: str = "intermediate_size"  # the config's field
    qkv_bias: bool = False
    head_norms: bool = False
    multipliers: Callable[[Any], Multipliers] = lambda config: Multipliers()
    has_rope: Callable[[Any], Sequence[int]] = lambda config: ()  # by layer, unless all have it
    unsupported: Callable[[Any], str | None] = lambda config: None


def _unsupported_granite(config: Any) -> str | None:
    if set(config.layer_types) - {"attention", "full_attention"}:
        return "is a hybrid Granite, with Mamba layers"
    if config.num_local_experts:
        return "is a Granite with experts"
    return None if config.position_embedding_type == "rope" else "is a Granite without RoPE"


FAMILIES = {
    "llama": Family("Llama"),
    "qwen2": Family("Qwen2", qkv_bias=True),
    "qwen3": Family("Qwen3", head_norms=True),
    "smollm3": Family("SmolLM3", has_rope=lambda config: config.no_rope_layers),
    "granitemoehybrid": Family(
        "Granite 4.0",
        parts=PARTS
        | {
            "gate_up": ["shared_mlp.input_linear.weight"],
            "down": ["shared_mlp.output_linear.weight"],
        },
        mlp_width="shared_intermediate_size",
        multipliers=lambda config: Multipliers(
            config.embedding_multiplier,
            config.attention_multiplier,
            config.residual_multiplier,
            1 / config.logits_scaling,
        ),
        unsupported=_unsupported_granite,
    ),
}
