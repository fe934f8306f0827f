"""What a run stores of its settings, and what a later command makes of them."""

import shutil
from pathlib import Path

import pytest
from idle import BASE

from drgrpo.audit.findings import audit
from drgrpo.config import load
from drgrpo.records.outcome import Outcome
from drgrpo.records.stored import read_stored
from drgrpo.stages.changes import changes
from drgrpo.stages.running import run_stage
from drgrpo.stages.runs import list_runs
from drgrpo.stages.settings import member_of, resolve

FILE = Path("results/r/config.yaml")


def config_of(whole=False, **given):
    return resolve({"run": "r"} | given, whole).config


def test_a_command_lays_its_settings_over_the_runs_unless_it_describes_a_whole_one(idle):
    idle("prepare_data", "train", kernels="torch", seed=5)
    idle("time_baseline", seed=6, **{"bench.repeats": 2})
    config = config_of(steps=3)
    assert (config.seed, config.steps, config.bench.repeats, config.gpu) == (5, 3, 2, "A10G")
    assert config_of(model="someone/else").seed == 5
    assert config_of(whole=True).seed == config_of(preset="gpu").seed == 0


def test_a_bare_command_means_the_default_run_as_it_is(idle, monkeypatch):
    monkeypatch.setattr(load, "gpu_name", lambda: "A10G")
    idle("prepare_data", "train", run="gpu", kernels="torch")
    config = resolve({}).config
    assert (config.model, config.data) == ("model", "problems.csv")
    assert changes(config, "train") == []


@pytest.mark.parametrize("whole", [False, True])
def test_resolved_values_outlast_new_defaults_until_the_model_or_data_changes(
    idle, monkeypatch, whole
):
    idle("prepare_data", "train", kernels="torch")
    monkeypatch.setitem(load.DEFAULTS, "update.clip", 0.5)
    Path("other.csv").write_text("other")
    Path("model").rename("tiny")
    given = BASE | {"kernels": "torch", "model": "tiny"}
    for change, clip in [
        ({}, 0.2),
        ({"data": "./problems.csv", "steps": 7}, 0.2),
        ({"data": "other.csv"}, 0.5),
        ({"model": "someone/else"}, 0.5),
        ({"preset": "cpu"}, 0.5),
    ]:
        assert config_of(whole, **given | change).update.clip == clip, change


def test_another_model_gets_its_own_recipe_but_for_what_the_user_gave(idle):
    idle("prepare_data", **{"rollout.max_new_tokens": 512})  # which is also the preset's
    config = config_of(model="HuggingFaceTB/SmolLM2-360M-Instruct")
    assert (config.update.learning_rate, config.rollout.max_new_tokens) == (3.5e-5, 512)


def test_a_setting_that_is_newer_than_a_run_retrains_nothing(idle):
    idle("prepare_data", "train", kernels="torch", **{"update.entropy_target": None})
    stored = read_stored(FILE.parent)
    del stored.resolved["update.entropy_target"]
    stored.given.remove("update.entropy_target")
    stored.write(FILE.parent)
    assert changes(config_of(), "train") == []


@pytest.mark.parametrize(("rate", "with_lora"), [({}, 3e-5), ({"learning_rate": 3e-6}, 3e-6)])
def test_switching_to_lora_changes_the_rate_unless_it_was_given(idle, rate, with_lora):
    idle("prepare_data", update=rate)
    assert config_of(update={"lora_rank": 2}).update.learning_rate == with_lora


def test_an_edit_of_the_runs_file_lasts_and_does_not_reach_the_run_that_it_replaces(idle):
    idle("prepare_data", "train", kernels="torch", steps=4)
    before = FILE.read_text()
    FILE.write_text(before.replace("steps: 4", "steps: 6").replace("  seed: 0", "  seed: 2"))
    run_stage(config_of(seed=9), "prepare_data")
    config = config_of()
    assert (config.steps, config.dataset.seed, config.seed) == (6, 2, 0)
    assert Path("results/r/replaced/1/config.yaml").read_text() == before


@pytest.mark.parametrize(
    ("varied", "rate"),
    [({"model": "smollm2"}, 3e-6), ({"update.lora_rank": 2}, 3e-6), ({"preset": "cpu"}, 2e-5)],
)
def test_a_sweeps_member_is_the_same_when_the_sweep_is_remembered(idle, varied, rate):
    idle("prepare_data")
    first, later = (
        member_of(resolve(given), varied | {"run": "r.seed0"}).config
        for given in (BASE, {"run": "r"})
    )
    assert first == later
    assert (first.update.learning_rate, first.data) == (rate, "problems.csv")


def test_the_evaluations_cap_follows_a_later_or_a_swept_cap_of_training(idle):
    idle("prepare_data")
    longer = {"rollout.max_new_tokens": 4096}
    member = member_of(resolve({"run": "r"}), longer | {"run": "r.seed0"}).config
    assert config_of(**longer).evaluation.max_new_tokens == 4096
    assert member.evaluation.max_new_tokens == 4096


@pytest.mark.parametrize("start", ["~", "{home}"])
def test_the_home_folder_is_in_no_file_of_a_run(idle, monkeypatch, start):
    monkeypatch.setenv("HOME", home := str(Path.cwd()))
    start = start.format(home=home)
    paths = {"model": f"{start}/model", "data": f"{start}/problems.csv"}
    paths["reward.functions"] = [f"{start}/mine.py:brief"]
    found = Outcome(details={"source": f"read from {home}/problems.csv"})
    monkeypatch.setattr("drgrpo.stages.running.pkgutil.resolve_name", lambda _: lambda *_: found)
    idle("prepare_data", "train", kernels="torch", **paths)
    files = [path for path in FILE.parent.rglob("*") if path.suffix in (".json", ".yaml")]
    assert not [file for file in files if home in file.read_text()]
    assert "model: ~/model" in FILE.read_text()
    assert changes(config_of(), "train") == []


def test_the_audit_and_the_list_are_not_misled_by_an_edit_of_the_runs_file(idle):
    idle("prepare_data", "train", kernels="torch", **{"update.learning_rate": 1e-5})
    before = [fault for fault in audit(FILE.parent) if "config.yaml" in fault]
    text = FILE.read_text().replace("1.0e-05", "1e-5").replace("project: drgrpo", "project: mine")
    FILE.write_text(text.replace("model: model", "model: someone/else"))
    after = [fault for fault in audit(FILE.parent) if "config.yaml" in fault]
    assert before == []
    assert {fault.partition(",")[0] for fault in after} == {"config.yaml gives model=someone/else"}
    assert [row[1] for row in list_runs()] == ["model"]


@pytest.mark.parametrize(
    "deleted", [["report"], ["evaluate", "report"], ["train", "evaluate", "report"]]
)
def test_a_run_whose_last_stages_were_deleted_fails_its_audit(idle, deleted):
    idle("prepare_data", "train", "evaluate", "report", kernels="torch")
    for stage in deleted:
        shutil.rmtree(FILE.parent / stage)
    faults = [fault for fault in audit(FILE.parent) if "has been deleted" in fault]
    assert [fault.split()[0] for fault in faults] == deleted
