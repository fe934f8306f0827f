# These take every core as well as the GPU: work on the host beside them would skew the timings.
# Their figures are in their records.


rule microbench:
    """Time the kernels alone."""
    input:
        rules.verify_kernels.output.record,
    output:
        record=update("results/{run}/microbench/record.json"),
    log:
        "results/{run}/logs/microbench.log",
    threads: workflow.cores
    resources:
        gpu=runs.gpus,
    params:
        settings=runs.arguments("microbench"),
    shell:
        "drgrpo microbench {params.settings:q}"


rule time_baseline:
    """Time rollouts that use none of our kernels."""
    input:
        trained_model_if_ragged,
    output:
        record=update("results/{run}/time_baseline/record.json"),
    log:
        "results/{run}/logs/time_baseline.log",
    threads: workflow.cores
    resources:
        gpu=runs.gpus,
    params:
        settings=runs.arguments("time_baseline"),
    shell:
        "drgrpo time_baseline {params.settings:q}"


rule time_fused:
    """Time rollouts and training steps with our kernels."""
    input:
        rules.verify_kernels.output.record,
        trained_model_if_ragged,
    output:
        record=update("results/{run}/time_fused/record.json"),
    log:
        "results/{run}/logs/time_fused.log",
    threads: workflow.cores
    resources:
        gpu=runs.gpus,
    params:
        settings=runs.arguments("time_fused"),
    shell:
        "drgrpo time_fused {params.settings:q}"


rule compare_peers:
    """Optional: time vLLM, TRL and generate_batch."""
    input:
        trained_model_if_ragged,
    output:
        record=update("results/{run}/compare_peers/record.json"),
    log:
        "results/{run}/logs/compare_peers.log",
    threads: workflow.cores
    resources:
        gpu=runs.gpus,
    params:
        settings=runs.arguments("compare_peers"),
    shell:
        "drgrpo compare_peers {params.settings:q}"
