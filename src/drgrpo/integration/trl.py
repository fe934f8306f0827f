"""Our engine as the `rollout_func` of TRL's GRPOTrainer. Nothing here imports TRL."""

import hashlib
import math
from collections import Counter
from itertools import groupby
from typing import Any, Literal

from drgrpo.errors import UserError
from drgrpo.rollout import Engine
from drgrpo.rollout.stops import StopStrings
from drgrpo.rollout.text import token_lists


class EngineRollout:
    """`GRPOTrainer(..., rollout_func=EngineRollout())` samples with the trainer's current weights.

    Lengths, temperature, top-k, top-p, stop tokens and the chat template are the trainer's, and
    so are the `stop_strings` in its `generation_kwargs`.
    `kernels` and `memory_gib` are as for `Engine`.
    """

    def __init__(
        self, *, kernels: Literal["cute", "torch"] = "cute", memory_gib: float | None = None
    ) -> None:
        self._kernels, self._memory_gib = kernels, memory_gib
        self._trainer: Any = None
        self._calls: Counter[tuple[int, bool]] = Counter()

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        if trainer is not self._trainer:
            self._start(trainer)
        # TRL repeats each prompt for its group, but a rank's share may cut a group in two.
        group_size = math.gcd(*(len(list(same)) for _, same in groupby(prompts)))
        encoded, settings = _encode(prompts[::group_size], trainer), trainer.args
        rollout = self._engine.generate(
            encoded,
            group_size,
            settings.max_completion_length,
            settings.temperature,
            self._seed(trainer),
            top_k=settings.top_k or None,
            top_p=settings.top_p,
            stop=self._stop,
        )
        rows = zip(rollout.logprobs.tolist(), rollout.lengths.tolist(), strict=True)
        return {
            "prompt_ids": [prompt for prompt in encoded for _ in range(group_size)],
            "completion_ids": token_lists(rollout),
            "logprobs": [logprobs[:length] for logprobs, length in rows],
        }

    def _start(self, trainer: Any) -> None:
        model = trainer.accelerator.unwrap_model(trainer.model)
        if refused := _unsupported(trainer, model):
            raise UserError(
                f"EngineRollout cannot honour {', '.join(refused)}: "
                "change that in the GRPOTrainer, or drop its rollout_func."
            )
        strings = (trainer.args.generation_kwargs or {}).get("stop_strings")
        strings = [strings] if isinstance(strings, str) else strings
        self._stop = StopStrings(trainer.processing_class, strings) if strings else None
        self._engine = Engine(
            model,
            vocab_size=model.config.vocab_size,  # TRL's softmax includes the unused rows
            eos_ids=trainer.eos_token_ids,
            kernels=self._kernels,
            memory_gib=self._memory_gib,
        )
        self._trainer, self._calls = trainer, Counter()

    def _seed(self, trainer: Any) -> int:
        """A step may sample many times. Evaluation counts apart, so that it changes no training."""
        when = trainer.state.global_step, trainer.model.training
        self._calls[when] += 1
        facts = trainer.args.seed, trainer.accelerator.process_index, *when, self._calls[when]
        return int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:8]) >> 1


def _encode(prompts: list[Any], trainer: Any) -> list[list[int]]:
    tokenizer = trainer.processing_class
    if isinstance(prompts[0], str):
        return tokenizer(prompts)["input_ids"]
    options = {"add_generation_prompt": True, "return_dict": True} | trainer.chat_template_kwargs
    return tokenizer.apply_chat_template(prompts, **options)["input_ids"]


def _unsupported(trainer: Any, model: Any) -> list[str]:
    settings = trainer.args
    asked = {
        "min_p": settings.min_p,
        "repetition_penalty": settings.repetition_penalty != 1,
        "generation_kwargs": {*(settings.generation_kwargs or ())} - {"stop_strings"},
        # TRL takes every row that does not end in EOS for cut off, and would train on none.
        "mask_truncated_completions with stop_strings": settings.mask_truncated_completions
        and (settings.generation_kwargs or {}).get("stop_strings"),
        "max_completion_length=None": settings.max_completion_length is None,
        "use_vllm": settings.use_vllm,
        "vllm_structured_outputs_regex": settings.vllm_structured_outputs_regex,
        "tools": trainer.tools,
        "environment_factory": trainer.environment_factories,
        "peft_config": hasattr(model, "peft_config"),
        "fsdp": trainer.is_fsdp_enabled,
        "deepspeed": trainer.is_deepspeed_enabled,
    }
    return [name for name, used in asked.items() if used]
