"""Code that runs on PyTorch's function runs on ours, directly and under `override_sdpa`."""

import contextlib
import functools
import itertools

import pytest
import torch
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as pytorchs

import attentile
from attentile import scaled_dot_product_attention as sdpa
from support.accuracy import assert_accurate
from support.check import with_gradients
from support.drop_in import assert_all_accurate, by_name, formula
from support.tensors import LAYOUTS, leaves
from support.watchers import Recorder

pytestmark = [pytest.mark.per_device, pytest.mark.filterwarnings("error:override_sdpa")]


@pytest.fixture
def qkv(draw):
    return draw.qkv(9, 12, heads=(2, 2), features=16)


def test_a_result_can_be_viewed_although_q_is_transposed(draw):
    q = draw.normal(2, 1, 8, 5).transpose(2, 3)
    assert_accurate("out", sdpa(q, q, q).view(2, -1), formula(q, q, q).view(2, -1))


@pytest.mark.card
@pytest.mark.parametrize("call", ["plain", "trains", "watched", "mask", "bias", "dropout"])
def test_the_result_has_pytorchs_strides(draw, call):
    layouts = [LAYOUTS[name] for name in ("contiguous", "token-major", "column-major")]
    for dtype, leading, features, key_batch, key_heads, of_q, of_v in itertools.product(
        {draw.dtype, torch.float32},
        [(2,), ()],
        [8, 5, (8, 16)],
        [2, 1],
        [4, 2],
        layouts,
        layouts[1:],
    ):
        q, k, v = draw.qkv(
            5, 8, batch=leading, heads=(4, key_heads), features=features, dtype=dtype
        )
        k = k[:key_batch] if leading else k
        inputs = of_q(q).requires_grad_(call == "trains"), k, of_v(v)
        options = {"dropout_p": 0.5 * (call == "dropout"), "enable_gqa": True}
        if call == "mask":
            options["attn_mask"] = draw.flags(*[1] * key_batch, 5, 8)[0]
        if call == "bias":
            options["attn_mask"] = draw.normal(5, 8, dtype=dtype).requires_grad_()
        if (
            q.is_cuda
            and dtype != torch.float32
            and (call in ("mask", "bias") or features == (8, 16))
        ):
            continue  # whether cuDNN takes these depends on its version and on the card
        with Recorder() if call == "watched" else contextlib.nullcontext():
            out, expected = sdpa(*inputs, **options), pytorchs(*inputs, **options)
        # PyTorch may pad the rows, and only its newest releases run three axes fused.
        expected = torch.empty_like(expected) if leading else expected.contiguous()
        assert out.stride() == expected.stride(), [(x.shape, x.stride(), dtype) for x in inputs]


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("how", ["inference", "edited", "expanded"])
def test_a_bool_mask_is_not_needed_after_the_call(draw, qkv, how, watched):
    pattern = draw.flags(9, 12) | torch.eye(9, 12, dtype=torch.bool, device=draw.device)
    with torch.inference_mode(how == "inference"):
        mask = pattern.clone()
    inputs = leaves(*qkv)
    with Recorder() if watched else contextlib.nullcontext():
        out = sdpa(*inputs, mask.expand(2, 2, -1, -1) if how == "expanded" else mask)
    if how != "inference":
        mask.fill_(True)
    expected = with_gradients(functools.partial(formula, mask=pattern), qkv, qkv[0].double())
    assert_all_accurate([out, *torch.autograd.grad(out, inputs, qkv[0])], expected)


def test_any_operation_trains_with_tensors_from_inference_mode(draw, qkv):
    with torch.inference_mode():
        mask, k = draw.flags(9, 12), qkv[1].clone()
    attend = functools.partial(attentile.attention, deterministic=True)
    found = with_gradients(lambda q: attend(q, k, qkv[2], mask=mask), qkv[:1], qkv[0])
    plain = with_gradients(lambda q: attend(q, *qkv[1:], mask=mask.clone()), qkv[:1], qkv[0])
    assert all(map(torch.equal, found, plain))


def test_a_gradient_of_zeros_without_memory(qkv):
    inputs = leaves(*qkv)
    sdpa(*inputs).sgn().sum().backward()
    assert not any(each.grad.any() for each in inputs)


def test_symbolic_trace(draw, qkv):
    def layer(q, k, v, mask):
        return sdpa(sdpa(q, k, v), k, v, mask, scale=q.size(-1) ** -0.5)

    mask = draw.flags(9, 12)
    traced = torch.fx.symbolic_trace(layer)
    assert [node.target for node in traced.graph.nodes].count(sdpa) == 2
    assert torch.equal(traced(*qkv, mask), layer(*qkv, mask))


def _loss(attend, q, k, v):
    return attend(q, k, v).double().square().sum()


def _per_sample(attend, q, k, v):
    gradients = func.grad(functools.partial(_loss, attend), argnums=(0, 1, 2))
    return func.vmap(gradients, in_dims=(0, None, 0))(q, k[0], v)


USES = {
    "per-sample": _per_sample,
    "functionalize": lambda attend, *qkv: [func.functionalize(func.vmap(attend))(*qkv)],
    "make_fx": lambda attend, *qkv: make_fx(lambda *x: _per_sample(attend, *x))(*qkv)(*qkv),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("attend", [sdpa, by_name, pytorchs], ids=["ours", "name", "alias"])
def test_transforms(qkv, attend, use):
    expected = USES[use](formula, *(x.double() for x in qkv))
    with attentile.override_sdpa(), torch.autograd.profiler.profile() as profile:
        found = USES[use](attend, *qkv)
    assert "attentile::attention" in {event.name for event in profile.function_events}
    assert_all_accurate(found, expected)


@pytest.mark.slow
def test_transforms_compile(qkv):
    compiled = torch.compile(_per_sample, backend="aot_eager", fullgraph=True)
    with attentile.override_sdpa():
        found = compiled(by_name, *qkv)
    assert_all_accurate(found, _per_sample(formula, *(x.double() for x in qkv)))
