import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from drgrpo.bench import checks, floors, ladder, peers, rollouts
from drgrpo.bench.stock_graph import StockGraph
from drgrpo.bench.systems import FUSED, PEERS, selected
from drgrpo.bench.timing import Sample, Task, Timing
from drgrpo.config import Config
from drgrpo.config.bench import BenchConfig
from drgrpo.model.loading import load_model
from drgrpo.model.shape import Shape
from drgrpo.rollout import Engine

LENGTHS = [3, 20, 7, 1]


@pytest.fixture
def timing(tiny_model_folder, monkeypatch):
    monkeypatch.setattr(checks, "CHUNK", 6)
    work = {"prompts": [[5, 6, 7], [8, 9]], "group_size": 2, "new_tokens": 20, "lengths": LENGTHS}
    task = Task(name="long", cache_gib=0.01, model=str(tiny_model_folder), **work)
    card = floors.Ceilings(1e9, 1e15)
    return Timing(system="drgrpo", task=task, settings=BenchConfig(repeats=1), ceilings=card)


def test_the_long_workloads_are_the_same_rows_in_two_caches():
    small, large = (ladder.make_task(Config(), name) for name in ("long_6", "long_20"))
    assert large == small.model_copy(update={"name": "long_20", "cache_gib": 20})
    assert (small.cache_gib, small.rows, len(small.prompts[0])) == (6, 128, 256)
    assert (min(small.lengths), max(small.lengths), small.new_tokens) == (6, 8192, 8192)
    assert sum(small.lengths) / 128 == pytest.approx(1500, rel=0.01)
    assert small.lengths != sorted(small.lengths)
    assert (min(small.limits(256)), max(small.limits(256))) == (1, 256)
    asked = BenchConfig(workloads=["long_6"])
    assert selected(FUSED, asked) + selected(PEERS, asked) == [
        ("drgrpo", "long_6"),
        ("vllm", "long_6"),
    ]


def test_the_floor_counts_more_steps_in_a_smaller_cache():
    shape = Shape(1, 1, 1, 1, 1, 1, 3, 1e-6, qkv_bias=False)  # 10 weights, and 2 values cached
    floor = partial(
        floors.queued_seconds, shape, torch.tensor([5, 4]), torch.tensor([[1, 1], [3, 2]])
    )
    cached = 2 * 2 * ((5 * 1 + 4 * 3) + (1 + 2) + 1)
    assert floor(1000, floors.Ceilings(1, torch.inf)) == 3 * 20 + cached
    assert floor(cached / 7, floors.Ceilings(1, torch.inf)) == 7 * 20 + cached
    assert floor(1000, floors.Ceilings(torch.inf, 1)) == 2 * 10 * 7


def test_the_check_reads_a_long_row_to_its_end_and_holds_rows_to_their_lengths(timing):
    task, lengths = timing.task, torch.tensor(LENGTHS)
    tokens, whole, logprobs = StockGraph(task.load(), task)(task.new_tokens, 0)

    def failures(*sample):
        return " ".join(checks.failures(checks.check(task, Sample(*sample))))

    assert not failures(tokens, lengths, logprobs)
    assert "wrong_lengths" in failures(tokens, whole, logprobs)
    logprobs[1, -1] += 0.1
    assert "logprobs" in failures(tokens, lengths, logprobs)


@pytest.mark.parametrize("lengths", [LENGTHS, []])
def test_vllm_gets_the_same_lengths_and_cache(timing, monkeypatch, lengths):
    class StandIn:
        def __init__(self, folder, kv_cache_memory_bytes, **settings):
            assert kv_cache_memory_bytes == int(0.01 * 2**30)
            self.engine, self.reset_prefix_cache = Engine(load_model(folder), vocab_size=320), dict

        def generate(self, prompts, sampling, use_tqdm):
            each = sampling if isinstance(sampling, list) else [sampling] * len(prompts)
            for prompt, asked in zip(prompts, each, strict=True):
                request = [prompt["prompt_token_ids"]], asked.n, asked.max_tokens
                rows = self.engine.generate(*request, ignore_eos=asked.ignore_eos).tokens.tolist()
                yield SimpleNamespace(outputs=[SimpleNamespace(token_ids=row) for row in rows])

    vllm = SimpleNamespace(LLM=StandIn, SamplingParams=partial(SimpleNamespace, n=1))
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    timing.task.lengths = lengths
    result = peers.vllm(timing)
    assert result.faults == []
    assert result.checks["wrong_lengths"]["error"] == 0


def test_our_engine_is_timed_at_each_rows_length_beside_its_floor(timing):
    result = rollouts.engine(timing)
    assert result.faults == []
    assert set(result.checks) == {"wrong_lengths", "likelihood", "logprobs"}
    assert [each.system for each in result.figures] == ["drgrpo", "floor"]
    # 20 steps over 434,176 weights, and 512 cached values for each of 288 tokens read.
    assert result.figures[1].value == pytest.approx(2e-6 * (20 * 434_176 + 512 * 288) / 20)
