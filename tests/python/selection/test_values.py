"""Which keys sparse.select lists, on every family of kernels."""

import math
import os
import random
import re

import pytest
import torch

import attentile
from attentile.sparse import select
from support.emulator import EMULATED
from support.families import each_type
from support.selection import (
    assert_nearly_best,
    check_closely,
    check_exactly,
    exact_scores,
    run_select,
    scored_as,
    whole_numbers,
)
from support.tensors import LAYOUTS, Source


@each_type()
def test_normal_inputs_in_each_type(family, dtype):
    draw = Source(family.device, dtype)
    q, k, weights = draw.normal(2, 6, 9, 128), draw.normal(2, 400, 128), draw.normal(2, 6, 9)
    with family.skip_if_declined():
        found = check_closely(q, k, weights, 50, scale=0.1, causal=True)
    assert torch.equal(found, select(q, k, weights, 50, scale=0.1, causal=True))
    assert torch.equal(found, select(q, k, weights.float(), 50, scale=0.1, causal=True))


def test_float32_is_not_rounded_to_tf32(family):
    """The keys differ only in bits that a narrower product would drop."""
    draw = Source(family.device, torch.float32)
    k = draw.normal(1, 64) + 3e-5 * draw.normal(500, 64)
    check_closely(draw.normal(3, 5, 64) + k[0], k, draw.normal(3, 5).abs(), 100)


@pytest.mark.parametrize("heads", [1, 2, 3, 7, 16, 24, 64, 65, 128, 200, 300, 520])
def test_any_number_of_heads(draw, heads):
    check_exactly(*whole_numbers(draw, heads, 3 + 140 // heads, 150, 16), 20, causal=True)


@pytest.mark.parametrize("features", [1, 7, 24, 64, 72, 130, 192, 256, 264, 577])
def test_any_number_of_features(draw, features):
    check_exactly(*whole_numbers(draw, 4, 3, 700, features), 33)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "queries", "features"),
    [
        (1, 1, 128),
        (3, 40, 33),
        (8, 7, 96),
        (16, 9, 7),
        (32, 2, 64),
        (24, 5, 128),
        (64, 1, 100),
        (64, 3, 128),
        (100, 2, 32),
    ],
)
def test_float32_on_a_gpu(family, heads, queries, features):
    draw = Source(family.device, torch.float32)
    q, k, weights = whole_numbers(draw, heads, queries, 600, features)
    k[70, 3], k[9, 0], k[500, 1], q[0, -1, 2] = math.nan, math.inf, -math.inf, math.inf
    check_exactly(q, k, weights, 40, scale=-0.25, causal=True)
    check_closely(draw.like(q), draw.like(k), draw.like(weights), 40)


@pytest.mark.parametrize("top_k", [1, 2, 255, 2048, 4095, 4096])
def test_any_top_k(draw, top_k):
    check_exactly(*whole_numbers(draw, 2, 2, 9000, 8), top_k)


@pytest.mark.parametrize(
    "sizes",
    [(0, 3, 9, 8), (2, 0, 9, 8), (2, 3, 0, 8), (2, 3, 9, 0), (2, 3, 4, 8), (2, 3, 5, 8)],
    ids=str,
)
@pytest.mark.parametrize("top_k", [0, 4])
def test_empty_axes_and_few_keys(draw, sizes, top_k):
    for batch in (), (0,), (2,):
        check_exactly(*whole_numbers(draw, *sizes, batch), top_k)


@pytest.mark.parametrize("offset", [None, 0, 40, -5, 1000, -1000, 2**63 - 1, -(2**63)])
def test_causal_offsets(draw, offset):
    check_exactly(*whole_numbers(draw, 8, 110, 200, 16), 30, causal=True, query_offset=offset)


