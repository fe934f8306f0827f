rule prepare_data:
    """Read, check and split the problems."""
    output:
        touch(plan["prepare_data"].stamp),
    log:
        plan["prepare_data"].log,
    priority: 2
    params:
        settings=plan.arguments,
    shell:
        "drgrpo prepare_data {params.settings:q}"


rule train:
    """Train, carrying on from the last checkpoint."""
    input:
        plan["train"].inputs,
    output:
        touch(plan["train"].stamp),
    log:
        plan["train"].log,
    priority: 1
    threads: workflow.cores
    resources:
        gpu=plan.gpus,
    params:
        settings=plan.arguments,
    shell:
        "drgrpo train {params.settings:q}"


rule evaluate:
    """Score the test split before and after training."""
    input:
        plan["evaluate"].inputs,
    output:
        touch(plan["evaluate"].stamp),
    log:
        plan["evaluate"].log,
    threads: workflow.cores
    resources:
        gpu=plan.gpus,
    params:
        settings=plan.arguments,
    shell:
        "drgrpo evaluate {params.settings:q}"
