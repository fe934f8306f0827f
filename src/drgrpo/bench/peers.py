"""Other engines' rollouts: vLLM, and transformers' continuous batching."""

from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from drgrpo.bench.floors import BF16_BYTES
from drgrpo.bench.result import Result
from drgrpo.bench.rollouts import measure
from drgrpo.bench.timing import Sample, Sampler, Task, Timing
from drgrpo.model.shape import Shape


def vllm_settings(task: Task, length: int) -> dict[str, Any]:
    """For rows of up to `length` tokens, prompt included."""
    token_bytes = Shape.of(task.architecture()).cache_values_per_token * BF16_BYTES
    room = int((task.cache_gib or 0) * 2**30) or task.rows * (length + 64) * token_bytes
    return {
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "max_model_len": length + 1,
        "max_num_seqs": task.rows,
        # By default, every row at full length. vLLM's own estimate needs the GPU to itself.
        "kv_cache_memory_bytes": room,
        "gpu_memory_utilization": 0.05,
    }


def vllm(timing: Timing) -> Result:
    """Without log-probs and without detokenising, which is vLLM at its fastest."""
    from vllm import LLM, SamplingParams

    task = timing.task
    length = max(map(len, task.prompts)) + task.new_tokens
    with TemporaryDirectory() as folder:
        # The same weights as every other system's, so that its output can be checked.
        task.load().save_pretrained(folder)
        torch.cuda.empty_cache()
        llm = LLM(folder, **vllm_settings(task, length))
    # No seed for each request: that would make vLLM draw row by row.
    sampling = partial(
        SamplingParams,
        temperature=1.0,
        stop_token_ids=task.eos_ids,
        ignore_eos=not task.eos_ids,
        detokenize=False,
    )
    # A row with its own length is its own request, and shares its prompt through the prefix cache.
    asked = task.row_prompts() if task.lengths else task.prompts
    prompts = [{"prompt_token_ids": prompt} for prompt in asked]

    def sample(new_tokens: int, seed: int) -> Sample:
        each = [sampling(max_tokens=limit) for limit in task.limits(new_tokens)]
        wanted = each or sampling(n=task.group_size, max_tokens=new_tokens)
        # A trainer's weights change between rollouts, so no prompt is left in the cache.
        llm.reset_prefix_cache()
        requests = llm.generate(prompts, wanted, use_tqdm=False)
        return Sample.of([row.token_ids for request in requests for row in request.outputs])

    return measure(timing, lambda: sample, explained=False)


def generate_batch(timing: Timing) -> Result:
    task = timing.task
    # cuDNN attention makes a plan for every key length that the batch passes through.
    torch.backends.cuda.enable_cudnn_sdp(False)

    def build() -> Sampler:
        model = task.load()
        sampling = GenerationConfig(
            do_sample=True, max_new_tokens=task.new_tokens, eos_token_id=-1, pad_token_id=0
        )
        block = ContinuousBatchingConfig.block_size or ContinuousBatchingConfig.page_size
        blocks_per_row = (max(map(len, task.prompts)) + task.new_tokens) // block + 2
        batching = ContinuousBatchingConfig(
            num_blocks=task.rows * blocks_per_row,
            max_batch_tokens=2048,
            use_cuda_graph=True,
            # Graphs are captured for padded sizes, and the default padding dwarfs a small batch.
            q_padding_interval_size=task.rows,
            kv_padding_interval_size=32 * task.rows,
        )

        def sample(new_tokens: int, seed: int) -> Sample:
            outputs = model.generate_batch(
                task.row_prompts(),
                sampling,
                batching,
                max_new_tokens=new_tokens,
                persistent_manager=True,
            )
            return Sample.of([output.generated_tokens for output in outputs.values()])

        return sample

    return measure(timing, build, explained=False)
