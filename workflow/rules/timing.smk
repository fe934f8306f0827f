# These take every core as well as the GPU: work on the host beside them would skew the timings.


rule microbench:
    """Time the kernels alone."""
    input:
        plan["microbench"].inputs,
    output:
        touch(plan["microbench"].stamp),
    log:
        plan["microbench"].log,
    threads: workflow.cores
    resources:
        gpu=plan.gpus,
    params:
        settings=plan.arguments,
    shell:
        "drgrpo microbench {params.settings:q}"


rule time_baseline:
    """Time rollouts that use none of our kernels."""
    input:
        plan["time_baseline"].inputs,
    output:
        touch(plan["time_baseline"].stamp),
    log:
        plan["time_baseline"].log,
    threads: workflow.cores
    resources:
        gpu=plan.gpus,
    params:
        settings=plan.arguments,
    shell:
        "drgrpo time_baseline {params.settings:q}"


rule time_fused:
    """Time rollouts and training steps with our kernels."""
    input:
        plan["time_fused"].inputs,
    output:
        touch(plan["time_fused"].stamp),
    log:
        plan["time_fused"].log,
    threads: workflow.cores
    resources:
        gpu=plan.gpus,
    params:
        settings=plan.arguments,
    shell:
        "drgrpo time_fused {params.settings:q}"


rule compare_peers:
    """Optional: time vLLM, TRL and generate_batch."""
    input:
        plan["compare_peers"].inputs,
    output:
        touch(plan["compare_peers"].stamp),
    log:
        plan["compare_peers"].log,
    threads: workflow.cores
    resources:
        gpu=plan.gpus,
    params:
        settings=plan.arguments,
    shell:
        "drgrpo compare_peers {params.settings:q}"
