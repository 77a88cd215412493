"""compat.flash_attn_3: FlashAttention-3's order of arguments, and what it adds to flash-attn 2."""

import inspect
import math
from itertools import accumulate

import pytest
import torch

from attentile.compat import flash_attn_3 as fa3
from support.accuracy import assert_accurate
from support.flash import rotated
from support.oracle import formula
from support.watchers import Recorder

pytestmark = pytest.mark.per_device

FP8 = torch.float8_e4m3fn
_DESCALES = "q_descale k_descale v_descale"
_MASKS = "window_size attention_chunk softcap"
_TRAINING = (
    f"softmax_scale causal qv {_DESCALES} {_MASKS} num_splits pack_gqa deterministic sm_margin "
    "return_attn_probs"
)
ARGUMENTS = {
    "flash_attn_func": f"q k v {_TRAINING}",
    "flash_attn_qkvpacked_func": (
        f"qkv softmax_scale causal {_DESCALES} {_MASKS} deterministic num_heads_q sm_margin "
        "return_attn_probs"
    ),
    "flash_attn_varlen_func": (
        f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k {_TRAINING}"
    ),
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx "
        "cache_leftpad page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens "
        f"{_DESCALES} softmax_scale causal {_MASKS} rotary_interleaved scheduler_metadata "
        "num_splits pack_gqa sm_margin return_softmax_lse"
    ),
    "flash_attn_combine": "out_partial lse_partial out out_dtype",
}
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softcap": 3.0},
    "window": {"window_size": (5, 2)},
    "chunks": {"attention_chunk": 7},
    "causal chunks": {"attention_chunk": 7, "causal": True, "window_size": (4, -1)},
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def expected(q, k, v, qv=None, descales=None, causal=False, **options):
    """For one sequence, `[tokens, H, D]`. Returns the result and the LSE."""
    q, k, v = (each.double().transpose(0, 1) for each in (q, k, v))
    group, scale, bias = len(q) // len(k), q.shape[-1] ** -0.5, None
    of_q, of_k, of_v = (1, 1, 1) if descales is None else descales.double()[..., None, None]
    of_q = 1 if descales is None else of_q.repeat_interleave(group, 0)
    q, k, v = q * of_q, k * of_k, v * of_v
    if qv is not None:
        scale = (q.shape[-1] + v.shape[-1]) ** -0.5
        bias = scale * of_q * qv.double().transpose(0, 1) @ v.repeat_interleave(group, 0).mT
    key = torch.arange(k.shape[1], device=q.device)
    position = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device)[:, None]
    chunk = options.get("attention_chunk")
    results = formula(
        *(q, k, v),
        scale=scale,
        causal=causal,
        window=[None if side < 0 else side for side in options.get("window_size", (-1, -1))],
        softcap=options.get("softcap"),
        bias=bias,
        mask=chunk and key // chunk == position // chunk,
    )
    return results["out"].transpose(0, 1), results["lse"]


def offsets_of(draw, lengths):
    return draw.int32(list(accumulate(lengths, initial=0)))


def assert_same_gradients(draw, out, truth, inputs):
    given = draw.like(out)
    found, wanted = (torch.autograd.grad(x, inputs, given.to(x.dtype)) for x in (out, truth))
    for ours, theirs in zip(found, wanted, strict=True):
        assert_accurate("gradient", ours, theirs, gradient=True)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments_are_in_the_originals_order(name):
    assert list(inspect.signature(getattr(fa3, name)).parameters) == ARGUMENTS[name].split()


@pytest.mark.parametrize("with_qv", [False, True])
@each_option
def test_dense(draw, options, with_qv):
    q, k, v = (draw.normal(1, *sizes) for sizes in [(20, 4, 16), (31, 2, 16), (31, 2, 32)])
    qv = draw.normal(1, 20, 4, 32) if with_qv else None
    options = options | ({"softcap": 0} if with_qv else {})
    inputs = [each.requires_grad_() for each in (q, k, v, qv) if each is not None]
    out, lse = fa3.flash_attn_func(q, k, v, qv=qv, return_attn_probs=True, **options)
    truth = expected(*(x[0] for x in inputs), **{n: x for n, x in options.items() if x})
    assert_accurate("out", out[0], truth[0])
    assert_accurate("lse", lse[0], truth[1], out.dtype)
    assert_same_gradients(draw, out[0], truth[0], inputs)


def test_both_ways_to_stack_the_inputs(draw):
    qkv = draw.normal(2, 9, 3, 2, 16)
    assert torch.equal(
        fa3.flash_attn_qkvpacked_func(qkv, 0.3, True),
        fa3.flash_attn_func(*qkv.unbind(2), 0.3, True),
    )
    fused = qkv.flatten(2, 3)
    found = fa3.flash_attn_qkvpacked_func(fused, num_heads_q=4, attention_chunk=4)
    assert torch.equal(found, fa3.flash_attn_func(*fused.split([4, 1, 1], 2), attention_chunk=4))


