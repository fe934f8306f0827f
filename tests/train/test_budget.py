from types import SimpleNamespace

import torch

from drgrpo.bench.workloads import qwen_shaped_config
from drgrpo.config.training import UpdateConfig
from drgrpo.model.shape import Shape
from drgrpo.rollout.cache import default_budget
from drgrpo.train.budget import FEWEST_TOKENS, MOST_TOKENS, gpu_bytes, micro_batch_tokens


def tokens_for_qwen(gib, **settings):
    shape, memory = Shape.of(qwen_shaped_config()), gib and gib * 2**30
    return micro_batch_tokens(UpdateConfig(**settings), shape, 494_032_768, 2, memory)


def test_micro_batches_grow_with_the_card_within_limits():
    assert tokens_for_qwen(None) == tokens_for_qwen(8) == FEWEST_TOKENS
    assert 4096 < tokens_for_qwen(20) < tokens_for_qwen(24) < tokens_for_qwen(80) == MOST_TOKENS


def test_the_reference_model_is_given_room():
    assert tokens_for_qwen(24, kl=0.04) < tokens_for_qwen(24)


def test_a_setting_is_obeyed():
    assert tokens_for_qwen(80, micro_batch_tokens=100) == 100


def test_the_update_and_the_cache_both_respect_a_memory_cap(monkeypatch):
    card, device = SimpleNamespace(total_memory=80 * 2**30), torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 0.25)
    assert (gpu_bytes(device), default_budget(device)) == (20 * 2**30, 5 * 2**30)
