import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode

from drgrpo.train import head
from drgrpo.train.head import Head


def inputs(tokens, rows=50, vocab_size=45, width=8):
    rng = torch.Generator().manual_seed(tokens)
    hidden = torch.randn(tokens, width, generator=rng, requires_grad=True)
    weight = torch.randn(rows, width, generator=rng, requires_grad=True)
    return hidden, weight, torch.randint(vocab_size, (tokens,), generator=rng)


def total(logprobs, at):
    return logprobs.sum()


def test_logprobs_are_tempered_and_leave_out_unused_rows():
    logits = torch.tensor([[1.0], [0.0], [50.0]])
    logprobs = Head(2, 0.5).logprobs(torch.ones(1, 1), logits, torch.tensor([0]))
    assert logprobs.item() == pytest.approx(-0.1269, abs=1e-4)


@pytest.mark.parametrize("tokens", [1, 256, 257, 700])
def test_chunks_give_what_whole_logits_give(tokens):
    slopes = torch.linspace(-1, 2, tokens)
    hidden, weight, targets = inputs(tokens)
    scored = Head(45, 0.7).backward(hidden, weight, targets, lambda part, at: part @ slopes[at])

    whole = torch.distributions.Categorical(logits=hidden @ weight[:45].T / 0.7)
    expected = torch.autograd.grad(whole.log_prob(targets) @ slopes, (hidden, weight))
    torch.testing.assert_close(scored, (whole.log_prob(targets), whole.entropy()))
    torch.testing.assert_close((hidden.grad, weight.grad), expected, atol=1e-4, rtol=1e-4)


def test_a_nearly_certain_token_keeps_its_gradient_in_bf16():
    weight = torch.tensor([[8.0], [0.0]], dtype=torch.bfloat16, requires_grad=True)
    hidden = torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
    Head(2, 1.0).backward(hidden, weight, torch.tensor([0]), total)
    assert weight.grad[:, 0].tolist() == pytest.approx([3.35e-4, -3.35e-4], rel=0.02)


def test_the_whole_logits_are_never_held_and_no_product_is_repeated():
    sizes, products = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            sizes.append(result.numel())
            products.append("mm" in operation.__name__)
            return result

    chunk = head.CHUNK_TOKENS["cpu"]
    arguments = inputs(10 * chunk, rows=500)
    with Watch():
        Head(45, 1.0).backward(*arguments, total)
    assert max(sizes) == chunk * 500
    assert sum(products) == 3 * 10


def test_the_gpu_path_traces_whole_and_once_for_all_lengths(monkeypatch):
    counter, compile_ = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **how: compile_(f, backend=counter, **how))
    compiled = {f: head._compiled.__wrapped__(f) for f in (head._normaliser, head._scaled_softmax_)}
    monkeypatch.setattr(head, "_fused", lambda f, *rows, **rest: compiled[f](*rows, **rest))
    for tokens in (50, 2, 33, 700):
        Head(45, 0.7).backward(*inputs(tokens), total)
        Head(45, 0.7).logprobs(*inputs(tokens + 1))
    assert counter.frame_count == 2