@pytest.mark.parametrize("shortened", [False, True])
@each_option
def test_varlen(draw, options, shortened):
    rooms, used = ([9, 0, 20], [15, 4, 12]), ([7, 0, 20], [15, 2, 8])
    q, k, v = (draw.normal(*sizes, 16) for sizes in [(29, 4), (31, 2), (31, 2)])
    counts = [draw.int32(each) for each in used] if shortened else []
    if shortened:
        q[7:9] = k[27:] = v[27:] = math.nan
    inputs = [each.requires_grad_() for each in (q, k, v)]
    offsets = [offsets_of(draw, each) for each in rooms]
    out, lse = fa3.flash_attn_varlen_func(
        *inputs, *offsets, 20, 15, *counts, return_attn_probs=True, **options
    )
    truth, true_lse = out.new_zeros(out.shape).double(), torch.full_like(lse, -math.inf).double()
    for start, key, queries, keys in zip(*offsets, *(used if shortened else rooms), strict=False):
        rows, own = slice(start, start + queries), slice(key, key + keys)
        truth[rows], true_lse[:, rows] = expected(q[rows], k[own], v[own], **options)
    assert_accurate("out", out, truth)
    assert_accurate("lse", lse, true_lse, out.dtype)
    assert_same_gradients(draw, out, truth, inputs)


def _descales(draw, batch, shared=False):
    """Powers of two, so that applying them outside the kernel rounds nothing."""
    drawn = 2.0 ** draw.integers(-1, 2, 3, 1 if shared else batch, 2).float()
    drawn = drawn.expand(3, batch, 2)
    return drawn, dict(zip(_DESCALES.split(), drawn, strict=True))


def test_fp8_inputs_with_descales(draw):
    q, k, v = (draw.normal(3, 10, heads, 64).to(FP8) for heads in (4, 2, 2))
    descales, named = _descales(draw, 3)
    truth = torch.stack([expected(q[i], k[i], v[i], None, descales[:, i])[0] for i in range(3)])
    out = fa3.flash_attn_func(q, k, v, **named)
    assert out.dtype == torch.bfloat16
    assert_accurate("out", out, truth)
    offsets, flat = offsets_of(draw, [10] * 3), (each.flatten(0, 1) for each in (q, k, v))
    out = fa3.flash_attn_varlen_func(*flat, offsets, offsets, 10, 10, **named)
    assert_accurate("out", out, truth.flatten(0, 1))


USES = [
    "",
    "new",
    "packed new pages",
    "packed uneven new rotary",
    "new rotary positions pages rows",
    "packed leftpad rows",
    "leftpad new rotary",
    "packed new qv pages",
    "new qv adjacent pages",
    "packed new fp8 pages",
    "new fp8 shared rotary",
    "fp8 qv",
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("option", ["plain", "window", "causal chunks"])
def test_cache(draw, option, use):
    use, options = use.split(), OPTIONS[option]
    dtype = FP8 if "fp8" in use else draw.dtype
    lengths, pads, rows = [21, 6, 13], [0, 0, 0], [0, 1, 2]
    queries = [5, 0, 1] if "packed" in use else [3, 3, 3]
    new = [2, 3, 0] if "uneven" in use else queries if "new" in use else [0, 0, 0]

    def tokens(counts, heads):
        return draw.normal(sum(counts), heads, 64).to(dtype).split(counts)

    def joined(parts):
        return torch.cat(parts) if "packed" in use else torch.stack(parts)

    q, qv, k, v = tokens(queries, 4), tokens(queries, 4), tokens(new, 2), tokens(new, 2)
    given, descales = {"cache_seqlens": draw.int32(lengths)}, None
    if "packed" in use:
        given |= {"cu_seqlens_q": offsets_of(draw, queries), "max_seqlen_q": 5}
    if "new" in use:
        offsets = offsets_of(draw, new) if "uneven" in use else given.get("cu_seqlens_q")
        given |= {"k": joined(k), "v": joined(v), "cu_seqlens_k_new": offsets}
    if "qv" in use:
        given["qv"] = joined(qv)
    if "leftpad" in use:
        given["cache_leftpad"] = draw.int32(pads := [4, 0, 13])
    if "rows" in use:
        given["cache_batch_idx"] = draw.int32(rows := [3, 0, 2])
    if "fp8" in use:
        descales, named = _descales(draw, 3, "shared" in use)
        given |= named
    starts, angles = lengths, draw.normal(32, 16)
    if "rotary" in use:
        given |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    if "positions" in use:
        given["rotary_seqlens"] = draw.int32(starts := [1, 9, 0])

    memory = draw.normal(4, 32, 2, 128).to(dtype)
    before = memory.double()
    if "pages" in use:  # page p of row r is at 4 p + r
        memory = memory.unflatten(1, (8, 4)).transpose(0, 1).flatten(0, 1)
        given["page_table"] = draw.int32(range(32)).view(8, 4).T[: 4 if "rows" in use else 3]
    caches = memory.split(64, -1)[::-1] if "adjacent" in use else memory.split(64, -1)
    before = before.split(64, -1)[::-1] if "adjacent" in use else before.split(64, -1)
    given["scheduler_metadata"] = fa3.get_scheduler_metadata(
        3, 5, 32, 4, 2, 64, draw.int32(lengths)
    )
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        joined(q), *caches, return_softmax_lse=True, **given, **options
    )

    outs, lses, after = [], [], caches
    if "pages" in use:
        after = [x.unflatten(0, (8, 4)).transpose(0, 1).flatten(1, 2) for x in caches]
    for item, (row, length, start) in enumerate(zip(rows, lengths, starts, strict=True)):
        own, keys, end = q[item], k[item], length + new[item]
        if "rotary" in use:
            turn = (given["rotary_cos"], given["rotary_sin"], True)
            positions = [start + bool(options) * each for each in range(len(own))]
            own = rotated(own, positions, *turn).to(out.dtype)
            keys = rotated(keys, range(start, start + len(keys)), *turn).to(out.dtype).to(dtype)
        before[0][row, length:end], before[1][row, length:end] = keys.double(), v[item].double()
        seen = (each[row, pads[item] : end] for each in after)
        factors = None if descales is None else descales[:, item]
        truth = expected(own, *seen, qv[item] if "qv" in use else None, factors, **options)
        outs.append(truth[0])
        lses.append(truth[1])
    for found, wanted in zip(after, before, strict=True):
        assert_accurate("cache", found.double(), wanted, out.dtype)
    assert_accurate("out", out, joined(outs))
    assert_accurate("lse", lse, torch.cat(lses, 1) if "packed" in use else joined(lses), out.dtype)


