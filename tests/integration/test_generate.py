import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, CompileConfig, DynamicCache, StaticCache

from drgrpo.bench.generate_systems import use_raw_launch
from drgrpo.bench.timing import left_padded
from drgrpo.errors import UserError
from drgrpo.integration import (
    CompilationError,
    check_compiled,
    restore_attention,
    use_fused_attention,
)
from drgrpo.integration.generate import install
from drgrpo_kernels.attention import decode_attention

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12], [13, 14, 15]]
NEW = 8


def generate(model, prompts=PROMPTS, mask=None, **options):
    ids, left = (part.to(model.device) for part in left_padded(prompts))
    mask = left if mask is None else mask
    options = {"max_new_tokens": NEW, "eos_token_id": None, "pad_token_id": 0} | options
    return model.generate(input_ids=ids, attention_mask=mask, **options)


def logits(model, **options):
    return torch.stack(
        generate(model, output_logits=True, return_dict_in_generate=True, **options).logits
    )


def counted(model):
    """Installs the op behind a counter, and returns the list of its calls."""
    calls = []
    install(model, lambda *arguments: calls.append(1) or decode_attention(*arguments))
    return calls


def compiling(backend="eager"):
    """Has `generate` compile on the CPU, as it does by itself on a GPU."""
    settings = CompileConfig(backend=backend, mode=None)
    settings._compile_all_devices = True
    return {"compile_config": settings, "cache_implementation": "static", "max_new_tokens": 4}


@pytest.mark.parametrize("family", ["qwen2", "llama"])
@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 3}])
def test_left_padded_rows_get_the_stock_logits(tiny_model, family, options):
    model = tiny_model(family)
    expected = logits(model)
    calls = counted(model)
    torch.testing.assert_close(logits(model, **options), expected, atol=1e-4, rtol=1e-4)
    assert len(calls) == (NEW - 1) * model.config.num_hidden_layers


@pytest.mark.parametrize("prompts", [PROMPTS, [[5, 6], [7, 8]]], ids=["padded", "unpadded"])
def test_sampling_several_sequences_gives_the_stock_tokens(tiny_model, prompts):
    model, options = tiny_model(), {"do_sample": True, "num_return_sequences": 2}
    torch.manual_seed(1)
    expected = generate(model, prompts, **options)
    calls = counted(model)
    torch.manual_seed(1)
    assert torch.equal(generate(model, prompts, **options), expected)
    assert calls


def test_one_token_prompt_and_embeddings_as_prompt_are_served(tiny_model):
    stock, model = tiny_model(), tiny_model()
    use_fused_attention(model)
    assert torch.equal(generate(model, [[9]]), generate(stock, [[9]]))
    options = {"inputs_embeds": torch.randn(2, 3, 128), "max_new_tokens": 4}
    assert torch.equal(model.generate(**options), stock.generate(**options))


def test_the_next_call_uses_changed_weights(tiny_model):
    model, other = tiny_model(), tiny_model(seed=1)
    use_fused_attention(model)
    with torch.inference_mode():
        generate(model)
    model.load_state_dict(other.state_dict())
    assert torch.equal(generate(model), generate(other))


def test_a_returned_cache_can_be_continued_the_stock_way(tiny_model):
    stock, model = tiny_model(), tiny_model()
    use_fused_attention(model)
    cache = StaticCache(model.config, max_cache_len=32)
    first = generate(model, PROMPTS[:1], past_key_values=cache)
    with pytest.warns(UserWarning, match="empty StaticCache"):
        both = generate(model, first.tolist(), past_key_values=cache)
    assert torch.equal(both, generate(stock, PROMPTS[:1], max_new_tokens=2 * NEW))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (lambda: {"num_beams": 2}, "greedy search and sampling"),
        (lambda: {"use_cache": False}, "static cache"),
        (lambda: {"past_key_values": DynamicCache()}, "empty StaticCache"),
        (lambda: {"output_hidden_states": True}, "hidden states"),
        (lambda: {"mask": torch.tensor([[1, 0, 1, 1, 1, 1, 1]] * 3)}, "on the left"),
    ],
)
def test_calls_that_the_kernel_cannot_serve_warn_and_go_the_stock_way(tiny_model, options, reason):
    model = tiny_model()
    expected = generate(model, **options())
    calls = counted(model)
    with pytest.warns(UserWarning, match=reason):
        assert torch.equal(generate(model, **options()), expected)
    assert not calls
    generate(model)
    assert calls


