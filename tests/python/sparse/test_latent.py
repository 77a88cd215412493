"""Hopper's latent kernels on listed keys, whose first features are usually the values."""

import math

import pytest
import torch

import attentile
from attentile import sparse
from support.accuracy import assert_accurate, assert_same_values
from support.check import assert_same_bits, with_gradients
from support.emulator import EMULATED
from support.families import HALF_TYPES, each_type
from support.key_lists import check_sparse, draw_lists
from support.options import example
from support.oracle import formula
from support.tensors import LAYOUTS, leaves

pytestmark = pytest.mark.per_device("cuda")


def _inputs(draw, queries, keys=200, *, batch=(1,), heads=(16, 1), features=(576, 512)):
    q, k, _ = draw.qkv(queries, keys, batch=batch, heads=heads, features=(features[0], 0))
    return q, k, k[..., : features[1]]


def _assert_latent(q, k, v, indices, *, passes=2, **options):
    """Other cards run the same tests on other kernels."""
    if EMULATED or torch.cuda.get_device_capability() == (9, 0):
        text = attentile.explain(sparse.attention, *leaves(q, k, v), indices, **options)
        assert text.count("kernel: cuda sm90 (latent)") == passes, text


def _check(family, *tensors, **options):
    of_check = ("wanted", "large_logits", "gradient_layout")
    _assert_latent(*tensors, **{name: options[name] for name in options if name not in of_check})
    return check_sparse(family, *tensors, **options)


def _ending_at(indices, lengths):
    """Void from each list's length on."""
    lengths = torch.as_tensor(lengths, device=indices.device)
    places = torch.arange(indices.shape[-1], device=indices.device)
    return torch.where(places < lengths[..., None], indices, -1)


def _both(inputs, grad_out, columns=512, **options):
    """Attentile's and the formula's out, dq and dk, where dk includes the values' gradient."""

    def through(function, *tensors):
        return with_gradients(
            lambda q, k: function(q, k, k[..., :columns], **options), tensors[:2], tensors[2]
        )

    wide = [each.double() for each in (*inputs, grad_out)]
    return (
        through(sparse.attention, *inputs, grad_out),
        through(lambda *qkv, **given: formula(*qkv, **given)["out"], *wide),
    )


@each_type(HALF_TYPES)
@pytest.mark.parametrize("void", [0, 0.3])
def test_each_type(family, draw, dtype, void):
    draw.dtype = dtype
    q, k, v = _inputs(draw, 2, heads=(128, 1))
    _check(family, q, k, v, draw_lists(draw, q, k, 330, void=void), return_lse=True)


@pytest.mark.parametrize(
    "heads", [(1, 1, 1), (70, 1, 1), (192, 1, 1), (330, 1, 1), (12, 2, 1), (12, 1, 3), (12, 2, 3)]
)
def test_heads_of_queries_keys_and_lists(family, draw, heads):
    q, k, v = _inputs(draw, 2, heads=heads[:2])
    indices = draw_lists(draw, q, k, 70, heads=heads[2])
    _check(family, q, k, v, indices, sinks=draw.normal(heads[0]))


@pytest.mark.parametrize("features", [(512, 512), (320, 256), (264, 8), (571, 203)], ids=str)
def test_feature_sizes(family, draw, features):
    q, k, v = _inputs(draw, 2, features=features)
    _check(family, q, k, v, draw_lists(draw, q, k, 70))


@pytest.mark.parametrize(
    ("heads", "features", "entries"),
    [((80, 1, 1), (576, 512), 330), ((12, 2, 3), (264, 300), 70), ((4, 1, 1), (512, 72), 900)],
    ids=str,
)
def test_values_of_their_own(family, draw, heads, features, entries):
    q, k, _ = _inputs(draw, 5, heads=heads[:2], features=features)
    v = draw.normal(1, heads[2], 200, features[1])
    indices = _ending_at(draw_lists(draw, q, k, entries), [entries, 0, 64, 130, entries])
    _check(family, q, k, v, indices, causal=True, query_offset=150, return_lse=True)


