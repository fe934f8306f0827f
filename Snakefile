# Run `snakemake --cores 1 reproduce`, or name a stage or a file. See docs/workflow.md.

from drgrpo.stages.scheduling import Runs
from drgrpo.stages.terminal import Terminal

runs = Runs(config, workflow)
terminal = Terminal(workflow, runs.main.run)


container: runs.main.container


wildcard_constraints:
    run=r"[^/]+",


rule reproduce:
    """Every stage, from the data to the report."""
    default_target: True
    input:
        f"results/{runs.main.run}/report/report.html",


# Outputs are marked `update`, so that a finished one stays until its successor is whole.
# Priorities put the data and the model first, so that a wrong name never waits behind the timings.
include: "workflow/rules/common.smk"
include: "workflow/rules/kernels.smk"
include: "workflow/rules/training.smk"
include: "workflow/rules/timing.smk"
include: "workflow/rules/sweeps.smk"
include: "workflow/rules/reporting.smk"


onstart:
    runs.announce_timings()
    terminal.started()


onsuccess:
    terminal.succeeded()


onerror:
    terminal.failed()
