"""Under `override_sdpa`, nothing that worked stops working."""

import functools
import itertools

import pytest
import torch
from torch import func
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as pytorchs

import attentile
from support.accuracy import assert_accurate
from support.check import with_gradients
from support.drop_in import assert_all_accurate, by_name, formula
from support.tensors import leaves

pytestmark = [pytest.mark.per_device, pytest.mark.filterwarnings("error:override_sdpa")]


@pytest.fixture
def qkv(draw):
    return draw.qkv(9, 12, heads=(2, 2), features=16)


class _Opaque(torch.Tensor):
    """As a quantised tensor, it knows only PyTorch's own operators."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator.namespace != "aten":
            raise NotImplementedError(f"_Opaque has no {operator}")
        return operator(*[x.inner if isinstance(x, cls) else x for x in args], **kwargs or {})


def _reports(caught):
    return [str(each.message) for each in caught if "left a call" in str(each.message)]


@pytest.mark.parametrize("attend", [by_name, pytorchs], ids=["name", "alias"])
def test_what_we_cannot_take_goes_to_pytorch_and_is_reported_once(qkv, attend):
    q, k, v = qkv
    with pytest.warns(UserWarning, match="left a call") as caught, attentile.override_sdpa():
        found = [attend(_Opaque(q), k, v) for _ in range(3)]
    assert torch.equal(found[-1], pytorchs(_Opaque(q), k, v))
    (report,) = _reports(caught)
    assert "_Opaque has no attentile" in report


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_strided_nested_tensors_go_to_pytorch(draw):
    layer = torch.nn.MultiheadAttention(32, 2, batch_first=True).to(draw.device, draw.dtype).eval()
    x, y = (torch.nested.nested_tensor([draw.normal(*s, n, 32) for n in (3, 5)]) for s in ([2], []))

    @torch.no_grad()
    def run():
        found = by_name(x, x, x), pytorchs(x, x, x), layer(y, y, y, need_weights=False)[0]
        return [each.unbind() for each in found]

    with pytest.warns(UserWarning, match="left a call") as caught, attentile.override_sdpa():
        found = run()
    torch.testing.assert_close(found, run(), rtol=0, atol=0)
    assert len(_reports(caught)) == 2


def test_a_result_that_pytorch_does_not_save_may_be_overwritten(qkv):
    inputs = [x[0] for x in qkv]
    with attentile.override_sdpa():
        found = with_gradients(lambda *x: by_name(*x).add_(x[0]), inputs, inputs[0])
    expected = with_gradients(lambda *x: formula(*x) + x[0], inputs, inputs[0].double())
    assert_all_accurate(found, expected)


def test_a_bad_call_raises_pytorchs_error_and_is_not_reported(qkv):
    with attentile.override_sdpa(), pytest.raises(RuntimeError, match="to have the same dtype"):
        by_name(qkv[0].double(), *qkv[1:])


@pytest.mark.parametrize("looks_up", ["earlier", "now"])
def test_a_subclass_that_looks_out_for_the_function_still_sees_it(qkv, looks_up):
    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is (
                pytorchs if looks_up == "earlier" else functional.scaled_dot_product_attention
            ):
                return "seen"
            return super().__torch_function__(function, types, args, kwargs)

    with attentile.override_sdpa():
        assert by_name(qkv[0].as_subclass(Watching), *qkv[1:]) == "seen"
        assert functional.scaled_dot_product_attention is not pytorchs


@pytest.mark.parametrize("attend", [by_name, pytorchs], ids=["name", "alias"])
def test_a_causal_bias_under_the_override(draw, qkv, attend):
    mask = torch.ones(9, 12, dtype=torch.bool, device=draw.device).tril(3)
    with attentile.override_sdpa():
        assert_accurate("out", attend(*qkv, causal_lower_right(9, 12)), formula(*qkv, mask))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_torchscript_under_the_override(qkv):
    def layer(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    with attentile.override_sdpa():
        assert torch.equal(
            torch.jit.script(layer)(*qkv),
            attentile.scaled_dot_product_attention(*qkv, is_causal=True),
        )


@pytest.mark.card
@pytest.mark.per_device("cuda")
@pytest.mark.parametrize(("features", "dtype"), [(576, torch.float32), (16, torch.float64)])
def test_calls_beyond_the_gpus_kernels_go_to_pytorch(draw, features, dtype):
    inputs = draw.qkv(9, 12, heads=(2, 2), features=features, dtype=dtype)
    expected = with_gradients(pytorchs, inputs, inputs[0])
    with pytest.warns(UserWarning, match="left a call"), attentile.override_sdpa():
        torch.testing.assert_close(with_gradients(by_name, inputs, inputs[0]), expected)


def test_a_function_mode_still_sees_the_call(qkv):
    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            return -out if function is functional.scaled_dot_product_attention else out

    with attentile.override_sdpa(), Watching():
        out = by_name(*qkv)
    assert torch.equal(out, -attentile.scaled_dot_product_attention(*qkv))


@pytest.mark.parametrize("wrapped", ["before", "inside"])
def test_a_wrapper_of_the_function_still_runs(qkv, monkeypatch, wrapped):
    """As PyTorch's context parallelism installs one."""

    def wrap(patches):
        inner = functional.scaled_dot_product_attention
        patches.setattr(functional, inner.__name__, lambda *x: -inner(*x))

    with monkeypatch.context() as outer:
        if wrapped == "before":
            wrap(outer)
        with attentile.override_sdpa(), monkeypatch.context() as patches:
            if wrapped == "inside":
                wrap(patches)
            out = by_name(*qkv)
    assert torch.equal(out, -attentile.scaled_dot_product_attention(*qkv))