@pytest.mark.parametrize("block_size", [(1, 3), (1, 64), (1, 128), (2, 1), (3, 16)], ids=str)
def test_block_sizes(family, draw, block_size):
    q, k, v = _inputs(draw, 4, 150)
    indices = draw_lists(draw, q, k, 1 + 130 // block_size[1], block_size=block_size)
    _check(family, q, k, v, indices, block_size=block_size)
    _check(family, q, k, v, indices, block_size=block_size, causal=True, query_offset=100)


@pytest.mark.parametrize(
    "name", ["top-left", "negative-offset", "offset-tensor", "ranges-per-sequence", "softcap"]
)
def test_options(family, draw, name):
    q, k, v = _inputs(draw, 3, 20, batch=(2,))
    options = example(name, draw, q, k)
    _check(family, q, k, v, draw_lists(draw, q, k, 70), return_lse=True, **options)


def test_hidden_keys_may_hold_anything(draw):
    q, k, v = _inputs(draw, 3, batch=(2,))
    mask = draw.flags(2, 1, 3, 200) & draw.flags(200)
    mask[0, 0, 1] = False
    ranges = draw.int32([[13, 190], [20, 170], [15, 900]])
    options = {"mask": mask, "key_ranges": ranges, "causal": True, "query_offset": 180}
    options["indices"] = draw_lists(draw, q, k, 140).long()
    _assert_latent(q, k, v, **options)
    grad_out = draw.like(q[..., :512])
    _, expected = _both((q, k), grad_out, **options)
    unseen = ~expected[2].any(dim=-1, keepdim=True)
    found, _ = _both((q, k.masked_fill(unseen, math.nan)), grad_out, **options)
    for name, result, truth in zip(("out", "dq", "dk"), found, expected, strict=True):
        assert_accurate(name, result, truth, gradient=name != "out")


@pytest.mark.parametrize("name", ["mask", "ranges-per-query"])
def test_other_kernels_take_the_rest(family, draw, name):
    q, k, v = _inputs(draw, 2, heads=(4, 1))
    check_sparse(family, q, k, v, draw_lists(draw, q, k, 70), **example(name, draw, q, k))


@pytest.mark.parametrize("wanted", ["q", "k", "v", "kv"])
def test_some_gradients(family, draw, wanted):
    q, k, v = _inputs(draw, 2)
    _check(family, q, k, v, draw_lists(draw, q, k, 140), wanted=tuple(wanted))


@pytest.mark.parametrize("layout", ["token-major", "batch-inside", "padded", "every-other"])
def test_layouts(family, draw, layout):
    q, k, _ = _inputs(draw, 2, batch=(2,), heads=(4, 2))
    lay_out = LAYOUTS[layout]
    q, k, indices = map(lay_out, (q, k, draw_lists(draw, q, k, 70, heads=2)))
    _check(family, q, k, k[..., :512], indices, gradient_layout=lay_out)


def test_batch_axes_that_do_not_merge(family, draw):
    q, k, v = _inputs(draw, 1, batch=(2, 3), heads=(4, 1))
    _check(family, q, k[:, :1], v[:, :1], draw_lists(draw, q, k, 70)[:1])


# The lists are long, so the last are split and the backward pass takes them in several chunks.
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=["int32", "int64"])
@pytest.mark.parametrize(
    ("heads", "lengths"),
    [(16, [1500]), (80, [70, 0, 1, 900]), (8, [64, 65, 0, 3, 200, 129, 1, 600])],
)
def test_lists_that_end_early(family, draw, heads, lengths, index_type):
    q, k, v = _inputs(draw, len(lengths), heads=(heads, 1))
    indices = _ending_at(draw_lists(draw, q, k, 4200).to(index_type), lengths)
    _check(family, q, k, v, indices, return_lse=True, sinks=draw.normal(heads))


def test_unsorted_lists_that_are_added_in_parts(family, draw):
    q, k, v = _inputs(draw, 2, 23000, heads=(2, 1), features=(264, 8))
    indices = draw_lists(draw, q, k, 1100, heads=2)
    if EMULATED:
        assert "in several parts" in attentile.explain(sparse.attention, *leaves(q, k, v), indices)
    _check(family, q, k, v, indices, causal=True, query_offset=20000)


