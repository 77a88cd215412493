"""compat.flash_attn: flash-attn 2's names, layouts and alignment."""

import inspect
import math

import pytest
import torch

from attentile.compat import flash_attn
from support.accuracy import assert_accurate
from support.check import assert_follows_formula, with_gradients
from support.oracle import formula
from support.varlen import check_packed, packed

pytestmark = pytest.mark.per_device

_SCORES = "softmax_scale causal window_size softcap"
_TRAINING = f"dropout_p {_SCORES} alibi_slopes deterministic return_attn_probs"
ARGUMENTS = {
    "flash_attn_func": f"q k v {_TRAINING}",
    "flash_attn_qkvpacked_func": f"qkv {_TRAINING}",
    "flash_attn_varlen_func": (
        f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {_TRAINING} block_table"
    ),
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
        f"block_table {_SCORES} rotary_interleaved alibi_slopes num_splits return_softmax_lse"
    ),
}


def swapped(tensor):
    return tensor.transpose(1, 2)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments_are_in_the_originals_order(name):
    assert list(inspect.signature(getattr(flash_attn, name)).parameters) == ARGUMENTS[name].split()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"causal": True, "softmax_scale": 0.1}, {"causal": True, "scale": 0.1}),
        ({"window_size": (9, -1), "softcap": 4.0}, {"window": (9, None), "softcap": 4.0}),
        ({"window_size": [0, 5], "deterministic": True}, {"window": (0, 5)}),
    ],
)
def test_dense(draw, theirs, ours):
    def call(*qkv):
        return swapped(flash_attn.flash_attn_func(*map(swapped, qkv), **theirs))

    inputs = draw.qkv(20, 45)
    given = draw.like(inputs[0])
    assert_follows_formula(with_gradients(call, inputs, given), inputs, given, **ours)


def test_packed_qkv_and_the_lse(draw):
    qkv, slopes = draw.normal(2, 30, 3, 4, 16), draw.normal(2, 4, dtype=torch.float32).abs()
    slopes.requires_grad_()
    out, lse, probabilities = flash_attn.flash_attn_qkvpacked_func(
        qkv, causal=True, alibi_slopes=slopes, return_attn_probs=True
    )
    expected = formula(*map(swapped, qkv.double().unbind(2)), causal=True, alibi_slopes=slopes)
    assert out.is_contiguous()
    assert probabilities is None
    assert_accurate("out", swapped(out), expected["out"])
    assert_accurate("lse", lse, expected["lse"], out.dtype)
    found, truth = (torch.autograd.grad(each.sum(), slopes)[0] for each in (lse, expected["lse"]))
    assert_accurate("dslopes", found, truth, out.dtype, gradient=True)


def test_varlen(draw):
    def call(*arguments, **_):
        options = {"causal": True, "window_size": (7, -1), "return_attn_probs": True}
        return flash_attn.flash_attn_varlen_func(*arguments, 20, 33, **options)[:2]

    check_packed(*packed(draw, (20, 0, 5), (33, 4, 3)), function=call, window=(7, 0))


@pytest.mark.parametrize("kind", ["plain", "cache_batch_idx", "block_table"])
def test_cache(draw, kind):
    q, k, v = map(swapped, draw.qkv(3, 16))
    lengths, order = (4, 11), draw.int32([2, 0, 3, 1])
    caches = [each.clone() for each in (k, v)]
    for cache in caches:
        cache[0, 4:] = cache[1, 11:] = math.nan
    options = {"cache_seqlens": draw.int32(lengths), "causal": True, "return_softmax_lse": True}
    if kind == "cache_batch_idx":
        caches, options[kind] = [each.flip(0) for each in caches], draw.int32([1, 0])
    elif kind == "block_table":
        caches = [each.reshape(4, 8, 2, 64)[order.argsort()] for each in caches]
        options[kind] = order.view(2, 2)
    new = [torch.stack([each[0, 4:7], each[1, 11:14]]) for each in (k, v)]
    out, lse = flash_attn.flash_attn_with_kvcache(q, *caches, *new, **options)
    for item, length in enumerate(lengths):
        own = (q[item], k[item, : length + 3], v[item, : length + 3])
        expected = formula(*(each.double().transpose(0, 1) for each in own), causal=True)
        assert_accurate("out", out[item].transpose(0, 1), expected["out"])
        assert_accurate("lse", lse[item], expected["lse"], out.dtype)
    assert all(cache.isfinite().sum() == (7 + 14) * 2 * 64 for cache in caches)


