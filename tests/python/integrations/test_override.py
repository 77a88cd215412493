"""override_sdpa."""

import functools

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.utils.checkpoint import checkpoint

import attentile
from support.check import assert_same_bits, with_gradients

pytestmark = pytest.mark.per_device


def _by_name(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.1)


def _by_alias(q, k, v):
    return imported_earlier(q, k, v, is_causal=True, scale=0.1)


def _checkpointed(q, k, v):
    return checkpoint(_by_alias, q, k, v, use_reentrant=False)


def _runs_here(function, *inputs):
    try:
        return "kernel" in attentile.explain(function, *inputs)
    except ValueError as error:
        if "called no function of attentile" in str(error):
            return False
        raise


@pytest.mark.parametrize("function", [_by_name, _by_alias, _checkpointed])
def test_unchanged_code_runs_here(draw, function):
    def direct(q, k, v):
        return attentile.attention(q, k, v, causal=True, query_offset=0, scale=0.1)

    # One tile of keys, so that the order of a sum cannot vary.
    inputs = draw.qkv(70, 60, heads=(2, 2))
    with attentile.override_sdpa():
        actual = with_gradients(function, inputs, inputs[0])
        with torch.inference_mode():
            assert _runs_here(function, *(each.clone() for each in inputs))
    assert_same_bits(actual, with_gradients(direct, inputs, inputs[0]))
    assert not _runs_here(function, *inputs)


@pytest.mark.parametrize("training", [True, False])
def test_pytorchs_own_modules_run_here(draw, training):
    layer = torch.nn.MultiheadAttention(64, 2, batch_first=True).to(draw.device, draw.dtype)
    x = draw.normal(2, 30, 64)
    with attentile.override_sdpa(), torch.set_grad_enabled(training):
        assert _runs_here(lambda: layer.train(training)(x, x, x, need_weights=False))
    assert torch.backends.mha.get_fastpath_enabled()


def test_it_nests_and_ends_with_an_exception(draw):
    def fail_inside():
        with attentile.override_sdpa():
            raise KeyError

    inputs = draw.qkv(heads=(2, 2))
    with attentile.override_sdpa():
        with pytest.raises(KeyError):
            fail_inside()
        assert _runs_here(_by_alias, *inputs)
    with pytest.raises(KeyError):
        fail_inside()
    assert functional.scaled_dot_product_attention is imported_earlier
    assert not _runs_here(_by_alias, *inputs)


@pytest.mark.slow
def test_compiled_code_follows_it(draw):
    graphs = []

    def record(graph, _):
        graphs.append("attentile" in graph.code)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(_by_name, backend=record, fullgraph=True)
    inputs = draw.qkv(heads=(2, 2))
    compiled(*inputs)
    with attentile.override_sdpa():
        compiled(*inputs)
    assert graphs == [False, True]


def test_a_checkpoint_is_never_recomputed_with_other_dropout(draw):
    def attend(q, k, v):
        return imported_earlier(q, k, v, dropout_p=0.5)

    def gradient(function):
        torch.manual_seed(0)
        leaf = v.detach().requires_grad_()
        with attentile.override_sdpa():
            out = function(q, k, leaf)
        out.sum().backward()
        return leaf.grad

    q, k, v = draw.qkv(70, 60, heads=(2, 2))
    expected = gradient(attend)
    for reentrant in (True, False):
        found = gradient(functools.partial(checkpoint, attend, use_reentrant=reentrant))
        assert torch.equal(found, expected)
    assert not _runs_here(attend, q, k, v)
