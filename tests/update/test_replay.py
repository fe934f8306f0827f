from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from drgrpo.config.update import UpdateConfig
from drgrpo.update import replay
from drgrpo.update.lora import LoraWeights
from drgrpo.update.losses import Objective
from drgrpo.update.passes import FusedPass
from drgrpo.update.updater import Updater
from drgrpo.update.weights import FullWeights
from drgrpo_kernels.training import reference

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CAPS = [20, 22, 70, 21, 250]  # one size three times, a larger one, and one too long to replay


class Repeats:
    """Graphs for a CPU, which do their work again on the tensors that they were given."""

    def reserve(self, size):
        pass

    def capture(self, *works):
        for work in works:
            work()
        return [SimpleNamespace(replay=work) for work in works]


@pytest.fixture
def gradients(tiny_model, random_batch, monkeypatch):
    """Of one batch for each cap, at unmoved weights, with the number of sizes captured."""

    def run(device, replayed_tokens, caps, lora=False):
        on_gpu, model = device == "cuda", tiny_model("qwen2").to(device)
        dtype = torch.bfloat16 if on_gpu else torch.float32
        if lora:
            weights = LoraWeights(model, dtype, torch.device(device), 8, 16, 0)
            weights.refresh()
        else:
            weights = FullWeights(model, dtype, with_reference=True)
        config = UpdateConfig(kl=0.1, gradient_clip=1e9, micro_batch_tokens=4000)
        updater = Updater(weights, Objective(config), 300, 1.0, on_gpu)
        updater.optimizer.param_groups[0]["lr"] = 0.0
        if not on_gpu:
            monkeypatch.setattr(replay, "Graphs", Repeats)
        ops = updater.head.ops if on_gpu else reference
        replays = replay.Replays(ops, weights.policy, replayed_tokens)
        updater.forward = partial(FusedPass, replays)
        found = []
        for cap in caps:
            prompts, rollout, rewards = random_batch(seed=cap, cap=cap)
            rollout = replace(rollout, **{k: v.to(device) for k, v in vars(rollout).items()})
            updater.step(prompts, rollout, rewards)
            found.append(weights.gradient.clone())
        return found, len(replays._known) // 2  # the policy's, and the reference's

    return run


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_replayed_passes_give_the_gradient_of_plain_ones(gradients, device, lora):
    replayed, sizes = gradients(device, 1024, CAPS, lora)
    plain, none = gradients(device, 0, CAPS, lora)
    assert (sizes, none) == (2, 0)
    for ours, expected in zip(replayed, plain, strict=True):
        assert (ours - expected).norm() / expected.norm() < (0.02 if device == "cuda" else 1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_a_replayed_gradient_does_not_depend_on_earlier_passes(gradients, device):
    late, first = (gradients(device, 1024, caps)[0][-1] for caps in (CAPS[:4], CAPS[3:4]))
    assert torch.equal(late, first)
