rule prepare_data:
    """Read, check and split the problems."""
    input:
        users_data,
    output:
        train=update("results/{run}/prepare_data/train.jsonl"),
        validation=update("results/{run}/prepare_data/validation.jsonl"),
        test=update("results/{run}/prepare_data/test.jsonl"),
        record=update("results/{run}/prepare_data/record.json"),
    log:
        "results/{run}/logs/prepare_data.log",
    priority: 2
    params:
        settings=runs.arguments("prepare_data"),
    shell:
        "drgrpo prepare_data {params.settings:q}"


rule train:
    """Train, carrying on from the last checkpoint."""
    input:
        rules.prepare_data.output.train,
        rules.prepare_data.output.validation,
        rules.verify_kernels.output.record,
        users_functions,
    output:
        model=update(directory("results/{run}/train/model")),
        metrics=update(report("results/{run}/train/metrics.jsonl", category="Training")),
        samples=update("results/{run}/train/samples.jsonl"),
        record=update("results/{run}/train/record.json"),
    log:
        "results/{run}/logs/train.log",
    priority: 1
    threads: workflow.cores
    resources:
        gpu=runs.gpus,
    params:
        settings=runs.arguments("train"),
    shell:
        "drgrpo train {params.settings:q}"


rule evaluate:
    """Score the test split before and after training."""
    input:
        rules.prepare_data.output.test,
        rules.train.output.model,
        rules.verify_kernels.output.record,
    output:
        before=update("results/{run}/evaluate/before.jsonl"),
        after=update("results/{run}/evaluate/after.jsonl"),
        record=update("results/{run}/evaluate/record.json"),
    log:
        "results/{run}/logs/evaluate.log",
    threads: workflow.cores
    resources:
        gpu=runs.gpus,
    params:
        settings=runs.arguments("evaluate"),
    shell:
        "drgrpo evaluate {params.settings:q}"
