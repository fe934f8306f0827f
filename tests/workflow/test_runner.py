import logging
import subprocess
import sys
from pathlib import Path

import pytest

from drgrpo.errors import UserError
from drgrpo.records.outcome import Outcome
from drgrpo.records.record import read_record
from drgrpo.workflow import checks, runner
from drgrpo.workflow.jobs import Run
from drgrpo.workflow.runner import run_job, run_with_upstream
from drgrpo.workflow.stamps import read_stamp

A10G = {"gpu": "A10G", "run": "r"}
CPU = {"gpu": None, "run": "r"}


@pytest.fixture
def ran(monkeypatch):
    """The stages that have run. Each only writes a file, on whichever GPU its config names."""
    names = []

    def stage(job, tracker):
        names.append(job.name)
        logging.getLogger("drgrpo.stage").info("working on [bold]%s", job.name)
        if tracker:
            (job.folder / "result").write_text(job.name)
        return Outcome(details={"name": job.name})

    monkeypatch.setattr(runner, "_call", stage)
    monkeypatch.setattr(runner, "check_gpu", lambda config, who: None)
    return names


def test_a_stage_leaves_a_log_a_record_and_a_stamp(ran, capsys):
    job = Run(CPU | {"steps": 3})["train"]
    run_with_upstream(job)
    record = read_record(job.folder)
    assert (record.details, list(record.outputs)) == ({"name": "train"}, ["result"])
    assert record.upstream == ["prepare_data", "verify_kernels"]
    assert record.settings["steps"] == 3
    assert "data" not in record.settings
    assert job.stamp.exists()
    assert "working on [bold]train" in capsys.readouterr().err
    assert "working on [bold]train" in job.log.read_text()
    assert "working on [bold]prepare_data" not in job.log.read_text()


def test_upstream_runs_only_what_is_out_of_date(ran):
    run_with_upstream(Run(CPU)["evaluate"])
    assert ran == ["prepare_data", "build_kernels", "verify_kernels", "train", "evaluate"]
    ran.clear()
    run_with_upstream(Run(CPU)["evaluate"])
    run_with_upstream(Run(CPU | {"seed": 1})["evaluate"])
    assert ran == ["train", "evaluate"]


def test_upstream_reruns_what_follows_a_stage_that_was_run_again(ran):
    run_with_upstream(Run(CPU)["verify_kernels"])
    run_job(Run(CPU | {"wandb.project": "again"})["build_kernels"])
    run_with_upstream(Run(CPU)["verify_kernels"])
    assert ran == 2 * ["build_kernels", "verify_kernels"]


def test_results_of_other_settings_are_not_used(ran):
    run_with_upstream(Run(CPU | {"steps": 3})["train"])
    with pytest.raises(UserError, match="results/r/train was made with other values of steps"):
        run_job(Run(CPU | {"steps": 4})["evaluate"])


def test_a_model_trained_on_another_gpu_can_be_evaluated_but_stays_out_of_date(ran):
    run_with_upstream(Run(A10G)["train"])
    job = Run(CPU | {"preset": "gpu"})["evaluate"]
    run_job(job)
    assert "on another GPU" in job.log.read_text()
    assert read_stamp(job.folder)
    assert not job.is_current


@pytest.mark.parametrize("stage", ["train", "microbench", "time_fused"])
def test_kernels_must_have_been_verified_on_this_gpu(ran, stage):
    run_job(Run(A10G)["prepare_data"])
    with pytest.raises(UserError, match="not passed verify_kernels on this A10G"):
        run_job(Run(A10G)[stage])
    run_with_upstream(Run(A10G | {"gpu": "H100"})["verify_kernels"])
    with pytest.raises(UserError, match="not passed verify_kernels on this A10G"):
        run_job(Run(A10G)[stage])
    run_with_upstream(Run(A10G)["verify_kernels"])
    run_job(Run(A10G)[stage])
    assert ran.count(stage) == 1


def test_a_skipped_verification_is_no_pass(ran, monkeypatch):
    monkeypatch.setattr(runner, "_call", lambda job, tracker: Outcome(skipped="not today"))
    with pytest.raises(UserError, match="not passed verify_kernels"):
        run_with_upstream(Run(A10G)["microbench"])


@pytest.mark.parametrize("overrides", [CPU, A10G | {"kernels": "torch"}])
def test_the_references_need_no_verification(ran, overrides):
    run_job(Run(overrides)["prepare_data"])
    run_job(Run(overrides)["train"])
    assert ran == ["prepare_data", "train"]


@pytest.mark.parametrize("writes", [False, True])
def test_a_failure_withdraws_the_last_result_only_if_it_changed_a_file(ran, monkeypatch, writes):
    good = Run(CPU)["prepare_data"]
    run_job(good)

    def fail(job, tracker):
        if writes:
            (job.folder / "half-written").touch()
        raise ZeroDivisionError("a bug")

    monkeypatch.setattr(runner, "_call", fail)
    with pytest.raises(ZeroDivisionError):
        run_job(Run(CPU | {"data": "typo"})["prepare_data"])
    assert good.is_current != writes
    assert "Traceback" in good.log.read_text()


def test_a_running_stage_cannot_be_started_again(ran, monkeypatch):
    def start_again(job, tracker):
        command = "from drgrpo.cli import main; main()"
        second = subprocess.run(
            [sys.executable, "-c", command, job.name, "run=r"], capture_output=True, text=True
        )
        assert "prepare_data is already running in results/r" in second.stderr
        return Outcome()

    monkeypatch.setattr(runner, "_call", start_again)
    run_job(Run(CPU)["prepare_data"])
    assert Run(CPU)["prepare_data"].is_current


def test_only_the_first_rank_keeps_records(ran, monkeypatch):
    run_job(Run(CPU)["prepare_data"])
    monkeypatch.setenv("RANK", "1")
    run_job(Run(CPU)["train"])
    assert ran == ["prepare_data", "train"]
    assert not list(Path("results/r").rglob("train*"))


@pytest.mark.parametrize(
    ("planned", "found", "message"),
    [
        ("A100", None, "sees no GPU"),
        ("A100", "NVIDIA H100", "sees NVIDIA H100"),
        (None, "NVIDIA H100", "sees NVIDIA H100"),
        ("h100", "NVIDIA H100", "cannot use the NVIDIA H100"),
    ],
)
def test_a_stage_never_runs_quietly_on_another_device(monkeypatch, planned, found, message):
    monkeypatch.setattr(checks, "gpu_name", lambda: found)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(UserError, match=message):
        run_job(Run({"gpu": planned})["time_baseline"])


def test_checkpoints_outlive_an_interrupted_upload_but_not_a_finished_stage(
    tiny_model_folder, monkeypatch
):
    def interrupted(tracker, record):
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "check_gpu", lambda config, who: None)
    tiny = {"model": str(tiny_model_folder), "steps": 2, "train.checkpoint_every": 1}
    tiny |= {"dataset.validation_size": 1, "rollout": {"prompts": 1, "max_new_tokens": 2}}
    run = Run(CPU | tiny | {"kernels": "torch"})
    run_job(run["prepare_data"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("drgrpo.tracking.live.WandbTracker.finish", interrupted)
        run_job(run["train"])
    run_job(run["train"])
    assert "Resuming from" in run["train"].log.read_text()
    assert not list(run.config.folder("checkpoints").iterdir())