@pytest.mark.parametrize("block_keys", [1, 48])
@pytest.mark.parametrize("wanted", ["qkv", "v"])
def test_deterministic_gradients(family, draw, block_keys, wanted):
    q, k, v = _inputs(draw, 7, 100, batch=(2,), heads=(4, 2))
    options = {"block_size": (1, block_keys), "causal": True, "query_offset": 40}
    indices = draw_lists(draw, q, k, 1000 // block_keys, block_size=(1, block_keys))
    indices = _ending_at(indices, 200 // block_keys)
    indices[..., -1] = 99 // block_keys  # hidden, and far behind the last key that is seen
    options |= {"deterministic": True, "wanted": tuple(wanted)}
    first, second = (_check(family, q, k, v, indices, **options) for _ in range(2))
    assert_same_bits(first.values(), second.values())


def test_deterministic_gradients_of_many_long_lists(family, draw):
    q, k, v = _inputs(draw, 9, heads=(70, 1))
    indices = _ending_at(draw_lists(draw, q, k, 2048), 70)
    _check(family, q, k, v, indices, deterministic=True)
    many = q.repeat(1, 2, 1, 1)[..., :1, :]
    _assert_latent(many, k, v, indices[..., :1, :], passes=1, deterministic=True)
    check_sparse(family, many, k, v, indices[..., :1, :], deterministic=True)


def test_whole_tiles_of_void_entries(family, draw):
    q, k, v = _inputs(draw, 2)
    indices = draw_lists(draw, q, k, 700, void=0)
    indices[..., 0, :130] = indices[..., 1, 64:699] = -1
    _check(family, q, k, v, indices, return_lse=True)


@pytest.mark.parametrize("scale", [-0.1, 0.0, 2.0, 3e4, 1e-30])
def test_scales(family, draw, scale):
    q, k, v = _inputs(draw, 2, heads=(4, 1))
    _check(family, q, k, v, draw_lists(draw, q, k, 140), scale=scale, large_logits=True)


@pytest.mark.parametrize("entries", [70, 900])
def test_products_that_overflow(draw, entries):
    q, k, v = _inputs(draw, 1, entries, heads=(2, 1))
    q[..., 512:], k[..., 512:] = -1e19, 1e19
    # Beside such logits, the formula's term for a key that is listed twice would be rounded away.
    options = {"indices": draw.int32([[[range(entries)]]]), "scale": 1e-19}
    _assert_latent(q, k, v, **options)
    expected = formula(q.double(), k.double(), v.double(), **options)["out"]
    assert_accurate("out", sparse.attention(q, k, v, **options), expected)


@pytest.mark.parametrize("entries", [70, 900])
@pytest.mark.parametrize("place", [0, -1])
def test_an_entry_past_the_last_key_spoils_its_rows(draw, entries, place):
    q, k, v = _inputs(draw, 2)
    good = _ending_at(draw_lists(draw, q, k, entries), [5, entries])
    bad = good.clone()
    bad[..., 0, place] = 200
    grad_out = draw.like(q[..., :512])
    found = with_gradients(lambda *qkv: sparse.attention(*qkv, bad), (q, k, v), grad_out)
    _, expected = _both((q, k), grad_out, indices=good)
    for name, result, truth in zip(("out", "dq"), found, expected, strict=False):
        truth[..., 0, :] = math.nan
        assert_same_values(name, result, truth, gradient=name == "dq")


@pytest.mark.card
@pytest.mark.parametrize(("heads", "queries"), [(128, 1), (128, 40), (128, 400), (16, 700)])
@pytest.mark.parametrize("own_values", [False, True])
def test_a_full_card(family, draw, heads, queries, own_values):
    q, k, v = _inputs(draw, queries, 3000, heads=(heads, 1))
    v = draw.like(v) if own_values else v
    lengths = 2048 - torch.arange(queries) * 37 % 2100
    _check(family, q, k, v, _ending_at(draw_lists(draw, q, k, 2048, void=0.001), lengths))


@pytest.mark.card
@pytest.mark.parametrize("queries", [1, 300])
def test_a_graph_follows_new_lists(draw, queries):
    q, k, v = _inputs(draw, queries, heads=(128, 1))
    indices = _ending_at(draw_lists(draw, q, k, 1000), 10)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sparse.attention(q, k, v, indices)
    indices.copy_(draw_lists(draw, q, k, 1000))
    graph.replay()
    assert_accurate("out", out, formula(q.double(), k.double(), v.double(), indices=indices)["out"])


@pytest.mark.card
@pytest.mark.large
def test_keys_past_four_billion_elements(draw):
    q, near, _ = _inputs(draw, 3, heads=(64, 1))
    first = (1 << 32) // 576 + 1
    k = near.new_empty(1, 1, first + 200, 576)
    k[..., first:, :] = near
    indices = draw_lists(draw, q, near, 140, void=0)
    grad_out = draw.like(q[..., :512])
    found = with_gradients(
        lambda q: sparse.attention(q, k, k[..., :512], indices + first), (q,), grad_out
    )
    _, expected = _both((q, near), grad_out, indices=indices)
    for name, result, truth in zip(("out", "dq"), found, expected, strict=False):
        assert_accurate(name, result, truth, gradient=name == "dq")