@pytest.mark.parametrize(("length", "keys"), [(None, 16), (9, 9)])
def test_cache_is_whole_and_not_causal_by_default(draw, length, keys):
    q, k, v = draw.qkv(3, 16)
    out = flash_attn.flash_attn_with_kvcache(*map(swapped, (q, k, v)), cache_seqlens=length)
    expected = formula(q.double(), k[:, :, :keys].double(), v[:, :, :keys].double())
    assert_accurate("out", swapped(out), expected["out"])


@pytest.mark.parametrize("batch", [1, 2])
def test_a_larger_cache_serves_with_its_first_rows(draw, batch):
    q, k, v = draw.qkv(1, 6, batch=(batch,))
    caches = torch.zeros(2, 3, 8, 2, 64, dtype=q.dtype, device=q.device)
    new = swapped(k), swapped(v)
    out = flash_attn.flash_attn_with_kvcache(swapped(q), *caches, *new, cache_seqlens=0)
    assert_accurate("out", swapped(out), formula(q.double(), k.double(), v.double())["out"])
    assert torch.equal(caches[:, :batch, :6], torch.stack(new))
    assert not caches[:, batch:].any()


def test_cache_leftpad(draw):
    q, k, v = draw.qkv(2, 16)
    k[1, :, :5] = v[1, :, :5] = math.nan
    options = {"cache_seqlens": 12, "cache_leftpad": draw.int32([0, 5]), "causal": True}
    out = flash_attn.flash_attn_with_kvcache(*map(swapped, (q, k, v)), **options)
    expected = formula(q[1].double(), *(each[1, :, 5:12].double() for each in (k, v)), causal=True)
    assert_accurate("out", swapped(out)[1], expected["out"])


@pytest.mark.parametrize("name", ["rotary_cos", "rotary_sin", "num_splits"])
def test_the_cache_call_refuses_by_name(name):
    x = torch.zeros(1, 2, 1, 8)
    with pytest.raises(NotImplementedError, match=f"{name} is not supported"):
        flash_attn.flash_attn_with_kvcache(x, x, x, **{name: 2 if name == "num_splits" else x})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("block_table", torch.zeros(3, 1, dtype=torch.int32)),
        ("cache_batch_idx", torch.zeros(3, dtype=torch.int32)),
        ("cache_batch_idx", torch.zeros((), dtype=torch.int32)),
        ("cache_leftpad", torch.zeros(1, dtype=torch.int64)),
        ("window_size", None),
        ("window_size", (1, 2, 3)),
        ("softcap", None),
        ("softcap", math.nan),
    ],
)
def test_a_bad_argument_is_named_as_the_caller_knows_it(name, value):
    x = torch.zeros(1, 2, 1, 8)
    with pytest.raises(RuntimeError, match=f": {name} (is|has) "):
        flash_attn.flash_attn_with_kvcache(x, x, x, **{name: value})


def test_other_refusals():
    x, offsets = torch.zeros(1, 2, 1, 8), torch.tensor([0, 2])
    with pytest.raises(NotImplementedError, match="return_attn_probs"):
        flash_attn.flash_attn_func(x, x, x, 0.1, return_attn_probs=True)
    with pytest.raises(NotImplementedError, match="block_table"):
        flash_attn.flash_attn_varlen_func(*[x[0]] * 3, offsets, offsets, 2, 2, block_table=offsets)
    with pytest.raises(RuntimeError, match=r"k has shape \[2, 1, 8\]"):
        flash_attn.flash_attn_func(x, x[0], x)
    with pytest.raises(RuntimeError, match=r"expected \[B, L, 3, H, D\]"):
        flash_attn.flash_attn_qkvpacked_func(x)
    with pytest.raises(RuntimeError, match="cache_seqlens must be too"):
        flash_attn.flash_attn_with_kvcache(x, x, x, x, x)
