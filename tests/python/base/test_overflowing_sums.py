"""Results that fit their type, although a sum on the way to them does not fit float32."""

import math

import pytest
import torch

import attentile
from attentile import attention_scores
from support import linear, products
from support.accuracy import assert_accurate
from support.families import each_type

WIDE_RANGE = (torch.float32, torch.bfloat16)


@each_type(WIDE_RANGE)
@pytest.mark.parametrize("feature_map", [None, "elu+1"])
@pytest.mark.parametrize("fill", [None, -2.0])
def test_scores_under_a_small_scale(draw, dtype, feature_map, fill):
    q, k, _ = draw.qkv(40, 70, batch=(), heads=(2, 1), features=24, dtype=dtype)
    options = {"scale": 1e-10, "causal": True, "feature_map": feature_map, "fill": fill}
    products.check(attention_scores, q * 1e20, k * 1e20, **options)


@each_type(WIDE_RANGE)
@pytest.mark.parametrize("feature_map", [None, "relu"])
def test_gradients_of_scores_under_a_small_scale(draw, dtype, feature_map):
    q, k, _ = draw.qkv(20, 30, batch=(), heads=(2, 1), features=16, dtype=dtype)
    q, k = (q * 1e20).requires_grad_(), (k * 1e20).requires_grad_()
    options = {"scale": 1e-10, "causal": True, "feature_map": feature_map}
    out = attention_scores(q, k, **options)
    grad = draw.like(out) * 1e20
    wide = q.double(), k.double()
    expected = torch.autograd.grad(products.scores_formula(*wide, **options), wide, grad.double())
    for name, ours, exact in zip(
        "qk", torch.autograd.grad(out, (q, k), grad), expected, strict=True
    ):
        assert_accurate(name, ours, exact, gradient=True)


@each_type(WIDE_RANGE)
def test_one_score_overflows_beside_a_nan(draw, dtype):
    q, k = draw.normal(20, 16, dtype=dtype), draw.normal(80, 16, dtype=dtype)
    q[3, 5] = k[7, 5] = 1e20
    q[9, 2] = math.nan
    out = attention_scores(q, k, scale=1e-10)
    assert out[9].isnan().all()
    assert_accurate("the score", out[3, 7], q[3].double() @ k[7].double() * 1e-10)
    k[7, 5] = 0
    others = attention_scores(q, k, scale=1e-10)
    out[:, 7] = others[:, 7]
    torch.testing.assert_close(out, others, rtol=0, atol=0, equal_nan=True)


@each_type(WIDE_RANGE)
def test_linear_attention_averages_huge_values(draw, dtype):
    q, k, v = draw.qkv(70, 70, batch=(), heads=(1, 1), features=32, dtype=dtype)
    options = {"causal": True, "feature_map": "elu+1", "normalize": True}
    linear.check((q, k, v * 2e36), outputs=1, **options)


@each_type(WIDE_RANGE)
def test_linear_attention_under_a_small_scale(draw, dtype):
    inputs = draw.qkv(70, 70, batch=(), heads=(2, 1), features=32, dtype=dtype)
    linear.check([each * 1e13 for each in inputs], outputs=1, causal=True, scale=1e-10)


@each_type(WIDE_RANGE)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("sizes", [(1, 1, 3e37), (1e20, 1e20, 1)], ids=["v", "denominators"])
def test_linear_attention_whose_saved_sums_overflow(family, draw, dtype, causal, sizes):
    """A GPU keeps them in float32 between its steps, so it may give up, but never silently."""
    q, k, v = draw.qkv(70, 70, batch=(2,), heads=(2, 1), features=16, dtype=dtype)
    inputs = [each * size for each, size in zip((q, k[:1], v), sizes, strict=True)]
    options = linear.every_option(draw, k, v, causal)
    actual = linear.both_passes(linear.ours, inputs, options, outputs=1)
    expected = linear.both_passes(linear.oracle, inputs, options, torch.float64, outputs=1)
    for name in actual:
        if family.gpu and not actual[name].isfinite().all():
            continue
        if name not in {"kv", "gradient of kv", "gradient of k_sum"}:  # these leave the range
            assert_accurate(name, actual[name], expected[name], dtype, gradient=name != "out")


def test_linear_attention_whose_denominators_alone_overflow(draw):
    q, k, v = draw.qkv(70, 70, batch=(), heads=(1, 1), features=16, dtype=torch.bfloat16)
    q, k, v = q.abs() * 1e19, k.abs() * 1e19, v * 1e-10
    weights = (q.double() @ k.double().mT).tril()
    expected = weights @ v.double() / weights.sum(-1, keepdim=True)
    assert_accurate(
        "out", attentile.linear_attention(q, k, v, causal=True, normalize=True), expected
    )
