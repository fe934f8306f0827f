rule report:
    """Write headline.csv, the plots and the HTML report."""
    input:
        rules.train.output.metrics,
        rules.train.output.samples,
        rules.evaluate.output,
        rules.verify_kernels.output.record,
        rules.microbench.output.record,
        rules.time_baseline.output.record,
        rules.time_fused.output.record,
        optional_stages,
    output:
        page=update(report("results/{run}/report/report.html", category="Results")),
        headline=update(report("results/{run}/report/headline.csv", category="Results")),
        learning=update(report("results/{run}/report/learning.png", category="Results")),
        record=update("results/{run}/report/record.json"),
    log:
        "results/{run}/logs/report.log",
    params:
        settings=runs.arguments("report"),
    shell:
        "drgrpo report {params.settings:q}"


rule publish:
    """Optional: upload the run as it stands to W&B. It reruns no stage."""
    input:
        other_targets,
    log:
        f"results/{runs.main.run}/logs/publish.log",
    localrule: True
    params:
        run=runs.main.run,
    shell:
        "drgrpo publish {params.run:q}"
