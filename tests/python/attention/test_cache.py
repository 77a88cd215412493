"""attention_with_cache: its values, on every kind of cache."""

import math
import os
import random

import pytest
import torch

import attentile
from support import options
from support.cache import Caches, check_cache
from support.emulator import EMULATED
from support.families import HALF_TYPES, each_type
from support.tensors import LAYOUTS, Source

SEEDS = int(os.environ.get("ATTENTILE_TEST_SEEDS", "60"))
_REFUSED = ("dropout", "weights")

each_cache = pytest.mark.parametrize("page_size", [None, 16], ids=["contiguous", "paged"])


@each_type()
@each_cache
def test_garbage_past_the_lengths(family, draw, dtype, page_size):
    if dtype == torch.float64 and EMULATED:
        pytest.skip("PyTorch's own operators take it on a card")
    q, k, v = draw.qkv(1, 128, batch=(4,), heads=(8, 2), dtype=dtype)
    check_cache(family, q, Caches(k, v, [32, 64, 96, 48], page_size), 1, return_lse=True)


@pytest.mark.per_device
@pytest.mark.parametrize(("queries", "page_size"), [(1, 16), (3, 16), (40, 13), (40, 16)])
@pytest.mark.parametrize("name", [name for name in options.EXAMPLES if name not in _REFUSED])
def test_option(family, draw, name, queries, page_size):
    q, k, v = draw.qkv(queries, 208, batch=(3,))
    caches = Caches(k, v, [208 - queries, 0, 101], page_size)
    check_cache(family, q, caches, queries, **{"causal": False} | options.example(name, draw, q, k))


@pytest.mark.per_device
@pytest.mark.parametrize("page_size", [1, 3, 60, 120, 360])
@pytest.mark.parametrize("queries", [2, 70])
def test_page_sizes(family, draw, page_size, queries):
    q, k, v = draw.qkv(queries, 360)
    check_cache(family, q, Caches(k, v, [360 - queries, 59], page_size), queries)


@pytest.mark.per_device
@each_cache
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(family, draw, layout, page_size):
    q, k, v = draw.qkv(2, 160, heads=(12, 4))
    caches = Caches(k, v, [150, 7], page_size, LAYOUTS[layout])
    out = check_cache(family, LAYOUTS[layout](q), caches, 2)["out"]
    assert out.transpose(1, 2).is_contiguous() == (layout == "token-major")


@pytest.mark.parametrize("features", [1, 20, (192, 128), (64, 300), 512], ids=str)
@each_type((torch.float32, torch.float16))
def test_feature_sizes(family, draw, dtype, features):
    q, k, v = draw.qkv(5, 80, batch=(1,), heads=(8, 2), features=features, dtype=dtype)
    check_cache(family, q, Caches(k, v, [70], 16), 5)


@pytest.mark.parametrize("heads", [(3, 3), (6, 2), (14, 2), (32, 8), (71, 1), (12, 3, 2)], ids=str)
def test_head_groups_in_a_token_major_cache(family, draw, heads):
    q, k, v = draw.qkv(1, 200, heads=heads, features=32)
    caches = Caches(k, v, [199, 120], layout=LAYOUTS["token-major"])
    slopes = draw.normal(heads[0], dtype=torch.float32).abs() / 16
    check_cache(family, q, caches, 1, alibi_slopes=slopes, sinks=draw.normal(heads[0]))


@each_cache
def test_one_long_sequence_among_short_ones(family, draw, page_size):
    q, k, v = draw.qkv(1, 4608, batch=(6,), heads=(4, 1))
    caches = Caches(k, v, [70, 0, 4608, 1, 64, 65], page_size)
    check_cache(family, q, caches, return_lse=True, sinks=draw.normal(4))


@pytest.mark.per_device
@pytest.mark.parametrize("batch", [75, pytest.param(1100, marks=pytest.mark.card)])
def test_more_sequences_than_a_warp_has_lanes(family, draw, batch):
    capacity = 4160 if family.gpu else 160  # so that the GPU balances them
    q, k, v = draw.qkv(1, capacity, batch=(batch,), heads=(2, 1), features=8)
    check_cache(family, q, Caches(k, v, [item * 37 % 160 for item in range(batch)], 32), 1)