def test_a_latent_cache_is_read_in_place(draw):
    cache, q = draw.normal(2, 8, 1, 576), draw.normal(2, 1, 4, 576)
    with Recorder() as recorder:
        fa3.flash_attn_with_kvcache(
            q[..., 512:], cache[..., 512:], cache[..., :512], qv=q[..., :512]
        )
    ((_, arguments),) = recorder.calls
    assert arguments[1].data_ptr() == arguments[2].data_ptr() == cache.data_ptr()


@pytest.mark.slow
def test_a_call_with_a_cache_compiles_into_one_graph(draw):
    q, k, v = draw.normal(3, 8, 2, 16)
    caches, table, offsets = draw.normal(2, 2, 16, 2, 16), draw.normal(16, 4), draw.int32([0, 3, 8])
    arguments = (q, *caches, k, v, None, table, table, draw.int32([2, 5]))
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets, "attention_chunk": 4}
    compiled = torch.compile(fa3.flash_attn_with_kvcache, backend="eager", fullgraph=True)
    found = compiled(*arguments, **options)
    assert torch.equal(found, fa3.flash_attn_with_kvcache(*arguments, **options))


def test_combine(draw):
    q, k, v = draw.normal(3, 1, 12, 2, 16)
    parts = [
        fa3.flash_attn_func(q, *own, return_attn_probs=True)
        for own in zip(k.split(5, 1), v.split(5, 1), strict=True)
    ]
    outs, lses = (torch.stack(each).float() for each in zip(*parts, strict=True))
    out, lse = fa3.flash_attn_combine(outs, lses.mT, out_dtype=q.dtype)
    truth = expected(q[0], k[0], v[0])
    assert out.dtype == q.dtype
    assert_accurate("out", out[0], truth[0])
    assert_accurate("lse", lse[0].T, truth[1], out.dtype)
    buffer = torch.empty_like(out)
    assert fa3.flash_attn_combine(outs, lses.mT, buffer)[0] is buffer
    assert torch.equal(buffer, out)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("attention_chunk", -1),
        ("q_descale", torch.ones(1)),
        ("qv", torch.ones(2, 1, 4)),
        ("seqused_k", torch.tensor([3])),
        ("seqused_q", torch.tensor([1, 1])),
    ],
)
def test_a_bad_argument_is_named(name, value):
    x, offsets = torch.zeros(2, 1, 8), torch.tensor([0, 2])
    with pytest.raises(ValueError, match=f": {name} (is|has) "):
        fa3.flash_attn_varlen_func(x, x, x, offsets, offsets, 2, 2, **{name: value})


def test_a_margin_that_cannot_be_kept_is_reported():
    with pytest.warns(UserWarning, match="sm_margin has no effect"):
        fa3.flash_attn_func(*torch.zeros(3, 1, 2, 1, 8), sm_margin=8)
