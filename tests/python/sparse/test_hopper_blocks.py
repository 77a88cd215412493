"""Lists of whole tiles, which Hopper runs on its dense kernels."""

import math

import pytest
import torch

import attentile
from attentile import sparse
from support.check import assert_follows_formula, assert_same_bits, with_gradients
from support.emulator import EMULATED
from support.families import HALF_TYPES, each_type
from support.key_lists import check_sparse, draw_lists
from support.options import example
from support.oracle import formula
from support.tensors import Source, leaves

pytestmark = pytest.mark.per_device("cuda")

ON_HOPPER = EMULATED or (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0))
# So that there are more works than multiprocessors, of which the emulator has few.
BATCH = (1,) if EMULATED else (24,)

each_block = pytest.mark.parametrize("block_size", [(128, 128), (64, 64)], ids=str)


def _call(draw, block_size, queries=400, keys=600, *, heads=(2, 1), lists=1, listed=600, **sizes):
    q, k, v = draw.qkv(queries, keys, batch=BATCH, heads=heads, **sizes)
    entries = math.ceil(listed / block_size[1])
    indices = draw_lists(draw, q, k, entries, heads=lists, block_size=block_size, void=0.4)
    return q, k, v, indices


def _check(family, q, k, v, indices, *, passes=2, **options):
    """Other cards run the same tests on other kernels."""
    results = check_sparse(family, q, k, v, indices, **options)
    if not ON_HOPPER:
        return results
    options.pop("wanted", None)
    text = attentile.explain(sparse.attention, *leaves(q, k, v), indices, **options)
    assert text.count("cuda sm90 (listed blocks)") == passes
    # The exact route would hide a kernel's NaN, but only it rounds a whole row perfectly.
    truth = formula(q.double(), k.double(), v.double(), indices=indices, **options)
    perfect = (results["out"] == truth["out"].to(q.dtype)).all(dim=-1)
    assert not (perfect & (truth["weights"].amax(dim=-1) < 0.2) & truth["out"].any(-1)).any()
    return results


@pytest.mark.parametrize("features", [64, 128, (192, 128), 256], ids=str)
@pytest.mark.parametrize(
    ("block_size", "deterministic"), [((128, 128), False), ((128, 128), True), ((128, 64), False)]
)
def test_each_kernel(family, draw, features, block_size, deterministic):
    tensors = _call(draw, block_size, 300, 420, features=features)
    options = {"deterministic": deterministic, "causal": True, "return_lse": True}
    _check(family, *tensors, block_size=block_size, **options)


@each_block
@pytest.mark.parametrize("softcap", [2.0, 50.0])
def test_softcap(family, draw, block_size, softcap):
    tensors = _call(draw, block_size, 300, 420, features=96)
    _check(family, *tensors, block_size=block_size, softcap=softcap, causal=True, return_lse=True)


@each_block
@each_type(HALF_TYPES)
@pytest.mark.parametrize("features", [40, 96, (64, 128)], ids=str)
def test_padded_features_in_each_type(family, block_size, dtype, features):
    tensors = _call(Source(family.device, dtype), block_size, 200, 300, features=features)
    _check(family, *tensors, block_size=block_size)


@pytest.mark.parametrize(
    "block_size", [(64, 128), (192, 192), (256, 384), (512, 64), (64, 1024)], ids=str
)
@pytest.mark.parametrize(("features", "heads"), [(64, (2, 1)), (80, (2, 1)), (80, (1, 1))], ids=str)
def test_block_sizes(family, draw, block_size, features, heads):
    tensors = _call(draw, block_size, 450, 500, heads=heads, features=features)
    _check(family, *tensors, block_size=block_size)


@pytest.mark.parametrize("block_queries", [72, 150, 200])
@pytest.mark.parametrize("features", [64, 128])
def test_the_forward_pass_takes_any_long_block_of_queries(family, draw, block_queries, features):
    block_size = (block_queries, 64)
    tensors = _call(draw, block_size, 450, 300, features=features)
    _check(family, *tensors, block_size=block_size, causal=True, passes=1)


@each_block
@pytest.mark.parametrize(
    "heads", [(4, 1, 1, 1), (4, 2, 2, 2), (4, 2, 2, 4), (3, 1, 1, 1), (6, 2, 3, 1)], ids=str
)
def test_heads_of_queries_keys_values_and_lists(family, draw, block_size, heads):
    tensors = _call(draw, block_size, 200, 300, heads=heads[:3], lists=heads[3], features=80)
    _check(family, *tensors, block_size=block_size, sinks=draw.normal(heads[0]), return_lse=True)


