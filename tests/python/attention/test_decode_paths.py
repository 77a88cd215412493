"""Each path of the GPU's decode kernel over a cache: its schedules, builds and orders of sums."""

import itertools
import math

import pytest
import torch

import attentile
from support.accuracy import assert_accurate
from support.cache import Caches
from support.families import each_type
from support.oracle import formula
from support.poison import poisoned_allocations

pytestmark = pytest.mark.per_device("cuda")
_FLOAT8 = torch.float8_e4m3fn
_TYPES = (torch.bfloat16, torch.float16, torch.float32)


@pytest.fixture(autouse=True)
def _decode_kernel(family, monkeypatch):
    monkeypatch.setenv("ATTENTILE_KERNEL", "decode")


@pytest.fixture(params=[None, 99], ids=["all", "99KB"])
def _shared_memory(request, family, monkeypatch):
    if request.param:
        monkeypatch.setenv("ATTENTILE_SHARED_KB", str(request.param))


class Sequences:
    """`sizes` has the queries and the keys of each. With `latent`, the values lie in the keys."""

    def __init__(self, draw, sizes, *, float8=False, latent=False, **shape):
        self.sizes, self.latent = sizes, latent
        queries, keys = (max(each) for each in zip(*sizes, strict=True))
        self.q, self.k, self.v = draw.qkv(queries, keys, batch=(len(sizes),), **shape)
        self.scales = {}
        if float8:
            self.k, self.v = ((each * 8).to(_FLOAT8).to(each.dtype) for each in (self.k, self.v))
            for name, each in (("k_scale", self.k), ("v_scale", self.v)):
                self.scales[name] = 0.1 + torch.arange(each.shape[1], device=each.device) / 50
        if latent:
            self.v = self.k[..., : self.v.shape[-1]]

    def run(self, items=None, *, packed=True, page_size=16, room=0, explain=False, **options):
        """The result and the LSE of each of these sequences, heads first."""
        items = list(range(len(self.sizes))) if items is None else items
        queries, keys = zip(*(self.sizes[item] for item in items), strict=True)
        capacity = math.ceil((max(keys) + room) / (page_size or 1)) * (page_size or 1)
        dense = (
            torch.nn.functional.pad(each[items], (0, 0, 0, capacity - each.shape[2]))
            for each in (self.k, self.v)
        )
        caches = Caches(*dense, keys, page_size)
        if self.scales:
            caches.k, caches.v = caches.k.to(_FLOAT8), caches.v.to(_FLOAT8)
        if self.latent:
            caches.v = caches.k[..., : self.v.shape[-1]]
        q = self.q[items, :, : max(queries)]
        if packed:
            q = torch.cat([each[:, :n] for each, n in zip(q, queries, strict=True)], 1)
            q = q.transpose(0, 1)
            options["cu_seqlens_q"] = caches.lengths.new_tensor([0, *itertools.accumulate(queries)])
        options |= self.scales | {"return_lse": True}
        if explain:
            return attentile.explain(caches.attend, q, **options)
        with poisoned_allocations():
            out, lse = caches.attend(q, **options)
        if packed:
            out, lse = out.transpose(0, 1).split(queries, 1), lse.split(queries, 1)
        return list(zip(out, lse, strict=True))

    def check(self, *, blocks="", **options):
        assert blocks in self.run(explain=True, **options)
        results = self.run(**options)
        for item, (queries, keys) in enumerate(self.sizes):
            q, k, v = self.q[item, :, :queries], self.k[item, :, :keys], self.v[item, :, :keys]
            k, v = k.double(), v.double()
            if self.scales:
                k, v = (
                    x * y[:, None, None] for x, y in zip((k, v), self.scales.values(), strict=True)
                )
            expected = formula(q.double(), k, v, causal=True, **options)
            for name, result in zip(("out", "lse"), results[item], strict=True):
                assert_accurate(name, result, expected[name], self.q.dtype)
        return results


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("float8", [False, True])
@each_type(_TYPES)
def test_tasks_of_every_height_share_the_blocks(draw, dtype, float8, batch_invariant):
    sizes = [(0, 9), (1, 1100), (7, 70), *[(0, 3)] * 40, (12, 300), (1, 0), (50, 45), (0, 0)]
    sequences = Sequences(draw, sizes, heads=(6, 2), dtype=dtype, float8=float8)
    sinks = draw.normal(6, dtype=dtype)
    sequences.check(blocks="equal shares", batch_invariant=batch_invariant, sinks=sinks)


