"""compat.flash_attn: flash-attn 2's names, layouts and alignment."""

import inspect
import math

import pytest
import torch

from attentile.compat import flash_attn
from attentile.compat.flash_attn import bert_padding
from support.accuracy import assert_accurate
from support.check import assert_follows_formula, with_gradients
from support.flash import rotated
from support.oracle import formula
from support.varlen import check_packed, packed

pytestmark = pytest.mark.per_device

_SCORES = "softmax_scale causal window_size softcap"
_TRAINING = f"dropout_p {_SCORES} alibi_slopes deterministic return_attn_probs"
_SEQUENCES = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
ARGUMENTS = {
    "flash_attn_func": f"q k v {_TRAINING}",
    "flash_attn_qkvpacked_func": f"qkv {_TRAINING}",
    "flash_attn_kvpacked_func": f"q kv {_TRAINING}",
    "flash_attn_varlen_func": f"q k v {_SEQUENCES} {_TRAINING} block_table",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {_TRAINING}",
    "flash_attn_varlen_kvpacked_func": f"q kv {_SEQUENCES} {_TRAINING}",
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
        ({"window_size": torch.tensor([3, -1])}, {"window": (3, None)}),
        ({"window_size": torch.tensor([3, 2]).unbind()}, {"window": (3, 2)}),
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


def test_stacked_inputs_give_what_separate_ones_do(draw):
    qkv, offsets = draw.normal(2, 12, 3, 2, 16), draw.int32([0, 5, 24])
    options = (0.0, 0.3, True, (4, -1), 2.0, draw.normal(2, dtype=torch.float32).abs(), True, True)
    flat, sequences = qkv.flatten(0, 1), (offsets, offsets, 19, 19)
    dense = flash_attn.flash_attn_func(*qkv.unbind(2), *options)
    varlen = flash_attn.flash_attn_varlen_func(*flat.unbind(1), *sequences, *options)
    q, kv = flat[:, 0], flat[:, 1:]
    for found, expected in [
        (flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options), dense),
        (flash_attn.flash_attn_varlen_qkvpacked_func(flat, offsets, 19, *options), varlen),
        (flash_attn.flash_attn_varlen_kvpacked_func(q, kv, *sequences, *options), varlen),
    ]:
        assert all(map(torch.equal, found[:2], expected[:2]))


def _assert_follows_its_weights(inputs, out, weights, dropout_p, **options):
    """On one sequence, `[tokens, H, D]`. Returns the float64 result."""
    inputs = [each.double().transpose(0, 1) for each in inputs]
    blocks = formula(*inputs, **options)["weights"].split(64, dim=-1)
    largest = [torch.cat(blocks[i:], -1).amax(-1, keepdim=True) for i in range(len(blocks))]
    scaled = torch.cat([a / b for a, b in zip(blocks, largest, strict=True)], dim=-1).nan_to_num()
    assert_accurate("weights", weights.abs(), scaled)
    assert 0.5 * dropout_p < (weights < 0).sum() / (weights != 0).sum() < 1.5 * dropout_p
    expected = formula(*inputs, **options, dropout_gains=(weights >= 0) / (1 - dropout_p))["out"]
    assert_accurate("out", out, expected.transpose(0, 1))
    return expected.transpose(0, 1)


def test_the_signs_of_the_weights_say_what_dropout_dropped(draw):
    inputs = [swapped(each) for each in draw.qkv(20, 140, batch=(1,))]
    out, _, weights = flash_attn.flash_attn_func(*inputs, 0.25, None, True, return_attn_probs=True)
    _assert_follows_its_weights([x[0] for x in inputs], out[0], weights[0], 0.25, causal=True)


