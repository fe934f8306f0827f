import pytest
import torch
from scipy.stats import chisquare

from drgrpo_kernels import sampling
from drgrpo_kernels.sampling import LIMIT, LIVE, STREAM


def draw(logits, rows, positions, temperature, seed=0):
    """[rows, positions] tokens, all from the same logits."""
    device = logits.device
    state = torch.zeros(rows, 5, dtype=torch.int32, device=device)
    lanes = torch.zeros(rows, 4, dtype=torch.int64, device=device)
    lanes[:, LIVE], lanes[:, STREAM] = 1, sampling.row_streams(seed, torch.arange(rows))
    lanes[:, LIMIT] = positions
    tokens = torch.zeros(rows, positions, dtype=torch.int64, device=device)
    fixed = logits.repeat(rows, 1), torch.full((rows,), -torch.inf, device=device)
    records = state, lanes, tokens, tokens.float()
    for _ in range(positions):
        sampling.sample(*fixed, state.new_tensor([-1]), *records, len(logits), temperature)
    return tokens


def fit(tokens, logits, temperature):
    """The chi-square p-value, with rare tokens pooled by their segment."""
    expected = (logits.double().cpu() / temperature).softmax(0) * tokens.numel()
    ids = torch.arange(len(logits))
    bins = (ids + len(logits)).where(expected >= 10, ids // sampling.SEGMENT)
    expected = bins.bincount(expected)
    observed = bins[tokens.flatten().cpu()].bincount(minlength=len(expected))
    return chisquare(observed[expected > 0], expected[expected > 0]).pvalue


@pytest.mark.parametrize(
    ("device", "vocab", "rows", "positions"),
    [("cpu", 5000, 256, 40), pytest.param("cuda", 151936, 1024, 1024, marks=pytest.mark.gpu)],
)
def test_draws_follow_the_softmax_and_repeat_with_the_seed(device, vocab, rows, positions):
    logits = torch.randn(vocab, generator=torch.Generator().manual_seed(0)) * 2
    logits = logits.bfloat16().to(device)
    tokens = draw(logits, rows, positions, 0.8)
    print(f"chi-square p = {fit(tokens, logits, 0.8):.3f} over {tokens.numel()} draws")
    assert fit(tokens, logits, 0.8) > 0.001
    assert fit(tokens, logits, 0.85) < 0.001, "the test can tell a slightly wrong temperature"
    assert torch.equal(draw(logits, 8, 8, 0.8), tokens[:8, :8])
    assert not torch.equal(draw(logits, 8, 8, 0.8, seed=1), tokens[:8, :8])


def test_the_generator_is_splitmix64():
    numbers = sampling.splitmix(torch.tensor(0), torch.tensor([1, 2])).tolist()
    assert [n % 2**64 for n in numbers] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
