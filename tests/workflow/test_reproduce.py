"""The whole workflow, with nothing stood in for, on a tiny model."""

import csv
import subprocess
from pathlib import Path

import yaml

from drgrpo.audit.findings import audit
from drgrpo.records.record import read_run

TINY_RUN = {
    "steps": 2,
    "dataset": {"validation_size": 4, "test_size": 4, "generated_train_size": 32},
    "rollout": {"prompts": 2, "group_size": 2, "max_new_tokens": 8},
    "evaluation": {"max_new_tokens": 8},
}


def test_reproduce_runs_every_stage_once_and_passes_its_audit(snakemake, tiny_model_folder):
    Path("tiny.yaml").write_text(yaml.safe_dump(TINY_RUN | {"model": str(tiny_model_folder)}))
    snakemake.environment |= {"CUDA_VISIBLE_DEVICES": "", "WANDB_MODE": "offline"}

    output = snakemake("reproduce", "--configfile", "tiny.yaml")
    run = Path("results/cpu")
    for path in (run / "report/report.html", run / "train/model"):
        assert path.exists()
        assert str(path) in output
    records = read_run(run)
    skipped = {stage for stage, record in records.items() if record.skipped}
    assert skipped == {"verify_kernels", "microbench", "time_baseline", "time_fused"}
    assert set(records) - skipped == {
        "prepare_data",
        "build_kernels",
        "train",
        "evaluate",
        "report",
    }
    assert {log.stem for log in run.glob("logs/*.log")} == set(records)
    assert len(list(run.rglob("*.wandb"))) == len(records)
    assert audit(run) == []
    assert "Nothing to be done" in snakemake("reproduce", "--configfile", "tiny.yaml")

    for command in (["keep", "cpu"], ["audit", "results/reference"]):
        subprocess.run(["drgrpo", *command], env=snakemake.environment, check=True)
    with Path("results/reference/headline.csv").open() as file:
        assert {row["system"] for row in csv.DictReader(file)} == {"before", "after"}
