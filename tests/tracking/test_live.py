"""Tracking with no key, checked by reading W&B's offline files back."""

import json
import socket
from pathlib import Path

import pytest

from drgrpo.config import Config
from drgrpo.tracking.client import Workspace, explain
from drgrpo.tracking.live import track

PRELUDE = """
from drgrpo.config import Config
from drgrpo.records.record import read_record
from drgrpo.tracking.live import track

config = Config(run="made-up", steps=30)
"""
READ_BACK = """
import subprocess, sys
subprocess.run([sys.executable, "-m", "wandb", "leet", "inspect", "--json", {file!r}], check=True)
"""


class OfflineRun:
    def __init__(self, file, python):
        self.folder = file.parent
        lines = python(READ_BACK.format(file=str(file))).stdout.splitlines()
        self.entries = [json.loads(line) for line in lines]
        (self.start,) = self.all("run")
        self.history = [entry["item"] for entry in self.all("history")]
        self.summary = {k: v for entry in self.all("summary") for k, v in entry["update"].items()}

    def all(self, kind):
        return [entry[kind] for entry in self.entries if entry["type"] == kind]

    def table(self, name):
        stored = json.loads((self.folder / "files" / self.summary[f"{name}.path"]).read_text())
        return [dict(zip(stored["columns"], row, strict=True)) for row in stored["data"]]


def offline_runs(run, python):
    runs = [OfflineRun(file, python) for file in run.glob("wandb/offline-run-*/*.wandb")]
    return {each.start["job_type"]: each for each in runs}


def test_with_no_key_each_stage_is_an_offline_run_in_one_group(run, python, made_up):
    done = python(
        PRELUDE
        + """
with track(config, "train") as tracker:
    tracker.metrics(1, {"reward": 0.5})
    tracker.metrics(2, {"reward": 0.75})
    tracker.table("samples", 1, [{"completion": "four", "reward": 1.0}])
    tracker.finish(read_record(config.folder("train")))
for stage in ("time_fused", "report"):
    with track(config, stage) as tracker:
        tracker.finish(read_record(config.folder(stage)))
"""
    )
    assert done.stdout + done.stderr == ""
    runs = offline_runs(run, python)
    assert {each.start["run_group"] for each in runs.values()} == {Workspace(run).group}
    train, timing, report = (runs[stage] for stage in ("train", "time_fused", "report"))

    assert train.start["config"]["update"]["steps"] == 30
    assert train.all("config")[-1]["update"]["provenance"]["hardware"]["gpu"] == "Made-up GPU"
    rewards = [(row["step"], row["reward"]) for row in train.history if "reward" in row]
    assert rewards[:2] == [(1, 0.5), (2, 0.75)]
    assert [step for step, _ in rewards] == list(range(1, 31))
    assert any(metric.get("step_metric") == "step" for metric in train.all("metric"))
    assert train.table("samples") == [{"completion": "four", "reward": 1.0}]
    assert train.table("completions/all_samples")[0]["completion"] == made_up.script
    assert train.all("exit")[0]["exit_code"] == 0

    assert timing.summary["rollout/small/drgrpo"] == 0.5
    assert [row["system"] for row in timing.table("rungs")] == ["generate_kernel_naive", "drgrpo"]
    plot = report.folder / "files" / report.summary["plots/ladder.path"]
    assert plot.read_bytes() == (run / "report/ladder.png").read_bytes()

    assert f'"{socket.gethostname()}"' not in json.dumps(train.entries)
    assert not [path for path in Path("home").rglob("*") if path.is_file()]


def test_a_stage_that_fails_keeps_its_error_and_its_run_is_marked_failed(made_up, python):
    script = """
try:
    with track(config, "train") as tracker:
        tracker.metrics(1, {"reward": 0.5})
        raise KeyError("the stage's own")
except KeyError as error:
    print(error)
"""
    assert "the stage's own" in python(PRELUDE + script).stdout
    (train,) = offline_runs(Path("results/made-up"), python).values()
    assert train.history[0]["reward"] == 0.5
    assert train.all("exit")[0]["exit_code"] == 1


def test_training_outlives_the_death_of_wandbs_process(run, python):
    script = """
import psutil
with track(config, "train") as tracker:
    tracker.metrics(1, {"reward": 0.5})
    (service,) = psutil.Process().children()
    service.kill()
    for step in range(2, 200):
        tracker.metrics(step, {"reward": 0.5})
    tracker.finish(read_record(config.folder("train")))
print("trained")
"""
    done = python(PRELUDE + script)
    assert done.stdout == "trained\n"
    assert done.stderr.count("W&B stopped logging this stage") == 1


@pytest.mark.parametrize(
    ("mode", "variables"),
    [("disabled", {}), ("auto", {"WANDB_MODE": "disabled"}), ("auto", {"RANK": "1"})],
)
def test_tracking_that_is_off_starts_nothing(made_up, monkeypatch, mode, variables):
    started = []
    monkeypatch.setattr("drgrpo.tracking.live.WandbTracker._start", started.append)
    monkeypatch.delenv("WANDB_MODE", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with track(Config(wandb={"mode": mode}), "train") as tracker:
        tracker.metrics(1, {"reward": 0.5})
    assert not started


def test_two_runs_of_one_name_get_their_own_groups(tmp_path):
    first, second = (Workspace(tmp_path / machine / "gpu") for machine in "ab")
    assert first.group == Workspace(tmp_path / "a" / "gpu").group != second.group


def test_an_error_that_quotes_the_key_is_logged_without_it(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "hunter2\n")
    assert explain(ValueError("bad key\nhunter2")) == "bad key [key]"
