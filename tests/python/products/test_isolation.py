"""Triangular and V:N:M products with NaN and infinities in the terms that a result lacks."""

import math

import pytest
import torch

from attentile import attention_scores, triangular_matmul
from attentile._masked import masked_product
from attentile.sparse import VNM, BatchedCSR, bmm
from support.accuracy import assert_same_values
from support.check import with_gradients
from support.families import each_type
from support.linear import TYPES
from support.poison import poisoned_allocations
from support.products import above
from support.sparse_oracles import vnm_mask
from support.tensors import leaves
from support.watchers import use_pytorchs_operators


def term_by_term(a, b, grad, a_mask=True, b_mask=True, out_mask=True):
    """a @ b and both its gradients in float64, from the terms that all three masks have."""
    a_mask, b_mask, out_mask = (
        torch.as_tensor(mask, device=x.device).expand(x.shape)
        for mask, x in ((a_mask, a), (b_mask, b), (out_mask, grad))
    )
    present = a_mask[..., None] & b_mask[..., None, :, :] & out_mask[..., None, :]
    a, b, grad = a.double()[..., None], b.double()[..., None, :, :], grad.double()[..., None, :]
    sums = ((a * b, -2), (grad * b, -1), (a * grad, -3))
    return [terms.where(present, 0).sum(axis) for terms, axis in sums]


def spoil(matrix, first_row):
    """NaN and each infinity, in rows and columns of their own."""
    for i, value in enumerate([math.nan, math.inf, -math.inf]):
        matrix[..., first_row + 3 * i, 1 + 4 * i] = value
    return matrix


def compare(function, a, b, grad, expected):
    inputs = leaves(a, b)
    with poisoned_allocations():
        out = function(*inputs)
        found = out, *torch.autograd.grad(out, inputs, grad)
    for i, name in enumerate(["out", "the first gradient", "the second gradient"]):
        wanted = expected[i].sum_to_size(found[i].shape)
        assert_same_values(name, found[i], wanted, gradient=i > 0)


def check_triangular(draw, dtype, transpose, rows=150, columns=141):
    p = draw.normal(2, rows, columns, dtype=dtype)
    left, lower = (p.mT, ~above(p).mT) if transpose else (p, ~above(p))
    v = spoil(draw.normal(1, left.shape[-1], 72, dtype=dtype), 122)
    v[:, 20 if transpose else -2] = math.nan
    grad = spoil(draw.normal(2, left.shape[-2], 72, dtype=dtype), 61)
    out, grad_left, grad_v = term_by_term(left, v, grad, a_mask=lower)
    expected = out, grad_left.mT if transpose else grad_left, grad_v
    compare(lambda p, v: triangular_matmul(p, v, transpose=transpose), p, v, grad, expected)


def check_causal_scores(draw, dtype):
    q = spoil(draw.normal(2, 141, 24, dtype=dtype), 60)
    k = spoil(draw.normal(1, 150, 24, dtype=dtype), 125)
    grad = draw.normal(2, 141, 150, dtype=dtype)
    out, grad_q, grad_k = term_by_term(q, k.mT, grad, out_mask=~above(grad))
    expected = out / 2, grad_q / 2, grad_k.mT / 2
    compare(lambda q, k: attention_scores(q, k, scale=0.5, causal=True), q, k, grad, expected)


def operand(x, form):
    """How to make the operand of x, and which elements it has. A V:N:M form is (v, m, flipped)."""
    if form is None:
        return lambda x: x, True
    if form == "csr":
        x *= torch.rand(x.shape).to(x.device) < 0.3
        x[x.isnan()] = math.inf
        return BatchedCSR.from_dense, x != 0
    v, m, flipped = form
    if flipped:
        return lambda x: VNM.from_dense(x.mT, v, 2, m).mT, vnm_mask(x.mT, v, m).mT
    return lambda x: VNM.from_dense(x, v, 2, m), vnm_mask(x, v, m)


