"""What users stored with the first release opens whole."""

import shutil
from pathlib import Path

import pytest
import torch
from drgrpo.stages.remembered import with_remembered
from project import TINY, contents, drgrpo, planned, snakemake, started, unpack_stored
from safetensors.torch import load_file

import drgrpo as package
from drgrpo.audit.export import export
from drgrpo.audit.findings import audit
from drgrpo.config.load import load_config, read_settings
from drgrpo.data import read_problems
from drgrpo.data.prompts import encode_prompts
from drgrpo.model.loading import load_model
from drgrpo.stages.changes import changes
from drgrpo.stages.running import run_stage


@pytest.fixture(autouse=True)
def stored(monkeypatch):
    monkeypatch.setattr("drgrpo.train.loop.default_device", lambda: torch.device("cpu"))
    unpack_stored()


def tiny(run):
    return load_config(read_settings(Path("tiny.yaml")) | {"run": run, "gpu": None})


def assert_the_released_weights(run):
    """Bit for bit on the CPU that made them. Another kind rounds otherwise."""
    ours, theirs, start = (
        torch.cat(
            [w.flatten() for _, w in sorted(load_file(f"{folder}/model.safetensors").items())]
        )
        for folder in (f"results/{run}/train/model", "results/finished/train/model", "model")
    )
    assert (ours - theirs).norm() < 1e-2 * (theirs - start).norm()


def test_a_run_and_its_export_open_and_pass_their_audit():
    assert audit("results/finished") == audit("export") == []
    export(Path("results/finished"), Path("export"))
    assert audit("export") == []
    assert len(read_problems("results/finished/prepare_data/train.jsonl")) == 24
    load_model("results/finished/train/model")
    rows = {line.split()[0]: line for line in drgrpo("runs").splitlines()}
    assert "finished" in rows["finished"].removeprefix("finished")
    assert "2 of 4  stopped" in rows["stopped"]
    assert "trained" in rows["python"]


def test_a_run_with_only_stamps_is_finished():
    before = contents("results/finished")
    assert planned(*TINY, "--config", "run=finished") == set()
    assert planned("train", *TINY, "--config", "preset=gpu") == set(), "its defaults have changed"
    (Path("results/finished/prepare_data/train.jsonl")).touch()  # as a copy of the folder might
    assert started(snakemake("--config", "run=finished")) == []
    assert contents("results/finished") == before


def test_an_unfinished_run_keeps_the_recipe_that_it_began_with():
    shutil.rmtree("results/gpu/train")
    for given in ({"run": "gpu"}, read_settings(Path("tiny.yaml")) | {"preset": "gpu"}):
        update = load_config(with_remembered(given)).update
        assert (update.extremes, update.entropy_bonus, update.warmup_steps) == (None, 0, 0)


def test_a_stamped_run_still_notices_an_edit_to_the_users_files():
    assert changes(tiny("finished"), "train") == []
    Path("mine.py").write_text(Path("mine.py").read_text().replace("100", "50"))
    assert changes(tiny("finished"), "train") == ["the rewards' files"]


def test_the_same_settings_give_the_same_weights():
    for stage in ("prepare_data", "train"):
        run_stage(tiny("new"), stage)
    assert_the_released_weights("new")


def test_a_checkpoint_resumes(monkeypatch):
    monkeypatch.setenv("FAIL_AT", "1")  # a step that the checkpoint holds already
    run_stage(tiny("stopped"), "train")
    assert_the_released_weights("stopped")
    assert audit("results/stopped") == []


def test_a_checkpoint_resumes_although_its_prompts_are_now_split_otherwise(monkeypatch):
    monkeypatch.setattr(
        "drgrpo.train.loop.encode_prompts",
        lambda *given: [[7, *ids] for ids in encode_prompts(*given)],
    )
    monkeypatch.setenv("FAIL_AT", "1")
    run_stage(tiny("stopped"), "train")
    assert "Resuming from" in Path("results/stopped/logs/train.log").read_text()


def test_fit_keeps_a_model_that_has_no_record():
    before = contents("results/python")
    shutil.rmtree("results/finished")
    package.fit([{"question": "?", "answer": 2}], model="model", steps=1, seed=1)
    assert contents("results/python/replaced/1") == before
