"""Linear attention's state: pieces, resets, extreme values, and very long sequences."""

import functools
import itertools
import math

import pytest
import torch

import attentile
from support import linear
from support.accuracy import assert_accurate
from support.families import each_type
from support.linear import TYPES, both_passes, check, draw_decay, every_option
from support.poison import poisoned_allocations


def in_pieces(cuts, q, k, v, *, log_decay, key_lengths, initial_state, **options):
    outs, state = [], initial_state
    for begin, end in itertools.pairwise(cuts):
        out, state = attentile.linear_attention(
            *(each[..., begin:end, :] for each in (q, k, v)),
            log_decay=log_decay[..., begin:end],
            key_lengths=(key_lengths - begin).clamp(0, end - begin),
            initial_state=state,
            return_state=True,
            **options,
        )
        outs.append(out)
    return torch.cat(outs, dim=-2), *state


@each_type((torch.float32, torch.bfloat16))
@pytest.mark.parametrize("cuts", [(0, 1, 1, 70, 134, 150), range(25)], ids=["uneven", "tokens"])
def test_pieces_equal_the_whole(draw, dtype, cuts):
    q, k, v = draw.qkv(cuts[-1], cuts[-1], features=32, dtype=dtype)
    check((q, k, v), functools.partial(in_pieces, cuts), **every_option(draw, k, v))


@each_type(TYPES)
@pytest.mark.parametrize("reset", [-math.inf, -3e38, -1e4])
def test_a_reset_separates_documents(draw, dtype, reset):
    q, k, v = draw.qkv(200, 200, features=32, dtype=dtype)
    log_decay = draw_decay(draw, 2, 2, 200)
    log_decay[..., [37, 38, 64, 127]] = reset
    found = check((q, k, v), causal=True, log_decay=log_decay)
    assert not found["gradient of log_decay"][..., [37, 38, 64, 127]].any()
    v[..., :127, :] *= 1000
    out = attentile.linear_attention(q, k, v, causal=True, log_decay=log_decay)
    assert torch.equal(out[..., 127:, :], found["out"][..., 127:, :])


@pytest.mark.parametrize("causal", [True, False])
def test_float16_sums_pass_its_range(draw, causal):
    q, k, v = draw.qkv(300, 300, batch=(1,), features=16, dtype=torch.float16)
    inputs = q.abs() * 300, k.abs() * 3000, v * 1000
    found = check(inputs, wanted=["v"], outputs=1, causal=causal, normalize=True)
    assert found["k_sum"].min() > 65504


@each_type((torch.float32, torch.bfloat16))
@pytest.mark.parametrize("size", [2.0**-30, 2.0**30])
def test_the_size_of_the_inputs_does_not_matter(draw, dtype, size):
    check([each * size for each in draw.qkv(100, 100, features=16, dtype=dtype)], causal=True)


@pytest.mark.parametrize("eps", [0.0, 1e-6])
def test_a_row_that_sees_no_key_is_zero(draw, eps):
    options = {"normalize": True, "eps": eps, "key_lengths": draw.int32([0, 0])}
    found = both_passes(linear.ours, draw.qkv(70, 70), {**options, "feature_map": "elu+1"})
    assert not any(each.any() for each in found.values())


@pytest.mark.parametrize("feature_map", [None, "relu", "elu+1"])
@pytest.mark.parametrize("spoiled", range(3), ids="qkv".__getitem__)
def test_nan_reaches_the_output(draw, feature_map, spoiled):
    inputs = draw.qkv(140, 140, heads=(1, 1), features=16)
    inputs[spoiled][1, 0, 70, 3] = math.nan
    out = attentile.linear_attention(*inputs, causal=True, feature_map=feature_map)
    assert out[1, 0, 70, 3].isnan()
    assert out[0].isfinite().all()
    assert out[1, 0, :70].isfinite().all()


def test_both_passes_give_the_same_bits_every_time(draw):
    q, k, v = draw.qkv(700, 700, batch=(1,), heads=(4, 1), features=(136, 24))
    options = every_option(draw, k, v)
    first, *others = (both_passes(linear.ours, (q, k, v), options) for _ in range(4))
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


def test_slow_decay_keeps_its_accuracy(draw):
    length, rate = 40_000, -(2.0**-14)
    ones = torch.ones(1, 8, device=draw.device).expand(length, 8)
    log_decay = torch.tensor(rate, device=draw.device)
    v = draw.normal(length, 8, dtype=torch.float32)
    out = attentile.linear_attention(ones, ones, v, causal=True, log_decay=log_decay)
    faded = (rate * torch.arange(length, device=draw.device).double()).exp()[:, None]
    assert_accurate("out", out, 8 * faded * (v / faded).cumsum(0))


@pytest.mark.per_device
@pytest.mark.parametrize("rate", [0.0, -1e-5, -1e-3, -0.1])
def test_the_roundings_of_equal_tokens_do_not_add_up(draw, rate):
    length = 40_000
    heads = 132 if draw.device == "cuda" else 8  # so many that no sequence is cut for speed
    q, k, v = torch.full((3, heads, length, 8), 0.3, device=draw.device)
    log_decay = torch.tensor(rate, device=draw.device) if rate else None
    out = attentile.linear_attention(q, k, v.requires_grad_(), causal=True, log_decay=log_decay)
    (grad_v,) = torch.autograd.grad(out, v, q)
    weights = (torch.tensor(rate).double() * torch.arange(length)).exp().cumsum(0)
    expected = 8 * q.double() ** 3 * weights[:, None].to(draw.device)
    assert_accurate("out", out, expected)
    assert_accurate("the gradient of v", grad_v, expected.flip(-2))


@pytest.mark.per_device
@pytest.mark.parametrize("causal", [True, False])
def test_a_million_tokens_need_little_memory(draw, causal):
    q, k, v = (each[0] for each in draw.qkv(1 << 20, 1 << 20, batch=(), heads=(1, 1), features=8))
    with poisoned_allocations() as sizes:
        out = attentile.linear_attention(q, k, v, causal=causal, feature_map="relu")
    assert sum(sizes) < 2 * out.nbytes
    expected = q[-1].double().relu() @ (k.double().relu().mT @ v.double())
    assert_accurate("the last row", out[-1], expected)


@pytest.mark.per_device
@pytest.mark.parametrize(("batch", "heads"), [(66_000, 1), (1, 66_000)])
def test_many_lanes(draw, batch, heads):
    q, k, v = draw.qkv(2, 2, batch=(batch,), heads=(heads, heads), features=8)
    expected = (q.double() @ k.double().mT).tril() @ v.double()
    assert_accurate("out", attentile.causal_dot_product(q, k, v), expected)


@pytest.mark.large
@pytest.mark.per_device("cuda")
def test_offsets_past_32_bits(draw):
    storage = torch.empty(130 << 25, device=draw.device, dtype=draw.dtype)
    q, k, v = draw.qkv(130, 130, batch=(), heads=(1, 1))
    far = storage.as_strided((1, 130, 64), (0, 1 << 25, 1)).copy_(k)
    assert torch.equal(*(attentile.causal_dot_product(q, keys, v) for keys in (k, far)))
