"""Settings of the timing stages."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from drgrpo.config.section import Section

WorkloadName = Literal["small", "wide", "ragged", "capped", "tight", "real", "lora_3b", "shapes"]
Peer = Literal["vllm", "trl", "generate_batch", "trl_vllm", "trl_drgrpo"]


class BenchConfig(Section):
    workloads: tuple[WorkloadName, ...] = ("small", "wide")
    ladder: Literal["short", "full"] = "short"
    peers: tuple[Peer, ...] = ("vllm", "trl", "generate_batch")
    vllm_python: str | None = None
    real_model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    real_data: str = "openai/gsm8k"
    repeats: PositiveInt = 5
    repeat_seconds: PositiveFloat = 10.0
    parallel: PositiveInt = 8
    timeout_seconds: PositiveFloat = 900.0
    traces: bool = False
