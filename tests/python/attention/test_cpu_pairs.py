"""bfloat16 on processors that multiply it in pairs, and that then read a denormal as zero."""

import functools
import math

import pytest
import torch

import attentile
from support.check import assert_follows_formula, assert_same_bits, check, with_gradients
from support.families import PAIRED
from support.options import NAMES, example
from support.tensors import Source

pytestmark = pytest.mark.per_device("cpu")


@pytest.fixture(params=PAIRED, ids=lambda x: x.name)
def draw(request, family, monkeypatch):
    if not request.param.available:
        pytest.skip(f"no {request.param.name} kernels in this build or machine")
    monkeypatch.setenv("ATTENTILE_KERNEL", request.param.kernel)
    return Source("cpu", torch.bfloat16)


def _assert_follows(inputs, grad_out, **options):
    results = with_gradients(functools.partial(attentile.attention, **options), inputs, grad_out)
    assert_follows_formula(results, inputs, grad_out, **options)


def test_only_bfloat16_with_enough_rows_is_paired(draw):
    def paired(queries, dtype):
        q, k, v = draw.qkv(queries, 50, heads=(2, 2), dtype=dtype)
        return "products: pairs of bfloat16" in attentile.explain(attentile.attention, q, k, v)

    assert paired(9, torch.bfloat16)
    assert not paired(8, torch.bfloat16)
    assert not paired(9, torch.float16)


@pytest.mark.parametrize("name", NAMES)
def test_every_option(family, draw, name):
    q, k, v = draw.qkv(45, 131, batch=(2,), heads=(4, 2), features=(24, 40))
    check(family, q, k, v, **example(name, draw, q, k))


@pytest.mark.parametrize("features", [1, (17, 3), (31, 33), (48, 65), 272], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(9, 1), (17, 97), (113, 33), (301, 301)])
def test_odd_sizes_in_a_window_that_splits_pairs(family, draw, queries, keys, features):
    inputs = draw.qkv(queries, keys, batch=(1,), heads=(1, 1), features=features)
    check(family, *inputs, window=(70, 3), query_offset=0)


def test_features_that_are_not_contiguous(family, draw):
    q, k, v = (each.mT.contiguous().mT for each in draw.qkv(40, 100, features=35))
    check(family, q, k, v, gradient_layout=lambda x: x.mT.contiguous().mT)


@pytest.mark.parametrize(
    ("sizes", "scale"),
    [
        ((1, 1, 1e-36, 1), None),
        ((1, 1, 8e-38, 1e20), None),
        ((1, 1, 1e20, 8e-38), None),
        ((8e-38, 1e37, 1, 1), None),
        ((1e37, 8e-38, 1, 1), None),
        ((1e-19, 1e-19, 1, 1), 1e37),
        ((1e19, 1e19, 1, 1), 1e-39),
        ((1, 1, 5e37, 1e-10), None),
        ((1, 1, 1, 1e36), None),
    ],
    ids=str,
)
def test_inputs_near_the_ends_of_the_range(draw, sizes, scale):
    q, k, v = draw.qkv(70, 110, batch=(1,), heads=(1, 1), features=40)
    tensors = [x * size for x, size in zip((q, k, v, draw.like(q)), sizes, strict=True)]
    _assert_follows(tensors[:3], tensors[3], scale=scale)


@pytest.mark.parametrize("options", [{}, {"softcap": 50.0}, {"causal": True}], ids=str)
def test_rounded_gradients_do_not_meet_the_common_part_of_the_keys(draw, options):
    q, k, v = draw.qkv(128, 128, batch=(1,), heads=(1, 1))
    q[..., 1::2] = -q[..., ::2]  # so the common part adds nothing to a logit
    _assert_follows((q, k + 30, v), draw.like(q), **options)


def test_a_row_with_one_key_has_no_gradient_of_q(draw):
    q, k, v = draw.qkv(50, 50, features=100)
    v[..., 7, 3] = 1e-39
    attend = functools.partial(attentile.attention, window=(0, 0))
    _, grad_q, grad_k, _ = with_gradients(attend, (q, k, v), draw.like(q))
    assert not grad_q.any()
    assert not grad_k.any()


@pytest.mark.parametrize("garbage", [math.nan, math.inf, 3e38, 1e-39])
@pytest.mark.parametrize("operand", range(4), ids=["q", "k", "v", "grad_out"])
def test_garbage_changes_no_bit_of_another_document(draw, operand, garbage):
    q, k, v = draw.qkv(100, 100, batch=(1,), heads=(1, 1))
    tensors = [q, k, v, draw.like(q)]
    ranges = draw.int32([[0, 51]] * 51 + [[51, 100]] * 49)
    attend = functools.partial(attentile.attention, key_ranges=ranges)

    def first_document():
        return [each[..., :51, :] for each in with_gradients(attend, tensors[:3], tensors[3])]

    expected = first_document()
    tensors[operand][..., 51, :] = garbage  # it shares its pairs with token 50
    assert_same_bits(first_document(), expected)
