"""The sizes of a supported model. Anything that our forward pass would get wrong is refused."""

from dataclasses import dataclass
from typing import Any, Self

from drgrpo.errors import UserError
from drgrpo.model.families import FAMILIES

# The other kinds change their frequencies as a sequence grows.
STATIC_ROPES = ("default", "linear", "llama3", "yarn")
SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)
# Those of config.json that decide what the model computes, or where it stops.
FIELDS = (
    *SIZES,
    *("rms_norm_eps", "hidden_act", "tie_word_embeddings", "max_position_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
    *("eos_token_id", "bos_token_id"),  # the second, so that it is not taken for the first mistyped
)


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    mlp_width: int
    query_heads: int
    kv_heads: int
    head_size: int
    vocab_rows: int
    norm_eps: float
    qkv_bias: bool
    head_norms: bool = False

    @classmethod
    def of(cls, config: Any) -> Self:
        """Reads a transformers config."""
        if trait := _unsupported_trait(config):
            raise UserError(
                f"{config.name_or_path or 'The model'} {trait}, which is not supported: "
                f"set `model` to a dense one of {', '.join(f.name for f in FAMILIES.values())}."
            )
        if fault := _impossible_value(config):
            raise UserError(
                f"{config.name_or_path or 'The model'} has {fault}: mend its config.json, "
                "or set `model` to another checkpoint."
            )
        heads, family = config.num_attention_heads, FAMILIES[config.model_type]
        return cls(
            layers=config.num_hidden_layers,
            width=config.hidden_size,
            mlp_width=getattr(config, family.mlp_width),
            query_heads=heads,
            kv_heads=config.num_key_value_heads,
            head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
            vocab_rows=config.vocab_size,
            # The residual stream is kept divided by its multiplier, which only the norms notice.
            norm_eps=config.rms_norm_eps / family.multipliers(config).residual ** 2,
            qkv_bias=family.qkv_bias,
            head_norms=family.head_norms,
        )

    @property
    def attention_width(self) -> int:
        return self.query_heads * self.head_size

    @property
    def qkv_width(self) -> int:
        return (self.query_heads + 2 * self.kv_heads) * self.head_size

    @property
    def cache_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size


def _unsupported_trait(config: Any) -> str | None:
    if config.model_type not in FAMILIES:
        return f"is of the family {config.model_type!r}"
    if trait := FAMILIES[config.model_type].unsupported(config):
        return trait
    if getattr(config, "quantization_config", None):
        return "is quantised"
    if config.hidden_act != "silu":
        return f"has the activation {config.hidden_act!r}"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "has sliding-window attention"
    if getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False):
        return "has biases on its output projections"
    if (rope := config.rope_parameters.get("rope_type", "default")) not in STATIC_ROPES:
        return f"has RoPE scaling of the kind {rope!r}"
    return None


def _impossible_value(config: Any) -> str | None:
    values = {name: getattr(config, name, 1) for name in (*SIZES, "rms_norm_eps")}
    values |= {name: config.rope_parameters.get(name) for name in ("rope_theta", "factor")}
    for name, value in values.items():
        if value is None and name in ("head_dim", "factor"):
            continue
        if not (type(value) in ((int,) if name in SIZES else (int, float)) and value > 0):
            kind = "integer" if name in SIZES else "number"
            return f"{name}={value!r}, where a positive {kind} belongs"
    if config.num_attention_heads % config.num_key_value_heads:
        return "a num_attention_heads that is not a multiple of num_key_value_heads"
    return None
