"""Linear attention with NaN, infinities and huge numbers in what a row cannot see."""

import math

import pytest
import torch

import attentile
from support.accuracy import assert_accurate, assert_same_values
from support.families import each_type
from support.linear import FEATURE_MAPS, TYPES, draw_decay, draw_state, ours
from support.poison import poisoned_allocations
from support.tensors import leaves
from support.watchers import use_pytorchs_operators

RESULTS = ("out", "kv", "k_sum")
INPUTS = ("q", "k", "v", "log_decay", "initial kv", "initial k_sum")
NORMALIZED = {"feature_map": "elu+1", "normalize": True, "scale": 0.3}


def recurrence(q, k, v, *, causal, log_decay=None, initial_state=None, **options):
    """The definition, token by token, so that nothing hidden is ever multiplied."""
    assert causal
    q, k = (FEATURE_MAPS[options.get("feature_map")](each) for each in (q, k))
    v = torch.nn.functional.pad(v, (0, 1), value=1)
    state = k.new_zeros(*k.shape[:-2], k.shape[-1], v.shape[-1])
    if initial_state is not None:
        state = torch.cat([initial_state[0], initial_state[1][..., None]], -1)
    logs = k.new_zeros(k.shape[:-1]) if log_decay is None else log_decay
    rows, group = [], q.shape[-3] // k.shape[-3]
    for query, key, value, log in zip(*(x.unbind(2) for x in (q, k, v, logs)), strict=True):
        resets = log[..., None, None] == -math.inf
        state = state.masked_fill(resets, 0) * log[..., None, None].masked_fill(resets, 0).exp()
        state = state + key[..., None] * value[..., None, :]
        rows.append((query[..., None] * state.repeat_interleave(group, 1)).sum(-2))
    sums = torch.stack(rows, 2) * options.get("scale", 1)
    out = sums[..., :-1] / (sums[..., -1:] + 1e-6) if options.get("normalize") else sums[..., :-1]
    return out, state[..., :-1], state[..., -1]


def draw_tensors(draw, tokens, resets, *, dtype, heads=(2, 1), features=(20, 12)):
    """The inputs, and under the results' names their gradients."""
    q, k, v = draw.qkv(tokens, tokens, batch=(1,), heads=heads, features=features, dtype=dtype)
    log_decay = draw_decay(draw, *k.shape[:-1], strength=2 / tokens)
    log_decay[..., resets] = -math.inf
    grad_out = draw.normal(*q.shape[:-1], v.shape[-1], dtype=dtype)
    tensors = (q, k, v, log_decay, *draw_state(draw, k, v), grad_out, *draw_state(draw, k, v))
    return dict(zip(INPUTS + RESULTS, tensors, strict=True))


def both_passes(attend, tensors, options, dtype=None):
    tensors = {name: each.to(dtype or each.dtype) for name, each in tensors.items()}
    q, k, v, log_decay, *state = inputs = leaves(*(tensors[name] for name in INPUTS))
    with poisoned_allocations(expected=attend is ours):
        results = attend(q, k, v, causal=True, log_decay=log_decay, initial_state=state, **options)
        gradients = torch.autograd.grad(results, inputs, [tensors[name] for name in RESULTS])
    return dict(zip(RESULTS + INPUTS, (*results, *gradients), strict=True))


def check(tensors, options):
    """Whatever the definition leaves finite is accurate, and nothing else is finite."""
    found = both_passes(ours, tensors, options)
    expected = both_passes(recurrence, tensors, options, torch.float64)
    for name, value in found.items():
        finite = expected[name].isfinite()
        assert torch.equal(value.isfinite(), finite), name
        parts = value[finite], expected[name][finite]
        assert_accurate(name, *parts, tensors["q"].dtype, gradient=name in INPUTS)
    assert not all(each.isfinite().all() for each in found.values())


def spoil(tensors, name, token, value=math.nan):
    """One element of the token's row, or of a state."""
    tensor = tensors[name][0, 0]
    (tensor if "k_sum" in name or "kv" in name else tensor[token]).view(-1)[-1] = value


@each_type(TYPES)
def test_an_infinity_between_the_start_and_a_reset(draw, dtype):
    ones = torch.ones(1, 1, 256, 1, dtype=dtype, device=draw.device)
    v, log_decay = ones.clone(), torch.zeros(256, device=draw.device)
    v[..., 10, :], log_decay[128] = math.inf, -math.inf
    out = attentile.linear_attention(ones, ones, v, causal=True, log_decay=log_decay)
    assert out.flatten().tolist() == [*range(1, 11), *[math.inf] * 118, *range(1, 129)]


@pytest.mark.parametrize("name", [*INPUTS, *RESULTS])
def test_nan_reaches_only_what_sees_it(draw, name):
    dtype, options = (
        (torch.float32, NORMALIZED) if draw.dtype != torch.bfloat16 else (draw.dtype, {})
    )
    tensors = draw_tensors(draw, 150, [21, 85, 128], dtype=dtype)
    spoil(tensors, name, 70)
    check(tensors, options)


