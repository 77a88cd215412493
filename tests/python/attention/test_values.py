"""Values that have broken other attention kernels."""

import functools
import math

import pytest
import torch

import attentile
from support.accuracy import assert_accurate
from support.check import assert_follows_formula, assert_same_bits, check, with_gradients
from support.families import HALF_TYPES, each_type
from support.oracle import formula
from support.tensors import Source

FUSED_TYPES = (torch.float32, *HALF_TYPES)


@pytest.mark.parametrize("hide_with", ["mask", "key_ranges"])
def test_row_with_no_key(family, draw, hide_with):
    sees = torch.arange(8, device=family.device)[:, None] < 4
    hiding = {"mask": sees.expand(8, 8), "key_ranges": sees * draw.int32([0, 8])}
    q, k, v = draw.qkv(8, 8, batch=(1,), heads=(1, 1), features=8)
    if results := check(family, q, k, v, return_lse=True, **{hide_with: hiding[hide_with]}):
        assert not results["dq"][..., 4:, :].any()
        assert (results["lse"][..., 4:] == -math.inf).all()


def test_one_sequence_has_no_keys(family, draw):
    ranges = draw.int32([[0, 150], [0, 0], [20, 90]]).view(3, 1, 1, 2)
    results = check(family, *draw.qkv(batch=(3,)), key_ranges=ranges)
    assert not any(result[1].any() for result in results.values())


@pytest.mark.parametrize("value", [torch.finfo(torch.float32).min, -1e9])
def test_very_negative_finite_mask_is_an_ordinary_number(family, draw, value):
    """It absorbs the scores in float32, so the row's weights are equal."""
    q, k, v = draw.qkv(8, 8, batch=(1,), heads=(1, 1), features=8)
    bias = torch.zeros(8, 8, device=family.device)
    bias[3] = value
    grad_out = torch.zeros_like(q)
    grad_out[..., 3, :] = draw.normal(8)
    attend = functools.partial(attentile.attention, bias=bias)
    out, _, _, dv = with_gradients(attend, (q, k, v), grad_out)
    assert_accurate("out", out[..., 3, :], v.double().mean(dim=-2))
    assert_accurate("dv", dv, (grad_out[..., 3:4, :].double() / 8).expand_as(v), gradient=True)


@pytest.mark.parametrize("sign", [-1, 1])
def test_every_logit_is_beyond_fifty_thousand(family, draw, sign):
    """The products are exact in float32, so this is an ordinary softmax."""
    q, k, v = draw.qkv(dtype=torch.bfloat16)
    q, k = (q * 2).round() / 4, (k * 2).round() / 8
    q[..., 0], k[..., 0] = 256, sign * 256
    check(family, q, k, v, scale=1.0, causal=True, wanted=["v"])
    check(family, q, k, v, scale=1.0, causal=True, large_logits=True)


@pytest.mark.parametrize("logit", [1e9, -1e9, 1e30, -1e30])
def test_equal_huge_logits_keep_their_count(family, draw, logit):
    q, k, v = (each.to(torch.bfloat16) for each in draw.qkv(70, 200))
    q, k = torch.zeros_like(q), torch.zeros_like(k)
    q[..., 0], k[..., 0] = logit, 1
    check(family, q, k, v, scale=1.0, wanted=["v"])


@each_type(FUSED_TYPES)
@pytest.mark.parametrize("scale", [0.0, -0.125, 1e-30])
def test_zero_negative_and_tiny_scales(family, draw, scale, dtype):
    # Gradients of 1e-30 are past the range of float16.
    wanted = "v" if dtype == torch.float16 and scale == 1e-30 else "qkv"
    check(family, *draw.qkv(dtype=dtype), scale=scale, causal=True, return_lse=True, wanted=wanted)


@each_type(FUSED_TYPES)
@pytest.mark.parametrize("scale", [3.0, -40.0])
def test_large_logits(family, draw, scale, dtype):
    q, k, v = draw.qkv(dtype=dtype)
    check(family, q, k, v, scale=scale, causal=True, return_lse=True, large_logits=True)


