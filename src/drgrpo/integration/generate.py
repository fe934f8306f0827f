"""Routes the decode steps of one model's `generate` through the fused kernel.

Three methods are overridden on the model object, never on its class. The first decides, once per
call, whether the kernel can serve it, and if so adds `left_padding` to the model's arguments. The
second lets that argument through on decode steps only. The third sees it and runs the fused step.
"""

import warnings
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import torch
from transformers import StaticCache, StaticLayer
from transformers.generation import GenerationMode

from drgrpo.errors import UserError
from drgrpo.integration.decode import Attend, FusedDecode, projections
from drgrpo.model.shape import Shape
from drgrpo.rollout.backend import require_kernels
from drgrpo_kernels.attention import decode_attention

FAMILIES = ("llama", "qwen2")


def use_fused_attention(model: Any) -> None:
    """Makes `model.generate` decode with the fused kernel, on a static cache.

    Everything else that the model does is unchanged. A call that the kernel cannot serve warns,
    and runs as it did before. `restore_attention` undoes this.
    """
    # Through a function, because the op object itself would stop `copy.deepcopy(model)`.
    install(model, lambda *arguments: decode_attention(*arguments))


def restore_attention(model: Any) -> None:
    """Undoes `use_fused_attention`. Does nothing to a model that was not changed."""
    if vars(model.base_model).pop("_fused_decode", None) is not None:
        del model._prepare_cache_for_generation, model.prepare_inputs_for_generation
        del model.base_model.forward


def install(model: Any, attend: Attend) -> None:
    family = model.config.model_type
    if family not in FAMILIES:
        raise UserError(f"The fused attention serves Qwen2 and Llama models, not {family}.")
    shape = Shape.of(model.config)
    if reason := _unfit_model(model):
        raise UserError(f"The fused attention cannot serve this model: {reason}.")
    if model.device.type == "cuda":
        require_kernels(shape, model.dtype, model.device)
    restore_attention(model)
    if "forward" in vars(model.base_model):
        raise UserError("Another library has replaced this model's forward: undo that first.")

    backbone = model.base_model
    backbone._fused_decode = FusedDecode(backbone, attend)
    backbone.forward = MethodType(_forward, backbone)
    model._prepare_cache_for_generation = MethodType(_prepare_cache, model)
    # `generate` checks its arguments against this method's signature, so keep the stock one.
    model.prepare_inputs_for_generation = update_wrapper(
        partial(_prepare_inputs, model), model.prepare_inputs_for_generation, updated=()
    )


def _prepare_cache(
    model: Any, settings: Any, arguments: dict[str, Any], mode: Any, batch_size: int, length: int
) -> None:
    if reason := _unfit_model(model) or _unfit_call(model, settings, arguments, mode, length):
        warnings.warn(f"This call does not use the fused attention: {reason}.", stacklevel=4)
    else:
        if _cache(arguments) is None:
            settings.cache_implementation = "static"  # `settings` is this call's own copy
            _drop_frozen_cache(model)
        mask = arguments.get("attention_mask")
        if mask is None:  # later versions of transformers drop a mask that hides nothing
            mask = torch.ones(batch_size * settings.num_return_sequences, 1)
        arguments["left_padding"] = (mask == 0).sum(1).to(model.device)
        model.base_model._fused_decode.refresh()
    type(model)._prepare_cache_for_generation(model, settings, arguments, mode, batch_size, length)


def _prepare_inputs(model: Any, *args: Any, left_padding: Any = None, **kwargs: Any) -> Any:
    decoding = not kwargs.get("is_first_iteration") and kwargs.get("next_sequence_length") == 1
    if decoding and left_padding is not None:
        # The kernel needs no mask, and building one is a dozen launches outside the graph.
        kwargs |= {"left_padding": left_padding, "attention_mask": None}
    return type(model).prepare_inputs_for_generation(model, *args, **kwargs)


def _forward(backbone: Any, *args: Any, left_padding: Any = None, **kwargs: Any) -> Any:
    if left_padding is None:
        return type(backbone).forward(backbone, *args, **kwargs)
    return backbone._fused_decode.step(
        kwargs["input_ids"], kwargs["position_ids"], _cache(kwargs), left_padding
    )


def _cache(arguments: dict[str, Any]) -> Any:
    """transformers 5.27 renamed the argument."""
    return arguments.get("cache", arguments.get("past_key_values"))


def _drop_frozen_cache(model: Any) -> None:
    """Before 5.15, transformers reuses the last call's cache, even one from inference mode."""
    kept = vars(model).get("_cache")
    if kept is not None and not torch.is_inference_mode_enabled():
        keys = kept.layers[0].keys
        if keys is not None and keys.is_inference():
            del model._cache


def _unfit_model(model: Any) -> str | None:
    if len({(weight.device, weight.dtype) for weight in model.parameters()}) > 1:
        return "its weights are on several devices or of several types"
    if model.device.type == "cuda" and model.dtype != torch.bfloat16:
        return f"the kernel needs dtype=torch.bfloat16, and the model is {model.dtype}"
    for layer in model.base_model.layers:
        if any(type(linear) is not torch.nn.Linear for linear in projections(layer)):
            return "its q, k or v projection is quantised or has an adapter (merge it first)"
    return None


def _unfit_call(
    model: Any, settings: Any, arguments: dict[str, Any], mode: Any, length: int
) -> str | None:
    mask, cache = arguments.get("attention_mask"), _cache(arguments)
    joined = model.base_model._fused_decode.weight
    if (joined.device, joined.dtype) != (model.device, model.dtype):
        return "the model has been moved or cast, so call use_fused_attention again"
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) or settings.is_assistant:
        return "only greedy search and sampling are served"
    if settings.output_attentions or settings.output_hidden_states or _has_hooks(model):
        return "attentions, hidden states and hooks on attention need the stock layers"
    if torch.is_autocast_enabled(model.device.type) and (
        torch.get_autocast_dtype(model.device.type) != model.dtype
    ):
        return "autocast is set to another type than the model's"
    if model.training and model.config.attention_dropout:
        return "attention dropout is on, so call model.eval()"
    if mask is not None and bool((mask[:, 1:].bool() < mask[:, :-1].bool()).any()):
        return "padding must be on the left, so set padding_side='left' on the tokenizer"
    if settings.use_cache is False or settings.cache_implementation not in (None, "static"):
        return "it needs the static cache"
    if cache is not None and not _is_empty_static(cache, length):
        return f"past_key_values must be an empty StaticCache of at least {length} tokens"
    return None


def _has_hooks(model: Any) -> bool:
    """On the modules that the fused step does not call. transformers' own only record outputs."""
    return any(
        not getattr(hook, "__module__", "").startswith("transformers.")
        for layer in model.base_model.layers
        for module in (layer, layer.self_attn, *projections(layer))
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    )


def _is_empty_static(cache: Any, length: int) -> bool:
    return (
        isinstance(cache, StaticCache)
        and not cache.offloading
        and all(type(layer) is StaticLayer for layer in cache.layers)
        and cache.layers[0].max_cache_len >= length
        and int(cache.get_seq_length()) == 0
    )
