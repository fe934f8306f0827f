"""Makes COMMIT.tar.xz: what a user of that release has on disk.

Run it with the release installed: python make_stored.py ARCHIVE. b91ca9c had no LoRA, so its
archive lacks the runs that come last here.
"""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp

import torch
import yaml
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2Tokenizer

SETTINGS = {
    "model": "model",
    "data": "problems.csv",
    "steps": 4,
    "reward": {"cut_off": None, "functions": ["mine.py:low_ids"]},
    "rollout": {"prompts": 2, "group_size": 4, "max_new_tokens": 6},
    "update": {"learning_rate": 1e-2},
    "train": {"checkpoint_every": 1, "keep_checkpoints": 1},
    "evaluation": {"max_new_tokens": 6},
}
REWARD = """\
import os


def low_ids(completion_ids, trainer_state, **_):
    if os.environ.get("FAIL_AT") == str(trainer_state.global_step):
        raise RuntimeError("asked to fail")
    return [sum(token < 100 for token in ids) for ids in completion_ids]
"""
FIT = """\
import drgrpo

problems = [{"question": "1 + 1?", "answer": 2}]
drgrpo.fit(problems, model="model", steps=1, rollout={"max_new_tokens": 2})
"""
STOPPED_FIT = """\
import drgrpo
import drgrpo.data
from mine import low_ids

drgrpo.fit(
    drgrpo.data.read_problems("problems.csv"),
    rewards=[low_ids],
    run="python-stopped",
    model="model",
    steps=4,
    reward={"cut_off": None},
    rollout={"prompts": 2, "group_size": 4, "max_new_tokens": 6},
    update={"learning_rate": 1e-2},
    train={"checkpoint_every": 1, "keep_checkpoints": 1},
)
"""


def save_model():
    pieces = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    Qwen2Tokenizer(vocab={p: i for i, p in enumerate(pieces)}, merges=[]).save_pretrained("model")
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    config = Qwen2Config(vocab_size=264, eos_token_id=0, initializer_range=0.1, **shape, **heads)
    AutoModelForCausalLM.from_config(config).save_pretrained("model")


def main(archive):
    snakefile = Path(find_spec("drgrpo").origin).parents[2] / "Snakefile"
    os.chdir(mkdtemp())
    os.environ |= {"WANDB_MODE": "disabled", "CUDA_VISIBLE_DEVICES": ""}
    save_model()
    Path("tiny.yaml").write_text(yaml.safe_dump(SETTINGS))
    Path("mine.py").write_text(REWARD)
    rows = [f"What is {n} + 1?,{n + 1}\n" for n in range(30)]
    Path("problems.csv").write_text("".join(["question,answer\n", *rows]))

    snakemake = ["snakemake", "-c1", "-s", snakefile]
    settings = ["--configfile", "tiny.yaml", "--config"]
    subprocess.run([*snakemake, "reproduce", *settings, "run=finished"], check=True)
    subprocess.run([*snakemake, "train", *settings, "run=gpu", "preset=gpu"], check=True)
    failing = os.environ | {"FAIL_AT": "2"}
    assert subprocess.run([*snakemake, "train", *settings, "run=stopped"], env=failing).returncode
    subprocess.run(["drgrpo", "keep", "finished", "--to", "export"], check=True)
    subprocess.run([sys.executable, "-c", FIT], check=True)

    lora = "update={lora_rank: 2}"
    subprocess.run([*snakemake, "evaluate", *settings, "run=lora", lora], check=True)
    stopped = [*snakemake, "train", *settings, "run=lora-stopped", lora]
    assert subprocess.run(stopped, env=failing).returncode
    Path("stopped_fit.py").write_text(STOPPED_FIT)
    assert subprocess.run([sys.executable, "stopped_fit.py"], env=failing).returncode

    for folder in [*Path().glob("results/*/logs"), *Path().glob("__pycache__"), ".snakemake"]:
        shutil.rmtree(folder)
    subprocess.run(["tar", "--numeric-owner", "-cJf", archive, "."], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
