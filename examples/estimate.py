"""Estimates the default recipe's time on cards that we have not run on.

    python examples/estimate.py results/reference/24gb

A step's floor is the least time that its bytes and products need. The given run shows how far
above its floor drgrpo is on an H200, and each other card is taken to be as far above its own.
"""

import sys
from pathlib import Path
from statistics import fmean

import torch

from drgrpo.bench.floors import decoding_seconds, training_flops
from drgrpo.bench.result import Ceilings
from drgrpo.bench.workloads import shaped_config
from drgrpo.config.load import load_config
from drgrpo.model.shape import Shape
from drgrpo.records.files import read_rows

# As NVIDIA states them: bytes a second, and dense bf16 FLOPs a second with fp32 sums.
H200 = Ceilings(4800e9, 989e12)
CARDS = {"A10G": Ceilings(600e9, 70e12), "RTX 4090": Ceilings(1008e9, 165e12), "H200": H200}
TRAINED, QWEN = "SmolLM2-360M", "Qwen2.5-0.5B"
PROMPT_TOKENS = {TRAINED: 70, QWEN: 110}  # on GSM8K. Qwen's has an instruction and a system turn.
QWEN_WRITES = 310  # tokens, before training
RECIPE = load_config({"preset": "gpu"})


def floor_seconds(model: str, length: float, card: Ceilings) -> float:
    """Of one step whose completions all have this length."""
    shape, groups = Shape.of(shaped_config(model)), RECIPE.rollout.prompts
    prompts = torch.full((groups,), PROMPT_TOKENS[model])
    lengths = torch.full((groups, RECIPE.rollout.group_size), round(length))
    trained = int(lengths[:, : 2 * RECIPE.update.extremes].sum())
    update = card.seconds(flops=training_flops(shape, int(prompts.sum()), trained))
    return decoding_seconds(shape, prompts, lengths, card) + update


def main(run: Path) -> None:
    steps = [row for row in read_rows(run / "train" / "metrics.jsonl") if row["step"]]
    length, seconds = fmean(row["length"] for row in steps), steps[-1]["seconds"] / len(steps)
    ratio = seconds / floor_seconds(TRAINED, length, H200)
    print(f"A step of {length:.0f} tokens a row took {seconds:.2f} s, {ratio:.1f} times its floor")
    for model, tokens in ((TRAINED, length), (QWEN, QWEN_WRITES)):
        for name, card in CARDS.items():
            floor = RECIPE.steps * floor_seconds(model, tokens, card) / 60
            print(f"{model} on the {name}: floor {floor:.0f} min, estimate {ratio * floor:.0f} min")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
