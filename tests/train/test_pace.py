"""The estimate of a run's time, and the rate under a time limit, on a clock that the test moves."""

import logging
from types import SimpleNamespace

import pytest

from drgrpo.config.load import load_config
from drgrpo.train.checkpoints import Checkpoints
from drgrpo.train.pace import is_milestone

LINEAR = {"steps": 20, "update.schedule": "linear", "update.learning_rate": 1e-3}


@pytest.fixture
def timed_run(tiny_run, monkeypatch, caplog):
    """A step takes 10 s, but the first 100 and the second 30. A validation takes 25."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("drgrpo.train.run.time", clock)
    caplog.set_level(logging.INFO)

    def slow(completion_ids, trainer_state):
        validating = len(completion_ids) == 3
        clock.now += 25 if validating else {0: 100, 1: 30}.get(trainer_state.global_step, 10)
        return [ids[0] % 2 for ids in completion_ids]

    quick = {"rollout.max_new_tokens": 2, "train.checkpoint_every": 99}
    return lambda **changes: tiny_run(reward=slow, **LINEAR | quick | changes).metrics[1:]


def test_the_estimate_skips_the_warm_up_and_counts_validations(timed_run, caplog):
    rows = timed_run(**{"train.max_minutes": 8})  # 20 s more than it needs
    assert rows[-1]["seconds"] == 100 + 30 + 18 * 10 + 6 * 25
    assert {row["expected_seconds"] for row in rows[2:]} == {460}
    assert caplog.text.count("All 20 steps should take 0:07:40, with") == 7
    assert "set train.max_minutes" in caplog.text
    assert [row["learning_rate"] for row in rows] == [1e-3 * (1 - n / 20) for n in range(20)]


def test_a_limit_that_binds_takes_a_linear_rate_down_to_zero(timed_run, caplog):
    rows = timed_run(steps=1000, **{"train.max_minutes": 6})
    assert rows[-2]["seconds"] < 360 <= rows[-1]["seconds"]
    following = [1e-3 * (1 - row["seconds"] / 360) for row in rows[2:-1]]
    assert [row["learning_rate"] for row in rows[3:]] == pytest.approx(following)
    assert "train.max_minutes will end training first, at 0:06:00" in caplog.text


def test_under_a_limit_a_fifth_of_the_way_goes_by_the_clock():
    config = load_config({"steps": 1000, "train": {"max_minutes": 10}})
    rows = [{"step": step, "seconds": 11.0 * step, "expected_seconds": 11e3} for step in range(55)]
    assert [n for n in range(3, 55) if is_milestone(config, rows[: n + 1])] == [3, 11]


def test_a_slow_run_saves_by_the_clock(timed_run, monkeypatch):
    steps = []
    monkeypatch.setattr(Checkpoints, "save", lambda _, state, best: steps.append(state.step))
    timed_run(steps=9, **{"train.checkpoint_minutes": 1})
    assert steps == [1, 3, 7]  # at 125, 190 and 255 s
