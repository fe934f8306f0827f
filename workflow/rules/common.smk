# The inputs that depend on a run's settings, or on what was asked for.

from drgrpo.config.sweep import variants
from drgrpo.config.task_files import data_files, objective_files, reward_files


# A user's files are `ancient` because they count by their content, not by their time.
def users_data(wildcards):
    return ancient(data_files(runs[wildcards.run].data))


def users_functions(wildcards):
    settings = runs[wildcards.run]
    return ancient([*reward_files(settings.reward), *objective_files(settings.update)])


def trained_model_if_ragged(wildcards):
    if "ragged" not in runs[wildcards.run].bench.workloads:
        return []
    return expand([*rules.train.output, rules.prepare_data.output.validation], **wildcards)


def members_of(stage):
    def results(wildcards):
        members = [member.run for member in variants(runs[wildcards.run], stage)]
        return expand([rules.train.output.metrics, rules.evaluate.output.record], run=members)

    return results


def optional_stages(wildcards):
    """Peers are timed again whenever we are, but a sweep is never redone unasked."""
    wanted = runs.targets & {"compare_peers", "sweep", "ablation"}
    if Path(rules.compare_peers.output.record.format(**wildcards)).exists():
        wanted.add("compare_peers")
    return expand("results/{run}/{stage}/record.json", stage=sorted(wanted), **wildcards)


def other_targets(wildcards):
    """So that `snakemake reproduce publish` uploads last."""
    stages = {"report" if name == "reproduce" else name for name in runs.targets} & runs.stages
    return expand("results/{run}/{stage}/record.json", run=runs.main.run, stage=sorted(stages))
