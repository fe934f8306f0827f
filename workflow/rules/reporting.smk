rule report:
    """Write headline.csv, the plots and the HTML report."""
    input:
        plan["report"].inputs,
    output:
        touch(plan["report"].stamp),
    log:
        plan["report"].log,
    params:
        settings=plan.arguments,
    shell:
        "drgrpo report {params.settings:q}"


rule publish:
    """Optional: upload the run as it stands to W&B. It reruns no stage."""
    input:
        plan.asked_for(),
    log:
        plan.config.folder("logs") / "publish.log",
    localrule: True
    params:
        run=lambda wildcards: plan.config.run,
    shell:
        "drgrpo publish {params.run:q} 2>&1 | tee {log:q}"