@pytest.mark.parametrize("scale", [1e6, -1e30])
def test_huge_scale_picks_one_key(draw, scale):
    q, k, v = draw.qkv(heads=(2, 2))
    best = (scale * q.double() @ k.double().mT).argmax(dim=-1, keepdim=True)
    expected = v.gather(-2, best.expand_as(q))
    assert_accurate("out", attentile.attention(q, k, v, scale=scale), expected)


@each_type(FUSED_TYPES)
@pytest.mark.parametrize("step", [-1 / 4, 1 / 64, 1 / 16, 1])
def test_logits_that_rise_or_fall_from_tile_to_tile(family, draw, step, dtype):
    """A kernel that rescales lazily has to notice both a slow climb and a jump."""
    q, k, v = draw.qkv(70, 1024, batch=(1,), dtype=dtype)
    key = torch.arange(1024, device=family.device)
    q[..., :2] = 8 * step
    k[..., 0], k[..., 1] = key // 32 * 32, key % 32
    check(family, q, k, v, return_lse=True, large_logits=True)


@pytest.mark.parametrize("features", [64, 128])
def test_nan_in_one_row_does_not_hide_a_jump_in_another(family, draw, features):
    q, k, v = draw.qkv(16, 400, batch=(1,), heads=(1, 1), features=features)
    q[..., 0], k[..., 300, 0] = 16, 256
    expected = formula(q[..., 8:, :].double(), k.double(), v.double())["out"]
    bias = torch.zeros(16, 400, dtype=q.dtype, device=family.device)
    bias[:8, 256:] = math.nan
    assert_accurate("out", attentile.attention(q, k, v, bias=bias)[..., 8:, :], expected)


def test_nan_in_queries_that_a_bias_hides_reaches_nothing(family, draw):
    q, k, v = draw.qkv(128, 128)
    bias = draw.normal(128, 128)
    bias[100:] = -math.inf
    grad_out = draw.like(q)

    def attend(q, k, v):
        return attentile.attention(q, k, v, bias=bias, deterministic=True)

    expected = with_gradients(attend, (q, k, v), grad_out)
    q[..., 100:, :] = math.nan
    assert_same_bits(with_gradients(attend, (q, k, v), grad_out), expected)


def test_values_near_the_top_of_float16(family, draw):
    q, k, v = draw.qkv(70, 600, dtype=torch.float16)
    check(family, q, k, 60000 + 500 * v, wanted=["v"])


@pytest.mark.parametrize("jump", [9, 21])
def test_huge_values_behind_a_late_jump_in_the_logits(family, draw, jump):
    q, k, v = draw.qkv(256, 256, batch=(1,), features=128, dtype=torch.bfloat16)
    q, k = torch.zeros_like(q), torch.zeros_like(k)
    q[..., 0], k[..., 200, 0] = jump, 1
    check(family, q, k, v * 1e30, scale=1.0, wanted=[])


def test_products_past_the_top_of_float16(family, draw):
    q, k, v = draw.qkv(dtype=torch.float16)
    check(family, q * 256, k * 256, v, scale=2.0**-19, wanted=["v"])


@pytest.mark.also_unforced
@pytest.mark.also_unfused
@pytest.mark.parametrize("softcap", [0.01, 50.0, 256.0, 1e4])
def test_softcap_far_from_the_logits(family, draw, softcap):
    # Measured in units of a tiny cap, the logits are large.
    check(family, *draw.qkv(), softcap=softcap, return_lse=True, large_logits=softcap < 1)


@pytest.mark.per_device("cuda")
@each_type(HALF_TYPES)
@pytest.mark.parametrize("features", [64, 128])
@pytest.mark.parametrize("peak", [-400, 22, 36, 400])
def test_softcap_of_one_late_logit(family, peak, features, dtype):
    """A kernel may cap small logits by a polynomial, and has to notice one beyond its reach."""
    q, k, v = Source(family.device, dtype).qkv(70, 400, batch=(1,), heads=(1, 1), features=features)
    q[..., 0], k[..., 0], k[..., 300, 0] = 8, 0, peak
    actual = check(family, q, k, v, scale=1 / 8, softcap=50.0, return_lse=True, wanted=[])
    expected = formula(q.double(), k.double(), v.double(), scale=1 / 8, softcap=50.0)
    assert actual is None or (actual["lse"] - expected["lse"]).abs().max() < 1e-3


