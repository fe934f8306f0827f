"""Puts the weights, the engine and the updater together, all on one packed copy of the model."""

from typing import Any

import torch

from drgrpo.config import Config
from drgrpo.config.update import UpdateConfig
from drgrpo.model.adapter import ADAPTER_CONFIG, read_adapter
from drgrpo.model.decoder import Decoder
from drgrpo.model.files import ModelFiles
from drgrpo.model.loading import load_architecture, load_model
from drgrpo.rollout import Engine
from drgrpo.rollout.backend import compute_dtype, require_kernels
from drgrpo.rollout.memory import Stretch
from drgrpo.update.lora import LoraWeights
from drgrpo.update.losses import Objective
from drgrpo.update.plan import Plan
from drgrpo.update.updater import Updater
from drgrpo.update.weights import FullWeights, Weights


def start_weights(config: Config, device: torch.device) -> Weights:
    source = config.model, config.model_revision
    if not config.update.lora_rank:
        return weights_of(load_model(*source, device=device), config.update, device)
    files = ModelFiles(*source)
    adapter = read_adapter(files) if files.has(ADAPTER_CONFIG) else None
    stored = load_architecture(*source).dtype or torch.float32
    base = load_model(*source, stored, "cpu", merge=False)
    weights = weights_of(base, config.update, device, config.seed)
    if isinstance(weights, LoraWeights):
        weights.base_name = (adapter.base, adapter.base_revision) if adapter else source
        weights.start_from(adapter.modules if adapter else {})
    return weights


def weights_of(model: Any, update: UpdateConfig, device: torch.device, seed: int = 0) -> Weights:
    dtype = compute_dtype(device)
    if update.lora_rank:
        return LoraWeights(model, dtype, device, update.lora_rank, update.lora_alpha, seed)
    return FullWeights(model, dtype, with_reference=bool(update.kl))


def engine_and_updater(
    weights: Weights,
    objective: Objective,
    plan: Plan,
    vocab_size: int,
    temperature: float,
    **engine: Any,
) -> tuple[Engine, Updater]:
    """`engine` holds further arguments of Engine."""
    policy = weights.policy
    fused = weights.gradient.is_cuda and engine.get("kernels", "cute") == "cute"
    if fused:  # while there is still room for their check
        require_kernels(policy.shape, policy.head.dtype, policy.device)
    updater = Updater(weights, objective, vocab_size, temperature, fused, plan.passes)
    engine |= {"_decoder": policy, "_planned": (updater.take_turns(plan.stretch), plan.cache)}
    return Engine(weights.model, vocab_size=vocab_size, **engine), updater


def engine_alone(
    model: Any, plan: Plan, device: torch.device, **engine: Any
) -> tuple[Engine, Decoder]:
    """`model` may stay on the CPU. The decoder holds the engine's weights, and can load others."""
    decoder = Decoder(model, compute_dtype(device), device)
    if device.type == "cuda" and engine.get("kernels", "cute") == "cute":
        require_kernels(decoder.shape, decoder.head.dtype, device)
    planned = Stretch(plan.stretch, device), plan.cache
    return Engine(model, _decoder=decoder, _planned=planned, **engine), decoder
