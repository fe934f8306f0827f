"""What Snakemake runs, and when. test_jobs.py has the whole table of changes."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from drgrpo.workflow.stamps import read_stamp

KERNELS = {"build_kernels", "verify_kernels"}
TIMINGS = {"microbench", "time_baseline", "time_fused"}
ALL = {"prepare_data", *KERNELS, *TIMINGS, "train", "evaluate", "report"}
SETTINGS = ("--config", "gpu=A10G", "run=r")


@pytest.fixture
def ran(snakemake, tmp_path):
    """Runs Snakemake on stand-in stages, and returns those of the run `r` that ran."""
    command = tmp_path / "bin" / "drgrpo"
    command.write_text(f"#!{sys.executable}\n{Path(__file__).with_name('stand_in.py').read_text()}")
    command.chmod(0o755)

    def run(*targets, settings=(), **options):
        Path("ran").write_text("")
        snakemake(*targets, *SETTINGS, *settings, **options)
        lines = Path("ran").read_text().splitlines()
        return {line.removeprefix("r ") for line in lines}

    return run


def test_only_what_a_change_affects_runs_again_with_or_without_metadata(ran):
    assert ran() == ALL
    assert ran() == set()
    assert ran(settings=["wandb={project: other}"]) == set()
    assert ran(settings=["steps=7"]) == {"train", "evaluate", "report"}
    shutil.rmtree(".snakemake")
    assert ran(settings=["steps=7"]) == set()
    assert ran() == {"train", "evaluate", "report"}, "the first results have been overwritten"

    Path("results/r/evaluate/result").unlink()
    assert ran() == {"evaluate", "report"}
    assert ran("--force", "time_baseline") == {"time_baseline"}
    assert ran() == {"report"}
    assert ran("compare_peers") == {"compare_peers"}
    assert ran() == {"report"}


def test_the_report_and_the_upload_wait_for_what_is_asked_for_with_them(ran, snakemake):
    planned = snakemake("--dry-run", "publish", "reproduce", *SETTINGS)
    assert "rule publish:\n    input: results/r/report/.done-" in planned
    assert ran("report", "compare_peers") == {*ALL, "compare_peers"}
    assert ran() == set(), "the report already holds the peers"


def test_an_edit_reruns_its_stage_and_a_touch_nothing(ran, snakemake):
    source = snakemake.checkout / "src/drgrpo/data/generate.py"
    assert ran("prepare_data") == {"prepare_data"}
    source.touch()
    assert ran("prepare_data") == set()
    source.write_text(source.read_text() + "\n")
    assert ran("prepare_data") == {"prepare_data"}


def test_an_edit_during_a_run_neither_stops_it_nor_passes_for_the_planned_code(ran, snakemake):
    source = snakemake.checkout / "src/drgrpo/bench/micro.py"
    planned = source.read_text()
    snakemake.environment["EDIT_IN_VERIFY_KERNELS"] = str(source)
    assert ran("microbench") == {*KERNELS, "microbench"}
    source.write_text(planned)
    assert ran("microbench") == {"microbench"}


def test_the_same_command_carries_on_after_a_sigkill(ran):
    Path("kill-in-train").touch()
    assert ran("evaluate", succeeds=False) == {"prepare_data", *KERNELS}
    assert ran("evaluate") == {"train", "evaluate"}


def test_a_stage_whose_inputs_were_overwritten_is_not_taken_for_finished(ran):
    ran("verify_kernels")
    assert ran("build_kernels", settings=["kernels=torch"]) == {"build_kernels"}
    assert ran("verify_kernels") == KERNELS


def test_gpu_stages_never_overlap_even_with_cores_to_spare(ran, snakemake):
    snakemake.environment["HOLD_GPU_SECONDS"] = "0.3"
    assert ran("--max-threads=1", *TIMINGS, cores=8) == KERNELS | TIMINGS


def test_an_ablation_runs_each_loss_in_a_folder_of_its_own(ran):
    stages = ran("ablation", settings=["sweep={seeds: [3]}"], cores=2)
    assert {stage for stage in stages if stage.endswith(("evaluate", "ablation"))} == {
        "r.loss-dr_grpo.seed3 evaluate",
        "r.loss-grpo.seed3 evaluate",
        "ablation",
    }


def test_a_prompt_template_reaches_every_stage_as_text(ran):
    template = "{question}\n'$(touch hacked)' \\boxed{} {extra.unit} {{x}}"
    Path("task.json").write_text(json.dumps({"prompt": {"template": template}}))
    settings = ["sweep={seeds: [0]}", "--configfile", "task.json"]
    targets = ("reproduce", "compare_peers", "sweep", "ablation")
    assert ran(*targets, settings=settings) >= {*ALL, *targets[1:]}
    stamp = read_stamp(Path("results/r/prepare_data"))
    assert stamp.settings["prompt.template"] == template
    assert not Path("hacked").exists()


def test_a_typo_is_named_with_no_traceback(snakemake):
    output = snakemake("--config", "stpes=3", succeeds=False)
    assert "unknown setting stpes (did you mean steps?)" in output
    assert "Traceback" not in output


def test_the_data_and_the_model_are_tried_before_anything_is_timed(ran):
    Path("kill-in-train").touch()
    assert ran(succeeds=False, cores=2) == {"prepare_data", *KERNELS}
    assert Path("ran").read_text().startswith("r prepare_data")
