import copy
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from drgrpo.config.update import UpdateConfig
from drgrpo.errors import UserError
from drgrpo.objective import dr_grpo_loss, group_advantages
from drgrpo.rollout import Engine
from drgrpo.update.losses import Objective
from drgrpo.update.passes import FusedPass
from drgrpo.update.plan import Passes
from drgrpo.update.updater import Updater
from drgrpo.update.weights import FullWeights
from drgrpo_kernels.training import reference as reference_ops

VOCAB, TEMPERATURE = 300, 0.7  # the tiny model has 320 rows


def updater_for(model, dtype=torch.float32, by_hand=False, own=None, recompute=False, **changes):
    """`by_hand` takes the GPU's hand-written pass: on a CPU, with the kernels' references."""
    config = UpdateConfig(**{"gradient_clip": 1e9} | changes)
    weights, on_gpu = FullWeights(model, dtype, bool(config.kl)), model.device.type == "cuda"
    passes = Passes(config.micro_batch_tokens or 1024, kept_tokens=0 if recompute else 10**6)
    fused = by_hand and on_gpu
    updater = Updater(weights, Objective(config, own), VOCAB, TEMPERATURE, fused, passes)
    if by_hand and not on_gpu:
        updater.forward = partial(FusedPass, reference_ops)
    return updater


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def relative_error(value, expected):
    return ((value - expected).norm() / expected.norm()).item()


def naive_logprobs(model, prompts, rollout, row):
    prompt = prompts[row * len(prompts) // len(rollout.lengths)]
    completion = rollout.tokens[row, : rollout.lengths[row]].tolist()
    logits = model(torch.tensor([prompt + completion], device=model.device)).logits[0]
    logprobs = (logits[:, :VOCAB].float() / TEMPERATURE).log_softmax(-1)
    return torch.stack([logprobs[len(prompt) + t - 1, token] for t, token in enumerate(completion)])


def naive_update(model, config, prompts, rollout, rewards, reference=None):
    """The paper's formula, one sequence at a time, on the plain transformers model."""
    (groups, size), cap = rewards.shape, rollout.tokens.shape[1]
    old_model = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), config.learning_rate, config.betas)
    for number in list(range(config.minibatches)) * config.epochs:
        optimizer.zero_grad()
        rows = [row for row in range(groups * size) if row // size % config.minibatches == number]
        for row in rows:
            group = rewards[row // size].double()
            advantage = (group[row % size] - group.mean()).item()
            new, old = (naive_logprobs(m, prompts, rollout, row) for m in (model, old_model))
            if config.loss == "grpo":
                advantage /= group.std().item() + 1e-4
            ratio = (new - old).exp()
            clipped = ratio.clamp(1 - config.clip, 1 + config.clip)
            gain = torch.min(ratio * advantage, clipped * advantage)
            if config.importance_cap:
                weight = (old - rollout.logprobs[row, : len(old)]).exp()
                gain = gain * weight.clamp(max=config.importance_cap)
            if config.kl:
                r = (naive_logprobs(reference, prompts, rollout, row).detach() - new).exp()
                gain = gain - config.kl * (r - r.log() - 1)
            divisor = len(rows) * (len(new) if config.loss == "grpo" else cap)
            (-gain.sum() / divisor).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.gradient_clip)
        optimizer.step()


@settings(max_examples=25)
@given(
    seed=st.integers(0, 1000),
    groups=st.integers(2, 4),
    group_size=st.integers(2, 4),
    cap=st.integers(1, 12),
    budget=st.integers(1, 120),
    tied=st.sampled_from([(), (0,), (1,)]),
    family=st.sampled_from(["qwen2", "qwen3", "llama", "smollm3", "granitemoehybrid"]),
    tied_embeddings=st.booleans(),
    by_hand=st.booleans(),
)
def test_the_packed_gradient_is_the_naive_one(
    tiny_model,
    random_batch,
    seed,
    groups,
    group_size,
    cap,
    budget,
    tied,
    family,
    tied_embeddings,
    by_hand,
):
    ours, naive = (tiny_model(family, tie_word_embeddings=tied_embeddings) for _ in range(2))
    batch = random_batch(seed, groups, group_size, cap, tied)
    updater = updater_for(ours, by_hand=by_hand, micro_batch_tokens=budget)
    metrics = updater.step(*batch)
    naive_update(naive, updater.config, *batch)
    assert relative_error(gradient(ours), gradient(naive)) < 1e-4
    assert metrics["gradient_norm"] == pytest.approx(gradient(naive).norm().item(), rel=1e-3)


def test_recomputing_keeps_less_and_gives_the_same_gradient(tiny_model, random_batch):
    def run(recompute):
        model, kept = tiny_model(), []
        updater = updater_for(model, recompute=recompute)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            updater.step(*random_batch())
        return gradient(model), sum(x.numel() for x in kept)

    (plain, all_kept), (recomputed, few_kept) = run(False), run(True)
    assert torch.equal(recomputed, plain)
    assert few_kept < all_kept / 4


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "smollm3", "granitemoehybrid"])
@pytest.mark.parametrize("recompute", [False, True])
def test_the_hand_written_pass_is_autograds(tiny_model, random_batch, family, recompute):
    ours, plain = tiny_model(family), tiny_model(family)
    updater = updater_for(ours, by_hand=True, recompute=recompute, micro_batch_tokens=30)
    updater.step(*random_batch())
    updater_for(plain).step(*random_batch())
    for (name, found), expected in zip(ours.named_parameters(), plain.parameters(), strict=True):
        assert relative_error(found.grad, expected.grad) < 1e-4, name


