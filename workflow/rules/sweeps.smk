rule sweep:
    """Optional: train and evaluate every combination of sweep.settings and sweep.seeds."""
    input:
        plan["sweep"].inputs,
    output:
        touch(plan["sweep"].stamp),
    log:
        plan["sweep"].log,
    params:
        settings=plan.arguments,
    shell:
        "drgrpo sweep {params.settings:q}"


rule ablation:
    """Optional: Dr. GRPO against GRPO, from the same start and seeds."""
    input:
        plan["ablation"].inputs,
    output:
        touch(plan["ablation"].stamp),
    log:
        plan["ablation"].log,
    params:
        settings=plan.arguments,
    shell:
        "drgrpo ablation {params.settings:q}"


rule variant:
    """One stage of one run of a sweep or an ablation."""
    input:
        lambda wildcards: plan.variant(wildcards).inputs,
    output:
        touch("results/{run}/{stage}/.done-{key}"),
    log:
        "results/{run}/logs/{stage}-{key}.log",
    wildcard_constraints:
        run=rf"{re.escape(plan.config.run)}\.[^/]+",
    threads: lambda wildcards: workflow.cores if plan.variant(wildcards).stage.uses_gpu else 1
    resources:
        gpu=lambda wildcards: plan.gpus * plan.variant(wildcards).stage.uses_gpu,
    params:
        settings=lambda wildcards: plan.variant(wildcards).run.arguments,
    shell:
        "drgrpo {wildcards.stage} {params.settings:q} 2>&1 | tee -i {log:q}"
