import pytest
import torch

from drgrpo.config.update import UpdateConfig
from drgrpo.update.optimizers import Optimizer

MATRIX, NORM, EMBEDDING = "model.layers.0.up.weight", "model.layers.0.norm.weight", "model.embed"
SHAPES = {MATRIX: (48, 16), NORM: (16,), EMBEDDING: (32, 16)}


def stepped(start=0.0, allocate=False, **settings):
    """The optimiser and its weights after a step at a rate of 0.01, set as the schedule sets it."""
    torch.manual_seed(0)
    weights = {name: torch.full(shape, start) for name, shape in SHAPES.items()}
    for weight in weights.values():
        weight.grad = torch.randn_like(weight) * torch.logspace(0, -1.5, 16)
    optimizer = Optimizer(weights, UpdateConfig(**settings))
    optimizer.param_groups[0]["lr"] = 0.01
    if allocate:
        optimizer.allocate()
    optimizer.step()
    return optimizer, weights


def test_muon_moves_a_matrix_downhill_by_about_the_rate_in_every_direction():
    matrix = stepped(optimizer="muon")[1][MATRIX]
    left, _, right = torch.linalg.svd(matrix.grad, full_matrices=False)
    assert matrix.square().mean().sqrt() == pytest.approx(0.01, rel=0.2)
    assert torch.cosine_similarity(matrix.flatten(), -(left @ right).flatten(), dim=0) > 0.97


@pytest.mark.parametrize(("rank", "same"), [(None, {NORM, EMBEDDING}), (4, set(SHAPES))])
def test_other_weights_and_adapters_get_adamw(rank, same):
    ours, plain = stepped(optimizer="muon", lora_rank=rank)[1], stepped()[1]
    assert {name for name in SHAPES if torch.equal(ours[name], plain[name])} == same


def test_every_weight_decays_alike():
    kept, decayed = (stepped(1.0, optimizer="muon", weight_decay=each)[1] for each in (0, 0.5))
    for name in SHAPES:
        assert torch.allclose(kept[name] - decayed[name], torch.tensor(0.005), atol=1e-6)


def test_state_made_beforehand_is_what_a_step_would_make():
    (early, ours), (late, theirs) = (stepped(allocate=a, optimizer="muon") for a in (True, False))
    for name in SHAPES:
        assert late.state[theirs[name]]
        torch.testing.assert_close(early.state[ours[name]], late.state[theirs[name]])


def test_muon_stands_still_when_every_group_ties():
    optimizer, weights = stepped(optimizer="muon")
    before = weights[MATRIX].clone()
    for weight in weights.values():
        weight.grad.zero_()
    optimizer.step()
    assert torch.equal(weights[MATRIX], before)
