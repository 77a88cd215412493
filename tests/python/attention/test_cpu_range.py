"""Inputs near the ends of their type's range, and keys with much in common, on the CPU."""

import functools
import math

import pytest
import torch

import attentile
from attentile import sparse
from support.accuracy import assert_accurate
from support.check import assert_same_bits, with_gradients
from support.families import FORCED, PAIRED, each_type
from support.oracle import formula

pytestmark = pytest.mark.per_device("cpu")


@pytest.fixture(
    autouse=True, params=[x for x in FORCED if not x.gpu and x not in PAIRED], ids=lambda x: x.name
)
def _each_instruction_set(request, family, monkeypatch):
    if not request.param.available:
        pytest.skip(f"no {request.param.name} kernels in this build or machine")
    monkeypatch.setenv("ATTENTILE_KERNEL", request.param.kernel)


def _assert_follows(function, oracle, inputs, grad_out, names):
    results = with_gradients(function, inputs, grad_out)
    expected = with_gradients(oracle, [each.double() for each in inputs], grad_out.double())
    for name, result, truth in zip(["out", *names], results, expected, strict=True):
        assert_accurate(name, result, truth, grad_out.dtype, gradient=name != "out")


def _check_attention(tensors, grad_out, **options):
    def call(function, *values):
        return function(**dict(zip(tensors, values, strict=True)), **options)

    _assert_follows(
        functools.partial(call, attentile.attention),
        lambda *values: call(formula, *values)["out"],
        list(tensors.values()),
        grad_out,
        tensors,
    )


@pytest.mark.parametrize("power", [-1018, 1010])
def test_float64_at_the_ends_of_its_range(draw, power):
    q, k, v = draw.qkv(dtype=torch.float64)
    grad_out = draw.like(q)
    plain = with_gradients(attentile.attention, (q, k, v), grad_out)
    scaled = with_gradients(attentile.attention, (q, k, v * 2.0**power), grad_out)
    for result, truth in zip(scaled[:3], plain[:3], strict=True):
        assert_accurate("result", result / 2.0**power, truth)


@pytest.mark.parametrize(("queries", "keys"), [(1, 7000), (70, 300)])
@pytest.mark.parametrize("size", [1e37, torch.finfo(torch.float32).max])
def test_values_whose_sum_overflows(draw, size, queries, keys):
    q, k, v = draw.qkv(queries, keys, batch=(1,), heads=(1, 1))
    v[..., 1], v[..., 2] = size, v[..., 2] * 1e-36
    out = attentile.attention(q / 8, k, v)
    expected = formula(q.double() / 8, k.double(), v.double())["out"]
    for features in ([1], [2], [0, *range(3, 64)]):
        assert_accurate("out", out[..., features], expected[..., features])


def test_an_overflow_changes_no_bit_of_another_document(draw):
    q, k, v = draw.qkv(128, 128)
    ranges = draw.int32([[0, 50]] * 50 + [[50, 128]] * 78)
    attend = functools.partial(attentile.attention, key_ranges=ranges)
    grad_out = draw.like(q) * 1e-30

    def first_document():
        return [each[..., :50, :] for each in with_gradients(attend, (q, k + 30, v), grad_out)]

    expected = first_document()
    grad_out[..., 50:, :] = 1e20
    for garbage in (1e38, math.nan):
        k[..., 60, :] = v[..., 60, :] = garbage
        assert_same_bits(first_document(), expected)


@each_type((torch.float32, torch.bfloat16, torch.float16))
@pytest.mark.parametrize("option", ["plain", "softcap", "sinks", "alibi_slopes"])
def test_keys_and_values_with_a_common_part(draw, option, dtype):
    q, k, v = draw.qkv(256, 256, batch=(1,), heads=(2, 2), features=256, dtype=dtype)
    tensors = {"q": q + 0.5, "k": k + 2, "v": v + 3}
    if option == "alibi_slopes":
        tensors[option] = draw.normal(2).abs() / 16
    options = {"softcap": {"softcap": 200.0}, "sinks": {"sinks": draw.normal(2) + 18}}
    _check_attention(tensors, draw.like(q), causal=True, **options.get(option, {}))


def _merged(first, second, lses):
    return ((lses.softmax(0)[..., None]) * torch.stack([first, second])).sum(0)


def test_merging_where_products_overflow_and_the_gradients_fit(draw):
    first, second, grad_out = draw.normal(3, 4, 20, 64) * 1e20
    lses = draw.normal(2, 4, 20) / 4
    lses[0] -= 10
    _assert_follows(
        lambda first, second, lses: attentile.merge_attention([first, second], lses)[0],
        _merged,
        (first, second, lses),
        grad_out,
        ["first", "second", "lses"],
    )


def _decay(x):
    return x.new_full((64,), -1 / 8)


def _pruned(x):
    return sparse.VNM.from_dense(x, 16, 2, 4)


# Each is linear in its second operand, and stands beside its formula.
_OTHERS = {
    "scores": (attentile.attention_scores, lambda x, y: x @ y.mT / 8),
    "triangular": (attentile.triangular_matmul, lambda x, y: x.tril() @ y),
    "csr": (lambda x, y: sparse.bmm(sparse.BatchedCSR.from_dense(x), y), torch.matmul),
    "vnm": (
        lambda x, y: sparse.bmm(_pruned(x), y),
        lambda x, y: x * (_pruned(x.detach().float()).to_dense() != 0) @ y,
    ),
    "merge": (
        lambda x, y: attentile.merge_attention([y, y.mT], x[..., :2].movedim(-1, 0))[0],
        lambda x, y: _merged(y, y.mT, x[..., :2].movedim(-1, 0)),
    ),
    "linear": (
        lambda x, y: attentile.linear_attention(x, x.mT, y, causal=True),
        lambda x, y: (x @ x).tril() @ y,
    ),
    "decay": (
        lambda x, y: attentile.linear_attention(x, x.mT, y, causal=True, log_decay=_decay(x)),
        lambda x, y: (
            (x @ x * (_decay(x).cumsum(0)[:, None] - _decay(x).cumsum(0)).exp()).tril() @ y
        ),
    ),
}


@pytest.mark.parametrize("tiny", ["operand", "gradient"])
@pytest.mark.parametrize("operation", _OTHERS)
def test_other_operations_on_tiny_numbers(draw, operation, tiny):
    x, y, grad_out = draw.normal(3, 2, 64, 64)
    (y if tiny == "operand" else grad_out).mul_(1e-36)
    _assert_follows(*_OTHERS[operation], (x, y), grad_out, "xy")
