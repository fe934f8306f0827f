rule build_kernels:
    """Compile the kernels, for the card that is present if there is one."""
    output:
        touch(plan["build_kernels"].stamp),
    log:
        plan["build_kernels"].log,
    priority: 1
    threads: workflow.cores
    resources:
        gpu=plan.gpus,
    params:
        settings=plan.arguments,
    shell:
        "drgrpo build_kernels {params.settings:q}"


rule verify_kernels:
    """Check the kernels against fp64 on this GPU."""
    input:
        plan["verify_kernels"].inputs,
    output:
        touch(plan["verify_kernels"].stamp),
    log:
        plan["verify_kernels"].log,
    priority: 1
    threads: workflow.cores
    resources:
        gpu=plan.gpus,
    params:
        settings=plan.arguments,
    shell:
        "drgrpo verify_kernels {params.settings:q}"
