"""Starting W&B without a prompt, a long wait or a report to any other host."""

import os
from typing import Any

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it has no setting

SETTINGS: dict[str, Any] = {
    "reinit": "create_new",  # a program that calls `fit` keeps its own run
    "silent": True,
    "symlink": False,
    # Left alone, W&B waits out an outage for hours. The live curves still do, in the background.
    "init_timeout": 20,
    "finish_timeout": 60,
    "finish_timeout_raises": True,
    "x_graphql_timeout_seconds": 20,
    "x_graphql_retry_max": 2,
    "x_file_transfer_retry_max": 4,
    # The record already says what ran and where. W&B's own probes would add host and user names,
    # poll the GPU while it is in use, and ask the cloud's metadata service.
    "console": "off",
    "disable_git": True,
    "host": "",
    "label_disable": True,
    "sagemaker_disable": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def log_in() -> bool:
    """False with no key. Raises when the key is refused or the server does not answer."""
    import wandb

    return wandb.login(prompt=False, verify=True)


def explain(error: Exception) -> str:
    """One line for a log, without the key."""
    text = " ".join(str(error).split()) or type(error).__name__
    if key := os.environ.get("WANDB_API_KEY", "").strip():
        text = text.replace(key, "[key]")
    return text[:300]
