"""The systems that call transformers' `generate`, from the plain call to the kernel inside it."""

from functools import partial
from typing import Any

import torch
from transformers import StaticCache

from drgrpo.bench.result import Result
from drgrpo.bench.rollouts import measure
from drgrpo.bench.timing import Sample, Task, Timing, left_padded
from drgrpo.integration import use_fused_attention
from drgrpo.integration.generate import install
from drgrpo_kernels import attention

GREEDY_TOKENS = 32


class Generate:
    """Calls `generate` for a task's rows, each to the full length."""

    def __init__(
        self, model: Any, task: Task, *, resident: bool = True, static: bool = False, **options: Any
    ) -> None:
        self.model, self.task, self.options = model, task, options
        self.inputs = self._inputs() if resident else None
        self.cache = None
        if static:
            # One cache for all calls: CUDA graphs are recorded again for new addresses.
            length = max(map(len, task.prompts)) + task.new_tokens
            self.cache = StaticCache(model.config, max_cache_len=length)
        else:
            # cuDNN attention makes a plan for every key length that a growing cache passes through.
            torch.backends.cuda.enable_cudnn_sdp(False)

    def __call__(self, new_tokens: int, seed: int, greedy: bool = False) -> Sample:
        torch.manual_seed(seed)
        ids, mask = self.inputs or self._inputs()
        if self.cache is not None:
            self.cache.reset()
        sampling = {} if greedy else {"temperature": 1.0, "top_k": 0, "top_p": self.task.top_p}
        sequences = self.model.generate(
            input_ids=ids,
            attention_mask=mask,
            past_key_values=self.cache,
            max_new_tokens=new_tokens,
            do_sample=not greedy,
            **sampling,
            **self.options,
        )
        tokens = sequences[:, ids.shape[1] :]
        return Sample(tokens, torch.full_like(tokens[:, 0], tokens.shape[1]))

    def _inputs(self) -> list[torch.Tensor]:
        return [part.to(self.model.device) for part in left_padded(self.task.row_prompts())]


def plain(timing: Timing) -> Result:
    return _measure(timing, timing.task.load(), resident=False)


def torch_compile(timing: Timing) -> Result:
    """The wrapper hands `generate` on to the model inside it, so this compiles nothing."""
    return _measure(timing, torch.compile(timing.task.load()), resident=False)


def gpu_inputs(timing: Timing) -> Result:
    return _measure(timing, torch.compile(timing.task.load()))


def static(timing: Timing) -> Result:
    return _measure(timing, timing.task.load(), static=True, disable_compile=True)


def compiled(timing: Timing) -> Result:
    return _measure(timing, timing.task.load(), static=True, guarded=True)


def kernel_naive(timing: Timing) -> Result:
    model = timing.task.load()
    use_raw_launch(model)
    return _measure(timing, model, static=True)


def kernel_op(timing: Timing) -> Result:
    model = timing.task.load()
    use_fused_attention(model)
    return _measure(timing, model, static=True, guarded=True)


def use_raw_launch(model: Any) -> None:
    """`use_fused_attention` with one difference: the kernel is called directly, not as an op."""
    if model.device.type == "cuda":
        install(model, attention.launch)
    else:
        # There is no launch on the CPU. This stands in for one, and is as opaque to the compiler.
        install(model, torch.compiler.disable(attention.reference))


def _measure(timing: Timing, model: Any, guarded: bool = False, **options: Any) -> Result:
    sampler = Generate(model, timing.task, **options)
    greedy = partial(sampler, min(GREEDY_TOKENS, timing.task.new_tokens), 0, greedy=True)
    return measure(timing, lambda: sampler, guarded=guarded, brief=True, greedy=greedy)
