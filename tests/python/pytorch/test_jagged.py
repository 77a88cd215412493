"""Jagged nested tensors give what each of their sequences gives alone."""

import functools

import pytest
import torch
from torch.nested import nested_tensor_from_jagged
from torch.nn import functional

import attentile
from attentile import scaled_dot_product_attention as sdpa
from support.accuracy import assert_accurate
from support.tensors import leaves
from support.watchers import Recorder

pytestmark = pytest.mark.per_device

_QUERIES, _KEYS = [0, 3, 3, 10], [0, 5, 7, 12]


def _nest(values, offsets, lengths=None):
    """`[tokens, heads, ...]` as `[batch, heads, jagged tokens, ...]`."""
    return nested_tensor_from_jagged(values, offsets, lengths).transpose(1, 2)


def _check(draw, function, packed, spans, reference=None, nest=_nest):
    """`spans` has the offsets and the lengths, or None, of each tensor."""
    made = {id(x): [None if y is None else draw.int32(y).long() for y in x] for x in spans}
    inputs = leaves(*packed)
    nested = [nest(x, *made[id(each)]) for x, each in zip(inputs, spans, strict=True)]
    out = function(*nested)
    assert out.shape[:-1] == nested[0].shape[:-1]

    wide = leaves(*(x.cpu().double() for x in packed))
    cpu_spans = [[None if y is None else y.cpu() for y in made[id(x)]] for x in spans]
    parts = [nest(x, *each).unbind() for x, each in zip(wide, cpu_spans, strict=True)]
    expected = [(reference or function)(*each) for each in zip(*parts, strict=True)]
    found, expected = (torch.cat([x.flatten() for x in each]) for each in (out.unbind(), expected))
    assert_accurate("out", found.cpu(), expected)
    given = draw.like(found)
    gradients = torch.autograd.grad(found, inputs, given)
    for pair in zip(
        gradients, torch.autograd.grad(expected, wide, given.cpu().double()), strict=True
    ):
        assert_accurate("gradient", pair[0].cpu(), pair[1], gradient=True)


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_drop_in(draw, is_causal):
    options = {"is_causal": is_causal, "enable_gqa": True, "scale": 0.3}
    packed = draw.normal(10, 4, 16), draw.normal(12, 2, 16), draw.normal(12, 2, 8)
    queries, keys = (_QUERIES, None), (_KEYS, None)
    reference = functools.partial(functional.scaled_dot_product_attention, **options)
    with Recorder() as recorder:
        _check(draw, functools.partial(sdpa, **options), packed, (queries, keys, keys), reference)
    assert [name for name, _ in recorder.calls] == [
        "attentile.attention_varlen.default",
        "attentile.attention_varlen_backward.default",
    ]


@pytest.mark.card  # the emulator cannot run its reference, in float64
def test_gaps_between_the_sequences_may_hold_anything(draw):
    packed = draw.normal(3, 12, 2, 16)
    packed[:, [0, 4, 5, 11]] = torch.nan
    spans = ([1, 6, 6, 11], [3, 0, 5])

    def attend(q, k, v):
        return attentile.attention(q, k, v, causal=True, window=(2, 0), softcap=5.0)

    _check(draw, attend, packed, [spans] * 3)


@pytest.mark.parametrize("shape", [(10, 16), (10, 5, 16)], ids=["no-heads", "jagged-heads"])
def test_other_jagged_axes(draw, shape):
    reference = functional.scaled_dot_product_attention
    spans = [(_QUERIES, None)] * 3
    _check(draw, sdpa, draw.normal(3, *shape), spans, reference, nested_tensor_from_jagged)


def test_the_lse_is_jagged_too(draw):
    x = _nest(draw.normal(10, 2, 16), draw.int32(_QUERIES))
    _, lse = attentile.attention(x, x, x, return_lse=True)
    last = x.unbind()[-1]
    assert_accurate("lse", lse.unbind()[-1], (last.double() @ last.double().mT / 4).logsumexp(-1))


@pytest.mark.parametrize("how", ["eager", pytest.param("compiled", marks=pytest.mark.slow)])
def test_the_result_is_padded_to_the_longest_sequence(draw, how):
    def attend(x):
        return sdpa(*[x.transpose(1, 2)] * 3).transpose(1, 2)

    if how == "compiled":
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
    x = torch.nested.nested_tensor([draw.normal(n, 2, 16) for n in (3, 5)], layout=torch.jagged)
    assert torch.nested.to_padded_tensor(attend(x), 0).shape == (2, 5, 2, 16)


@pytest.mark.card  # the emulator cannot run its reference, in float64
def test_linear_attention_and_the_delta_rule(draw):
    qkv, gate = draw.normal(3, 10, 2, 16), draw.normal(10, 2).sigmoid()

    def linear(q, k, v, log_decay):
        return attentile.linear_attention(q, k, v, causal=True, log_decay=log_decay)

    spans = [([0, 4, 10], None)] * 4
    _check(draw, linear, (*qkv, -gate), spans)
    _check(draw, functools.partial(attentile.delta_rule, l2_norm=True), (*qkv, gate), spans)


@pytest.mark.per_device("cpu")
def test_the_meta_device(draw):
    x = _nest(draw.normal(10, 2, 16), draw.int32(_QUERIES)).to("meta")
    assert sdpa(x, x, x).shape == x.shape


def test_mistakes_are_named(draw):
    x, y = (_nest(draw.normal(10, 2, 16), draw.int32(each)) for each in (_QUERIES, [0, 10]))
    with pytest.raises(ValueError, match="value and key hold different sequences"):
        sdpa(x, x, y)
    with pytest.raises(ValueError, match="attn_mask is given; jagged tensors take none"):
        sdpa(x, x, x, draw.flags(1, 1))
    with pytest.raises(TypeError, match="query is not a jagged"):
        sdpa(draw.normal(3, 2, 1, 16), x, x)


@pytest.mark.slow
def test_it_compiles_under_the_override(draw):
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    with attentile.override_sdpa():
        _check(draw, compiled, draw.normal(3, 12, 2, 16), [(_KEYS, None)] * 3, attend)
