"""Each way in which the portable GPU kernels share out a call, and the exact route after them."""

import pytest
import torch

import attentile
from attentile import sparse
from support.accuracy import assert_accurate
from support.check import assert_follows_formula, assert_same_bits, with_gradients
from support.emulator import EMULATED
from support.families import FORCED
from support.key_lists import check_sparse, draw_lists
from support.oracle import formula
from support.tensors import Source, leaves

pytestmark = [pytest.mark.gpu, pytest.mark.per_device("cuda")]
each_arithmetic = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture
def family(family, monkeypatch):
    monkeypatch.setenv("ATTENTILE_KERNEL", "sm80")
    return next(each for each in FORCED if each.name == "sm80")


def _explain(q, k, v, **options):
    return attentile.explain(sparse.attention, *leaves(q, k, v), **options)


# What explain says of dK and dV; the heads, queries, keys and entries; and the options.
WAYS = {
    "atomic": ("added atomically", (12, 2, 3), 5, 300, 30, {"block_size": (2, 3)}),
    "waves": ("added in waves", (12, 2, 3), 5, 90, 40, {"deterministic": True}),
    "single-keys": ("dK and dV: 16 keys,", (2, 2, 2), 100, 6, 4, {}),
    "blocks": ("dK and dV: 48 keys,", (4, 2, 1), 20, 200, 2, {"block_size": (3, 90)}),
    "pieces": ("in pieces", (8, 1, 1), 170, 30, 3, {"block_size": (4, 20)}),
}
each_way = pytest.mark.parametrize("way", WAYS)


def _call_for(way, draw, batch=(1,), features=(24, 40)):
    words, heads, queries, keys, entries, options = WAYS[way]
    q, k, v = draw.qkv(queries, keys, batch=batch, heads=heads, features=features)
    indices = draw_lists(draw, q, k, entries, block_size=options.get("block_size", (1, 1)))
    if way == "pieces":
        indices[..., :2] = 1
    options = {**options, "indices": indices}
    assert words in _explain(q, k, v, **options)
    return (q, k, v), options


@each_way
@each_arithmetic
def test_each_way_to_the_keys_gradients(family, way, dtype):
    draw = Source(family.device, dtype)
    (q, k, v), options = _call_for(way, draw, batch=(2,))
    mask = draw.flags(*q.shape[:-1], k.shape[-2], chance=0.9)
    check_sparse(family, q, k, v, **options, mask=mask, softcap=3.0, return_lse=True)


@each_way
@pytest.mark.parametrize("wanted", ["q", "k", "v"])
def test_one_gradient_alone(family, draw, way, wanted):
    inputs, options = _call_for(way, draw)
    check_sparse(family, *inputs, **options, wanted=(wanted,))


@pytest.mark.parametrize("way", ["waves", "single-keys", "pieces"])
def test_the_bits_repeat(draw, way):
    inputs, options = _call_for(way, draw)
    grad_out = draw.normal(*inputs[0].shape[:-1], inputs[2].shape[-1])

    def run():
        return with_gradients(lambda *qkv: sparse.attention(*qkv, **options), inputs, grad_out)

    assert_same_bits(run(), run())


def test_several_waves(family):
    draw = Source(family.device, torch.bfloat16)
    q, k, v = draw.qkv(2 if EMULATED else 50, 300, batch=(1,), heads=(64, 1), features=576)
    options = {"indices": draw_lists(draw, q, k, 700, heads=2), "deterministic": True}
    lists = int(_explain(q, k, v, **options).partition("in waves of ")[2].split()[0])
    assert lists < 2 * q.shape[-2]
    check_sparse(family, q, k, v, **options)


@each_way
def test_an_extreme_scale_takes_the_exact_route(family, draw, way):
    (q, k, v), options = _call_for(way, draw, features=8)
    sinks = draw.normal(q.shape[-3])
    check_sparse(family, q * 1e11, k * 1e11, v, **options, scale=3e-23, sinks=sinks, causal=True)


def test_the_exact_route_sums_over_shared_batch_items(family, draw):
    q, k, v = draw.qkv(4, 9, batch=(2, 3), heads=(2, 1), features=8)
    indices = draw_lists(draw, q, k, 5, heads=2)[:, :1]
    check_sparse(family, q[:, :1] * 1e11, k[:1] * 1e11, v, indices, scale=3e-23)


@each_way
def test_an_entry_past_the_last_key_spoils_a_row_that_lists_nothing_else(draw, way):
    inputs, options = _call_for(way, draw, features=8)
    options["indices"][..., 0, :] = -1
    options["indices"][..., 0, 0] = 1000
    out, lse = sparse.attention(*inputs, **options, return_lse=True)
    _, dq, dk, dv = with_gradients(
        lambda *qkv: sparse.attention(*qkv, **options), inputs, draw.like(out)
    )
    rows = options.get("block_size", (1, 1))[0]
    for result in (out, lse[..., None], dq):
        assert result[..., :rows, :].isnan().all()
        assert result[..., rows:, :].isfinite().all()
    assert dk.isfinite().all()
    assert dv.isfinite().all()


