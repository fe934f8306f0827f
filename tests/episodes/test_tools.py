"""Tools and environments from the outside, on a tiny model that calls them at random."""

import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import drgrpo
from drgrpo import UserError

PROBLEMS = [{"prompt": [{"role": "user", "content": "?" * n}], "answer": 4, "n": n} for n in (1, 2)]
SETTINGS = {
    "preset": "gpu",
    "steps": 2,
    "rollout": {"prompts": 2, "group_size": 6, "max_new_tokens": 90, "temperature": 1},
    "update": {"learning_rate": 1e-4, "extremes": 2, "kl": 0.01},
    "train": {"checkpoint_every": 1, "pass_at": 2},
}


def double(number: int) -> int:
    """Doubles it.

    Args:
        number: Any.
    """
    return 2 * number


class Ledger:
    """SQLite refuses any thread but the one that connected."""

    def __init__(self):
        self._database = sqlite3.connect(":memory:")
        self._database.execute("create table calls (number)")

    def reset(self, n, **row):
        self._database.execute("delete from calls")
        self.secret = random.randrange(1000)
        return f" {n} {self.secret}"

    def double(self, number: int) -> int:
        """Doubles it.

        Args:
            number: Any.
        """
        self._database.execute("insert into calls values (?)", [number])
        return 2 * number

    def get_reward(self):
        return self._database.execute("select count(*) from calls").fetchone()[0]


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_an_environment_written_for_trl_trains_on_its_own_thread(caller):
    seen = []

    def watch(prompts, completions, environments, **_):
        seen.extend(zip(prompts, completions, [e.secret for e in environments], strict=True))
        return [None] * len(prompts)

    before = set(threading.enumerate())
    given = {"environment_factory": Ledger, "rewards": [watch]}
    trained = drgrpo.fit(PROBLEMS, model=caller, **given, **SETTINGS)
    for prompt, _, secret in seen:
        assert prompt[-1]["content"].endswith(f" {secret}")
    secrets = [secret for *_, secret in seen]
    assert [len({*secrets[at : at + 6]}) for at in (0, 6, 12, 18)] == [1] * 4
    assert len({*secrets}) == 4

    call, result, *_ = next(said for _, said, _ in seen if len(said) > 2)
    number = call["tool_calls"][0]["function"]["arguments"]["number"]
    assert result == {"role": "tool", "name": "double", "content": str(2 * number)}
    for row in trained.metrics:
        assert row["reward/Ledger"] == row["calls"] > 0 == row["failures_raised"]
        assert row["turns"] > 1
        assert row["logprob_gap"] < 1e-4

    with pytest.raises(UserError, match="with tools or an environment"):
        drgrpo.score(trained, PROBLEMS, rewards=[watch])
    scored = drgrpo.score(trained, PROBLEMS, **given)
    for row in rows(scored.folder / "after.jsonl"):
        assert row["rewards"]["Ledger"] == row["counts"]["calls"]
        assert [t for t in row["transcript"] if t["role"] == "assistant"][-1]["content"] == row[
            "completion"
        ]
    for thread in {thread for thread in threading.enumerate() if thread.name == "episode"} - before:
        thread.join(5)
        assert not thread.is_alive()


def test_environments_may_set_the_problems_and_differ_within_a_group(caller):
    dice, prompts_seen = random.Random(0), []

    class Game:
        def reset(self):
            return "?" * dice.randrange(1, 9)

        def reply(self, text):
            return "More." if "2" in text else None

    def short(prompts, completions, **_):
        prompts_seen.extend(prompts)
        return [-len(text) for text in completions]

    lora = {"update.lora_rank": 2}
    trained = drgrpo.fit(
        environment_factory=Game, rewards=[short], model=caller, **SETTINGS, **lora
    )
    assert len({*prompts_seen[:6]}) > 1
    for row in trained.metrics:
        assert row["turns"] > 1 and row["calls"] == 0
        assert row["logprob_gap"] < 1e-4  # so each row was trained on its own prompt


def run(model, dies_at=None):
    def on_step(row):
        if row["step"] == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)

    given = {"environment_factory": Ledger, "validation": PROBLEMS, "on_step": on_step}
    drgrpo.fit(PROBLEMS, model=model, **given, **SETTINGS | {"steps": 3})


def test_a_killed_run_resumes_bit_for_bit(caller, outputs, tmp_path, monkeypatch, caplog):
    assert subprocess.run([sys.executable, __file__, caller]).returncode == -signal.SIGKILL
    with caplog.at_level("INFO"):
        run(caller)
    assert "after step 1" in caplog.text
    (tmp_path / "unbroken").mkdir()
    monkeypatch.chdir(tmp_path / "unbroken")
    run(caller)
    assert outputs(tmp_path) == outputs(tmp_path / "unbroken")
    assert all("validation_calls" in outputs(tmp_path)["metrics"][step] for step in (0, 3))


if __name__ == "__main__":
    run(sys.argv[1], dies_at=2)