def test_a_short_cache_never_reaches_the_kernel(tiny_model):
    model = tiny_model()
    calls = counted(model)
    with pytest.warns(UserWarning, match="at least 14"), pytest.raises(IndexError):
        generate(model, past_key_values=StaticCache(model.config, max_cache_len=9))
    assert not calls


def test_hooks_and_casts_made_later_are_respected(tiny_model):
    model = tiny_model()
    use_fused_attention(model)
    with (
        model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda *call: 2 * call[2]),
        pytest.warns(UserWarning, match="hooks"),
    ):
        generate(model)
    with pytest.warns(UserWarning, match="moved or cast"):
        generate(model.double())


def test_unserved_models_are_refused_and_left_unchanged(tiny_model):
    with pytest.raises(UserError, match="not qwen3"):
        use_fused_attention(tiny_model("qwen3"))
    model = tiny_model()
    attention = model.model.layers[1].self_attn
    attention.q_proj = torch.nn.Sequential(attention.q_proj)
    with pytest.raises(UserError, match="adapter"):
        use_fused_attention(model)
    assert "forward" not in vars(model.model)


def test_undoing_leaves_no_trace(tiny_model):
    model = tiny_model()
    before = set(vars(model)), set(vars(model.model))
    use_fused_attention(model)
    use_fused_attention(model)
    restore_attention(model)
    restore_attention(model)
    assert (set(vars(model)), set(vars(model.model))) == before


def test_copies_and_saved_models_stand_alone(tiny_model, tmp_path):
    model = tiny_model()
    expected = generate(model)
    use_fused_attention(model)
    twin = copy.deepcopy(model)
    model.save_pretrained(tmp_path)
    model.load_state_dict(tiny_model(seed=1).state_dict())
    assert torch.equal(generate(twin), expected)
    assert torch.equal(generate(AutoModelForCausalLM.from_pretrained(tmp_path)), expected)


def test_misspelt_arguments_are_still_refused(tiny_model):
    model = tiny_model()
    use_fused_attention(model)
    with pytest.raises(ValueError, match="temprature"):
        generate(model, temprature=2)


def test_the_guard_passes_the_op_and_its_compiled_tokens_are_right(tiny_model):
    model, outputs = tiny_model(), []
    expected = generate(model, max_new_tokens=4)
    use_fused_attention(model)
    options = compiling("aot_eager")
    check_compiled(lambda: outputs.append(generate(model, **options)), cuda_graphs=False)
    assert [torch.equal(output, expected) for output in outputs] == [True, True]


def test_the_guard_catches_the_raw_launch_although_its_tokens_are_right(tiny_model):
    model, options = tiny_model(), compiling()
    use_raw_launch(model)
    with pytest.raises(CompilationError, match=r"graph break: .*disable"):
        check_compiled(lambda: generate(model, **options), cuda_graphs=False)
    assert torch.equal(generate(model, **options), generate(tiny_model(), max_new_tokens=4))


@pytest.mark.gpu
def test_on_a_gpu_the_op_stays_in_cuda_graphs_and_the_raw_launch_does_not(tiny_model):
    model = tiny_model().to("cuda", torch.bfloat16)
    use_fused_attention(model)
    check_compiled(lambda: generate(model))
    use_raw_launch(model)
    with pytest.raises(CompilationError, match="graph break"):
        check_compiled(lambda: generate(model))