@pytest.mark.parametrize("integer", [torch.int32, torch.int64], ids=str)
def test_offsets_and_ranges_of_each_sequence(draw, integer):
    inputs = whole_numbers(draw, 16, 20, 400, 16, (3,))
    ranges = draw.integers(-50, 450, 3, 20, 2).to(integer)
    ranges[0, 0, 0], ranges[0, 0, 1] = torch.iinfo(integer).min, torch.iinfo(integer).max
    offsets = draw.int32([380, 100, -7]).to(integer)
    check_exactly(*inputs, 9, causal=True, query_offset=offsets)
    check_exactly(*inputs, 9, causal=True, query_offset=offsets[1])
    check_exactly(*inputs, 9, causal=True, query_offset=offsets, key_ranges=ranges)
    check_exactly(*inputs, 9, query_offset=offsets, key_ranges=ranges[0, :1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(draw, layout):
    inputs = [LAYOUTS[layout](x) for x in whole_numbers(draw, 3, 5, 70, 24, (2, 2))]
    ranges = LAYOUTS[layout](draw.integers(0, 70, 2, 2, 5, 2).sort().values)
    check_exactly(*inputs, 6, key_ranges=ranges)


def test_axes_broadcast(draw):
    q, k, weights = whole_numbers(draw, 3, 5, 70, 16, (2, 3))
    check_exactly(q, k[0, 0], weights[:1, :, :, :1], 6)
    check_exactly(q[:1], k[:, :1], weights[0, 0, :1], 6)
    check_exactly(q[:1, :1], k[:1, :1, :, :5].repeat(1, 1, 1, 4)[..., 1:17], weights, 6)
    check_exactly(q, k[:, :, :1].expand(-1, -1, 70, -1), weights, 6)


@pytest.mark.parametrize("scale", [-1.0, 0.3, 0.0, -0.0, 1e-300, -1e300])
def test_only_the_sign_of_the_scale_counts(draw, scale):
    check_exactly(*whole_numbers(draw, 5, 4, 100, 16), 10, scale=scale)


@pytest.mark.parametrize(
    ("q_size", "k_size", "weight_size", "scale"),
    [
        (1e30, 1e30, 1, 1e-60),
        (1e-30, 1e-30, 1, 1e60),
        (1, 5e37, 1e30, 1e-38),
        (1e35, 1e-35, 1e-35, 1),
        (1e-25, 1e-25, 1e-25, 1),
    ],
)
def test_sums_stay_in_range(draw, q_size, k_size, weight_size, scale):
    q, k, weights = draw.normal(4, 3, 32), draw.normal(100, 32), draw.normal(4, 3)
    check_closely(q * q_size, k * k_size, weights * weight_size, 10, scale=scale)


def test_a_weight_can_make_up_for_the_size_of_its_head(draw):
    sizes = torch.tensor([1e30, 1e-30, 1, 1], device=draw.device, dtype=draw.dtype)[:, None]
    q, k, weights = draw.normal(4, 3, 32), draw.normal(100, 32), draw.normal(4, 3)
    q[3], weights[3] = 0, 1e38
    check_closely(q * sizes[..., None], k, weights / sizes, 10)


@pytest.mark.parametrize("heads", [1, 3, 4])
@pytest.mark.parametrize("top_k", [2, 12, 90])
def test_nan_is_largest_and_infinities_keep_their_place(draw, heads, top_k):
    q, k, weights = whole_numbers(draw, heads, 12, 100, 16)
    k[[70, 5, 33], 3], k[[9, 50], 0], k[[20, 80], 1] = math.nan, math.inf, -math.inf
    k[33] = -k[33]  # NaN of either sign
    q[0, 0, 2], q[0, 1, 2], weights[0, 2], weights[0, 3] = math.nan, math.inf, math.nan, -math.inf
    check_exactly(q, k, weights, top_k)


@pytest.mark.parametrize("garbage", [math.nan, math.inf, 1e38])
def test_hidden_keys_may_hold_anything(draw, garbage):
    q, k, weights = draw.normal(4, 60, 32), draw.normal(200, 32), draw.normal(4, 60)
    options = {"causal": True, "query_offset": 100, "key_ranges": draw.int32([[37, 200]])}
    expected = check_closely(q, k, weights, 16, **options)
    k[:37] = k[130:] = garbage
    assert torch.equal(run_select(q, k, weights, 16, **options)[:30], expected[:30])


_ORDERS = {
    "rising": lambda j: j,
    "falling": lambda j: -j,
    "peak": lambda j: -(j - len(j) // 2).abs(),
    "teeth": lambda j: j % 1000,
    "equal": lambda j: 0 * j + 7,
    "zeros": lambda j: torch.where(j % 97 == 0, j - len(j) // 2, 0),
    "last-bits": lambda j: 2**23 + j * 7919 % 200,
}


@pytest.mark.parametrize("order", _ORDERS)
def test_any_order_of_scores_with_few_queries_on_many_keys(draw, set_threads, order):
    """Such a row is searched in parts, which are then joined."""
    set_threads(3)
    inputs = scored_as(draw, _ORDERS[order](torch.arange(70_000)))
    assert "parts of the keys: 1\n" not in attentile.explain(select, *inputs, 1500)
    check_exactly(*inputs, 1500)


@pytest.mark.gpu
@pytest.mark.parametrize("order", _ORDERS)
def test_any_order_of_scores_in_a_row_that_one_block_searches(draw, order):
    inputs = scored_as(draw, _ORDERS[order](torch.arange(30_001)))
    assert "parts of the keys: 1\n" in attentile.explain(select, *inputs, 4096)
    check_exactly(*inputs, 4096, key_ranges=draw.int32([3, 30_001]))


@pytest.mark.gpu
@pytest.mark.parametrize("sign", [1, -1], ids=["too-few-pass", "too-many-pass"])
def test_a_misleading_sample(draw, sign):
    """The keys that a block samples, as radix_select.cuh places them, score unlike all others."""
    spots = torch.arange(1024)
    vectors = 16 * spots + (spots * 0x9E3779B9 % 2**32 >> 28)
    scores = torch.arange(65_536).view(-1, 4)
    scores[vectors] += sign * 100_000
    check_exactly(*scored_as(draw, scores.flatten()), 2000)


@pytest.mark.parametrize(("sequences", "queries", "heads"), [(150, 1, 4), (9, 3, 64), (7, 5, 128)])
def test_sequences_of_very_different_lengths(draw, sequences, queries, heads):
    """On a GPU, one block then takes several sequences, and several blocks share one."""
    q, k, weights = whole_numbers(draw, heads, queries, 700, 8, (sequences,))
    ranges = draw.integers(0, 90, sequences, queries, 2).sort().values
    ranges[2, :, 1] = 700
    check_exactly(q, k, weights, 10, key_ranges=ranges)


@pytest.mark.gpu
def test_more_tiles_of_queries_than_one_chain_holds(draw):
    check_exactly(*whole_numbers(draw, 128, 135, 140, 8, (2,)), 10, causal=True)


@pytest.mark.gpu
def test_blocks_that_start_in_the_middle_of_their_keys(draw):
    """One query has nearly all the work, so that each block's share lies within its tile."""
    ranges = draw.int32([[0, 30]] * 19 + [[3000, 62_000 if EMULATED else 2_500_000]])
    q, k, weights = whole_numbers(draw, 64, 20, int(ranges.max()), 8)
    found = run_select(q, k, weights, 20, key_ranges=ranges)
    assert torch.equal(found[19:], check_exactly(q[:, 19:], k[3000:], weights[:, 19:], 20) + 3000)


def test_sequences_that_lie_in_one_row_of_keys(draw):
    ends = draw.integers(0, 60, 23).cumsum(0)
    ranges = torch.stack([ends[:-1], ends[1:]], -1)
    check_exactly(*whole_numbers(draw, 64, 22, int(ends[-1]), 8), 10, key_ranges=ranges)


def test_parts_of_a_row_may_hold_few_keys_or_none(draw, set_threads):
    set_threads(4)
    ranges = draw.int32([[0, 66_000], [21_900, 22_500], [22_010, 44_100], [24_000, 24_100]])
    inputs = whole_numbers(draw, 2, 4, 66_000, 8)
    assert "parts of the keys: 1\n" not in attentile.explain(select, *inputs, 301)
    check_exactly(*inputs, 301, key_ranges=ranges)


@pytest.mark.per_device("cpu")
def test_the_threads_do_not_change_the_result(draw, set_threads):
    inputs = draw.normal(8, 5, 32), draw.normal(9000, 32), draw.normal(8, 5)
    set_threads(1)
    expected = select(*inputs, 100)
    set_threads(5)
    assert torch.equal(select(*inputs, 100), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "features"),
    [(1, 400, 262_144, 8), (3, 140, 131_000, 8), (3, 2, 1_400_000, 3), (1, 2, 3_300_000, 3)],
    ids=["queries-and-keys", "items", "copied-items", "copied-keys"],
)
def test_a_call_of_several_slabs(draw, batch, queries, keys, features):
    """The queries see only the keys about the middle, where two slabs of keys meet."""
    seen = slice(keys // 2 - 200, keys // 2 + 200)
    q, some, weights = whole_numbers(draw, 2, queries, 400, features, (batch,))
    k = some.new_full((batch, keys, features), math.nan)
    k[:, seen] = some
    ranges = draw.int32([seen.start, seen.stop])
    text = attentile.explain(select, q, k, weights, 20, key_ranges=ranges)
    slab_rows, slab_keys = map(int, re.search(r"slabs: (\d+) queries x (\d+)", text).groups())
    assert slab_rows * slab_keys < batch * queries * keys
    found = run_select(q, k, weights, 20, key_ranges=ranges)
    assert torch.equal(found, check_exactly(q, some, weights, 20) + seen.start)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ATTENTILE_TEST_SEEDS", "8"))))
def test_random_calls(family, set_threads, seed):
    choose = random.Random(seed)
    draw = Source(family.device, choose.choice(family.dtypes), seed)
    set_threads(choose.choice([1, 2, 5]))
    heads = choose.choice([1, 2, 5, 8, 32, 48, 130])
    queries, keys = choose.randint(1, 2 + 200 // heads), choose.randint(1, 1500)
    batch = choose.choice([(), (2,), (2, 1)])
    inputs = whole_numbers(draw, heads, queries, keys, choose.randint(1, 140), batch)
    hiding = {
        "causal": choose.random() < 0.5,
        "query_offset": choose.choice([None, keys // 2, draw.integers(-3, keys, 1, *batch)[0]]),
        "key_ranges": choose.choice([None, draw.integers(-9, keys + 9, *batch, queries, 2)]),
    }
    inputs = [choose.choice(list(LAYOUTS.values()))(x) for x in inputs]
    top_k = choose.randint(1, choose.choice([8, keys]))
    check_exactly(*inputs, top_k, choose.choice([1.0, -2.0]), **hiding)


@pytest.mark.card
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "queries", "keys"), [(64, 2048, 65536), (32, 300, 1 << 20), (64, 1, 1 << 20)]
)
def test_real_sizes(draw, heads, queries, keys):
    q, k = draw.normal(heads, queries, 128), draw.normal(keys, 128)
    weights = draw.normal(heads, queries)
    found = select(q, k, weights, 2048, causal=True)
    for _ in range(5):
        assert torch.equal(select(q, k, weights, 2048, causal=True), found)
    for row in {*range(0, queries, 61), queries - 1}:
        own = q[:, row : row + 1], k[: keys - queries + row + 1], weights[:, row : row + 1]
        scores = exact_scores(*own)
        slack = 2e-6 * exact_scores(*own[:2], own[2].abs()).amax(-1)
        assert_nearly_best(found[row : row + 1], scores, scores == scores, slack)


@pytest.mark.large
@pytest.mark.per_device
def test_offsets_past_32_bits(family):
    draw = Source(family.device, torch.bfloat16)
    q, k, weights = whole_numbers(draw, 4, 3, 300, 16, (2,))
    storage = torch.empty((1 << 32) + (1 << 20), dtype=draw.dtype, device=draw.device)
    far_q = storage.as_strided(q.shape, (1 << 32, 48, 16, 1)).copy_(q)
    far_k = storage.as_strided(k.shape, (1 << 32, 16, 1), 1024).copy_(k)
    check_exactly(far_q, far_k, weights, 10)
