# Run `snakemake --cores 1 reproduce`, or name one stage. See docs/workflow.md.
#
# Each rule's output is a stamp whose name holds a key of the stage's code, settings and inputs.
# src/drgrpo/workflow/stages.py says what goes into each key, and which stage needs which.

import re

from drgrpo.workflow.plan import Plan

plan = Plan(config, workflow)


container: plan.config.container


rule reproduce:
    """Every stage, from the data to the report."""
    default_target: True
    input:
        plan["report"].stamp,
        plan["report"].inputs,


# Priorities put the data and the model first, so that a wrong name never waits behind the timings.
include: "workflow/rules/kernels.smk"
include: "workflow/rules/timing.smk"
include: "workflow/rules/training.smk"
include: "workflow/rules/reporting.smk"
include: "workflow/rules/sweeps.smk"


onsuccess:
    print(plan.whereabouts())
