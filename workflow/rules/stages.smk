# Each stage has two rules. `train` is that of the configured run, and so can be named as a target.
# `train_other` serves a sweep's members, and any other run whose file is asked for.

import json
import re

# The data and the model come first, so that a wrong name never waits behind the timings.
PRIORITY = {"prepare_data": 2, "build_kernels": 1, "verify_kernels": 1, "train": 1}


wildcard_constraints:
    run=rf"(?!{re.escape(runs.main.run)}/)[^/]+",


for stage in STAGES:
    for name, run_name in ((stage, runs.main.run), (f"{stage}_other", "{run}")):
        on_gpu = "gpu" in STAGES[stage].shaped_by

        rule:
            name:
                name
            input:
                inputs(stage),
            output:
                list(outputs(stage, run_name)),
            log:
                f"results/{run_name}/logs/{stage}.log",
            priority: PRIORITY.get(stage, 0)
            # Every core too: work on the host beside a timing would skew it.
            threads: workflow.cores if on_gpu else 1
            resources:
                **runs.resources(stage, on_gpu),
            params:
                words=runs.arguments(stage),
            shell:
                "drgrpo {params.words:q}"

        workflow.get_rule(name).docstring = STAGES[stage].summary


rule publish:
    """Upload the run as it stands to W&B. It reruns no stage."""
    input:
        other_targets,
    log:
        f"results/{runs.main.run}/logs/publish.log",
    localrule: True
    params:
        run=runs.main.run,
        upload=f"wandb.upload={json.dumps(runs.main.wandb.upload)}",
    shell:
        "drgrpo publish {params.run:q} {params.upload:q}"