def test_a_gradient_penalty_needs_nothing_of_pytorch(qkv):
    def gradient(attend, *inputs):
        given = qkv[0].flip(-1).to(inputs[0].dtype)
        return torch.autograd.grad(attend(*inputs), inputs, given, create_graph=True)[0]

    with attentile.override_sdpa():
        found = with_gradients(functools.partial(gradient, by_name), qkv, qkv[0])
    wide = [x.double() for x in qkv]
    expected = with_gradients(functools.partial(gradient, formula), wide, wide[0])
    assert_all_accurate(found, expected)


def test_a_third_derivative_goes_to_pytorch(draw):
    """As in a physics-informed model, whose last backward pass may follow the block."""

    def laplacian(attend, q, k, v):
        (first,) = torch.autograd.grad(attend(q, k, v, mask).sin().sum(), q, create_graph=True)
        return torch.autograd.grad(first.sum(), q, create_graph=True)[0].square().sum()

    qkv, mask = draw.qkv(5, 7, heads=(2, 2), features=16, dtype=torch.float32), draw.flags(5, 7)
    mask[:, 0] = True
    inputs, wide = leaves(*qkv), leaves(*(x.double() for x in qkv))
    with attentile.override_sdpa():
        loss = laplacian(by_name, *inputs)
    with pytest.warns(UserWarning, match="no kernel for a derivative of this order"):
        found = torch.autograd.grad(loss, inputs)
    expected = torch.autograd.grad(laplacian(formula, *wide), wide)
    torch.testing.assert_close([x.double() for x in found], [*expected], rtol=1e-3, atol=1e-4)


@pytest.mark.per_device("cpu")
def test_every_way_to_a_third_derivative(draw):
    def loss(attend, t):
        return attend(q * t, k + t * v, v * t).sin().sum()

    q, k, v = draw.qkv(3, 3, batch=(), heads=(1, 1), features=2, dtype=torch.float64)
    t = draw.normal(2, dtype=torch.float64)
    expected = func.jacrev(func.hessian(functools.partial(loss, formula)))(t)
    for a, b, c in itertools.product((func.jacfwd, func.jacrev), repeat=3):
        with attentile.override_sdpa(), pytest.warns(UserWarning, match="of this order"):
            torch.testing.assert_close(a(b(c(functools.partial(loss, by_name))))(t), expected)
