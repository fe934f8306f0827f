"""TRL with vLLM in its own process, which is how TRL's users train."""

from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from trl.generation import vllm_generation

from drgrpo.bench.peers import vllm_settings
from drgrpo.bench.result import Result
from drgrpo.bench.timing import Task, Timing
from drgrpo.bench.trl_step import Work, make_trainer, trl_step


def trl_vllm(timing: Timing) -> Result:
    return trl_step(timing, _make_trainer)


def _make_trainer(model: Any, task: Task, work: Work) -> Any:
    length = max(map(len, work.prompts)) + task.new_tokens
    start_vllm = vllm_generation.LLM

    def with_our_settings(**from_trl: Any) -> Any:
        """GRPOConfig has no place for these."""
        # vLLM would open a store that listens on every interface, for this one process.
        backend = "nccl" if model.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return start_vllm(**from_trl | vllm_settings(task, length))

    with TemporaryDirectory() as folder, patch.object(vllm_generation, "LLM", with_our_settings):
        model.save_pretrained(folder)
        model.name_or_path = folder  # where vLLM loads it from
        return make_trainer(
            model,
            task,
            work,
            use_vllm=True,
            vllm_mode="colocate",
            vllm_enable_sleep_mode=False,
            vllm_importance_sampling_correction=False,
            generation_kwargs={
                "stop_token_ids": work.eos_ids,
                "ignore_eos": not work.eos_ids,
                "detokenize": False,  # TRL decodes the tokens itself
            },
        )
