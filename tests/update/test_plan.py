import re
from types import SimpleNamespace

import pytest
import torch

from drgrpo.bench.workloads import shaped_config
from drgrpo.config.update import UpdateConfig
from drgrpo.errors import NoRoomError
from drgrpo.model.shape import Shape
from drgrpo.rollout import memory
from drgrpo.rollout.cache import pages_of_one_row
from drgrpo.update.batches import micro_batches
from drgrpo.update.footprint import Footprint
from drgrpo.update.losses import Objective
from drgrpo.update.plan import MOST_TOKENS, Demand, Passes, plan_memory
from drgrpo.update.start import engine_and_updater, weights_of
from drgrpo.update.updater import Updater

GIB, GPU = 2**30, torch.device("cuda", 0)


@pytest.fixture
def plan(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))

    def make(gib, model="Qwen2.5-0.5B", cap=512, **update):
        monkeypatch.setattr("drgrpo.update.plan.unused_bytes", lambda _: int(gib * GIB))
        demand = Demand(128, 2048, 256, cap, UpdateConfig(**update))
        return plan_memory(shaped_config(model), demand, GPU)

    return make


@pytest.mark.parametrize(
    ("gib", "model", "cap", "rank"),
    [
        (11, "Qwen2.5-0.5B", 512, None),
        (7, "Qwen2.5-0.5B", 512, 16),
        (15, "Qwen2.5-3B", 512, 16),
        (31, "SmolLM2-1.7B", 512, None),
        (22, "Qwen3-0.6B", 8192, None),
    ],
)
def test_what_is_admitted_holds_its_cache_and_its_longest_pass(plan, gib, model, cap, rank):
    made, config = plan(gib, model, cap, lora_rank=rank), shaped_config(model)
    sizes, passes = Footprint.of(config, 2, fused=True), made.passes
    assert made.weights + made.working + made.stretch <= gib * GIB
    assert made.cache.size(Shape.of(config), 2) <= made.stretch
    assert made.cache.pages >= pages_of_one_row(256, cap)
    fixed = 4 * sizes.trained(UpdateConfig(lora_rank=rank)) + sizes.logits(passes.chunk_tokens)
    for tokens in (passes.tokens, 256 + cap):
        assert fixed + tokens * sizes.token(tokens > passes.kept_tokens) < made.stretch


def test_the_cache_gets_the_memory_of_the_gradient_and_the_activations(plan):
    made = plan(20, "SmolLM2-360M")
    assert made.cache.size(Shape.of(shaped_config("SmolLM2-360M")), 2) > 13 * GIB
    assert made.passes.kept_tokens == made.passes.tokens > 10_000


def test_passes_grow_with_the_card_and_a_large_one_is_not_all_taken(plan):
    assert plan(16).passes.tokens < plan(24).passes.tokens < plan(80).passes.tokens == MOST_TOKENS
    assert plan(24, kl=0.04).passes.tokens < plan(24).passes.tokens
    assert plan(80).stretch == plan(140).stretch < 40 * GIB


def test_the_setting_only_lowers_a_pass(plan):
    assert plan(80, micro_batch_tokens=100).passes.tokens == 100
    assert plan(16, micro_batch_tokens=10**6).passes == plan(16).passes


@pytest.mark.parametrize(
    ("gib", "cap", "named"),
    [
        (7, 512, {"lora_rank"}),
        (7, 30_000, {"lora_rank", "cap"}),
        (9.5, 30_000, {"lora_rank", "cap"}),
    ],
)
def test_a_refusal_names_settings_that_fit(plan, gib, cap, named):
    with pytest.raises(NoRoomError) as refusal:
        plan(gib, cap=cap)
    words = str(refusal.value).replace("max_new_tokens", "cap")
    settings = {name: int(value) for name, value in re.findall(r"\.(\w+)=(\d+)", words)}
    assert set(settings) == named
    plan(gib, **{"cap": cap} | settings)


def test_with_nothing_that_fits_a_smaller_model_is_named(plan):
    with pytest.raises(NoRoomError, match="smaller `model`"):
        plan(7, "Qwen2.5-7B")


def test_only_a_pass_that_is_too_long_recomputes(random_batch):
    prompts, rollout, _ = random_batch(cap=40)
    batches = micro_batches(prompts, rollout, range(4), Passes(tokens=20, kept_tokens=30))
    assert {batch.recompute for batch in batches} == {False, True}
    assert all(batch.recompute or len(batch.packed.tokens) <= 30 for batch in batches)


@pytest.mark.parametrize(
    ("used", "share", "left"), [(0.4, 1, 23), (0.7, 1, 23), (3.2, 1, 20), (0.5, 0.5, 12)]
)
def test_other_programs_and_a_cap_count_in_whole_gib(monkeypatch, used, share, left):
    card = SimpleNamespace(total_memory=24 * GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: share)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: ((24 - used) * GIB, 24 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    assert memory.unused_bytes(GPU) == left * GIB


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_taking_turns_changes_no_weight_and_moves_no_cache(tiny_model, device, rank):
    config, device = (
        UpdateConfig(learning_rate=1e-3, lora_rank=rank),
        torch.empty(0, device=device).device,
    )
    prompts, rewards = [[5, 6, 7], list(range(40))], torch.arange(16.0).view(2, 8)
    made = plan_memory(tiny_model().config, Demand(2, 16, 40, 50, config), device)
    ours, plain = (weights_of(tiny_model().to(device), config, device) for _ in range(2))
    apart = Updater(plain, Objective(config), 320, 1.0, device.type == "cuda", made.passes)
    engine, updater = engine_and_updater(ours, Objective(config), made, 320, 1.0)
    steps = []
    for seed in range(3):
        rollout = engine.generate(prompts, 8, 50, seed=seed)
        steps.append(engine._step)
        for each in (updater, apart):
            each.step(prompts, rollout, rewards)
        assert ours.gradient.untyped_storage().nbytes() == 0
    assert all(map(torch.equal, ours.trained.values(), plain.trained.values()))
    assert device.type == "cpu" or steps[0] is steps[-1], "so its graphs are captured once"
