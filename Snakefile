# Run `snakemake --cores 1 reproduce`, or name a stage or a file. See docs/workflow.md.

from drgrpo.stages.scheduling import Runs
from drgrpo.stages.table import STAGES
from drgrpo.stages.terminal import Terminal

runs = Runs(config, workflow)
terminal = Terminal(workflow, runs.main.run)


container: runs.main.container


rule reproduce:
    """Every stage, from the data to the report."""
    default_target: True
    input:
        f"results/{runs.main.run}/report/report.html",


include: "workflow/rules/files.smk"
include: "workflow/rules/stages.smk"


onstart:
    terminal.started()


onsuccess:
    terminal.succeeded()


onerror:
    terminal.failed()
