"""Forward mode and second derivatives: each is right, or raises an error that names the call."""

import functools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import attentile
from attentile import sparse
from support.accuracy import assert_accurate
from support.operations import OPERATIONS, WITH_FLOATING_RESULTS, WITHOUT_BACKWARD, arguments_of
from support.tensors import Source, leaves

pytestmark = pytest.mark.per_device


def _csr(values):
    """Two matrices of 2 x 3, with a duplicate and unused room."""
    indices = ([0, 2, 3, 3, 6], [2, 0, 1, 1, 1, 0, 0])
    return sparse.BatchedCSR(
        *(torch.tensor(x, device=values.device) for x in indices), values, (2, 2, 3)
    )


def _vnm(x):
    return sparse.VNM.from_dense(x, 2, 2, 4)


def _linear(q, k, v, kv, k_sum, **options):
    state = [x if x.dtype == torch.float64 else x.float() for x in (kv, k_sum)]
    out, final = attentile.linear_attention(
        q, k, v, initial_state=state, return_state=True, **options
    )
    return torch.cat([x.flatten().to(out.dtype) for x in (out, *final)])


def _decayed(q, *rest):
    decay = -torch.arange(3, device=q.device).to(q.dtype) / 4
    return _linear(q, *rest, causal=True, log_decay=decay)


def _into(q, k):
    return attentile.attention_scores(q, k, out=(q @ k.mT).detach())


_LINEAR_SHAPES = [(2, 3, 2), (1, 3, 2), (1, 3, 2), (1, 2, 2), (1, 2)]
# Each is linear in each operand.
MULTILINEAR = {
    "scores": (
        functools.partial(attentile.attention_scores, causal=True, fill=2.0),
        [(2, 2, 3), (1, 3, 3)],
    ),
    "scores-into": (_into, [(2, 3), (3, 3)]),
    "triangular": (attentile.triangular_matmul, [(2, 3, 3), (1, 3, 2)]),
    "batched": (attentile.batched_matmul, [(2, 2, 3), (2, 3, 2)]),
    "linear": (_linear, _LINEAR_SHAPES),
    "linear-decayed": (_decayed, _LINEAR_SHAPES),
    "csr-dense": (lambda a, b: sparse.bmm(_csr(a), b), [(7,), (3, 2)]),
    "dense-csr": (lambda a, b: sparse.bmm(a, _csr(b)), [(2, 2), (7,)]),
    "csr-csr": (lambda a, b: sparse.bmm(_csr(a), _csr(b).mT).to_dense(), [(7,), (7,)]),
    "csr-from-dense": (lambda x: sparse.BatchedCSR.from_dense(x.triu()).values, [(2, 3)]),
    "vnm-dense": (lambda a, b: sparse.bmm(_vnm(a), b), [(2, 4), (2, 4, 2)]),
    "vnm-to-dense": (lambda x: _vnm(x).to_dense(), [(2, 4)]),
    "vnm-csr": (lambda a, b: sparse.bmm(_csr(a), _vnm(b)), [(7,), (3, 4)]),
}
_SMOOTH = {**MULTILINEAR, "attention": (attentile.attention, [(2, 2, 3), (1, 3, 3), (1, 3, 2)])}
each_multilinear = pytest.mark.parametrize("name", MULTILINEAR)


def _case(name, dtype=torch.float64, device="cpu"):
    function, shapes = _SMOOTH[name]
    draw = Source("cpu", torch.bfloat16)  # numbers that every type holds
    return function, tuple(draw.normal(*shape).to(device, dtype) for shape in shapes)


