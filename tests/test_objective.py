import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from drgrpo.objective import (
    dr_grpo_loss,
    group_advantages,
    k3_divergence,
    standardised_advantages,
)


def loss_and_gradient(logprobs, *arguments, **options):
    logprobs = logprobs.clone().requires_grad_()
    loss = dr_grpo_loss(logprobs, *arguments, **options)
    return loss.item(), torch.autograd.grad(loss, logprobs)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.long, torch.bool])
def test_advantages_are_centred_but_not_scaled(dtype):
    rewards = torch.tensor([[1, 0, 0, 0], [1, 1, 1, 0]], dtype=dtype)
    expected = [[0.75, -0.25, -0.25, -0.25], [0.25, 0.25, 0.25, -0.75]]
    assert group_advantages(rewards).tolist() == expected


@given(st.just(0.35) | st.floats(-1e6, 1e6), st.just(8) | st.integers(2, 64))
def test_a_tied_group_has_exactly_no_advantage(reward, size):
    rewards = torch.full((1, size), reward)
    assert not group_advantages(rewards).any()
    assert not standardised_advantages(rewards).any()


def test_a_token_weighs_the_same_in_a_short_row_and_a_long_one():
    logprobs, mask = torch.zeros(2, 4), torch.tensor([[1, 0, 0, 0], [1, 1, 1, 1]]).bool()
    loss, gradient = loss_and_gradient(logprobs, logprobs, -torch.ones(2), mask, max_tokens=8)
    assert loss == 5 / 16
    assert torch.equal(gradient, mask / 16)


@pytest.mark.parametrize(
    ("ratio", "advantage", "gain", "slope"),
    [(1.5, 1, 1.2, 0), (0.5, 1, 0.5, 0.5), (1.5, -1, -1.5, -1.5), (0.5, -1, -0.8, 0)],
)
def test_clipping_stops_only_moves_that_the_advantage_favours(ratio, advantage, gain, slope):
    new, old = torch.tensor([[math.log(ratio)]]), torch.zeros(1, 1)
    loss, gradient = loss_and_gradient(new, old, torch.tensor([advantage]), old == 0, 1)
    assert (-loss, -gradient.item()) == pytest.approx((gain, slope))


@pytest.mark.parametrize("poison", [200, -200, math.inf, math.nan])
def test_nothing_under_the_mask_reaches_the_loss_or_its_gradient(poison):
    new, old = -torch.rand(2, 2, 3, generator=torch.Generator().manual_seed(0))
    advantages, mask = torch.tensor([0.5, -0.5]), torch.tensor([[1, 1, 0], [1, 0, 0]]).bool()
    loss, gradient = loss_and_gradient(new, old, advantages, mask, 3)
    for pair in [(new.where(mask, poison), old), (new, old.where(mask, poison))]:
        poisoned_loss, poisoned_gradient = loss_and_gradient(*pair, advantages, mask, 3)
        assert poisoned_loss == loss
        assert torch.equal(poisoned_gradient, gradient)


@pytest.mark.parametrize(("advantage", "counts"), [(1.0, False), (0.0, True)])
def test_an_empty_mask_or_all_ties_give_zero(advantage, counts):
    logprobs, mask = -torch.ones(4, 3), torch.full((4, 3), counts)
    loss, gradient = loss_and_gradient(logprobs, logprobs, torch.full((4,), advantage), mask, 3)
    assert loss == 0
    assert not gradient.any()


def test_k3_averages_to_the_kl_divergence():
    policy, reference = torch.tensor([[0.7, 0.2, 0.1], [0.3, 0.3, 0.4]]).log()
    estimates = k3_divergence(policy, reference)
    assert (estimates >= 0).all()
    assert policy.exp() @ estimates == pytest.approx(policy.exp() @ (policy - reference))
