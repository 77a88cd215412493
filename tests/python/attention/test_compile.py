"""The operators under opcheck, torch.compile and torch.export."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attentile
from support import options
from support.accuracy import assert_accurate
from support.check import assert_follows_formula, assert_same_bits, check, with_gradients
from support.tensors import LAYOUTS, leaves

pytestmark = [pytest.mark.per_device, pytest.mark.slow]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # The caches on disk know nothing of changes to the operators' Python code.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "attentile":
            self.arguments[operator] = args
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("layout", ["token-major", "column-major"])
@pytest.mark.parametrize("all_options", [False, True])
def test_opcheck(draw, all_options, layout):
    q, k, v = leaves(*map(LAYOUTS[layout], draw.qkv(20, 30, features=(32, 16))))
    chosen = options.example("everything", draw, q, k) if all_options else {"deterministic": True}
    for name in {"bias", "sinks", "alibi_slopes"} & chosen.keys():
        chosen[name].requires_grad_()
    with _Calls() as calls:
        results = attentile.attention(q, k, v, **chosen)
        sum(each.nan_to_num(neginf=0).sum() for each in results).backward()

    operators = torch.ops.attentile
    forward, backward = operators.attention.default, operators.attention_backward.default
    torch.library.opcheck(forward, calls.arguments[forward])
    detached = [x.detach() if torch.is_tensor(x) else x for x in calls.arguments[backward]]
    torch.library.opcheck(backward, tuple(detached))


def test_compiled_with_all_options(family, draw):
    q, k, v = map(LAYOUTS["token-major"], draw.qkv())
    # Inductor otherwise draws the dropout seed from a generator of its own.
    with torch._inductor.config.patch(fallback_random=True):
        compiled = torch.compile(attentile.attention, fullgraph=True)
        check(family, q, k, v, function=compiled, **options.example("everything", draw, q, k))


def test_compiled_once_for_all_lengths(draw):
    def attend(q, k, v):
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        spare = k.shape[2] - q.shape[2]
        return attentile.attention(q, k, v, window=(k.shape[2] // 2, 0), query_offset=spare - 1)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    for batch, queries, keys in [(3, 70, 150), (5, 33, 301), (7, 200, 90)]:
        inputs = draw.qkv(queries, keys, batch=(batch,))
        grad_out = draw.like(inputs[0])
        token_major = [each.transpose(1, 2).contiguous() for each in inputs]
        with torch.compiler.set_stance("default" if batch == 3 else "fail_on_recompile"):
            out, *gradients = with_gradients(compiled, token_major, grad_out)
        results = [out, *(each.transpose(1, 2) for each in gradients)]
        geometry = {"window": (keys // 2, 0), "query_offset": keys - queries - 1}
        assert_follows_formula(results, inputs, grad_out, **geometry)


def test_compiled_drop_in_with_axes_of_size_one(draw):
    """Their strides are arbitrary, and the compiler's must still agree with the kernel's."""
    batch = 65536
    q, k, v = draw.qkv(1, 10, batch=(batch,), heads=(1, 1), features=8)
    mask = draw.flags(batch, 1, 1, 10)
    q, grad_out = q.view(batch, 1, 1, 8).transpose(1, 2), draw.like(q)
    attend = functools.partial(attentile.scaled_dot_product_attention, attn_mask=mask)
    results = with_gradients(torch.compile(attend, fullgraph=True), (q, k, v), grad_out)
    assert_follows_formula(results, (q, k, v), grad_out, mask=mask)


def test_compiled_under_autocast(family, draw):
    def attend(q, k, v):
        with torch.autocast(family.device, torch.bfloat16):
            return attentile.attention(q, k, v, causal=True, deterministic=True)

    inputs = draw.qkv(dtype=torch.float32)
    grad_out = inputs[0].bfloat16()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    assert_same_bits(*(with_gradients(each, inputs, grad_out) for each in (compiled, attend)))


def test_compiled_dropout_is_fresh_on_each_call_and_the_same_in_both_passes(draw):
    q, k, v = draw.qkv(heads=(2, 2))

    @torch.compile(fullgraph=True)
    def attend_twice(v):
        return [attentile.attention(q, k, v, dropout_p=0.5, return_weights=True) for _ in range(2)]

    (out, weights), (_, second) = attend_twice(v.requires_grad_())
    assert not torch.equal(weights, second)
    assert not torch.equal(weights, attend_twice(v)[0][1])
    (dv,) = torch.autograd.grad(out, v, q)
    assert_accurate("out", out, weights.double() @ v.double())
    assert_accurate("dv", dv, weights.double().mT @ q.double(), gradient=True)


def test_export(draw):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return attentile.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
    program = torch.export.export(
        Layer(), draw.qkv(), dynamic_shapes=[{2: queries}, {2: keys}, {2: keys}]
    )
    assert "attentile.attention" in program.graph_module.code
    inputs = draw.qkv(33, 47)
    assert torch.equal(program.module()(*inputs), Layer()(*inputs))


def test_a_graph_from_before_batch_invariant_still_runs(draw):
    q, k, v = (each.requires_grad_() for each in draw.qkv(5, 9))
    options = (None, 0.0, True, None, None, None, 0.0, None, False, False)
    out = torch.ops.attentile.attention.default(q, k, v, *[None] * 7, *options)[0]
    expected = attentile.attention(q, k, v, causal=True)
    assert torch.equal(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), v) for x in (out, expected)))