@each_type(TYPES)
@pytest.mark.parametrize(("name", "value"), [("k", math.nan), ("v", math.inf), ("out", -math.inf)])
def test_a_state_in_slices(draw, dtype, name, value):
    tensors = draw_tensors(draw, 70, [9, 40], dtype=dtype, heads=(1, 1), features=(136, 70))
    spoil(tensors, name, 20, value)
    check(tensors, NORMALIZED)


@pytest.mark.parametrize("name", ["q", "k", "v", "out", "log_decay"])
@pytest.mark.parametrize(
    ("token", "resets"),
    [(150, [140, 300]), (200, [100, 230]), (40, [192]), (230, [128]), (290, [63, 191, 256])],
    ids=str,
)
def test_nan_in_either_half_of_128_tokens(draw, name, token, resets):
    """Hopper sums the decay's gradient over two chunks at a time."""
    tensors = draw_tensors(draw, 310, resets, dtype=torch.bfloat16, heads=(1, 1), features=(9, 6))
    spoil(tensors, name, token)
    check(tensors, {})


@pytest.mark.per_device
@each_type((torch.float32, torch.bfloat16))
@pytest.mark.parametrize("name", ["k", "log_decay", "out"])
def test_segments(draw, dtype, name, set_threads):
    set_threads(16)
    tensors = draw_tensors(draw, 1500, [300, 1100], dtype=dtype, heads=(1, 1))
    q, k, v = (tensors[each] for each in "qkv")
    assert "scan over" in attentile.explain(attentile.linear_attention, q, k, v, causal=True)
    spoil(tensors, name, 310)
    spoil(tensors, name, 1090)
    check(tensors, NORMALIZED)


@pytest.mark.parametrize("name", ["v", "log_decay"])
def test_a_document_that_is_all_nan(draw, name):
    tensors = draw_tensors(draw, 330, [5, 290], dtype=draw.dtype, heads=(1, 1))
    for each in (name, "k", "out"):
        tensors[each][:, :, 6:290] = math.nan
    check(tensors, NORMALIZED)


@each_type((torch.float32, torch.bfloat16))
@pytest.mark.parametrize("names", ["k", "v", "qk", "kv", ["v", "out"]], ids=str)
def test_huge_numbers_in_another_document(draw, dtype, names):
    tensors = draw_tensors(draw, 100, [30, 80], dtype=dtype, heads=(1, 1))
    expected = both_passes(recurrence, tensors, {}, torch.float64)
    for name in names:
        tensors[name][:, :, 30:80] = torch.finfo(dtype).max
    others = [*range(30), *range(80, 100)]
    for name, value in both_passes(ours, tensors, {}).items():
        index = ... if "kv" in name or "k_sum" in name else (0, 0, others)
        assert_accurate(name, value[index], expected[name][index], dtype, gradient=name in INPUTS)


@each_type(TYPES)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("name", "qkv")
def test_an_infinity_stays_infinite(draw, dtype, causal, name):
    inputs = draw.qkv(90, 90, batch=(1,), heads=(1, 1), features=(20, 12), dtype=dtype)
    q, k, v = (each.abs() + 0.5 for each in inputs)
    {"q": q, "k": k, "v": v}[name][..., 5, 3] = -math.inf
    out = attentile.linear_attention(q, k, v, causal=causal)
    q, k, v = q.double(), k.double(), v.double()
    expected = recurrence(q, k, v, causal=True)[0] if causal else q @ (k.mT @ v)
    assert expected.isinf().any()
    assert_same_values("out", out, expected)


@pytest.mark.parametrize("causal", [True, False])
def test_keys_past_their_length_get_no_gradient_from_nan(draw, causal):
    q, k, v = leaves(*draw.qkv(100, 100, batch=(1,), features=16))
    out = attentile.linear_attention(q, k, v, causal=causal, key_lengths=draw.int32([37]))
    for gradient in torch.autograd.grad(out, (k, v), torch.full_like(out, math.nan)):
        assert gradient[:, :, :37].isnan().all()
        assert not gradient[:, :, 37:].any()


def test_queries_do_not_reach_the_gradients_of_a_state(draw):
    def gradients(q):
        inputs = leaves(q, k, v)
        _, kv, k_sum = ours(*inputs, causal=True, **NORMALIZED)
        return torch.autograd.grad(kv.sum() + k_sum.sum(), inputs)

    q, k, v = draw.qkv(40, 40, batch=(1,), features=16)
    assert all(map(torch.equal, gradients(q * math.nan), gradients(q)))


@pytest.mark.per_device("cpu")
@pytest.mark.parametrize("name", [*INPUTS, *RESULTS])
def test_the_fallback(draw, monkeypatch, name):
    use_pytorchs_operators(monkeypatch)
    tensors = draw_tensors(draw, 150, [21, 85, 128], dtype=torch.float32)
    spoil(tensors, name, 70)
    check(tensors, NORMALIZED)