def test_the_weights_of_packed_sequences_are_padded(draw):
    q, k, v = (draw.normal(tokens, 2, 16).requires_grad_() for tokens in (33, 50, 50))
    offsets, slopes = ([0, 20, 20, 31], [0, 15, 20, 50]), draw.normal(2, dtype=torch.float32).abs()
    options = {"causal": True, "alibi_slopes": slopes / 8}
    out, lse, weights = flash_attn.flash_attn_varlen_func(
        q, k, v, *map(draw.int32, offsets), 20, 30, 0.25, return_attn_probs=True, **options
    )
    assert weights.shape == (3, 2, 20, 30)
    assert not any(each.any() for each in (weights[1], weights[2, :, 11:], out[31:]))
    assert lse.shape == (2, 33)
    assert lse[:, 5:31].isfinite().all()
    assert (lse[:, 31:] == -math.inf).all()
    first = _assert_follows_its_weights(
        (q[:20], k[:15], v[:15]), out[:20], weights[0, :, :, :15], 0.25, **options
    )
    last = _assert_follows_its_weights(
        (q[20:31], k[20:], v[20:]), out[20:31], weights[2, :, :11], 0.25, **options
    )
    given = draw.like(out[:31])
    found = torch.autograd.grad(out[:31], (q, k, v), given)
    expected = torch.autograd.grad(torch.cat([first, last]), (q, k, v), given.double())
    for ours, truth in zip(found, expected, strict=True):
        assert_accurate("gradient", ours, truth, gradient=True)


def test_nano_vllms_calls(draw):
    """Its prefill reads the cache through a table, and its graphs have rows that hold nothing."""
    k, v = draw.normal(2, 3, 256, 2, 64)
    table, q = draw.int32([[2, 0], [1, -1], [-1, -1]]), draw.normal(45, 4, 64)

    def expected(rows, pages, keys):
        own = (each[pages].flatten(0, 1)[:keys] for each in (k, v))
        inputs = (each.double().transpose(0, 1) for each in (rows, *own))
        return formula(*inputs, causal=True)["out"].transpose(0, 1)

    offsets = draw.int32([0, 40, 45]), draw.int32([0, 296, 301])
    out = flash_attn.flash_attn_varlen_func(
        q, k, v, *offsets, 40, 296, causal=True, block_table=table[:2]
    )
    assert_accurate(
        "out", out, torch.cat([expected(q[:40], [2, 0], 296), expected(q[40:], [1], 5)])
    )
    out = flash_attn.flash_attn_with_kvcache(
        q[:3, None], k, v, cache_seqlens=draw.int32([297, 6, 0]), block_table=table, causal=True
    )[:, 0]
    assert_accurate(
        "out", out[:2], torch.cat([expected(q[:1], [2, 0], 297), expected(q[1:2], [1], 6)])
    )
    assert not out[2].any()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_rotary_tables_turn_the_queries_and_the_new_keys(draw, causal, interleaved):
    q, k, v = map(swapped, draw.qkv(3, 2))
    caches, angles, lengths = draw.normal(2, 2, 12, 2, 64), draw.normal(12, 16), (4, 9)
    tables = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    options = {"cache_seqlens": draw.int32(lengths), "causal": causal}
    out = flash_attn.flash_attn_with_kvcache(
        q, *caches, k, v, rotary_interleaved=interleaved, **tables, **options
    )
    for item, length in enumerate(lengths):
        keys = rotated(k[item], [length, length + 1], *tables.values(), interleaved)
        assert_accurate("k", caches[0, item, length : length + 2], keys)
        positions = [length + causal * each for each in range(3)]
        rows = rotated(q[item], positions, *tables.values(), interleaved).to(q.dtype)
        inputs = (x.double().transpose(0, 1) for x in (rows, *caches[:, item, : length + 2]))
        assert_accurate("out", out[item].transpose(0, 1), formula(*inputs, causal=causal)["out"])


def test_a_position_past_the_rotary_tables(draw, monkeypatch):
    x, table = draw.normal(2, 1, 1, 16), draw.normal(4, 8)
    arguments = (x, *draw.normal(2, 2, 8, 1, 16), x, x, table, table, draw.int32([3, 4]))
    if x.is_cuda:
        out = flash_attn.flash_attn_with_kvcache(*arguments)
        assert out[0].isfinite().all()
        assert out[1].isnan().all()
    monkeypatch.setenv("ATTENTILE_CHECK", "1")
    with pytest.raises(ValueError, match=r"is \[3, 4\]; expected .* 4 rows of rotary_cos"):
        flash_attn.flash_attn_with_kvcache(*arguments)


