"""What users stored with each release opens whole."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from project import TINY, contents, drgrpo_here, snakemake, started, unpack_stored
from safetensors.torch import load_file

import drgrpo as package
from drgrpo.audit.export import export
from drgrpo.audit.findings import audit
from drgrpo.config.files import read_yaml
from drgrpo.config.load import DEFAULTS, flatten, read_settings
from drgrpo.data import read_problems
from drgrpo.data.prompts import encode_prompts
from drgrpo.model.loading import load_model
from drgrpo.records import migrate
from drgrpo.records.files import digest, read_rows
from drgrpo.records.record import current_records, read_record, seal_of
from drgrpo.report.page import render
from drgrpo.report.results import Results
from drgrpo.stages.changes import changes
from drgrpo.stages.running import run_stage
from drgrpo.stages.settings import resolve
from drgrpo.stages.table import STAGES


def only(release):
    return pytest.mark.parametrize("stored", [release], indirect=True)


@pytest.fixture(autouse=True, params=["b91ca9c", "92c1667"])
def stored(monkeypatch, request):
    monkeypatch.setattr("drgrpo.train.loop.default_device", lambda: torch.device("cpu"))
    unpack_stored(request.param)


def tiny(run, **more):
    return resolve(read_settings(Path("tiny.yaml")) | {"run": run, "gpu": None} | more, True).config


def reseal(folder, **fields):
    path = Path(folder, "record.json")
    record = json.loads(path.read_text()) | fields
    path.write_text(json.dumps(record | {"seal": seal_of(record)}))


def assert_the_released_weights(run):
    """Bit for bit on the CPU that made them. Another kind rounds otherwise."""
    ours, theirs, start = (
        torch.cat(
            [w.flatten() for _, w in sorted(load_file(f"{folder}/model.safetensors").items())]
        )
        for folder in (f"results/{run}/train/model", "results/finished/train/model", "model")
    )
    assert (ours - theirs).norm() < 1e-2 * (theirs - start).norm()


def test_a_stored_run_is_scored_as_it_was_evaluated():
    scored = package.score("finished", "results/finished/prepare_data/test.jsonl")
    assert scored.summary["rewards"].keys() >= {"reward", "reward/low_ids"}
    for name in ("before.jsonl", "after.jsonl") * (not torch.cuda.is_available()):
        ours, theirs = (
            [row["completion"] for row in read_rows(folder / name)]
            for folder in (scored.folder, Path("results/finished/evaluate"))
        )
        assert ours == theirs
    assert audit("results/finished") == []


def test_a_run_and_its_export_open_and_pass_their_audit():
    assert audit("results/finished") == audit("export") == []
    export(Path("results/finished"), Path("export"))
    assert audit("export") == []
    assert len(read_problems("results/finished/prepare_data/train.jsonl")) == 24
    load_model("results/finished/train/model")
    rows = {line.split()[0]: line for line in drgrpo_here("runs").splitlines()}
    assert "finished" in rows["finished"].removeprefix("finished")
    assert "2 of 4  stopped" in rows["stopped"]
    assert "trained" in rows["python"]


def test_a_run_stays_finished_however_it_is_named():
    Path("sums.csv").write_bytes(Path("problems.csv").read_bytes())
    for config in (
        resolve({"run": "finished", "gpu": None}).config,
        tiny("finished"),
        tiny("finished", model="model/", data="sums.csv"),
    ):
        assert not [s for s in STAGES if config.folder(s).exists() and changes(config, s)]
    assert changes(tiny("gpu", preset="gpu"), "train") == []


def test_a_report_is_made_again_and_nothing_else():
    before = contents("results/finished/train")
    Path("results/finished/prepare_data/record.json").touch()  # as a copy of the folder might
    shutil.rmtree("results/finished/report")
    assert started(snakemake(*TINY, "--config", "run=finished")) == ["report"]
    assert contents("results/finished/train") == before
    assert audit("results/finished") == []
    assert changes(resolve({"run": "finished", "gpu": None}).config, "evaluate") == []


@only("92c1667")
def test_what_differed_from_its_preset_counts_as_given():
    given = resolve({"run": "lora"}).given
    assert {"steps", "update.lora_rank", "update.learning_rate"} <= given
    assert not {"prompt.template", "reward.checker", "rollout.temperature"} & given
    assert (
        changes(resolve(read_settings(Path("results/lora/config.yaml")), True).config, "train")
        == []
    )


@only("92c1667")
def test_a_default_that_changes_leaves_its_old_value_with_the_presets():
    noted = read_yaml(Path(migrate.__file__).with_name("presets-0.2.yaml"))[0]["defaults"]
    names = migrate.settings(dict(flatten(read_record(Path("results/finished/train")).config)))
    assert digest({name: (DEFAULTS | noted)[name] for name in names})[:16] == "555cd00abb566478"


@only("92c1667")
def test_nothing_that_the_gpu_preset_set_counts_as_given():
    tuned = {"update.extremes": 4, "update.entropy_target": 0.45, "train.pass_at": 4}
    assert not tuned.keys() & migrate.run_state(Path("new"), {"preset": "gpu"} | tuned)["given"]


@only("92c1667")
def test_an_adapter_audits_and_its_checkpoint_resumes(monkeypatch):
    monkeypatch.setenv("FAIL_AT", "1")  # a step that the checkpoint holds already
    run_stage(tiny("lora-stopped", **{"update.lora_rank": 2}), "train")
    assert audit("results/lora") == audit("results/lora-stopped") == []


@only("92c1667")
def test_a_stopped_fit_resumes(monkeypatch):
    monkeypatch.setenv("FAIL_AT", "1")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    runpy.run_path("stopped_fit.py")
    assert audit("results/python-stopped") == []


@only("b91ca9c")
def test_an_unfinished_run_keeps_the_recipe_that_it_began_with():
    shutil.rmtree("results/gpu/train")
    for given in ({"run": "gpu"}, read_settings(Path("tiny.yaml")) | {"preset": "gpu"}):
        update = resolve(given).config.update
        assert (update.extremes, update.entropy_bonus, update.warmup_steps) == (None, 0, 0)


def test_a_run_still_notices_an_edit_to_the_users_files():
    assert changes(tiny("finished"), "train") == []
    Path("mine.py").write_text(Path("mine.py").read_text().replace("100", "50"))
    assert changes(tiny("finished"), "train") == ["the rewards' files"]


def test_the_same_settings_give_the_same_weights():
    for stage in ("prepare_data", "train"):
        run_stage(tiny("finished").model_copy(update={"run": "new"}), stage)
    assert_the_released_weights("new")


def test_a_checkpoint_resumes(monkeypatch):
    monkeypatch.setenv("FAIL_AT", "1")  # a step that the checkpoint holds already
    run_stage(tiny("stopped"), "train")
    assert_the_released_weights("stopped")
    assert audit("results/stopped") == []


@only("b91ca9c")
def test_a_checkpoint_resumes_although_its_prompts_are_now_split_otherwise(monkeypatch):
    monkeypatch.setattr(
        "drgrpo.train.loop.encode_prompts",
        lambda *given: [[7, *ids] for ids in encode_prompts(*given)],
    )
    monkeypatch.setenv("FAIL_AT", "1")
    run_stage(tiny("stopped"), "train")
    assert "Resuming from" in Path("results/stopped/logs/train.log").read_text()


def test_fit_keeps_the_earlier_model():
    before = contents("results/python")
    shutil.rmtree("results/finished")
    package.fit([{"question": "?", "answer": 2}], model="model", steps=1, seed=1)
    assert contents("results/python/replaced/1") == before


@only("92c1667")
def test_preparing_worked_solutions_again_retrains_nothing(monkeypatch):
    rows = [f"What is {n} + 1?,One more. #### {n + 1}\n" for n in range(30)]
    Path("worked.csv").write_text("".join(["question,answer\n", *rows]))
    config = tiny("worked", data="worked.csv", reward={})
    with monkeypatch.context() as then:
        then.setattr("drgrpo.data.problem.OPTIONAL", ("messages",))
        run_stage(config, "prepare_data")
    reseal("results/worked/prepare_data", format=1)
    monkeypatch.setattr("drgrpo.stages.running.changes", lambda *_: [])
    before = contents("results/worked/prepare_data")
    run_stage(config, "prepare_data")
    assert contents("results/worked/prepare_data") == before


@only("92c1667")
def test_a_run_with_the_grader_off_shows_no_accuracy():
    folder = Path("results/finished")
    config = read_record(folder / "evaluate").config
    reseal(folder / "evaluate", config=config | {"reward": config["reward"] | {"correct": 0}})
    results = Results(folder, current_records(folder))
    assert results.scores_in_words[0].name == "reward"
    assert "Test accuracy" not in render(results)
    assert drgrpo_here("runs").count("test accuracy") == 1  # that of the run `lora`


@only("92c1667")
def test_fit_on_other_problems_takes_todays_defaults():
    package.fit([{"question": "?", "answer": 2}], model="model", steps=0)
    assert read_record(Path("results/python/train")).config["reward"]["cut_off"] == "auto"
