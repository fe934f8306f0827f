rule sweep:
    """Optional: train and evaluate every combination of sweep.settings and sweep.seeds."""
    input:
        members_of("sweep"),
    output:
        summary=update(report("results/{run}/sweep/summary.csv", category="Sweeps")),
        runs=update("results/{run}/sweep/runs.csv"),
        curves=update(report("results/{run}/sweep/curves.png", category="Sweeps")),
        record=update("results/{run}/sweep/record.json"),
    log:
        "results/{run}/logs/sweep.log",
    params:
        settings=runs.arguments("sweep"),
    shell:
        "drgrpo sweep {params.settings:q}"


rule ablation:
    """Optional: Dr. GRPO against GRPO, from the same start and seeds."""
    input:
        members_of("ablation"),
    output:
        summary=update(report("results/{run}/ablation/summary.csv", category="Sweeps")),
        runs=update("results/{run}/ablation/runs.csv"),
        curves=update(report("results/{run}/ablation/curves.png", category="Sweeps")),
        record=update("results/{run}/ablation/record.json"),
    log:
        "results/{run}/logs/ablation.log",
    params:
        settings=runs.arguments("ablation"),
    shell:
        "drgrpo ablation {params.settings:q}"