def at_entropy(rollout, nats):
    return replace(rollout, logprobs=torch.full_like(rollout.logprobs, -nats))


@pytest.mark.parametrize(
    "settings", [{"entropy_bonus": 0.3}, {"entropy_bonus": 1.2, "entropy_target": 2}]
)
def test_the_entropy_bonus_follows_the_mean_entropy(tiny_model, random_batch, settings):
    ours, plain = tiny_model(), tiny_model()
    prompts, rollout, rewards = random_batch(tied=range(4))
    updater = updater_for(ours, micro_batch_tokens=20, **settings)
    updater.step(prompts, at_entropy(rollout, 1.5), rewards)
    for row, length in enumerate(rollout.lengths.tolist()):
        ids = torch.tensor([prompts[row // 3] + rollout.tokens[row, : length - 1].tolist()])
        logits = plain(ids).logits[0, -length:, :VOCAB] / TEMPERATURE
        entropy = torch.distributions.Categorical(logits=logits).entropy()
        (-0.3 * entropy.sum() / rollout.lengths.sum()).backward()
    assert relative_error(gradient(ours), gradient(plain)) < 1e-4


def test_past_its_target_the_entropy_bonus_is_nothing(tiny_model, random_batch):
    prompts, rollout, rewards = random_batch(tied=range(4))
    updater = updater_for(tiny_model(), entropy_bonus=0.3, entropy_target=1)
    assert updater.step(prompts, at_entropy(rollout, 1.5), rewards)["gradient_norm"] == 0


def awkward_loss(logprobs, old_logprobs, advantages, mask, max_tokens, clip):
    """Neither a sum over tokens nor a function of the ratio, and tied groups have a gradient."""
    rows = (logprobs.exp() * mask).sum(1) * (advantages + 0.1)
    return -rows.logsumexp(0) / mask.sum()


@pytest.mark.parametrize("budget", [1, 25, 1000])
def test_a_users_loss_has_its_own_gradient_whatever_the_micro_batch(
    tiny_model, random_batch, budget
):
    ours, plain = tiny_model(), tiny_model()
    prompts, _, rewards = random_batch(tied=[1])
    engine = Engine(ours, vocab_size=VOCAB, eos_ids=range(0, VOCAB, 5))
    rollout = engine.generate(prompts, 3, 4, TEMPERATURE)
    updater_for(ours, own=awkward_loss, micro_batch_tokens=budget).step(prompts, rollout, rewards)

    rows = [naive_logprobs(plain, prompts, rollout, row) for row in range(rewards.numel())]
    logprobs = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    mask = torch.arange(4) < rollout.lengths[:, None]
    awkward_loss(logprobs, None, group_advantages(rewards).flatten(), mask, 4, 0.2).backward()
    assert relative_error(gradient(ours), gradient(plain)) < 1e-4


def test_the_packed_gradient_is_that_of_the_public_loss(tiny_model, random_batch):
    ours, plain = tiny_model(), tiny_model()
    prompts, rollout, rewards = random_batch()
    updater_for(ours).step(prompts, rollout, rewards)

    rows = [naive_logprobs(plain, prompts, rollout, row) for row in range(rewards.numel())]
    logprobs = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    mask = torch.arange(logprobs.shape[1]) < rollout.lengths[:, None]
    advantages = group_advantages(rewards).flatten()
    dr_grpo_loss(logprobs, logprobs, advantages, mask, rollout.tokens.shape[1]).backward()
    assert relative_error(gradient(ours), gradient(plain)) < 1e-4


@pytest.mark.parametrize(
    "changes",
    [
        {"loss": "grpo"},
        {"kl": 0.5},
        {"importance_cap": 1.5},
        {"epochs": 3},
        {"minibatches": 2},
        {"gradient_clip": 0.01},
        {"epochs": 2, "minibatches": 2, "kl": 0.5, "importance_cap": 1.5},
    ],
    ids=str,
)
def test_each_option_follows_its_formula(tiny_model, random_batch, changes):
    ours, naive = tiny_model(), tiny_model(seed=1)
    updater = updater_for(ours, learning_rate=1e-4, micro_batch_tokens=25, **changes)
    ours.load_state_dict(naive.state_dict())  # so that the policy and the reference differ
    updater.weights.refresh()
    start, batch = weights(ours), random_batch(tied=[1])

    metrics = updater.step(*batch)
    naive_update(naive, updater.config, *batch, reference=tiny_model())

    assert relative_error(gradient(ours), gradient(naive)) < 1e-3
    assert relative_error(weights(ours) - start, weights(naive) - start) < 1e-2
    assert ("kl" in metrics) == ("kl" in changes)
    if "minibatches" not in changes:
        assert (metrics["clip_share"] > 0) == ("epochs" in changes)


def test_tied_groups_and_old_logprobs_cost_no_pass(tiny_model, random_batch):
    prompts, rollout, rewards = random_batch(tied=[0, 1, 3])
    updater, rows_seen = updater_for(tiny_model(), epochs=2), []
    updater.weights.policy.register_forward_hook(
        lambda _, inputs, hidden: rows_seen.append(len(hidden))
    )
    updater.step(prompts, rollout, rewards)
    assert len(rows_seen) == 3, "one for each epoch, and one to score the second"
    assert rows_seen[0] <= len(prompts[2]) + rollout.lengths[6:9].sum()


def test_a_step_of_ties_moves_nothing_and_the_next_one_learns(tiny_model, random_batch):
    model = tiny_model()
    updater, start = updater_for(model), weights(model)
    assert updater.step(*random_batch(tied=range(4)))["gradient_norm"] == 0
    assert torch.equal(weights(model), start)
    assert all(map(math.isfinite, updater.step(*random_batch()).values()))
    assert not torch.equal(weights(model), start)


def test_updates_too_small_for_bf16_add_up(tiny_model, random_batch):
    model = tiny_model(num_hidden_layers=1)
    norm = model.model.norm.weight.detach().fill_(1.0)
    updater = updater_for(model, torch.bfloat16, learning_rate=1e-6, epochs=100, clip=1e3)
    updater.step(*random_batch(groups=1))
    assert norm.median().item() != 1
    assert (norm - 1).abs().median().item() == pytest.approx(1e-4, rel=0.05)


def test_a_nan_gradient_is_refused_before_it_reaches_the_weights(tiny_model, random_batch):
    model = tiny_model()
    prompts, rollout, rewards = random_batch()
    updater, start = updater_for(model), weights(model)
    updater.weights.policy.final_norm.register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(UserError, match=r"norm is nan.*update\.learning_rate"):
        updater.step(prompts, rollout, rewards)
    assert torch.equal(weights(model), start)


def test_sampler_and_trainer_agree_also_after_an_update(tiny_model, random_batch):
    model = tiny_model()
    prompts, _, rewards = random_batch()
    engine, updater = Engine(model, vocab_size=VOCAB), updater_for(model, learning_rate=1e-2)
    for seed in range(2):
        rollout = engine.generate(prompts, 3, 7, TEMPERATURE, seed)
        assert updater.step(prompts, rollout, rewards)["logprob_gap"] < 1e-4
    assert updater.step(prompts, rollout, rewards)["logprob_gap"] > 0.1  # now stale


def test_the_divisor_is_the_cap_even_when_every_row_stops_early(tiny_model):
    engine = Engine(tiny_model(), vocab_size=VOCAB, eos_ids=tuple(range(VOCAB)))
    rollout = engine.generate([[5, 6]], 2, 40)
    assert rollout.lengths.tolist() == [1, 1]
    assert rollout.tokens.shape == (2, 40)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "by_hand", "recompute"),
    [
        ("qwen2", True, False),
        ("qwen3", True, True),
        ("qwen2", False, False),
        ("smollm3", True, False),
        ("granitemoehybrid", True, False),
    ],
)
def test_the_gpu_gradient_is_as_close_as_bf16_allows_and_compiles_once(
    tiny_model, random_batch, family, by_hand, recompute
):
    def on_gpu(prompts, rollout, rewards):
        return prompts, replace(rollout, **{k: v.cuda() for k, v in vars(rollout).items()}), rewards

    ours, exact, rounded = (tiny_model(family).cuda() for _ in range(3))
    rounded.bfloat16()
    batch = on_gpu(*random_batch(cap=40, tied=[1]))
    updater = updater_for(
        ours, torch.bfloat16, by_hand, recompute=recompute, micro_batch_tokens=150
    )
    updater.step(*batch)
    for model in (exact, rounded):
        naive_update(model, updater.config, *batch)
    allowed = 2 * relative_error(gradient(rounded).float(), gradient(exact))
    print(f"error {relative_error(gradient(ours), gradient(exact)):.4f}, allowed {allowed:.4f}")
    assert relative_error(gradient(ours), gradient(exact)) < allowed

    with torch.compiler.set_stance("fail_on_recompile"):
        for seed in range(1, 4):
            updater.step(*on_gpu(*random_batch(seed, cap=30 + 7 * seed)))