@pytest.mark.parametrize("max_seqlen_q", [None, 3])
def test_packed_sequences_with_blocks_of_their_own(draw, max_seqlen_q):
    sequences = Sequences(draw, [(3, 100), (0, 20), (1, 64)])
    slopes = draw.normal(4, dtype=torch.float32).abs() / 16
    options = {"window": (40, 0), "alibi_slopes": slopes, "softcap": 3.0}
    sequences.check(blocks="to each task", max_seqlen_q=max_seqlen_q, **options)


@pytest.mark.parametrize("features", [20, 48, 96, 128, 256, (192, 128), (64, 300), 576], ids=str)
@each_type((torch.bfloat16, torch.float32))
@pytest.mark.usefixtures("_shared_memory")
def test_float8_at_every_width(draw, dtype, features):
    sizes = [(1, 150), (9, 70)]
    Sequences(draw, sizes, features=features, dtype=dtype, float8=True).check(page_size=3)


@pytest.mark.parametrize("features", [(128, 128), (72, 40), (320, 300), (576, 512), 576], ids=str)
@pytest.mark.parametrize("float8", [False, True])
@each_type((torch.bfloat16, torch.float32))
@pytest.mark.usefixtures("_shared_memory")
def test_values_in_the_keys(draw, dtype, float8, features):
    shape = {"heads": (12, 1), "features": features, "dtype": dtype}
    Sequences(draw, [(1, 150), (3, 40)], float8=float8, latent=True, **shape).check()


def test_every_float8_number_is_widened_exactly(family, draw, monkeypatch):
    v = torch.arange(256, device=family.device).to(torch.uint8).view(_FLOAT8).view(1, 1, 1, 256)
    k = torch.zeros_like(v)
    for kernel, dtype in itertools.product(("decode", "sm80"), (torch.bfloat16, torch.float32)):
        monkeypatch.setenv("ATTENTILE_KERNEL", kernel)
        q = draw.normal(1, 1, 1, 256, dtype=dtype)
        out = attentile.attention_with_cache(q, k, v, draw.int32([1]))
        torch.testing.assert_close(out, v.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("gain", [2.0**-100, 2.0**-40, 2.0**40])
def test_queries_beyond_float16_meet_float8_keys(draw, gain):
    sequences = Sequences(draw, [(2, 100)], dtype=torch.bfloat16, float8=True)
    sequences.q *= gain
    sequences.check(scale=1 / 8 / gain)
    sequences.q[..., 5] = -(2.0**60) * gain
    sequences.k[..., 5] = 0
    sequences.check(scale=1 / 8 / gain)


def test_a_nan_in_a_float8_value_spoils_only_the_rows_that_see_it(draw):
    sequences = Sequences(draw, [(3, 90)], dtype=torch.bfloat16, float8=True)
    ((clean, _),) = sequences.check()
    sequences.v[:, :, -1] = math.nan
    ((out, _),) = sequences.run()
    assert out[:, -1].isnan().all()
    assert_accurate("out", out[:, :-1], clean[:, :-1].double())


@pytest.mark.parametrize(
    ("shape", "longest"),
    [
        ({"heads": (2, 1)}, 3300),
        ({"heads": (2, 1), "float8": True}, 900),
        ({"heads": (2, 1), "features": (320, 288), "latent": True}, 900),
        ({"heads": (20, 1), "features": 256}, 900),
        pytest.param({"heads": (32, 8), "features": 64}, 6500, marks=pytest.mark.card),
        pytest.param({"heads": (32, 1), "features": 128}, 26000, marks=pytest.mark.card),
    ],
    ids=str,
)
@each_type((torch.bfloat16, torch.float32))
@pytest.mark.usefixtures("_shared_memory")
def test_chunks_give_the_same_bits_whichever_blocks_take_them(draw, dtype, shape, longest):
    sizes = [(1, longest // 4), (1, longest), (1, 5), (20, longest // 8), (1, longest // 2)]
    sequences = Sequences(draw, sizes, dtype=dtype, **shape)
    together = sequences.check(batch_invariant=True)
    for items, options in [
        ([0], {"packed": False, "page_size": None}),
        ([1], {"page_size": 1, "room": 500}),
        ([4, 2, 1, 0], {"packed": False}),
        ([2, 3], {"max_seqlen_q": 20}),
    ]:
        apart = sequences.run(items, batch_invariant=True, **options)
        for item, results in zip(items, apart, strict=True):
            assert all(map(torch.equal, results, together[item])), (item, options)
