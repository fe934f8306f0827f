"""Other engines' rollouts: vLLM, and transformers' continuous batching."""

import os
from tempfile import TemporaryDirectory

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import ContinuousBatchingConfig, GenerationConfig

from drgrpo.bench.rollouts import measure
from drgrpo.bench.timing import Result, Sample, Sampler, Timing

VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # used only for top-k and top-p, and compiles with nvcc
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


def vllm(timing: Timing) -> Result:
    """Without log-probs and without detokenising, which is vLLM at its fastest."""
    for name, value in VLLM_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    from vllm import LLM, SamplingParams

    task = timing.task
    length = max(map(len, task.prompts)) + task.new_tokens
    with TemporaryDirectory() as folder:
        # The same weights as every other system's, so that its output can be checked.
        model = task.load()
        model.save_pretrained(folder)
        attention = model.base_model.layers[0].self_attn
        token_bytes = 2 * 2 * attention.k_proj.out_features * len(model.base_model.layers)
        del model, attention
        torch.cuda.empty_cache()
        llm = LLM(
            folder,
            dtype="bfloat16",
            skip_tokenizer_init=True,
            generation_config="vllm",
            max_model_len=length + 1,
            max_num_seqs=task.rows,
            # Room for every row at full length. vLLM's own estimate needs the GPU to itself.
            kv_cache_memory_bytes=task.rows * (length + 64) * token_bytes,
            gpu_memory_utilization=0.05,
        )
    prompts = [{"prompt_token_ids": prompt} for prompt in task.prompts]

    def sample(new_tokens: int, seed: int) -> Sample:
        # No seed for each request: that would make vLLM draw row by row.
        settings = SamplingParams(
            n=task.group_size,
            temperature=1.0,
            max_tokens=new_tokens,
            stop_token_ids=task.eos_ids,
            ignore_eos=not task.eos_ids,
            detokenize=False,
        )
        # A trainer's weights change between rollouts, so no prompt is left in the cache.
        llm.reset_prefix_cache()
        requests = llm.generate(prompts, settings, use_tqdm=False)
        return _padded([row.token_ids for request in requests for row in request.outputs])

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
        block = ContinuousBatchingConfig.block_size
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
            return _padded([output.generated_tokens for output in outputs.values()])

        return sample

    return measure(timing, build, explained=False)


def _padded(rows: list[list[int]]) -> Sample:
    tokens = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1)
    return Sample(tokens, torch.tensor([len(row) for row in rows]))