@each_arithmetic
@pytest.mark.parametrize("features", [40, (192, 128)], ids=str)
def test_a_list_in_parts(family, dtype, features):
    draw = Source(family.device, dtype)
    q, k, v = draw.qkv(2, 500, batch=(1,), heads=(3, 1), features=features)
    indices = draw_lists(draw, q, k, 400)
    indices[..., 0, 100:] = indices[..., 1, :] = -1
    assert " parts" in _explain(q, k, v, indices=indices)
    for options in ({}, {"sinks": draw.normal(3)}, {"scale": 50.0, "large_logits": True}):
        check_sparse(family, q, k, v, indices, **options, return_lse=True)


@each_arithmetic
@pytest.mark.parametrize("heads", [17, 48, 70])
def test_rows_in_several_slabs_and_features_in_several_slices(family, dtype, heads):
    draw = Source(family.device, dtype)
    q, k, v = draw.qkv(2, 50, batch=(1,), heads=(heads, 1), features=(136, 264))
    check_sparse(family, q, k, v, draw_lists(draw, q, k, 70), causal=True)


def test_lists_that_are_expanded_over_the_heads_are_shared(family, draw):
    q, k, v = draw.qkv(3, 50, batch=(1,), heads=(32, 1), features=16)
    indices = draw_lists(draw, q, k, 20).expand(-1, 32, -1, -1)
    assert "forward: 32 rows" in _explain(q, k, v, indices=indices)
    check_sparse(family, q, k, v, indices)


def test_float32_with_large_means(draw):
    q, k, v = draw.qkv(8, 256, batch=(1,), heads=(4, 1), features=256)
    inputs, grad_out = (q + 0.5, k + 2, v + 3), draw.like(q)
    indices = draw_lists(draw, q, k, 128)
    results = with_gradients(lambda *qkv: sparse.attention(*qkv, indices), inputs, grad_out)
    assert_follows_formula(results, inputs, grad_out, indices=indices)


def test_float32_weights_of_one_come_back_exactly(draw):
    q, k, v = draw.qkv(40, 40, batch=(1,), heads=(1, 1), features=8)
    inputs, grad_out, indices = (q, k, v), draw.like(q), draw.int32([[key] for key in range(40)])
    results = with_gradients(
        lambda *qkv: sparse.attention(*qkv, indices, scale=100.0), inputs, grad_out
    )
    torch.testing.assert_close(results[3], grad_out, rtol=1e-6, atol=0)


@pytest.mark.parametrize("gains", [[1e-36] * 8, [1e9] + [1] * 7], ids=["tiny", "uneven"])
def test_float32_keeps_each_features_bits(draw, gains):
    q, k, v = draw.qkv(8, 60, batch=(1,), heads=(4, 1), features=8)
    gains = v.new_tensor(gains)
    indices = draw_lists(draw, q, k, 40)
    out = sparse.attention(q, k, v * gains, indices).double()
    expected = formula(q.double(), k.double(), (v * gains).double(), indices=indices)["out"]
    assert_accurate("out", (out / gains).float(), expected / gains)


def test_products_that_overflow_do_not_hide_their_keys(family, draw):
    q, k, v = draw.qkv(1, 2, batch=(1,), heads=(1, 1), features=8)
    q[...], k[..., 0, :], k[..., 1, :] = 1e19, -1e19, -2e19
    out = sparse.attention(q, k, v, draw.int32([[1, 0]]), scale=1e-18)
    assert torch.equal(out[..., 0, :], v[..., 0, :])


@pytest.mark.card
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("heads", "block_size", "entries"),
    [((16, 1), (1, 1), 512), ((4, 4), (1, 1), 512), ((16, 1), (1, 64), 8), ((4, 2), (16, 16), 32)],
    ids=str,
)
def test_real_sizes(family, heads, block_size, entries, deterministic):
    draw = Source(family.device, torch.bfloat16)
    q, k, v = draw.qkv(2048, 4096, batch=(1,), heads=heads, features=128)
    indices = draw_lists(draw, q, k, entries, block_size=block_size)
    indices[..., 0] = 0
    options = {"block_size": block_size, "causal": True, "deterministic": deterministic}
    check_sparse(family, q, k, v, indices, **options)


@pytest.mark.card
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("block_keys", [1, 16])
def test_float32_keys_that_very_many_lists_name(family, block_keys, deterministic):
    draw = Source(family.device, torch.float32)
    q, k, v = draw.qkv(8000, 8 * block_keys, batch=(1,), heads=(32, 1), features=32)
    options = {"block_size": (1, block_keys), "deterministic": deterministic}
    check_sparse(family, q, k, v, draw_lists(draw, q, k, 60, block_size=(1, block_keys)), **options)
