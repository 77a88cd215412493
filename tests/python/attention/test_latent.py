"""Latent attention, whose values are the keys' first features: Hopper's kernel for it."""

import itertools
import math

import pytest
import torch

import attentile
from support import options
from support.accuracy import assert_same_values
from support.cache import Caches
from support.check import check
from support.emulator import EMULATED
from support.families import HALF_TYPES, each_type
from support.oracle import formula
from support.poison import poisoned_allocations
from support.step import FLOAT8
from support.tensors import leaves

pytestmark = pytest.mark.per_device("cuda")


def _assert_latent(function, *inputs, **keywords):
    """Other cards run the same tests on other kernels."""
    if EMULATED or torch.cuda.get_device_capability() == (9, 0):
        assert "sm90 (latent)" in attentile.explain(function, *inputs, **keywords)


class Batch:
    """Sequences of (queries, keys) over a cache that holds NaN wherever no token is."""

    def __init__(self, draw, sequences, heads=(16, 1), features=(576, 512), float8=False):
        self.sequences, self.columns, self.float8 = sequences, features[1], float8
        self.q = [draw.normal(heads[0], queries, features[0]) for queries, _ in sequences]
        capacity = max(keys for _, keys in sequences) // 192 * 192 + 192
        self.k = draw.normal(len(sequences), heads[1], capacity, features[0])
        if float8:
            self.k = self.k.to(FLOAT8).to(self.k.dtype)

    def arguments(self, page_size=64, items=None, packed=None):
        items = items or range(len(self.sequences))
        queries, keys = zip(*(self.sequences[item] for item in items), strict=True)
        caches = Caches(self.k[items], self.k[items][..., :0], keys, page_size)
        cache = caches.k.to(FLOAT8) if self.float8 else caches.k
        q = [self.q[item] for item in items]
        named = {"k_cache": cache, "v_cache": cache[..., : self.columns]}
        named |= {"cache_lengths": caches.lengths, "page_table": caches.table}
        if len(set(queries)) == 1 and not packed:
            return named | {"q": torch.stack(q)}
        offsets = caches.lengths.new_tensor([0, *itertools.accumulate(queries)])
        return named | {"q": torch.cat(q, 1).transpose(0, 1), "cu_seqlens_q": offsets}

    def run(self, arguments=None, **keywords):
        """Each sequence's (out, lse)."""
        arguments = arguments or self.arguments()
        _assert_latent(attentile.attention_with_cache, **arguments, **keywords)
        with poisoned_allocations():
            out, lse = attentile.attention_with_cache(**arguments, **keywords, return_lse=True)
        if "cu_seqlens_q" not in arguments:
            return list(zip(out, lse, strict=True))
        counts = arguments["cu_seqlens_q"].diff().tolist()
        return list(zip(out.transpose(0, 1).split(counts, 1), lse.split(counts, 1), strict=True))

    def expected(self, item, k_scale=1.0, v_scale=1.0, **keywords):
        k = self.k[item, :, : self.sequences[item][1]].double()
        gains = [torch.as_tensor(each).to(k).reshape(-1, 1, 1) for each in (k_scale, v_scale)]
        k, v = k * gains[0], k[..., : self.columns] * gains[1]
        return formula(self.q[item].double(), k, v, **{"causal": True} | keywords)

    def check(self, arguments=None, **keywords):
        for item, (out, lse) in enumerate(self.run(arguments, **keywords)):
            expected = self.expected(item, **keywords)
            assert_same_values("out", out, expected["out"])
            assert_same_values("lse", lse, expected["lse"], out.dtype)


# One long sequence is cut among the blocks, and the short ones are not.
_DECODES = [(1, 70), (1, 2500), (1, 1), (1, 0), (1, 128)]
_MIXED = [(1, 1400), (0, 9), (3, 200), (21, 21), (9, 140), (5, 2), (0, 0)]