def test_one_split_keeps_a_sequences_bits_whatever_the_others_lengths(draw):
    q, k, v = map(swapped, draw.qkv(1, 3000, batch=(3,)))
    first, second = (
        flash_attn.flash_attn_with_kvcache(
            q, k, v, cache_seqlens=draw.int32([length, 2500, 700]), num_splits=1
        )
        for length in (3000, 9)
    )
    assert torch.equal(first[1:], second[1:])


def test_bert_padding(draw):
    x = draw.normal(3, 4, 2).requires_grad_()
    mask = draw.int32([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 0]])
    rows, indices, offsets, longest, used = bert_padding.unpad_input(x, mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 2, 2, 5], 3, [2, 0, 3])
    assert offsets.dtype == used.dtype == torch.int32
    restored = bert_padding.pad_input(rows, indices, 3, 4)
    assert torch.equal(restored, x * mask[..., None])
    assert torch.equal(
        torch.autograd.grad(restored.sum(), x)[0], mask[..., None].expand_as(x).to(x)
    )

    _, _, offsets, longest, used = bert_padding.unpad_input(x, mask, 1 - mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 4, 8, 12], 4, [2, 0, 3])
    lengths = draw.int32([[1, 2, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]])
    rows, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(
        x, lengths
    )
    assert (indices.tolist(), offsets.tolist(), longest) == (
        [0, 1, 2, 8, 9, 10, 11],
        [0, 1, 3, 7],
        4,
    )
    assert torch.equal(rows, bert_padding.index_first_axis_residual(x.flatten(0, 1), indices)[0])


@pytest.mark.parametrize("integers", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("kind", ["plain", "cache_batch_idx", "block_table"])
def test_cache(draw, kind, integers):
    q, k, v = map(swapped, draw.qkv(3, 16))
    lengths, order = (4, 11), draw.int32([2, 0, 3, 1]).to(integers)
    caches = [each.clone() for each in (k, v)]
    for cache in caches:
        cache[0, 4:] = cache[1, 11:] = math.nan
    options = {
        "cache_seqlens": order.new_tensor(lengths),
        "causal": True,
        "return_softmax_lse": True,
    }
    if kind == "cache_batch_idx":
        caches, options[kind] = [each.flip(0) for each in caches], order.new_tensor([1, 0])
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


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("block_table", torch.zeros(3, 1, dtype=torch.int32)),
        ("cache_batch_idx", torch.zeros(3, dtype=torch.int32)),
        ("cache_batch_idx", torch.zeros((), dtype=torch.int32)),
        ("cache_leftpad", torch.zeros(1)),
        ("cache_seqlens", torch.zeros(2, dtype=torch.int32)),
        ("num_splits", 1.5),
        ("rotary_cos", 4),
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
    with pytest.raises(ValueError, match="expected 0 with a block_table"):
        flash_attn.flash_attn_varlen_func(x[0], x, x, offsets, offsets, 2, 2, 0.1, block_table=x)
    with pytest.raises(ValueError, match=r"cu_seqlens_k is \[0, 2\]; expected .* rise by 0 to 1"):
        flash_attn.flash_attn_varlen_func(
            *[x[0]] * 3, offsets, offsets, 2, 1, 0.1, return_attn_probs=True
        )
    with pytest.raises(ValueError, match="rotary_cos is given, so k and v must be too"):
        flash_attn.flash_attn_with_kvcache(x, x, x, rotary_cos=x[0, 0], rotary_sin=x[0, 0])
    with pytest.raises(RuntimeError, match=r"k has shape \[2, 1, 8\]"):
        flash_attn.flash_attn_func(x, x[0], x)
    with pytest.raises(RuntimeError, match=r"expected \[batch, tokens, 3, heads, features\]"):
        flash_attn.flash_attn_qkvpacked_func(x)
    with pytest.raises(RuntimeError, match="cache_seqlens must be too"):
        flash_attn.flash_attn_with_kvcache(x, x, x, x, x)