@each_block
@pytest.mark.parametrize(
    "name", ["negative-offset", "offset-tensor", "ranges-per-sequence", "ranges-per-query", "mask"]
)
@pytest.mark.parametrize(("features", "deterministic"), [(64, True), (80, False)])
def test_hidden_keys(family, draw, block_size, name, features, deterministic):
    tensors = _call(draw, block_size, features=features)
    options = example(name, draw, *tensors[:2])
    _check(family, *tensors, block_size=block_size, deterministic=deterministic, **options)


@each_block
def test_a_mask_that_all_heads_share_hides_whole_chunks(family, draw, block_size):
    tensors = _call(draw, block_size, features=80)
    chunk = torch.arange(600, device=family.device) // 64
    mask = (chunk % 3 != 1) & (draw.flags(400, 600) | (chunk % 3 == 0))
    _check(family, *tensors, block_size=block_size, mask=mask)


@pytest.mark.parametrize("wanted", ["q", "k", "v", "kv", "qv"])
@each_block
def test_some_gradients(family, draw, block_size, wanted):
    _check(family, *_call(draw, block_size, 300, 300), block_size=block_size, wanted=tuple(wanted))


@each_block
def test_long_lists_among_short_and_empty_ones(family, draw, block_size):
    """A warp reads 32 steps at a time, on both sides."""
    q, k, v, indices = _call(draw, block_size, 700, 700, heads=(1, 1), listed=70 * 128, features=32)
    indices[..., 1:, 3:] = indices[..., 2, :] = -1
    indices[..., 0, ::2] = 1
    indices[..., -1, -1] = 0
    _check(family, q, k, v, indices, block_size=block_size, return_lse=True)


@pytest.mark.parametrize("block_size", [(128, 128), (128, 64), (64, 64)], ids=str)
@pytest.mark.parametrize(("hiding", "features"), [("causal", 64), ("ranges", 80)])
def test_garbage_in_unlisted_keys_and_padding_changes_no_bit(draw, block_size, hiding, features):
    """So it does not take the exact route either."""
    q, k, v, indices = _call(draw, block_size, features=features)
    indices[(indices * block_size[1] // 128 == 2)] = -1
    key = torch.arange(600, device=q.device)[:, None]
    unseen = (key // 128 == 2) | (key >= 430)
    options = {"causal": True, "query_offset": 30}
    if hiding == "ranges":
        options, unseen = {"key_ranges": draw.int32([20, 430])}, unseen | (key < 20)
    grad_out = draw.like(q)

    def attend(*qkv):
        return sparse.attention(*qkv, indices, block_size=block_size, deterministic=True, **options)

    spoilt = [each.masked_fill(unseen, math.nan) for each in (k, v)]
    clean, dirty = (with_gradients(attend, (q, *kv), grad_out) for kv in ((k, v), spoilt))
    assert_follows_formula(
        dirty, (q, k, v), grad_out, indices=indices, block_size=block_size, **options
    )
    if ON_HOPPER:
        assert_same_bits(dirty, clean)


@pytest.mark.card
@pytest.mark.parametrize("block_size", [(128, 128), (128, 64), (64, 64)], ids=str)
@pytest.mark.parametrize("features", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_a_full_card(family, draw, block_size, features, causal):
    q, k, v = draw.qkv(4000, 4000, batch=(1,), heads=(8, 4), features=features)
    indices = draw_lists(draw, q, k, 12, heads=4, block_size=block_size)
    indices[..., 0] = 0
    _check(family, q, k, v, indices, block_size=block_size, causal=causal)


@pytest.mark.card
def test_more_works_than_are_put_in_order(family, draw):
    q, k, v = draw.qkv(256, 256, batch=(600,), heads=(8, 8))
    indices = draw_lists(draw, q, k, 3, heads=8, block_size=(128, 128))
    _check(family, q, k, v, indices, block_size=(128, 128))


@pytest.mark.card
@each_block
def test_one_graph_takes_any_lists(draw, block_size):
    q, k, v, indices = _call(draw, block_size)
    grad_out = draw.like(q)

    def step():
        return with_gradients(
            lambda *qkv: sparse.attention(*qkv, indices, block_size=block_size), (q, k, v), grad_out
        )

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for _ in range(2):
        indices.copy_(_call(draw, block_size)[3])
        graph.replay()
        assert_follows_formula(results, (q, k, v), grad_out, indices=indices, block_size=block_size)


@pytest.mark.card
@pytest.mark.large
@each_block
def test_listed_keys_past_32_bit_offsets(draw, block_size):
    q, k, _, indices = (each[:1] for each in _call(draw, block_size, keys=512))
    skipped = 2**32 // k.shape[-1]
    far = k.new_empty(1, 1, skipped + 512, k.shape[-1])  # all but its end is never touched
    far[..., skipped:, :] = k
    moved = torch.where(indices < 0, indices, indices + skipped // block_size[1])
    out = sparse.attention(q, far, far, moved, block_size=block_size)
    assert torch.equal(out, sparse.attention(q, k, k, indices, block_size=block_size))
