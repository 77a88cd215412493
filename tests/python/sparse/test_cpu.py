"""What is particular to the CPU's kernels for listed keys."""

import functools
import math

import pytest
import torch

import attentile
from attentile import sparse
from support.check import assert_follows_formula, assert_same_bits, with_gradients
from support.families import FORCED
from support.key_lists import OPTIONS, check_sparse, draw_lists
from support.options import example
from support.tensors import LAYOUTS, Source

pytestmark = pytest.mark.per_device("cpu")


@pytest.fixture(params=[x for x in FORCED if x.available and not x.gpu], ids=lambda x: x.name)
def draw(request, family, monkeypatch):
    monkeypatch.setenv("ATTENTILE_KERNEL", request.param.kernel)
    return Source("cpu", request.param.dtype)


def _is_merged(*tensors, **options):
    return "merged: " in attentile.explain(sparse.attention, *tensors, **options)


@pytest.mark.parametrize("name", OPTIONS)
def test_merged_lists_with_each_option(family, draw, name):
    q, k, v = draw.qkv(50, 130, batch=(1,), heads=(3, 1), features=16)
    indices = draw_lists(draw, q, k, 90)
    assert _is_merged(q, k, v, indices)
    check_sparse(family, q, k, v, indices, **example(name, draw, q, k))


def test_merged_lists_of_blocks_in_float64(family, draw):
    q, k, v = draw.qkv(301, 100, heads=(2, 2), features=8, dtype=torch.float64)
    indices = draw_lists(draw, q, k, 30, heads=2, block_size=(3, 7))
    assert _is_merged(q, k, v, indices, block_size=(3, 7))
    check_sparse(family, q, k, v, indices, block_size=(3, 7), return_lse=True)


def test_a_nan_that_another_query_of_a_merged_block_lists_changes_no_bit(draw):
    q, k, v = draw.qkv(40, 100, batch=(), heads=(1, 1), features=32)
    indices = draw_lists(draw, q, k, 60)
    indices[indices == 50] = -1
    indices[0, 0, :2] = 50
    assert _is_merged(q, k, v, indices)
    grad_out = draw.like(q)

    def others():
        function = functools.partial(sparse.attention, indices=indices)
        return [each[:, 1:] for each in with_gradients(function, (q, k, v), grad_out)[:2]]

    clean = others()
    k[0, 50] = v[0, 50] = math.nan
    assert_same_bits(others(), clean)


@pytest.mark.parametrize("list_heads", [1, 2, 3, 12])
def test_decoding_heads_that_lie_side_by_side(family, draw, list_heads):
    q, k, v = map(LAYOUTS["token-major"], draw.qkv(2, 900, heads=(12, 6), features=32))
    check_sparse(family, q, k, v, draw_lists(draw, q, k, 110, heads=list_heads), causal=True)


@pytest.mark.parametrize(("heads", "block_queries"), [(9, 1), (16, 1), (3, 5)])
def test_float32_lists_of_up_to_16_rows_are_read_in_place(family, draw, heads, block_queries):
    q, k, v = draw.qkv(7, 2000, heads=(2 * heads, 2), features=32, dtype=torch.float32)
    q, k, v = map(LAYOUTS["token-major"], (q, k, v))
    block_size = (block_queries, 4)
    indices = draw_lists(draw, q, k, 30, block_size=block_size)
    assert "decode" in attentile.explain(sparse.attention, q, k, v, indices, block_size=block_size)
    check_sparse(family, q, k, v, indices, block_size=block_size, causal=True)


def test_a_prime_number_of_heads_on_each_key_head(family, draw):
    """No block holds all 67, so none may go on to the next key head."""
    q, k, v = map(LAYOUTS["token-major"], draw.qkv(1, 300, heads=(134, 2), features=16))
    check_sparse(family, q, k, v, draw_lists(draw, q, k, 10))


@pytest.mark.parametrize("list_heads", [1, 4, 12])
def test_few_listed_keys_of_shared_heads_and_batch_items(family, draw, list_heads):
    q, k, v = draw.qkv(2, 700, heads=(12, 6, 4), features=8)
    indices = draw_lists(draw, q, k, 5, heads=list_heads, block_size=(1, 2))
    check_sparse(family, q, k[:1], v, indices, block_size=(1, 2))


def test_a_key_that_every_query_lists_keeps_its_accuracy(draw):
    """Equal terms round the same way every time, so a plain sum's error would grow with them."""
    q, k, v = draw.qkv(1, 50, batch=(), heads=(1, 1), features=16)
    inputs = (q.expand(1, 20000, 16), k, v)
    indices = draw.int32([7, 0, 31]).expand(20000, 3)
    grad_out = draw.like(q).expand(1, 20000, 16)
    results = with_gradients(functools.partial(sparse.attention, indices=indices), inputs, grad_out)
    assert_follows_formula(results, inputs, grad_out, indices=indices)


@pytest.mark.parametrize("heads", [1, 20])
def test_gradients_whose_first_attempt_overflows(draw, heads):
    q, k, v = draw.qkv(2, 300, batch=(), heads=(heads, 1), features=16)
    indices = draw_lists(draw, q, k, 40)
    grad_out = draw.like(q)
    grad_out[:, 0] *= 2.0**100
    function = functools.partial(sparse.attention, indices=indices)
    assert_follows_formula(
        with_gradients(function, (q, k, v), grad_out), (q, k, v), grad_out, indices=indices
    )


@pytest.mark.parametrize("heads", [2, 20])
def test_keys_with_a_large_common_part(draw, heads):
    q, k, v = draw.qkv(6, 400, batch=(), heads=(heads, 1), features=128)
    inputs, grad_out = (q + 0.5, k + 2, v + 3), draw.like(q)
    indices = draw_lists(draw, q, k, 100)
    results = with_gradients(functools.partial(sparse.attention, indices=indices), inputs, grad_out)
    assert_follows_formula(results, inputs, grad_out, indices=indices)
