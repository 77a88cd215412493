"""Sparse attention gives the formula's results and gradients."""

import math

import pytest
import torch

import attentile
from attentile import sparse
from support.accuracy import assert_accurate
from support.check import assert_same_bits, with_gradients
from support.families import each_type
from support.key_lists import OPTIONS, call_of, check_sparse, draw_lists, each_kind
from support.options import example
from support.oracle import formula
from support.tensors import LAYOUTS, Source

pytestmark = pytest.mark.also_unforced


@each_kind
@each_type()
@pytest.mark.per_device
def test_each_type(family, kind, dtype):
    tensors, options = call_of(kind, Source(family.device, dtype), batch=(1,))
    check_sparse(family, *tensors, **options)


@each_kind
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(family, draw, kind, name):
    tensors, options = call_of(kind, draw, heads=(2, 1), features=32)
    check_sparse(family, *tensors, **options, **example(name, draw, *tensors[:2]))


@each_kind
def test_all_options_together(family, draw, kind):
    tensors, options = call_of(kind, draw, heads=(2, 1), features=32)
    for name in ("scale", "causal", "mask", "softcap", "sinks", "lse"):
        options |= example(name, draw, *tensors[:2])
    check_sparse(family, *tensors, **options, key_ranges=draw.int32([3, 140]))


@pytest.mark.parametrize(
    "block_size",
    [
        (1, 3),
        (1, 64),
        (1, 128),
        (3, 1),
        (5, 7),
        (16, 16),
        (64, 64),
        (128, 64),
        (64, 256),
        (999, 999),
    ],
    ids=str,
)
def test_block_sizes(family, draw, block_size):
    q, k, v = draw.qkv(11 if block_size[0] < 4 else 140, 270, batch=(1,), heads=(2, 1))
    indices = draw_lists(draw, q, k, 4, block_size=block_size)
    check_sparse(family, q, k, v, indices, block_size=block_size, causal=True, return_lse=True)


@each_kind
@pytest.mark.parametrize(
    "heads", [(1, 1, 1, 1), (4, 4, 4, 1), (4, 1, 1, 4), (6, 2, 2, 3), (6, 2, 3, 2)], ids=str
)
def test_heads_of_queries_keys_values_and_lists(family, draw, kind, heads):
    tensors, options = call_of(kind, draw, heads[3], heads=heads[:3], batch=(1,), features=32)
    check_sparse(family, *tensors, **options)


@pytest.mark.parametrize("features", [1, 21, 96, 128, (192, 128), (40, 72), 256, 576], ids=str)
@each_kind
def test_feature_sizes(family, draw, kind, features):
    tensors, options = call_of(kind, draw, batch=(1,), heads=(2, 1), features=features)
    check_sparse(family, *tensors, **options)


@pytest.mark.parametrize("heads", [3, 16, 64, 128])
@pytest.mark.parametrize("features", [(576, 512), (96, 64), (128, 128)], ids=str)
def test_values_that_lie_in_the_keys(family, draw, heads, features):
    q, k, _ = draw.qkv(3, 200, batch=(1,), heads=(heads, 1), features=features[0])
    indices = draw_lists(draw, q, k, 140)
    values = features[1]
    grad_out = draw.normal(1, heads, 3, values)

    def through(function, *inputs):
        return with_gradients(lambda q, k: function(q, k, k[..., :values]), inputs[:2], inputs[2])

    with family.skip_if_declined():
        found = through(lambda *qkv: sparse.attention(*qkv, indices, causal=True), q, k, grad_out)
    expected = through(
        lambda *qkv: formula(*qkv, indices=indices, causal=True)["out"],
        *(each.double() for each in (q, k, grad_out)),
    )
    for name, result, truth in zip(("out", "dq", "dk"), found, expected, strict=True):
        assert_accurate(name, result, truth, gradient=name != "out")
    check_sparse(family, q, k, k[..., :values], indices, return_lse=True)


