import pytest
import torch

from drgrpo.rollout.graphs import Graphs


@pytest.mark.gpu
def test_a_graph_is_captured_while_the_allocators_cache_fills_the_card():
    size, total, graphs = 64 << 20, torch.zeros((), device="cuda"), Graphs()

    def work():
        total.add_(torch.ones(size, dtype=torch.uint8, device="cuda")[0])

    torch.cuda.empty_cache()
    torch.empty(16 * size, dtype=torch.uint8, device="cuda")
    room = torch.cuda.memory_reserved() + 1.5 * size  # for the run before the capture alone
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        for _ in range(2):
            graphs.run("work", work)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert total == 2
