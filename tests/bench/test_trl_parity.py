"""Our loss and gradient against TRL's GRPOTrainer, on one batch with ragged rows."""

import pytest
import torch

from drgrpo import objective
from drgrpo.bench.timing import Task, left_padded
from drgrpo.config.update import UpdateConfig
from drgrpo.rollout import Rollout
from drgrpo.update.losses import Objective
from drgrpo.update.plan import Passes
from drgrpo.update.updater import Updater
from drgrpo.update.weights import FullWeights

pytest.importorskip("trl")

TASK = Task(name="tiny", prompts=[[5, 6, 7, 8], [9], [10, 11]], group_size=2, new_tokens=7)
LENGTHS = torch.tensor([7, 1, 3, 5, 2, 4])
REWARDS = torch.tensor([[1.0, 0.0], [0.5, 0.5], [0.1, 1.0]])
TOKENS = torch.randint(3, 320, (6, 7), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(7) < LENGTHS[:, None]
ADVANTAGES = objective.group_advantages(REWARDS).flatten()


def trl_loss_and_gradient(model, old_logprobs=None, **settings):
    from drgrpo.bench.trl_step import make_trainer

    trainer = make_trainer(model, TASK)
    vars(trainer).update(settings, current_gradient_accumulation_steps=1)
    trainer.args.steps_per_generation = 1
    prompts, prompt_mask = left_padded(TASK.row_prompts())
    batch = {
        "prompt_ids": prompts,
        "prompt_mask": prompt_mask,
        "completion_ids": TOKENS,
        "completion_mask": MASK.int(),
        "num_items_in_batch": MASK.sum(),
        "advantages": ADVANTAGES,
        "old_per_token_logps": old_logprobs,
    }
    loss = trainer.compute_loss(model.train(), batch)
    loss.backward()
    return loss, gradient(model)


def gradient(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


def logprobs_row_by_row(model):
    rows = []
    for prompt, tokens in zip(TASK.row_prompts(), TOKENS, strict=True):
        logits = model(torch.cat([torch.tensor(prompt), tokens[:-1]])[None]).logits[0, -7:]
        rows.append(logits.log_softmax(1)[torch.arange(7), tokens])
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("name", "clips", "trl"),
    [
        ("dr_grpo", (0.2, None), {}),
        ("grpo", (0.2, None), {"loss_type": "grpo"}),
        ("dapo", (0.2, 0.28), {"loss_type": "dapo", "epsilon_high": 0.28}),
        ("cispo", (0.2, 0.1), {"loss_type": "cispo", "epsilon_high": 1.1}),
        (
            "gspo",
            (0.03, 0.04),
            {
                "loss_type": "grpo",
                "importance_sampling_level": "sequence",
                "epsilon_low": 0.03,
                "epsilon_high": 0.04,
            },
        ),
    ],
)
def test_each_loss_and_its_gradient_equal_trls_with_tokens_clipped(tiny_model, name, clips, trl):
    model = tiny_model()
    logprobs = logprobs_row_by_row(model)
    old = logprobs.detach() + 0.3 * torch.randn(6, 7)
    ratios = (logprobs - old).exp()[MASK]
    assert ratios.min() < 0.8 < 1.2 < ratios.max()
    loss = Objective(UpdateConfig(loss=name)).loss(
        logprobs, old, ADVANTAGES, MASK, TASK.new_tokens, *clips
    )
    loss.backward()
    expected = trl_loss_and_gradient(tiny_model(), old, **trl)
    torch.testing.assert_close((loss, gradient(model)), expected, atol=1e-5, rtol=1e-4)


def test_the_packed_updates_gradient_equals_trls(tiny_model):
    model = tiny_model()
    settings = UpdateConfig(gradient_clip=1e9)
    rollout = Rollout(
        TOKENS, logprobs_row_by_row(model).detach(), LENGTHS, LENGTHS < 7, LENGTHS < 0
    )
    weights = FullWeights(model, torch.float32)
    Updater(weights, Objective(settings), 320, 1.0, False, Passes(12)).step(
        TASK.prompts, rollout, REWARDS
    )
    _, expected = trl_loss_and_gradient(tiny_model())
    assert min(float(part.abs().max()) for part in expected.values()) > 1e-4
    torch.testing.assert_close(gradient(model), expected, atol=1e-5, rtol=1e-4)
