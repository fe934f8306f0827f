import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from drgrpo.update.head import Head
from drgrpo.update.passes import AutogradPass
from drgrpo_kernels.training import reference


def inputs(tokens, rows=50, vocab_size=45, width=8):
    rng = torch.Generator().manual_seed(tokens)
    hidden = torch.randn(tokens, width, generator=rng, requires_grad=True)
    weight = torch.randn(rows, width, generator=rng, requires_grad=True)
    return hidden, weight, torch.randint(vocab_size, (tokens,), generator=rng)


class Hidden(AutogradPass):
    """A pass with no decoder behind it."""

    def __init__(self, hidden):
        self.hidden = hidden

    def backward(self, d_hidden):
        self.hidden.grad = d_hidden


@torch.no_grad()
def backward(vocab, temperature, hidden, weight, targets, slopes):
    return Head(reference, vocab, temperature, 256).backward(
        Hidden(hidden), weight, targets, slopes
    )


def test_logprobs_are_tempered_and_leave_out_unused_rows():
    logits = torch.tensor([[1.0], [0.0], [50.0]])
    logprobs = Head(reference, 2, 0.5, 256).logprobs(torch.ones(1, 1), logits, torch.tensor([0]))
    assert logprobs.item() == pytest.approx(-0.1269, abs=1e-4)


@pytest.mark.parametrize("tokens", [1, 256, 257, 700])
def test_chunks_give_what_whole_logits_give(tokens):
    slopes = torch.linspace(-1, 2, tokens)
    hidden, weight, targets = inputs(tokens)
    scored = backward(45, 0.7, hidden, weight, targets, slopes)

    whole = torch.distributions.Categorical(logits=hidden @ weight[:45].T / 0.7)
    expected = torch.autograd.grad(whole.log_prob(targets) @ slopes, (hidden, weight))
    torch.testing.assert_close(scored, (whole.log_prob(targets), whole.entropy()))
    torch.testing.assert_close((hidden.grad, weight.grad), expected, atol=1e-4, rtol=1e-4)


def test_a_nearly_certain_token_keeps_its_gradient_in_bf16():
    weight = torch.tensor([[8.0], [0.0]], dtype=torch.bfloat16, requires_grad=True)
    hidden = torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
    backward(2, 1.0, hidden, weight, torch.tensor([0]), torch.ones(1))
    assert weight.grad[:, 0].tolist() == pytest.approx([3.35e-4, -3.35e-4], rel=0.02)


def test_the_whole_logits_are_never_held_and_no_product_is_repeated():
    sizes, products = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            products.append("mm" in operation.__name__)
            return result

    chunk = 256
    arguments = inputs(10 * chunk, rows=500)
    with Watch():
        backward(45, 1.0, *arguments, torch.ones(10 * chunk))
    assert max(sizes) == chunk * 500
    assert sum(products) == 3 * 10