@each_type(HALF_TYPES)
@pytest.mark.parametrize("page_size", [None, 1, 3, 8, 16, 48, 64, 192])
def test_pages(draw, page_size, dtype):
    draw.dtype = dtype
    batch = Batch(draw, _DECODES)
    batch.check(batch.arguments(page_size))


@pytest.mark.parametrize("heads", [(1, 1), (20, 1), (24, 3), (64, 1), (128, 1), (192, 1)], ids=str)
@pytest.mark.parametrize("sequences", [[(2, 900), (2, 65)], _MIXED], ids=["dense", "packed"])
def test_heads(draw, heads, sequences):
    Batch(draw, sequences[: 3 if heads[0] > 64 else None], heads).check()


@pytest.mark.parametrize("features", [(576, 504), (512, 512), (320, 256), (272, 8)], ids=str)
@pytest.mark.parametrize("float8", [False, True])
def test_feature_sizes(draw, features, float8):
    Batch(draw, [(2, 1300), (2, 30)], features=features, float8=float8).check()


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_options(draw, batch_invariant):
    batch = Batch(draw, _MIXED, (8, 2))
    for chosen in (
        {"causal": False, "sinks": draw.normal(8) + 3},
        {"window": (700, 0), "softcap": 2.0},
        {"window": (5, 2), "causal": False, "scale": -0.05},
        {"alibi_slopes": draw.normal(8).abs().float() / 100},
        {"query_offset": -2, "scale": 0.0},
    ):
        batch.check(batch_invariant=batch_invariant, **chosen)


@each_type(HALF_TYPES)
@pytest.mark.parametrize("page_size", [1, 64])
def test_float8(draw, page_size, dtype):
    draw.dtype = dtype
    batch = Batch(draw, _MIXED, (12, 2), float8=True)
    scales = torch.tensor([0.5, 1.25], device=draw.device)
    batch.check(batch.arguments(page_size), k_scale=scales, v_scale=3.0)
    batch = Batch(draw, [(1, 500)], (128, 1), float8=True)
    batch.check(batch.arguments(page_size))


def test_appending(draw):
    batch = Batch(draw, [(2, 129), (2, 2)])
    arguments = batch.arguments(None)
    arguments["k"] = torch.stack([batch.k[0, :, 127:129], batch.k[1, :, :2]])
    arguments["k_cache"][0, :, 127:] = arguments["k_cache"][1] = math.nan
    arguments["cache_lengths"] -= 2
    batch.check(arguments)


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("window", [None, (600, 0)], ids=str)
def test_a_sequence_has_the_same_bits_in_any_batch(draw, heads, window):
    batch = Batch(draw, [(1, 4200), (3, 1000), (2, 40)], (heads, 1))
    chosen = {"batch_invariant": True, "window": window}
    batch.check(**chosen)
    for item, together in enumerate(batch.run(**chosen)):
        (alone,) = batch.run(batch.arguments([None, 1, 16][item], [item]), **chosen)
        assert all(map(torch.equal, alone, together))


def test_a_long_prompt_beside_a_decode_that_is_cut(draw):
    """Many tokens change where batch_invariant keeps its partial results."""
    Batch(draw, [(150, 150), (2, 900)], (6, 2)).check(batch_invariant=True)


@pytest.mark.parametrize("keys", [100, 1500])
@pytest.mark.parametrize("float8", [False, True])
def test_later_drafts_may_hold_nan(draw, keys, float8):
    batch = Batch(draw, [(4, keys)], (4, 1), float8=float8)
    scales = {"k_scale": 0.5, "v_scale": 2.0} if float8 else {}
    expected = batch.expected(0, **scales)
    batch.k[0, :, keys - 2, 300] = math.nan
    ((out, lse),) = batch.run(**scales)
    assert_same_values("out", out[:, :2], expected["out"][:, :2])
    assert_same_values("lse", lse[:, :2], expected["lse"][:, :2], out.dtype)
    assert out[:, 2:].isnan().all()


