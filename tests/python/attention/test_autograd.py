"""Derivatives, and how they behave inside PyTorch's autograd."""

import functools

import pytest
import torch
from torch.utils import checkpoint

import attentile
from support import options
from support.check import (
    DIFFERENTIABLE,
    assert_follows_formula,
    assert_same_bits,
    check,
    with_gradients,
)
from support.families import HALF_TYPES, each_type
from support.poison import poisoned_allocations
from support.tensors import Source, leaves
from support.watchers import Recorder

pytestmark = pytest.mark.per_device

causal = functools.partial(attentile.attention, causal=True)


@pytest.mark.per_device("cpu")
@pytest.mark.parametrize("name", options.NAMES)
def test_gradcheck(family, name):
    draw = Source("cpu", torch.float64)
    q, k, v = draw.qkv(5, 7, heads=(2, 1), features=(3, 2))
    arguments = {"q": q, "k": k, "v": v, **options.example(name, draw, q, k)}
    varied = [each for each in DIFFERENTIABLE if each in arguments]

    def attend(*tensors):
        torch.default_generator.manual_seed(0)
        results = attentile.attention(**arguments | dict(zip(varied, tensors, strict=True)))
        return results if isinstance(results, tuple) else (results,)

    assert torch.autograd.gradcheck(attend, leaves(*(arguments[each].double() for each in varied)))


def test_unneeded_gradients_are_not_made(draw):
    q, k, v = draw.qkv(features=(64, 32))
    out = attentile.attention(q, k, v.requires_grad_())
    with poisoned_allocations() as sizes:
        out.backward(out.detach())
    assert v.nbytes in sizes
    assert q.nbytes not in sizes
    assert k.nbytes not in sizes


@pytest.mark.parametrize("changed", ["k", "out"])
def test_a_change_in_place_before_the_backward_pass_is_noticed(draw, changed):
    q, k, v = draw.qkv()
    out = attentile.attention(q.requires_grad_(), k, v)
    (k if changed == "k" else out).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("features", [64, 128, 256])
@pytest.mark.parametrize("switch", ["argument", "global"])
def test_deterministic_mode_repeats_its_bits(family, draw, switch, features):
    length = 1500 if family.device == "cuda" else 300
    inputs = leaves(*draw.qkv(length, length, features=features))
    grad_out = draw.like(inputs[0])
    torch.use_deterministic_algorithms(switch == "global")
    try:
        attend = functools.partial(causal, deterministic=True if switch == "argument" else None)
        runs = [with_gradients(attend, inputs, grad_out) for _ in range(20)]
    finally:
        torch.use_deterministic_algorithms(False)
    for run in runs[1:]:
        assert_same_bits(run, runs[0])


@pytest.mark.parametrize("switch", [False, True])
@pytest.mark.parametrize("argument", [None, False, True])
def test_deterministic_follows_the_switch_unless_it_is_given(draw, argument, switch):
    out = attentile.attention(*leaves(*draw.qkv()), deterministic=argument)
    torch.use_deterministic_algorithms(switch)
    try:
        with Recorder() as recorder:
            out.backward(out.detach())
    finally:
        torch.use_deterministic_algorithms(False)
    ((name, arguments),) = recorder.calls
    names = [each.name for each in torch.ops.attentile.attention_backward.default._schema.arguments]
    assert name == "attentile.attention_backward.default"
    assert arguments[names.index("deterministic")] == (switch if argument is None else argument)


def _save_attention(_, operator, *args, **kwargs):
    policy = checkpoint.CheckpointPolicy
    ours = operator == torch.ops.attentile.attention.default
    return policy.MUST_SAVE if ours else policy.PREFER_RECOMPUTE


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_checkpointing(draw, kind, dropout_p):
    def block(q, k, v):
        return causal(q * 2, k, v, dropout_p=dropout_p, deterministic=True).tanh()

    keywords = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        contexts = checkpoint.create_selective_checkpoint_contexts
        keywords["context_fn"] = functools.partial(contexts, _save_attention)
    inputs, runs = draw.qkv(), []
    for function in (block, functools.partial(checkpoint.checkpoint, block, **keywords)):
        torch.manual_seed(3)
        tensors = leaves(*inputs)
        function(*tensors).sum().backward()
        runs.append([each.grad for each in tensors])
    assert_same_bits(*runs)


@each_type(HALF_TYPES)
@pytest.mark.card
def test_autocast(family, draw, dtype):
    q, k, v = draw.qkv(dtype=dtype)
    grad_out = draw.like(q)
    mixed = (q.float(), k.float(), v)
    with torch.autocast(family.device, dtype):
        out, *gradients = with_gradients(causal, mixed, grad_out)
        assert causal(q.double(), k.double(), v.double()).dtype == torch.float64
    assert out.dtype == dtype
    assert [each.dtype for each in gradients] == [each.dtype for each in mixed]
    results = [each.to(dtype) for each in (out, *gradients)]
    assert_follows_formula(results, (q, k, v), grad_out, causal=True)


def test_autocast_keeps_a_float32_bias_exact(family, draw):
    inputs = draw.qkv(dtype=torch.bfloat16)
    bias = 1000 + draw.normal(70, 150, dtype=torch.float32)
    with torch.autocast(family.device, torch.bfloat16):
        out = attentile.attention(*(each.float() for each in inputs), bias=bias)
    assert torch.equal(out, attentile.attention(*inputs, bias=bias))


def test_lazily_negated_view(family, draw):
    q, k, v = draw.qkv()
    check(family, torch._neg_view(q), k, v)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_and_batched_gradients(draw):
    attend = functools.partial(causal, deterministic=True)
    q, k, v = draw.qkv()
    one_by_one = torch.stack([attend(*each) for each in zip(q, k, v, strict=True)])
    assert torch.equal(torch.vmap(attend)(q, k, v), one_by_one)

    out, directions = attend(q.requires_grad_(), k, v), draw.normal(3, *q.shape)
    separate = [torch.autograd.grad(out, q, each, retain_graph=True)[0] for each in directions]
    (batched,) = torch.autograd.grad(out, q, directions, is_grads_batched=True)
    assert_same_bits(batched, separate)


@pytest.mark.per_device("cpu")
def test_the_profiler_sees_both_passes(draw):
    with torch.autograd.profiler.profile() as profile:
        causal(*leaves(*draw.qkv())).sum().backward()
    names = {event.name for event in profile.function_events}
    assert {"attentile::attention", "attentile::attention_backward"} <= names