@pytest.mark.per_device("cpu")
@each_multilinear
def test_gradcheck(family, name):
    function, inputs = _case(name)
    inputs = leaves(*inputs)
    options = {"fast_mode": True, "check_undefined_grad": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


def _of_one_vector(function, inputs):
    def loss(x):
        parts = x.split([each.numel() for each in inputs])
        return function(*(x.view_as(y) for x, y in zip(parts, inputs, strict=True))).sin().sum()

    return loss, torch.cat([each.flatten() for each in inputs])


@pytest.mark.per_device("cpu")
@each_multilinear
def test_every_way_to_a_hessian(family, name):
    loss, x = _of_one_vector(*_case(name))
    direction = Source("cpu", torch.float64).like(x)
    above, below = (func.grad(loss)(x + step * direction) for step in (1e-6, -1e-6))
    expected = (above - below) / 2e-6
    for outer in (func.jacfwd, func.jacrev):
        for inner in (func.jacfwd, func.jacrev):
            torch.testing.assert_close(outer(inner(loss))(x) @ direction, expected)
    torch.testing.assert_close(torch.autograd.functional.hvp(loss, x, direction)[1], expected)


@pytest.mark.parametrize("name", MULTILINEAR)
@pytest.mark.card  # the emulator cannot run its reference, in float64
def test_tangents_in_the_devices_own_type(draw, name):
    def tangent(function, inputs):
        return func.jvp(function, inputs, tuple(x.flip(-1) for x in inputs))[1]

    found = tangent(*_case(name, draw.dtype, draw.device))
    assert_accurate("tangent", found.cpu(), tangent(*_case(name)), gradient=True)


@pytest.mark.per_device("cpu")
@pytest.mark.parametrize("name", _SMOOTH)
def test_a_vectorised_jacobian_keeps_its_graph(family, name):
    function, inputs = _case(name)
    inputs = leaves(*inputs)

    def of_penalty(**options):
        parts = torch.autograd.functional.jacobian(
            lambda *x: function(*x).sin().flatten()[:3], tuple(inputs), create_graph=True, **options
        )
        return torch.autograd.grad(sum(x.square().sum() for x in parts), inputs)

    torch.testing.assert_close(of_penalty(vectorize=True), of_penalty())


@pytest.mark.per_device("cpu")
@pytest.mark.parametrize("name", ["attention", "linear", "batched"])
def test_a_tangent_may_have_another_type(family, name):
    function, inputs = _case(name, torch.float32)
    wide = tuple(x.double() for x in inputs)
    for each in (function, func.grad(lambda *x: function(*x).sum())):
        assert torch.equal(func.jvp(each, inputs, wide)[1], func.jvp(each, inputs, inputs)[1])


@pytest.mark.slow
@pytest.mark.per_device("cpu")
@pytest.mark.parametrize("name", ["attention", "vnm-csr"])
def test_a_captured_graph_keeps_both_derivatives(family, name):
    function, inputs = _case(name)

    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x * 2), *inputs[1:]))[1]

    captured = functools.partial(torch.compile, backend="eager", fullgraph=True)
    torch.testing.assert_close(captured(tangent)(inputs[0]), tangent(inputs[0]))
    assert torch.autograd.gradgradcheck(captured(function), leaves(*inputs), fast_mode=True)


@pytest.mark.per_device("cpu")
@pytest.mark.filterwarnings("ignore:Sparse")
def test_pytorchs_csr_tensors_refuse_second_derivatives(family):
    (values,) = leaves(torch.ones(7))
    (tensor,) = leaves(torch.eye(2).to_sparse_csr())
    for name, leaf, result in (
        ("to_torch", values, _csr(values).to_torch()[0]),
        ("from_torch", tensor, sparse.BatchedCSR.from_torch(tensor)),
    ):
        with pytest.raises(NotImplementedError, match=f"{name}: second derivatives"):
            torch.autograd.grad(result.to_dense().sin().sum(), leaf, create_graph=True)


def test_a_scale_that_an_outer_transform_follows_is_refused(draw):
    def gradient(scale):
        inner = func.grad(lambda x: attentile.attention(x, x, x, scale=scale * 2).sum())
        return inner(draw.normal(3, 8)).sum()

    gradient(torch.tensor(0.5))
    with pytest.raises(TypeError, match="scale is of type Tensor"):
        func.grad(gradient)(torch.tensor(0.5))


def test_a_dual_gradient_passes_through_an_ordinary_call(draw):
    x, y = draw.normal(2, 2, 4, 4)
    out = attentile.batched_matmul(x.requires_grad_(), y)
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(out, x, forward_ad.make_dual(y, y.mT.contiguous()))
        tangent = forward_ad.unpack_dual(gradient).tangent
    assert_accurate("tangent", tangent, y.double().mT @ y.double().mT)


@pytest.mark.parametrize(
    "operation", [x for x in WITH_FLOATING_RESULTS if x != "csr-through-torch"]
)
def test_no_derivative_is_silently_zero(draw, operation):

    function, tensors = OPERATIONS[operation][0], arguments_of(operation, draw)
    given = draw.like(function(**tensors)).float()
    refusal = r"^[\w.]+: (second|forward-mode) derivatives .*are not supported"

    for name, x in tensors.items():

        def loss(x, name=name):
            return (function(**tensors | {name: x}).float() * given).sin().sum()

        def by_duals(x=x, loss=loss):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(loss(forward_ad.make_dual(x.clone(), x))).tangent

        def by_double_backward(x=x, loss=loss):
            (leaf,) = leaves(x)
            (gradient,) = torch.autograd.grad(loss(leaf), leaf, create_graph=True)
            return torch.autograd.grad(gradient, leaf, x)[0]

        ways = [by_duals] + [by_double_backward] * (operation not in WITHOUT_BACKWARD)
        for way in ways:
            try:
                found = way()
            except NotImplementedError as error:
                found = error
            if isinstance(found, Exception):
                with pytest.raises(NotImplementedError, match=refusal):
                    raise found
            else:
                assert found.any(), name


@pytest.mark.per_device("cpu")
def test_functionalize_does_not_hide_that_a_coo_tensor_needs_a_gradient(draw):
    def total(x):
        return sparse.BatchedCSR.from_torch(x.to_sparse()).values.sum()

    x = draw.normal(2, 3)
    assert torch.equal(func.grad(total)(x), torch.ones_like(x))
    with pytest.raises(RuntimeError, match="custom_function_call"):
        func.grad(func.functionalize(total))(x)
