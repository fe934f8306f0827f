from types import SimpleNamespace

import pytest
import torch

from drgrpo.bench.workloads import shaped_config
from drgrpo.config.update import UpdateConfig
from drgrpo.model.shape import Shape
from drgrpo.rollout.cache import default_budget
from drgrpo.update.budget import (
    FEWEST_TOKENS,
    MOST_TOKENS,
    RECOMPUTE_UNDER_TOKENS,
    Budget,
    bytes_per_token,
    fixed_bytes,
    gpu_bytes,
    micro_batch_budget,
    parameter_count,
)

QWEN = Shape.of(shaped_config())


def for_qwen(gib, **settings):
    return micro_batch_budget(UpdateConfig(**settings), QWEN, 494_032_768, 2, gib and gib * 2**30)


def test_micro_batches_grow_with_the_card_within_limits():
    assert for_qwen(None) == Budget(FEWEST_TOKENS)
    assert 4096 < for_qwen(20).tokens < for_qwen(24).tokens < for_qwen(80).tokens == MOST_TOKENS


def test_a_small_card_recomputes_long_passes_in_the_room_of_short_ones():
    assert [for_qwen(gib).recompute for gib in (8, 14, 16, 20, 80)] == [True] * 3 + [False] * 2
    tokens = for_qwen(14).tokens
    assert tokens > 4096
    room = RECOMPUTE_UNDER_TOKENS * bytes_per_token(QWEN, 2, recompute=False)
    assert tokens * bytes_per_token(QWEN, 2, recompute=True) <= room


@pytest.mark.parametrize(
    ("model", "rank"), [("SmolLM2-360M", None), ("Qwen2.5-0.5B", None), ("Qwen2.5-3B", 16)]
)
@pytest.mark.parametrize("gib", [20, 22])
def test_a_full_cache_and_a_full_micro_batch_leave_room_for_the_allocator(model, rank, gib):
    architecture, config, card = shaped_config(model), UpdateConfig(lora_rank=rank), gib * 2**30
    shape, count = Shape.of(architecture), parameter_count(architecture)
    tokens, recompute, *_ = micro_batch_budget(config, shape, count, 2, card)
    activations = tokens * bytes_per_token(shape, 2, recompute)
    assert fixed_bytes(config, shape, count, 2) + card / 4 + 1.25 * activations < card


def test_only_a_card_with_memory_to_spare_replays_short_passes():
    assert [for_qwen(gib).replayed_tokens > 0 for gib in (14, 24, 48, 80)] == [False] * 3 + [True]
    assert for_qwen(24, micro_batch_tokens=500).replayed_tokens == 0
    assert for_qwen(80, micro_batch_tokens=500).replayed_tokens == 500


def test_the_reference_model_is_given_room():
    assert for_qwen(24, kl=0.04).tokens < for_qwen(24).tokens


def test_a_setting_is_obeyed():
    assert for_qwen(80, micro_batch_tokens=100).tokens == 100
    assert for_qwen(None, micro_batch_tokens=100) == Budget(100)


def test_lowering_the_setting_on_a_small_card_keeps_recomputing():
    assert for_qwen(14, micro_batch_tokens=4000)[:2] == (4000, True)


def test_the_update_and_the_cache_both_respect_a_memory_cap(monkeypatch):
    card, device = SimpleNamespace(total_memory=80 * 2**30), torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 0.25)
    assert (gpu_bytes(device), default_budget(device)) == (20 * 2**30, 5 * 2**30)
