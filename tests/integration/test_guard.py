import gzip
import itertools
import json

import pytest
import torch
from torch._inductor.cudagraph_utils import log_cudagraph_skip_and_bump_counter

from drgrpo.integration import CompilationError, check_compiled
from drgrpo.integration.activity import covered, gpu_activity
from drgrpo.integration.guard import Compilation, faults, watch_compiler


def compiled(function):
    return torch.compile(function, backend="eager", dynamic=False)


def test_a_call_that_compiles_nothing_fails():
    with pytest.raises(CompilationError, match="Nothing was compiled"):
        check_compiled(lambda: torch.ones(2) + 1)


def test_a_break_is_found_in_a_function_that_is_already_warm():
    branching = compiled(lambda x: x + 1 if x.sum() > 0 else x)
    branching(torch.ones(2))
    with pytest.raises(CompilationError, match="graph break: Data-dependent"):
        check_compiled(lambda: branching(torch.ones(2)), cuda_graphs=False)


@pytest.mark.parametrize("calls", [1, 2])
def test_a_recompilation_names_the_guard_that_failed(calls):
    double, sizes = compiled(lambda x: 2 * x), itertools.count(2)
    with pytest.raises(CompilationError, match=r"recompiled.*size mismatch"):
        check_compiled(
            lambda: [double(torch.ones(next(sizes))) for _ in range(calls)], cuda_graphs=False
        )


def test_a_compiled_call_without_cuda_graphs_fails_only_when_they_are_demanded():
    double = compiled(lambda x: 2 * x)
    check_compiled(lambda: double(torch.ones(2)), cuda_graphs=False)
    with pytest.raises(CompilationError, match="left CUDA graphs: none was launched"):
        check_compiled(lambda: double(torch.ones(2)), cuda_graphs=True)


def test_inductors_reason_for_leaving_cuda_graphs_is_named():
    with watch_compiler() as seen:
        log_cudagraph_skip_and_bump_counter("skipping cudagraphs due to mutated inputs")
    assert faults(seen, Compilation(), graph_launches=3) == [
        "left CUDA graphs: skipping cudagraphs due to mutated inputs"
    ]


def test_overlapping_kernels_count_once():
    assert covered([(10, 20), (0, 5), (3, 8), (12, 14)]) == 18


def test_a_trace_is_written_on_request(tmp_path):
    gpu_activity(lambda: torch.ones(2).exp(), tmp_path / "trace.json.gz")
    events = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    assert "aten::exp" in {event.get("name") for event in events}


@pytest.mark.gpu
def test_launches_are_counted_apart_from_graph_replays():
    x, graph = torch.ones(1 << 20, device="cuda").add_(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1).add_(1)
    activity = gpu_activity(lambda: [x.add_(1), graph.replay(), graph.replay()])
    assert (activity.kernel_launches, activity.graph_launches) == (1, 2)
    assert activity.busy_seconds > 0
