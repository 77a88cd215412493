"""Hopper's key-major and query-major kernels, whose threads gather their own rows."""

import math

import pytest
import torch

import attentile
from attentile import sparse
from support.accuracy import assert_accurate
from support.check import assert_same_bits
from support.families import FORCED, HALF_TYPES, each_type
from support.key_lists import OPTIONS, check_sparse, draw_lists
from support.options import example
from support.oracle import formula
from support.tensors import Source, leaves

pytestmark = [pytest.mark.gpu, pytest.mark.per_device("cuda")]
each_kernel = pytest.mark.parametrize("block_keys", [1, 64], ids=["query-major", "key-major"])


@pytest.fixture
def family(family, monkeypatch):
    hopper = next(each for each in FORCED if each.name == "sm90")
    if not hopper.available:
        pytest.skip("needs Hopper")
    monkeypatch.setenv("ATTENTILE_KERNEL", "sm90")
    return hopper


def _explain(q, k, v, indices, block_size):
    return attentile.explain(sparse.attention, *leaves(q, k, v), indices, block_size=block_size)


def _check(family, *tensors, block_size, **options):
    kernel = "query-major" if block_size[1] < 8 else "key-major"
    assert _explain(*tensors, block_size).count(f"cuda sm90 ({kernel})") == 2
    return check_sparse(family, *tensors, block_size=block_size, **options)


def _call(draw, block_size, queries=None, keys=300, entries=None, list_heads=1, **sizes):
    """By default a block takes several steps, and the last is short."""
    usual_queries, usual_entries = (4, 200) if block_size[1] == 1 else (40, 3)
    sizes = {"batch": (1,), "heads": (5, 1), "features": 32} | sizes
    q, k, v = draw.qkv(queries or usual_queries, keys, **sizes)
    options = {"heads": list_heads, "block_size": block_size}
    return q, k, v, draw_lists(draw, q, k, entries or usual_entries, **options)


@each_type(HALF_TYPES)
@pytest.mark.parametrize("features", [(72, 40), 128, (192, 128), 256], ids=str)
@pytest.mark.parametrize("block_keys", [1, 64, 128])
def test_each_tile(family, dtype, features, block_keys):
    tensors = _call(Source(family.device, dtype), (1, block_keys), features=features)
    _check(family, *tensors, block_size=(1, block_keys), return_lse=True)


@pytest.mark.parametrize(
    "block_size", [(30, 3), (7, 5), (1, 8), (3, 48), (16, 16), (2, 100), (1, 280)], ids=str
)
def test_blocks_that_are_not_one_whole_tile(family, draw, block_size):
    _check(family, *_call(draw, block_size, entries=20), block_size=block_size, causal=True)


@each_kernel
@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "deterministic"])
def test_each_option(family, draw, block_keys, name):
    tensors = _call(draw, (1, block_keys), batch=(2,), list_heads=2, heads=(6, 2))
    _check(family, *tensors, block_size=(1, block_keys), **example(name, draw, *tensors[:2]))


@each_kernel
def test_a_mask_that_the_heads_share(family, draw, block_keys):
    tensors = _call(draw, (1, block_keys))
    mask = draw.flags(300, tensors[0].shape[-2]).T
    _check(family, *tensors, block_size=(1, block_keys), mask=mask)


@each_kernel
@pytest.mark.parametrize("wanted", ["q", "k", "v"])
def test_one_gradient_alone(family, draw, block_keys, wanted):
    _check(family, *_call(draw, (1, block_keys)), block_size=(1, block_keys), wanted=(wanted,))


@each_kernel
@pytest.mark.parametrize("scale", [50.0, 1e4, -3.0, 0.0])
def test_scales_that_cannot_be_folded_into_the_exponent(family, draw, block_keys, scale):
    options = {"block_size": (1, block_keys), "scale": scale, "large_logits": True}
    _check(family, *_call(draw, (1, block_keys)), **options)


@each_kernel
def test_products_that_overflow_do_not_hide_their_keys(draw, block_keys):
    q, k, v = draw.qkv(1, 64, batch=(1,), heads=(16, 1), features=8)
    q[...], k[...], k[..., 5, :] = 1e19, -2e19, -1e19
    indices = draw.int32([list(range(64 // block_keys))])
    out = sparse.attention(q, k, v, indices, block_size=(1, block_keys), scale=1e-18)
    assert torch.equal(out, v[..., 5:6, :].expand_as(out))


def test_a_nan_value_arrives_from_a_block_of_no_weight(draw):
    q, k, v = draw.qkv(1, 128, batch=(1,), heads=(1, 1), features=8)
    q[...], k[..., :64, :], v[..., 3, 0] = 1, -100, math.nan
    out = sparse.attention(q, k, v, draw.int32([[0, 1]]), block_size=(1, 64))
    assert out[..., 0].isnan().all()


def test_several_windows_and_a_block_that_every_list_names(family, draw):
    tensors = _call(draw, (1, 16), 150, 64, heads=(12, 2, 3), list_heads=6, features=16)
    tensors[3][..., 0] = 0
    words = _explain(*tensors, (1, 16)).partition("for up to ")[2].split()
    assert int(words[0]) < 2 * int(words[6]) < 2 * 150
    _check(family, *tensors, block_size=(1, 16))


def test_a_long_list_with_a_void_stretch(family, draw):
    tensors = _call(draw, (1, 1), 2, entries=3300)
    tensors[3][..., 0, 1000:2100] = tensors[3][..., 1, :] = -1
    assert " parts" in _explain(*tensors, (1, 1))
    _check(family, *tensors, block_size=(1, 1), sinks=draw.normal(5), return_lse=True)


@pytest.mark.card
@pytest.mark.parametrize(
    ("heads", "block_keys", "entries", "features"),
    [
        ((16, 1), 128, 8, 128),
        ((8, 2), 64, 8, 64),
        ((16, 1), 64, 8, (192, 128)),
        ((8, 1), 1, 1100, 128),
    ],
    ids=str,
)
def test_real_sizes(family, draw, heads, block_keys, entries, features):
    options = {"block_size": (1, block_keys), "causal": True}
    sizes = {"heads": heads, "features": features}
    tensors = _call(draw, (1, block_keys), 1700, 2000, entries, heads[1], **sizes)
    tensors[3][..., 0] = 0
    _check(family, *tensors, **options)
    assert_same_bits(*([sparse.attention(*tensors, **options)] for _ in range(2)))


@pytest.mark.card
def test_several_waves(draw):
    options = {"block_size": (1, 64)}
    tensors = _call(draw, (1, 64), 3000, 500, 40, batch=(2,), heads=(16, 1), features=128)
    assert int(_explain(*tensors, (1, 64)).partition("waves: ")[2].split()[0]) > 1
    expected = formula(*(each.double() for each in tensors[:3]), indices=tensors[3], **options)
    assert_accurate("out", sparse.attention(*tensors, **options), expected["out"])
