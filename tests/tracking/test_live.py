"""Tracking with no key, checked by reading W&B's offline files back."""

import json
import socket
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from drgrpo.config import Config
from drgrpo.records.record import STAGE_ORDER, read_record
from drgrpo.tracking.client import SETTINGS, explain
from drgrpo.tracking.live import WandbTracker
from drgrpo.tracking.workspace import group

CORE = Path(find_spec("wandb").origin).with_name("bin") / "wandb-core"


class OfflineRun:
    def __init__(self, file):
        self.folder = file.parent
        command = [CORE, "leet", "inspect", "--no-observability", "--json"]
        command += ["--run-file", file, file.parents[1]]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        self.entries = [json.loads(line) for line in lines]
        (self.start,) = self.all("run")
        self.history = [entry["item"] for entry in self.all("history")]
        self.curve = [(row["step"], row["reward"]) for row in self.history if "reward" in row]
        self.summary = {k: v for entry in self.all("summary") for k, v in entry["update"].items()}
        self.exit_code = self.all("exit")[0]["exit_code"]

    def all(self, kind):
        return [entry[kind] for entry in self.entries if entry["type"] == kind]

    def file(self, name):
        return (self.folder / "files" / self.summary[f"{name}.path"]).read_bytes()

    def table(self, name):
        stored = json.loads(self.file(name))
        return [dict(zip(stored["columns"], row, strict=True)) for row in stored["data"]]


def offline_runs(run):
    return [OfflineRun(file) for file in run.rglob("*.wandb")]


def test_a_whole_reproduction_is_one_run_that_shows_everything(run, stages, made_up, server, capfd):
    stages.finish("prepare_data", "time_fused", "train", "report")

    (logged,) = offline_runs(run)
    assert (logged.start["display_name"], logged.exit_code) == ("made-up", 0)
    assert logged.curve == stages.curve
    assert any(metric.get("step_metric") == "step" for metric in logged.all("metric"))
    config = logged.start["config"]["update"]
    assert config["steps"] == 30
    assert config["provenance"].keys() == {path.parent.name for path in run.glob("*/record.json")}
    assert config["provenance"]["time_fused"]["hardware"]["gpu"] == "Made-up GPU"

    sample = {"question": made_up.question(7), "answer": "12", "completion": made_up.script}
    assert logged.table("samples") == [{"step": 1} | sample | {"reward": 0.0}]
    gained = logged.table("completions")[2]
    assert (gained["before"], gained["before_lenient"]) == ("Add them.\n#### 1", False)
    assert (gained["after"], gained["after_lenient"]) == ("Add them.\n#### 7", True)
    gain = read_record(run / "evaluate").details["gain"]
    assert logged.summary["gain"] == gain
    assert logged.summary["rollout/small/drgrpo"] == 0.5
    (figure,) = (row for row in logged.table("figures") if row["system"] == "generate")
    assert [figure[name] for name in ("value", "min", "max", "unit")] == [30, 27, 31, "ms per step"]
    ladder = [row["system"] for row in logged.table("rungs")]
    assert ladder == ["generate", "stock_graph", "generate_kernel_naive", "drgrpo"]
    assert logged.file("plots/ladder") == (run / "report/ladder.png").read_bytes()
    assert logged.file("report") == (run / "report/report.html").read_bytes()

    assert f'"{socket.gethostname()}"' not in json.dumps(logged.entries)
    assert capfd.readouterr() == ("", "")
    assert not server.asked


def test_a_failed_training_is_marked_so_and_its_resumption_leaves_one_whole_curve(run, stages):
    stages.interrupt(12)
    (logged,) = offline_runs(run)
    assert (logged.curve, logged.exit_code) == (stages.curve[:12], 1)
    assert len(logged.table("samples")) == 1

    stages.finish("train")
    (logged,) = offline_runs(run)
    assert (logged.curve, logged.exit_code) == (stages.curve, 0)


def test_another_training_is_another_run_without_the_earlier_scores(run, stages):
    stages.finish("evaluate")
    (file,) = run.rglob("*.wandb")
    content = file.read_bytes()
    stages.train_again()

    assert file.read_bytes() == content
    (later,) = (logged for logged in offline_runs(run) if logged.folder != file.parent)
    assert later.curve == [(1, 0.5)]
    assert later.history[0]["validation_reward"] == 0.25
    assert "rollout/small/drgrpo" in later.summary
    assert not [name for name in later.summary if name.startswith(("gain", "completions", "plots"))]


def test_a_programs_own_run_is_left_alone(run, stages):
    import wandb

    with wandb.init(mode="offline", dir="own", settings=SETTINGS | {"reinit": "default"}) as own:
        stages.finish("train")
        assert wandb.run is own
        own.log({"step": 1, "reward": 7})
    assert [logged.curve for logged in offline_runs(Path("own"))] == [[(1, 7)]]
    assert [logged.curve for logged in offline_runs(run)] == [stages.curve]


@pytest.mark.parametrize(
    ("stage", "mode", "variables"),
    [
        ("train", "disabled", {"WANDB_PROJECT": "team/grpo"}),
        ("train", "auto", {"WANDB_MODE": "disabled"}),
        *((stage, "auto", {}) for stage in STAGE_ORDER[: STAGE_ORDER.index("train")]),
    ],
)
def test_a_stage_that_need_not_talk_to_wandb_starts_nothing(
    run, made_up, monkeypatch, caplog, stage, mode, variables
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with WandbTracker(Config(run=made_up.config.run, wandb={"mode": mode}), stage) as tracker:
        tracker.metrics(1, {"reward": 0.5})
        tracker.finish()
    assert not (run / "wandb").exists()
    assert not caplog.messages


def test_no_stage_imports_wandb(python):
    script = (
        "import sys, drgrpo.tracking.live, drgrpo.tracking.publish; print('wandb' in sys.modules)"
    )
    assert python(script).stdout == "False\n"


def test_two_runs_of_one_name_get_their_own_groups(tmp_path):
    assert group(tmp_path / "a/gpu") == group(tmp_path / "a/gpu") != group(tmp_path / "b/gpu")


def test_an_error_that_quotes_the_key_is_logged_without_it(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "hunter2\n")
    assert explain(ValueError("bad key\nhunter2")) == "bad key [key]"