@pytest.mark.per_device("cuda")
@each_type(HALF_TYPES)
@pytest.mark.parametrize("features", [64, 128])
@pytest.mark.parametrize("spread", [4, 12, 40])
def test_widely_spread_logits(family, spread, features, dtype):
    q, k, v = Source(family.device, dtype).qkv(70, 700, batch=(1,), heads=(2, 1), features=features)
    check(family, q * spread, k, v, return_lse=True, large_logits=True)


def test_float32_outliers_cost_other_rows_nothing(family, draw):
    """A kernel that scales its operands must not let one row's size round the others away."""
    q, k, v = draw.qkv(200, 200, dtype=torch.float32)
    v[0] *= 1e-12
    v[..., 150, :] *= 1e4
    q[..., 170, :] *= 1e4
    if results := check(family, q, k, v, causal=True, large_logits=True, wanted=[]):
        expected = formula(q.double(), k.double(), v.double(), causal=True)["out"]
        for item in range(2):
            assert_accurate("out", results["out"][item, :, :150], expected[item, :, :150])


@pytest.mark.parametrize("operand", ["q", "k", "v"])
@pytest.mark.parametrize("queries", [1, 70])
def test_nan_in_a_visible_input_reaches_the_output(draw, operand, queries):
    inputs = dict(zip("qkv", draw.qkv(queries, 300, heads=(2, 2)), strict=True))
    inputs[operand][1, 0, 0 if operand == "q" else 140, 5] = math.nan
    expected = torch.zeros_like(inputs["q"], dtype=torch.bool)
    spoilt = {"q": (0, slice(None)), "k": (slice(None),) * 2, "v": (slice(None), 5)}[operand]
    expected[1, 0][spoilt] = True
    assert torch.equal(attentile.attention(**inputs).isnan(), expected)


def _assert_garbage_is_ignored(draw, inputs, hidden, garbage, **options):
    q, k, v = inputs
    spoilt = [q, *(each.masked_fill(hidden[..., None], garbage) for each in (k, v))]
    grad_out = draw.like(q)
    results = with_gradients(functools.partial(attentile.attention, **options), spoilt, grad_out)
    assert_follows_formula(results, inputs, grad_out, **options)


@pytest.mark.parametrize("garbage", [math.nan, math.inf])
@pytest.mark.parametrize("queries", [1, 140])
@pytest.mark.parametrize("features", [64, 128, 256])
@pytest.mark.parametrize(
    ("capacity", "ranges"),
    [(128, [[0, 32], [0, 64], [0, 96], [0, 48]]), (500, [[7, 500], [130, 390], [3, 60], [0, 0]])],
    ids=["cache", "padding"],
)
def test_garbage_outside_a_sequence(family, draw, capacity, ranges, features, queries, garbage):
    ranges = draw.int32(ranges).view(4, 1, 1, 2)
    key = torch.arange(capacity, device=family.device)
    hidden = (key < ranges[..., 0]) | (key >= ranges[..., 1])
    inputs = draw.qkv(queries, capacity, batch=(4,), features=features)
    _assert_garbage_is_ignored(draw, inputs, hidden, garbage, key_ranges=ranges)


@pytest.mark.parametrize("hide_with", ["mask", "key_ranges"])
def test_garbage_in_a_gap_between_visible_keys(family, draw, hide_with):
    key = torch.arange(150, device=family.device)
    hidden = (key >= 50) & (key < 90)
    hiding = {"mask": ~hidden, "key_ranges": draw.int32([[0, 50], [90, 150]] * 35)}
    _assert_garbage_is_ignored(draw, draw.qkv(), hidden, math.nan, **{hide_with: hiding[hide_with]})