@pytest.mark.parametrize("block_keys", [1, 32])
def test_few_queries_on_a_long_list(family, draw, block_keys):
    q, k, v = draw.qkv(1, 3000, heads=(8, 2))
    options = {"block_size": (1, block_keys), "sinks": draw.normal(8), "return_lse": True}
    indices = draw_lists(draw, q, k, 1100 // block_keys, block_size=(1, block_keys))
    check_sparse(family, q, k, v, indices, **options, wanted=())


@each_kind
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(family, draw, kind, layout):
    tensors, options = call_of(kind, draw, 2, heads=(2, 2), features=24)
    lay_out = LAYOUTS[layout]
    check_sparse(family, *map(lay_out, tensors), **options, gradient_layout=lay_out)


@each_kind
@pytest.mark.parametrize("shared", ["q", "k v", "k", "indices", "q indices"])
def test_batch_axes_broadcast(family, draw, kind, shared):
    tensors, options = call_of(kind, draw, batch=(2, 3), heads=(1, 1), features=16)
    named = zip(("q", "k", "v", "indices"), tensors, strict=True)
    check_sparse(family, *(x[:, :1] if n in shared.split() else x for n, x in named), **options)


@each_kind
def test_int64_lists_and_lists_without_batch_or_heads(family, draw, kind):
    (*qkv, indices), options = call_of(kind, draw, heads=(2, 1), features=32)
    wide = indices.long()
    check_sparse(family, *qkv, torch.where(wide < 0, wide - (1 << 32) + 9, wide), **options)
    check_sparse(family, *qkv, indices[0, 0], **options)


@each_kind
def test_rows_that_list_nothing(family, draw, kind):
    (*qkv, indices), options = call_of(kind, draw, heads=(2, 1), features=32)
    indices[0, :, 0] = -1
    for lists in (indices, torch.full_like(indices, -1), indices[..., :0]):
        if results := check_sparse(family, *qkv, lists, **options, return_lse=True):
            assert (results["lse"][0, :, 0] == -math.inf).all()
            assert not results["dq"][0, :, 0].any()
    check_sparse(family, *qkv, indices[..., :0], **options, sinks=draw.normal(2), return_lse=True)


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys"])
def test_empty_axes(family, draw, empty):
    sizes = {"batch": 2, "heads": 2, "queries": 5, "keys": 7, empty: 0}
    q, k, v = draw.qkv(
        sizes["queries"], sizes["keys"], batch=(sizes["batch"],), heads=(sizes["heads"], 1)
    )
    indices = draw.int32([-1, -1 if empty == "keys" else 2]).expand(sizes["queries"], 2)
    with family.skip_if_declined():
        out, *gradients = with_gradients(
            lambda *qkv: sparse.attention(*qkv, indices), (q, k, v), torch.ones_like(q)
        )
    assert [each.shape for each in (out, *gradients)] == [q.shape, q.shape, k.shape, v.shape]
    assert not any(each.any() for each in (out, *gradients))


def test_a_key_that_is_listed_twice_counts_twice(family, draw):
    q, k, v = draw.qkv(1, 2, batch=(), heads=(1, 1))
    v[0, 0], v[0, 1] = 4, 0
    with family.skip_if_declined():
        out, lse = sparse.attention(q * 0, k, v, draw.int32([[0, 1, 0, 0]]), return_lse=True)
    assert_accurate("out", out, torch.full_like(out, 3))
    assert lse.item() == pytest.approx(math.log(4), rel=1e-6)


@pytest.mark.parametrize("block", [1, 64])
def test_listing_everything_is_dense_attention(family, draw, block):
    q, k, v = draw.qkv(20, 130, batch=(1,), heads=(2, 1))
    every = draw.int32(list(range(math.ceil(130 / block)))).expand(math.ceil(20 / block), -1)
    with family.skip_if_declined():
        out = sparse.attention(q, k, v, every, block_size=(block, block), causal=True)
    wide = [each.double().cpu() for each in (q, k, v)]
    assert_accurate("out", out, formula(*wide, causal=True)["out"].to(q.device))


@each_kind
def test_large_logits(family, draw, kind):
    (q, k, v, indices), options = call_of(kind, draw, heads=(2, 1), features=32)
    for scale in (-0.3, 8.0, 3e4):
        check_sparse(family, q, k, v, indices, **options, scale=scale, large_logits=True)


@each_kind
def test_deterministic_gradients_repeat(family, draw, kind, set_threads):
    (*qkv, indices), options = call_of(kind, draw, features=32)
    indices = indices % 2  # so that many lists meet in each key
    grad_out = draw.like(qkv[0])

    def run():
        with family.skip_if_declined():
            return with_gradients(
                lambda *qkv: sparse.attention(*qkv, indices, **options, deterministic=True),
                qkv,
                grad_out,
            )

    set_threads(3)
    first = run()
    for _ in range(2):
        assert_same_bits(run(), first)


@pytest.mark.per_device
def test_parts_of_a_list_merge(draw):
    (*qkv, indices), _ = call_of("keys", draw)
    parts = [sparse.attention(*qkv, part, return_lse=True) for part in indices.chunk(2, dim=-1)]
    merged, _ = attentile.merge_attention(*zip(*parts, strict=True))
    expected = formula(*(each.double() for each in qkv), indices=indices)["out"]
    assert_accurate("out", merged, expected)
