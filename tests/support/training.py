import hashlib
import json
import runpy
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from drgrpo.rollout import Rollout


@pytest.fixture(scope="session")
def random_batch():
    """Makes (prompts, rollout, rewards) with unequal lengths, and NaN past each row's end."""

    def make(seed=0, groups=4, group_size=3, cap=7, tied=(), vocab_size=300):
        rng = torch.Generator().manual_seed(seed)
        rows = groups * group_size
        prompts = [
            torch.randint(vocab_size, (length,), generator=rng).tolist()
            for length in torch.randint(1, 9, (groups,), generator=rng).tolist()
        ]
        lengths = torch.randint(1, cap + 1, (rows,), generator=rng)
        logprobs = torch.randn(rows, cap, generator=rng) - 6
        rollout = Rollout(
            tokens=torch.randint(vocab_size, (rows, cap), generator=rng),
            logprobs=logprobs.where(torch.arange(cap) < lengths[:, None], torch.nan),
            lengths=lengths,
            finished=lengths < cap,
            stopped=lengths < 0,
        )
        rewards = torch.rand(groups, group_size, generator=rng)
        rewards[list(tied)] = 0.35
        return prompts, rollout, rewards

    return make


@pytest.fixture(scope="session")
def tiny_run_script():
    return Path(__file__).with_name("tiny_run.py")


@pytest.fixture(scope="session")
def tiny_run(tiny_run_script, tiny_model_folder):
    """Trains the tiny model under the working folder, by default on the CPU, which is exact."""
    run = runpy.run_path(str(tiny_run_script))["run"]

    def run_on(device="cpu", **changes):
        with patch("drgrpo.train.loop.default_device", return_value=torch.device(device)):
            return run(**{"model": str(tiny_model_folder)} | changes)

    return run_on


@pytest.fixture(scope="session")
def outputs():
    """Reads what a run under a folder produced, less the metrics that depend on the machine."""

    def read(root):
        folder = root / "results/python/train"
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return {
            "metrics": [
                {key: row[key] for key in row if "second" not in key and "memory" not in key}
                for row in rows
            ],
            "samples": (folder / "samples.jsonl").read_text(),
            "weights": hashlib.sha256((folder / "model/model.safetensors").read_bytes()).digest(),
        }

    return read


@pytest.fixture(scope="session")
def unbroken(tiny_run, tmp_path_factory):
    """The folder of a tiny run that nothing disturbed."""
    with chdir(tmp_path_factory.mktemp("unbroken")):
        tiny_run()
        return Path.cwd()
