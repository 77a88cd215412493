"""The unfused GPU kernels: when they are chosen, and the shapes that reach each of their paths."""

import functools
import math

import pytest
import torch

import attentile
from support.check import assert_same_bits, check, with_gradients
from support.emulator import EMULATED
from support.families import each_type

pytestmark = pytest.mark.per_device("cuda")


@pytest.fixture
def forced(family, monkeypatch):
    monkeypatch.setenv("ATTENTILE_KERNEL", "unfused")
    return family


@pytest.mark.parametrize(
    ("queries", "keys", "features", "options", "passes"),
    [
        (16, 16, 64, {}, 2),
        (16, 16, 64, {"dropout_p": 0.1, "softcap": 5.0}, 2),
        (300, 12, 64, {}, 2),
        (300, 20, 256, {}, 1),
        (8, 600, 64, {"window": (9, 0)}, 0),
        (200, 200, 64, {}, 0),
    ],
)
def test_float32_with_few_queries_or_keys(family, draw, queries, keys, features, options, passes):
    inputs = draw.qkv(
        queries, keys, batch=(2 if EMULATED else 40,), features=features, dtype=torch.float32
    )
    text = attentile.explain(
        attentile.attention, *(each.requires_grad_() for each in inputs), **options
    )
    assert text.count("kernel: cuda unfused") == passes
    if passes:
        assert check(family, *inputs, **options)


@each_type((torch.float32, torch.bfloat16))
@pytest.mark.parametrize(
    ("queries", "keys", "features"),
    [(3, 1, 8), (7, 13, 72), (15, 30, (24, 130)), (60, 9, 16), (2, 1100, 20), (300, 5, 40)],
    ids=str,
)
def test_every_tile_team_and_split(forced, draw, dtype, queries, keys, features):
    inputs = draw.qkv(queries, keys, batch=(1,), heads=(4, 2, 1), features=features, dtype=dtype)
    assert check(forced, *inputs, return_lse=True)


def test_a_sum_over_many_queries_stays_accurate(forced, draw):
    queries = 8300 if EMULATED else 200_000
    inputs = draw.qkv(queries, 3, batch=(1,), heads=(1, 1), features=4, dtype=torch.float32)
    assert check(forced, *inputs)


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_a_bias_that_many_items_share(forced, draw, softcap):
    inputs = draw.qkv(5, 6, batch=(70,), heads=(1, 1), features=8, dtype=torch.float32)
    assert check(forced, *inputs, bias=draw.normal(5, 6, dtype=torch.float32), softcap=softcap)


@pytest.mark.parametrize("shape", [(9, 1), (1, 37), (2, 1, 9, 37)], ids=str)
def test_masks_that_broadcast(forced, draw, shape):
    assert check(forced, *draw.qkv(9, 37, dtype=torch.float32), mask=draw.flags(*shape))


def test_garbage_in_padding_changes_no_bit(forced, draw):
    q, k, v = draw.qkv(12, 20, dtype=torch.float32)
    call = functools.partial(attentile.attention, key_ranges=draw.int32([[2, 17]] * 11 + [[0, 0]]))
    grad_out = draw.like(q)
    clean = with_gradients(call, (q, k, v), grad_out)
    q[..., 11, :] = grad_out[..., 11, :] = k[..., :2, :] = v[..., 17:, :] = math.nan
    spoiled = with_gradients(call, (q, k, v), grad_out)
    assert_same_bits(spoiled, clean)
