"""Real workers, whose systems are stand-ins that need no torch."""

import subprocess
import sys
from itertools import combinations

import pytest

from drgrpo.bench import processes
from drgrpo.bench.systems import SYSTEMS
from drgrpo.bench.timing import Task, Timing
from drgrpo.config.bench import BenchConfig

# A system's behaviour is named by its task's `model`.
PYTHON = """#!{python}
import os, pkgutil, runpy, sys, time
from unittest.mock import MagicMock

for name in ("torch", "torch.nn", "torch.nn.utils", "torch.nn.utils.rnn"):
    sys.modules[name] = MagicMock()
from drgrpo.bench.result import Result
from drgrpo.errors import NoRoomError

def system(timing):
    behaviour = timing.task.model
    if behaviour == "crashes":
        raise RuntimeError("a bad\\nkernel")
    if behaviour == "too large" or (behaviour == "needs the card" and not os.path.exists("tried")):
        open("tried", "a")
        raise RuntimeError("CUDA out of memory.")
    if behaviour == "refused":
        raise NoRoomError("Set `update.lora_rank`.")
    for phase in ("time", "check", "profile")[: 1 if behaviour == "a step" else 3]:
        timing.begin(phase)
        started = time.time()
        time.sleep(600 if behaviour == "hangs" else 0.5 if phase == "check" else 0.1)
        print("turn", phase, started, time.time(), flush=True)
    return Result(note=os.environ.get("DRGRPO_ARCHITECTURE", ""))

pkgutil.resolve_name = lambda name: system
sys.argv = sys.argv[3:]
runpy.run_module("drgrpo.bench.worker", run_name="__main__")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    program = tmp_path / "python"
    program.write_text(PYTHON.format(python=sys.executable))
    program.chmod(0o755)
    monkeypatch.setattr(processes, "_python", lambda timing: program)
    monkeypatch.setattr(processes, "_most_processes", lambda: 4)

    def with_behaviours(timeout_seconds=60, **behaviours):
        task = {"name": "wide", "prompts": [[5]], "group_size": 2, "new_tokens": 6}
        settings = BenchConfig(timeout_seconds=timeout_seconds)
        timings = [
            Timing(system=system, task=Task(**task, model=behaviour), settings=settings)
            for system, behaviour in behaviours.items()
        ]
        return dict(zip(behaviours, processes.run(timings, tmp_path).values(), strict=True))

    return with_behaviours


@pytest.mark.parametrize(("free_gib", "overlaps"), [(99, [("check", "check")]), (63, [])])
def test_only_checks_with_room_run_side_by_side(run, tmp_path, monkeypatch, free_gib, overlaps):
    monkeypatch.setattr(processes, "_free_gib", lambda: free_gib)
    results = run(drgrpo=None, drgrpo_step="a step", drgrpo_portable=None)
    assert [result.note for result in results.values()] == ["", "", "sm_86"]

    lines = map(str.split, "".join(log.read_text() for log in tmp_path.glob("*.log")).splitlines())
    turns = sorted((float(line[2]), float(line[3]), line[1]) for line in lines if line[0] == "turn")
    assert [turn[2] for turn in turns] == ["time"] * 3 + ["check"] * 2 + ["profile"] * 2
    assert [(a[2], b[2]) for a, b in combinations(turns, 2) if b[0] < a[1]] == overlaps


def test_a_system_is_timed_although_its_neighbours_crash_and_hang(run):
    results = run(2, drgrpo=None, stock_graph="crashes", generate="hangs")
    assert {system: result.faults for system, result in results.items()} == {
        "drgrpo": [],
        "stock_graph": ["RuntimeError: a bad kernel (exit status 1)"],
        "generate": ["it took longer than bench.timeout_seconds (2)"],
    }


def test_a_system_with_no_room_beside_others_is_timed_alone(run):
    results = run(drgrpo="needs the card", stock_graph=None)
    assert [(each.skipped, each.faults) for each in results.values()] == [(None, [])] * 2


@pytest.mark.parametrize(("behaviour", "cause"), [("too large", "memory"), ("refused", "lora")])
def test_a_system_with_no_room_alone_is_skipped(run, behaviour, cause):
    result = run(drgrpo_step=behaviour)["drgrpo_step"]
    assert result.faults == []
    assert cause in result.skipped


def test_vllms_systems_load_in_its_own_environment():
    """There, drgrpo is installed with --no-deps, and vLLM and TRL bring all but these."""
    absent = dict.fromkeys(["chardet", "matplotlib", "scipy", "snakemake", "wandb"])
    code = f"import pkgutil, sys; sys.modules.update({absent})"
    for system in SYSTEMS.values():
        if system.uses_vllm:
            code += f"; pkgutil.resolve_name('drgrpo.bench.{system.function}')"
    assert "trl_vllm" in code
    subprocess.run([sys.executable, "-P", "-c", code], check=True)