def check_vnm(draw, dtype, forms, multiply=bmm):
    shapes = (2, 70, 45), (2, 45, 50), (2, 70, 50)
    a, b, grad = (spoil(draw.normal(*s, dtype=dtype), 11 * i) for i, s in enumerate(shapes))
    b[1, 40] = math.nan
    (left, a_mask), (right, b_mask) = operand(a, forms[0]), operand(b, forms[1])
    expected = term_by_term(a, b, grad, a_mask, b_mask)
    compare(lambda a, b: multiply(left(a), right(b)), a, b, grad, expected)


FORMS = {
    "vnm x dense": ((32, 8, False), None),
    "transposed x dense": ((32, 8, True), None),
    "dense x vnm": (None, (32, 4, False)),
    "odd blocks": ((5, 7, False), None),
    "vnm x vnm": ((32, 8, False), (32, 4, False)),
    "vnm x transposed": ((32, 4, False), (64, 20, True)),
    "transposed x vnm": ((8, 8, True), (32, 8, False)),
    "vnm x csr": ((32, 8, False), "csr"),
    "csr x transposed": ("csr", (32, 8, True)),
}


@each_type(TYPES)
@pytest.mark.parametrize("transpose", [False, True])
def test_triangular_matmul(draw, dtype, transpose):
    check_triangular(draw, dtype, transpose)


@each_type(TYPES)
def test_causal_scores(draw, dtype):
    check_causal_scores(draw, dtype)


@pytest.mark.parametrize("spoiled", ["p", "v"])
def test_rows_that_see_nothing_are_zero_among_nan(draw, spoiled):
    inputs = {"p": draw.normal(100, 70), "v": draw.normal(70, 40)}
    inputs[spoiled].fill_(math.nan)
    out = triangular_matmul(*inputs.values())
    assert not out[:30].any()
    assert out[30:].isnan().all()


@pytest.mark.per_device
def test_a_sum_that_is_taken_in_parts(draw):
    p, v = draw.normal(20, 9000), spoil(draw.normal(9000, 16), 8990)
    grad = draw.normal(20, 16)
    compare(triangular_matmul, p, v, grad, term_by_term(p, v, grad, a_mask=~above(p)))


@each_type((torch.float32, torch.bfloat16))
@pytest.mark.parametrize("forms", FORMS)
def test_vnm_products(draw, dtype, forms):
    check_vnm(draw, dtype, FORMS[forms])


@pytest.mark.slow
@pytest.mark.per_device
def test_vnm_times_csr_when_compiled(draw):
    torch.compiler.reset()
    compiled = torch.compile(bmm, backend="aot_eager", fullgraph=True)
    check_vnm(draw, torch.float32, FORMS["vnm x csr"], compiled)


@pytest.mark.slow
@pytest.mark.per_device("cpu")
def test_the_fallbacks_product_when_compiled(draw):
    lower = torch.ones(4, 4, dtype=torch.bool).tril()
    inputs, grad_out = (draw.normal(4, 4), draw.normal(4, 3)), draw.normal(4, 3)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda a, b: masked_product(a, b, lower, None, None), backend="aot_eager", fullgraph=True
    )
    expected = with_gradients(lambda a, b: a.tril() @ b, inputs, grad_out)
    torch.testing.assert_close(compiled(*inputs), expected[0])
    torch.testing.assert_close(with_gradients(compiled, inputs, grad_out), expected)


def test_a_column_that_no_row_keeps_is_zero_among_nan(draw):
    weight = VNM.from_dense(draw.normal(64, 80), 32, 2, 20)
    used = (weight.to_dense() != 0).any(0)
    out = bmm(weight.mT, draw.normal(64, 40) * math.nan)
    assert out[used].isnan().all()
    assert not out[~used].any()


@pytest.mark.per_device("cpu")
def test_the_fallbacks(draw, monkeypatch):
    use_pytorchs_operators(monkeypatch)
    check_triangular(draw, torch.float64, transpose=False)
    check_triangular(draw, torch.float64, transpose=True)
    check_causal_scores(draw, torch.float64)
    for forms in FORMS.values():
        check_vnm(draw, torch.float64, forms)
