# What each stage leaves in results/RUN/STAGE/ beside its record.json, and what it waits for.

SUMMARY = ["summary.csv", "runs.csv", "curves.png"]
OUTPUTS = {
    "prepare_data": ["train.jsonl", "validation.jsonl", "test.jsonl"],
    "train": ["model", "metrics.jsonl", "samples.jsonl"],
    "evaluate": ["before.jsonl", "after.jsonl"],
    "sweep": SUMMARY,
    "ablation": SUMMARY,
    "report": ["report.html", "headline.csv", "learning.png"],
}
REPORTED = {"metrics.jsonl", "summary.csv", "curves.png", *OUTPUTS["report"]}
REPRODUCED = ["evaluate", "verify_kernels", "microbench", "time_baseline", "time_fused"]


def outputs(stage, run):
    """Marked `update`, so that a finished one stays until its successor is whole."""
    for name in [*OUTPUTS.get(stage, []), "record.json"]:
        path = f"results/{run}/{stage}/{name}"
        path = directory(path) if name == "model" else path
        yield update(report(path, category=stage) if name in REPORTED else path)


def inputs(stage):
    def records(wildcards):
        settings = runs.of(wildcards).config
        folders = reported(settings) if stage == "report" else STAGES[stage].reads(settings)
        return [*(folder / "record.json" for folder in folders), *runs.due(settings, stage)]

    return records


def reported(settings):
    """Peers are timed again whenever we are, but a sweep is never redone unasked."""
    optional = {"compare_peers", "sweep", "ablation"} & {*workflow.dag_settings.targets}
    if (settings.folder("compare_peers") / "record.json").exists():
        optional.add("compare_peers")
    return map(settings.folder, [*REPRODUCED, *sorted(optional)])


def other_targets(wildcards):
    """So that `snakemake reproduce publish` uploads last."""
    stages = {"report" if name == "reproduce" else name for name in workflow.dag_settings.targets}
    return [runs.main.folder(stage) / "record.json" for stage in STAGES if stage in stages]
