from dataclasses import replace

import pytest
import torch

from drgrpo.update.extremes import keep_extremes

NAN = float("nan")


@pytest.mark.parametrize(
    ("rewards", "members"),
    [
        ([3, 0, 5, 1, 4, 2], [1, 3, 4, 2]),
        ([0, 0, 1, 0, 0, 0], [0, 1, 5, 2]),
        ([1, 1, 1, 1, 1, 1], [0, 1, 4, 5]),
        ([NAN, 3, 0, 5, 1, 4], [2, 4, 5, 3]),
        ([NAN, NAN, 1, NAN, 0, NAN], [4, 2, 0, 1]),
    ],
)
def test_a_group_keeps_its_worst_and_best_and_one_with_no_verdict_only_to_fill_up(
    random_batch, rewards, members
):
    _, rollout, table = random_batch(groups=2, group_size=6)
    table[1] = torch.tensor(rewards)
    rollout = replace(rollout, given=rollout.tokens < 100)
    prompts, kept, kept_rewards = keep_extremes([[row] for row in range(12)], rollout, table, 2)
    assert prompts[4:] == [[6 + member] for member in members]
    torch.testing.assert_close(kept_rewards[1], table[1, members], equal_nan=True)
    for name, whole in vars(rollout).items():
        torch.testing.assert_close(getattr(kept, name)[4:], whole[6:][members], equal_nan=True)


def test_a_group_that_is_no_larger_trains_as_it_is(tiny_run, unbroken, outputs, tmp_path):
    tiny_run(**{"update.extremes": 2})
    assert outputs(tmp_path) == outputs(unbroken)


def test_the_advantage_sees_the_extremes_and_the_metrics_every_completion(
    tiny_run, unbroken, outputs
):
    seen = []

    def advantage(rewards):
        seen.append(rewards)
        return rewards - rewards.mean(dim=1, keepdim=True)

    trained = tiny_run(steps=1, advantage=advantage, **{"update.extremes": 1})
    (rewards,) = seen
    assert rewards.shape == (4, 2)
    first = outputs(unbroken)["metrics"][1]
    assert (rewards[:, 0] < rewards[:, 1]).float().mean() == first["mixed_share"] > 0
    assert trained.metrics[1]["reward"] == first["reward"]