@pytest.mark.parametrize("keys", [100, 1500])
def test_sums_that_overflow(draw, keys):
    batch = Batch(draw, [(1, keys)], (2, 1))
    batch.q[0][..., 130] = 0
    batch.k[..., 130] = 3e38
    ((out, _),) = batch.run()
    expected = batch.expected(0)["out"]
    for columns in (slice(130), slice(130, 131), slice(131, None)):
        assert_same_values("out", out[..., columns], expected[..., columns])


@pytest.mark.parametrize("scale", [1e4, 1e30, -1e30])
def test_huge_logits(draw, scale):
    Batch(draw, [(1, 1500), (1, 50)], (3, 1)).check(scale=scale)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("page_size", [1, 64])
def test_bad_lengths_and_pages_spoil_only_their_sequences(draw, page_size, batch_invariant):
    batch = Batch(draw, [(1, 1200), (1, 200), (1, 90), (1, 90), (1, 700)])
    arguments = batch.arguments(page_size)
    arguments["page_table"][0, 11] = -1
    arguments["page_table"][1, 1] = 2**31 - 1
    arguments["cache_lengths"][2:4] = draw.int32([-1, 2**31 - 1])
    *spoiled, (out, _) = batch.run(arguments, batch_invariant=batch_invariant)
    assert all(each.isnan().all() for results in spoiled for each in results)
    assert_same_values("out", out, batch.expected(4)["out"])


@pytest.mark.card
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_full_card(draw, heads, batch_invariant):
    uneven = [(1 + item % 7 // 6, item * 37 % 1100) for item in range(150)]
    for sequences in ([(1, 20000)], [(2, 300)] * 70, uneven, [(300, 700), (1, 3000)]):
        Batch(draw, sequences, (heads, 1)).check(batch_invariant=batch_invariant)


@pytest.mark.parametrize("queries", [1, 70])
def test_dense_calls(family, draw, queries):
    q, k, _ = draw.qkv(queries, 200, heads=(6, 2), features=(576, 0))
    k = k[:1]
    _assert_latent(attentile.attention, q, k, k[..., :512])
    for chosen in ({}, {"causal": True, "query_offset": draw.int32([150, -3])}):
        check(family, q, k, k[..., :512], wanted=[], return_lse=True, **chosen)


def test_the_backward_kernels_take_its_statistics(family, draw):
    q, k, _ = draw.qkv(40, 90, batch=(1,), features=(512, 0))
    _assert_latent(attentile.attention, *leaves(q, k, k))
    check(family, q, k, k, causal=True)


@pytest.mark.parametrize("name", options.NAMES)
def test_the_other_kernels_take_every_option(family, draw, name):
    q, k, _ = draw.qkv(70, 90, heads=(2, 1), features=(576, 0))
    assert check(family, q, k, k[..., :512], wanted=[], **options.example(name, draw, q, k))


@each_type((torch.float32, *HALF_TYPES))
def test_packed_sequences_and_sdpa(family, draw, dtype):
    q, k, _ = draw.qkv(70, 70, batch=(1,), heads=(2, 1), features=(576, 0), dtype=dtype)

    def packed(q, k, v, causal):
        tokens = (each[0].transpose(0, 1) for each in (q, k, v))
        offsets = draw.int32([0, 70])
        out = attentile.attention_varlen(*tokens, offsets, offsets, causal=causal)
        return out.transpose(0, 1)[None]

    def sdpa(q, k, v, causal):
        return attentile.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    for function in (packed, sdpa):
        assert check(family, q, k, k[..., :512], function=function, wanted=[], causal=True)


def test_the_backward_pass_names_its_limit(draw):
    q, k, v = leaves(*draw.qkv(3, 5, features=(576, 512)))
    out = attentile.attention(q, k, v)
    with pytest.raises(NotImplementedError, match="576 features; the limit is 512 in the backward"):
        out.sum().backward()