@pytest.mark.parametrize(
    ("page_size", "features", "dtype"),
    [
        (None, 64, torch.bfloat16),
        (None, 64, torch.float16),
        (16, 64, torch.float16),
        (48, 96, torch.bfloat16),
        (64, 256, torch.bfloat16),
        (192, 128, torch.bfloat16),
        (32, 320, torch.bfloat16),
        (24, 64, torch.bfloat16),
    ],
    ids=str,
)
def test_a_prefill_chunk(family, draw, page_size, features, dtype):
    q, k, v = draw.qkv(128, 384, heads=(3, 1), features=features, dtype=dtype)
    caches = Caches(k, v, [230, 0], page_size)
    text = attentile.explain(caches.attend, q)
    hopper = family.name == "sm90" and (page_size or 0) % 16 == 0
    dense = "cuda sm90 (" in text or "cuda sm80 (" in text
    assert dense == (hopper or (family.gpu and not page_size))
    table = caches.table.clone() if page_size else None
    if page_size:  # the pages behind the window, and those not yet reached
        table[0, : 79 // page_size], table[1, 127 // page_size + 1 :] = -1, 1 << 30
    check_cache(family, q, caches, 128, window=(151, None), return_lse=True, page_table=table)


@pytest.mark.per_device
@pytest.mark.parametrize(
    "sizes",
    [(0, 2, 1, 16, 8), (2, 0, 1, 16, 8), (2, 2, 0, 16, 8), (2, 2, 1, 0, 8), (2, 2, 1, 16, 0)],
)
@each_cache
def test_sizes_of_zero(family, draw, sizes, page_size):
    batch, heads, queries, keys, features = sizes
    q, k, v = draw.qkv(queries, keys, batch=(batch,), heads=(heads, 1), features=(8, features))
    appended = int(batch > 0 and keys > 0)
    caches = Caches(k, v, [keys // 2] * batch, page_size)
    check_cache(family, q, caches, appended, return_lse=True)


@each_cache
def test_large_logits(family, draw, page_size):
    q, k, v = draw.qkv(2, 400, batch=(1,))
    for keywords in ({"scale": 1e4}, {"scale": -30.0}, {"bias": draw.normal(400) - 6e4}):
        check_cache(family, q, Caches(k, v, [390], page_size), large_logits=True, **keywords)


def test_nan_matters_only_where_it_is_seen(family, draw):
    q, k, v = draw.qkv(1, 320, batch=(3,))
    caches = Caches(k, v, [300, 300, 300])
    mask = torch.arange(320, device=q.device) != 200
    expected = caches.attend(q, mask=mask)
    caches.k[0, :, 200] = caches.v[0, :, 200] = math.nan
    caches.k[1, 0, 299, 5] = caches.v[2, 1, 0, 7] = math.nan
    out = caches.attend(q, mask=mask)
    spoiled = torch.zeros_like(out, dtype=torch.bool)
    spoiled[1, :2] = spoiled[2, 2:, :, 7] = True
    assert torch.equal(out.isnan(), spoiled)
    assert torch.equal(out[~spoiled], expected[~spoiled])


@pytest.mark.per_device
def test_pages_that_are_not_needed_may_be_anything(family, draw):
    q, k, v = draw.qkv(2, 160)
    caches = Caches(k, v, [94, 3], 16)
    table = caches.table.clone()
    table[0, :4], table[0, 6:], table[1, 1:] = -1, 1 << 30, -(1 << 31)
    check_cache(family, q, caches, 2, page_table=table, window=(30, None))


@pytest.mark.per_device
@each_cache
def test_sequences_may_share_a_cache(family, draw, page_size):
    q, k, v = draw.qkv(1, 96, batch=(3,))
    caches = Caches(k[:1], v[:1], [90], page_size)
    check_cache(family, q, caches)
    check_cache(family, q[:1], Caches(k, v, [90, 5, 0], page_size), 1)


@pytest.mark.per_device
def test_generating_step_by_step(family, draw):
    q, k, v = draw.qkv(24, 24)
    caches = Caches(k, v, [0, 0], 4)
    for first, end in [(0, 17), *((at, at + 1) for at in range(17, 24))]:
        check_cache(family, q[:, :, first:end], caches, end - first)
        caches.lengths += end - first


def _random_call(family, seed):
    choose = random.Random(seed)
    draw = Source(family.device, choose.choice([*HALF_TYPES, torch.float32]), seed)
    page_size = choose.choice([None, None, 1, 5, 16, 16, 100])
    room_for = [100, 900, 9000] if family.device == "cuda" else [100, 900]
    capacity = (page_size or 1) * choose.randint(1, choose.choice(room_for) // (page_size or 1))
    queries = choose.choice([1, 1, 1, 2, choose.randint(3, 9), choose.randint(10, 90)])
    batch, key_heads = choose.randint(1, 4), choose.randint(1, 4)
    sizes = [64, 128, 16 * choose.randint(1, 10), choose.randint(4, 280)]
    features = choose.choice(sizes)
    q, k, v = draw.qkv(
        queries,
        capacity,
        batch=(batch,),
        heads=(key_heads * choose.choice([1, 2, 3, 4, 8]), key_heads),
        features=(features, choose.choice([features] * 8 + sizes)),
    )
    appended = min(choose.choice([0, queries, queries, choose.randint(1, 20)]), capacity)
    room = capacity - appended
    lengths = [
        choose.choice([0, room, *choose.choices(range(room + 1), k=4)]) for _ in range(batch)
    ]
    chosen = {"causal": choose.random() < 0.7}
    for name in options.EXAMPLES:
        if name not in _REFUSED and choose.random() < 0.1:
            chosen |= options.example(name, draw, q, k)

    def vary(tensor):
        return LAYOUTS[choose.choice([*LAYOUTS, *["contiguous", "token-major"] * 5])](tensor)

    return vary(q), Caches(k, v, lengths, page_size, vary), appended, chosen


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_call(family, seed):
    q, caches, appended, chosen = _random_call(family, seed)
    check_cache(family, q, caches, appended, **chosen)
