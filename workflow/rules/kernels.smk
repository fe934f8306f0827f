rule build_kernels:
    """Compile the kernels. The record lists the libraries, which depend on the model and card."""
    output:
        record=update("results/{run}/build_kernels/record.json"),
    log:
        "results/{run}/logs/build_kernels.log",
    priority: 1
    threads: workflow.cores
    resources:
        gpu=runs.gpus,
    params:
        settings=runs.arguments("build_kernels"),
    shell:
        "drgrpo build_kernels {params.settings:q}"


rule verify_kernels:
    """Check the kernels against fp64 on this GPU."""
    input:
        rules.build_kernels.output.record,
    output:
        record=update("results/{run}/verify_kernels/record.json"),
    log:
        "results/{run}/logs/verify_kernels.log",
    priority: 1
    threads: workflow.cores
    resources:
        gpu=runs.gpus,
    params:
        settings=runs.arguments("verify_kernels"),
    shell:
        "drgrpo verify_kernels {params.settings:q}"
