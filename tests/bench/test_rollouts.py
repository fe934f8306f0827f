import pkgutil

import pytest
import torch

from drgrpo.bench import checks
from drgrpo.bench.generate_systems import Generate
from drgrpo.bench.result import Ceilings
from drgrpo.bench.stock_graph import StockGraph
from drgrpo.bench.systems import SYSTEMS
from drgrpo.bench.timing import Sample, Task, Timing
from drgrpo.config.bench import BenchConfig
from drgrpo.integration.guard import watch_compiler

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12], [13, 14, 15]]


@pytest.fixture
def task(tiny_model_folder):
    model = str(tiny_model_folder)
    return Task(name="tiny", prompts=PROMPTS, group_size=2, new_tokens=20, model=model)


@pytest.fixture(autouse=True)
def cudnn_attention_restored():
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)


def measure(system, task):
    settings = BenchConfig(repeats=2)
    timing = Timing(system=system, task=task, settings=settings, ceilings=Ceilings(1e15, 1e9))
    return pkgutil.resolve_name(f"drgrpo.bench.{SYSTEMS[system].function}")(timing)


def failed(task, *samples):
    return " ".join(checks.failures(checks.check(task, *samples)))


@pytest.mark.parametrize("family", ["qwen2", "llama", "qwen3"])
def test_stock_graph_gives_the_greedy_tokens_of_generate(tiny_model, task, family):
    model = tiny_model(family)
    model.generation_config.eos_token_id = None
    expected = Generate(model, task)(task.new_tokens, 0, greedy=True).tokens
    stock = StockGraph(model, task, greedy=True)
    assert torch.equal(stock(task.new_tokens, 0).tokens, expected)
    assert torch.equal(stock(task.new_tokens, 0).tokens, expected)


def test_stock_graph_compiles_one_layer_for_all(tiny_model, task):
    stock = StockGraph(tiny_model(), task, greedy=True)
    expected = stock(6, 0).tokens
    torch.compiler.reset()
    stock.compile(backend="aot_eager")
    with watch_compiler() as seen:
        assert torch.equal(stock(6, 0).tokens, expected)
    assert (seen.graphs, seen.recompilations) == (3, [])


@pytest.mark.parametrize("system", [name for name in SYSTEMS if "generate" in name])
def test_every_generate_system_is_timed_and_right(system, task):
    result = measure(system, task)
    assert result.faults == []
    assert [(figure.system, len(figure.samples)) for figure in result.figures] == [(system, 2)]


@pytest.mark.parametrize("system", ["stock_graph", "drgrpo"])
def test_ragged_time_is_divided_by_the_longest_row(system, task):
    task.eos_ids, task.new_tokens = list(range(100)), 48
    result = measure(system, task)
    assert result.faults == []
    assert "logprobs" in result.checks
    assert 1 < result.explanation["steps"] < task.new_tokens
    assert result.explanation["live_rows"] < task.rows


def test_the_check_catches_the_checkpoints_own_sampling(task):
    model = task.load()
    assert not failed(task, Generate(model, task)(task.new_tokens, 0))
    sampler = Generate(model, task, min_p=0.3)
    assert "likelihood" in failed(task, sampler(task.new_tokens, 0))


def test_the_check_catches_a_layer_left_out(task):
    stock = StockGraph(task.load(), task)
    right = stock(task.new_tokens, 0)
    stock.layers.pop()
    assert "logprobs" in failed(task, stock(task.new_tokens, 0))
    stock.greedy = True
    assert "greedy" in failed(task, right, stock(task.new_tokens, 0))


def test_the_check_catches_short_rows_and_nan(task):
    tokens, lengths, logprobs = StockGraph(task.load(), task)(task.new_tokens, 0)
    assert "wrong_lengths" in failed(task, Sample(tokens, lengths - 1))
    assert "logprobs" in failed(task, Sample(tokens, lengths, logprobs * torch.nan))
