"""Linear attention with a decay for each feature, and over packed sequences."""

import itertools
import math

import pytest
import torch

import attentile
from support.accuracy import assert_same_values
from support.delta import both_passes, offsets_of
from support.families import each_type
from support.linear import FEATURE_MAPS, TYPES, assert_all_accurate, draw_decay
from support.poison import poisoned_allocations
from support.tensors import LAYOUTS
from support.watchers import use_pytorchs_operators

NORMALIZED = {"feature_map": "elu+1", "normalize": True, "scale": 0.3}


def _sequence(state, q, k, v, logs, causal):
    """v and the state have one more feature, for the sum of the keys."""
    group = q.shape[-3] // k.shape[-3]
    if not causal:
        state = state + k.mT @ v
        return q @ state.repeat_interleave(group, -3), state
    rows = [q[..., :0, :] @ state.repeat_interleave(group, -3)]
    for token in range(k.shape[-2]):
        query, key, value, log = (each[..., token, :, None] for each in (q, k, v, logs))
        resets = log == -math.inf
        state = state.masked_fill(resets, 0) * log.masked_fill(resets, 0).exp() + key * value.mT
        rows.append((query * state.repeat_interleave(group, -3)).sum(-2, keepdim=True))
    return torch.cat(rows, -2), state


def oracle(q, k, v, *, causal=True, kv=None, k_sum=None, cu_seqlens=None, **options):
    """Returns out, and the state with k_sum as its last column."""
    tokens = k.shape[-2]
    lengths = options.get("key_lengths", torch.tensor(tokens, device=k.device))
    seen = (torch.arange(tokens, device=k.device) < lengths[..., None, None])[..., None]
    mapped = FEATURE_MAPS[options.get("feature_map")]
    q, k = mapped(q) * options.get("scale", 1), mapped(k.where(seen, 0)).where(seen, 0)
    v = torch.nn.functional.pad(v, (0, 1), value=1).where(seen, 0)
    logs = options.get("log_decay", k.new_zeros(()))[..., None] + options.get(
        "feature_log_decay", 0
    )
    logs = logs.where(seen, 0) + torch.zeros_like(k)
    items = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
    state = k.new_zeros(items, k.shape[-3], k.shape[-1], v.shape[-1])
    state = state if kv is None else state + torch.cat([kv, k_sum[..., None]], -1)
    if cu_seqlens is None:
        sums, state = _sequence(state, q, k, v, logs, causal)
    else:
        sums, finals = v.new_zeros(*q.shape[:-1], v.shape[-1]), []
        for start, span in zip(state, itertools.pairwise(cu_seqlens.tolist()), strict=True):
            rows = (each[0, :, slice(*span)] for each in (q, k, v, logs))
            sums[0, :, slice(*span)], final = _sequence(start, *rows, causal)
            finals.append(final)
        state = torch.stack(finals)
    out = sums[..., :-1]
    return out / (sums[..., -1:] + 1e-6) if options.get("normalize") else out, state


def ours(q, k, v, *, causal=True, kv=None, k_sum=None, **options):
    start = None if kv is None else (kv, k_sum)
    out, (kv, k_sum) = attentile.linear_attention(
        q, k, v, causal=causal, initial_state=start, return_state=True, **options
    )
    return out, torch.cat([kv, k_sum[..., None]], -1)


def draw_inputs(draw, tokens, *decays, batch=1, states=0, heads=(4, 2), features=(20, 12), **kind):
    qkv = draw.qkv(tokens, tokens, batch=(batch,), heads=heads, features=features, **kind)
    inputs, keys = dict(zip("qkv", qkv, strict=True)), qkv[1].shape
    for name in decays:
        inputs[name] = draw_decay(draw, *(keys if name == "feature_log_decay" else keys[:-1]))
    if states:
        wide = torch.promote_types(qkv[0].dtype, torch.float32)
        inputs["kv"] = draw.normal(states, heads[1], *features, dtype=wide)
        inputs["k_sum"] = draw.normal(states, heads[1], features[0], dtype=wide).abs()
    return inputs


def check(inputs, used=2, **options):
    with poisoned_allocations():
        found = both_passes(ours, inputs, options, used=used)
    expected = both_passes(oracle, inputs, options, dtype=torch.float64, used=used)
    assert_all_accurate(found, expected, inputs["q"].dtype)
    return found


@each_type(TYPES)
@pytest.mark.parametrize("options", [{}, {"feature_map": "relu"}, NORMALIZED], ids=str)
def test_a_decay_for_each_feature(draw, dtype, options):
    check(draw_inputs(draw, 70, "feature_log_decay", states=1, dtype=dtype), **options)


def test_gated_linear_attention_without_a_state(draw):
    def without_state(q, k, v, **options):
        return [attentile.linear_attention(q, k, v, causal=True, **options)]

    inputs = draw_inputs(draw, 70, "feature_log_decay", heads=(1, 1), features=(64, 128))
    expected = both_passes(oracle, inputs, dtype=torch.float64, used=1)
    assert_all_accurate(both_passes(without_state, inputs), expected, draw.dtype)


@pytest.mark.parametrize("features", [(1, 1), (16, 16), (130, 64), (256, 512)], ids=str)
def test_feature_sizes(draw, features):
    tokens = 200 if features == (1, 1) else 9  # the error of a few numbers is a matter of luck
    inputs = draw_inputs(
        draw, tokens, "feature_log_decay", heads=(1, 1), features=features, states=1
    )
    # The normaliser cancels a query of one feature, whose gradient is then all rounding error.
    check(inputs, **NORMALIZED if features[0] > 1 else {})


def test_both_decays_with_lengths_resets_and_strides(draw):
    inputs = draw_inputs(draw, 70, "log_decay", "feature_log_decay", batch=2, states=2)
    inputs["log_decay"][:, :, 20] = inputs["feature_log_decay"][:, :, 30, ::3] = -math.inf
    inputs["feature_log_decay"][:, :, 5, ::2] = -3e4
    for name in ("k", "v", "log_decay", "feature_log_decay"):
        inputs[name][1, :, 37:] = math.nan
    inputs = {name: LAYOUTS["odd-pitch"](each) for name, each in inputs.items()}
    check(inputs, key_lengths=draw.int32([70, 37]), **NORMALIZED)


def test_decays_and_states_broadcast(draw):
    inputs = draw_inputs(draw, 20, "log_decay", "feature_log_decay", batch=2, states=1)
    inputs |= {name: inputs[name][:, :1] for name in ("log_decay", "kv", "k_sum")}
    check(
        inputs | {"k": inputs["k"][:1], "feature_log_decay": inputs["feature_log_decay"][0, :, :1]}
    )


def test_no_query_head(draw):
    check(draw_inputs(draw, 20, "feature_log_decay", heads=(0, 2), states=1))


def test_nan_in_a_key_stays_between_its_resets(draw):
    inputs = draw_inputs(draw, 70, "feature_log_decay")
    inputs["feature_log_decay"][:, :, [20, 50]] = -math.inf
    inputs["k"][:, :, 30] = math.nan
    found = both_passes(ours, inputs)
    expected = both_passes(oracle, inputs, dtype=torch.float64)
    for name, value in found.items():
        assert torch.equal(value.isnan(), expected[name].isnan()), name


@pytest.mark.per_device("cpu")
@pytest.mark.parametrize("lengths", [None, [30, 40]], ids=str)
def test_sums_that_overflow_float32(draw, lengths):
    inputs = draw_inputs(draw, 70, "feature_log_decay")
    packing = {} if lengths is None else {"cu_seqlens": offsets_of(draw, lengths)}
    huge = inputs | {"v": inputs["v"] * 5e36}
    found = both_passes(ours, huge, NORMALIZED | packing, used=1)
    expected = both_passes(oracle, huge, NORMALIZED | packing, dtype=torch.float64, used=1)
    del found["state"]
    assert_all_accurate(found, expected, draw.dtype)


@pytest.mark.per_device
@pytest.mark.card
def test_a_long_memory_in_float32(draw):
    q, k, v = draw.qkv(40000, 40000, batch=(1,), heads=(1, 1), features=8, dtype=torch.float32)
    logs = torch.full_like(k, -1e-5)
    found = attentile.linear_attention(q, k, v, causal=True, feature_log_decay=logs)
    growth = (-logs.double()).cumsum(-2).exp()
    states = ((k * growth)[..., None] * v[..., None, :]).cumsum(-3)
    expected = ((q / growth)[..., None] * states).sum(-2)
    assert_all_accurate({"out": found}, {"out": expected}, q.dtype)


@pytest.mark.parametrize("kind", ["whole", "causal", "log_decay", "feature_log_decay"])
@pytest.mark.parametrize("options", [{}, NORMALIZED], ids=["plain", "normalized"])
def test_packed_sequences(draw, kind, options):
    """The tokens outside every sequence hold NaN."""
    inputs = draw_inputs(draw, 100, *[kind] * kind.endswith("decay"), states=5)
    for name, each in inputs.items():
        if name not in ("kv", "k_sum"):
            each[:, :, :2] = each[:, :, 97:] = 0 if name == "q" else math.nan
    offsets = offsets_of(draw, [5, 0, 70, 1, 19], start=2)
    with poisoned_allocations():
        found = both_passes(
            ours, inputs, options | {"causal": kind != "whole", "cu_seqlens": offsets}
        )
    inputs = {name: each.nan_to_num() for name, each in inputs.items()}
    options = options | {"causal": kind != "whole", "cu_seqlens": offsets}
    assert_all_accurate(
        found, both_passes(oracle, inputs, options, dtype=torch.float64), draw.dtype
    )


@each_type(TYPES)
def test_packed_sequences_with_many_features(draw, dtype):
    inputs = draw_inputs(draw, 30, "log_decay", heads=(1, 1), features=(260, 70), dtype=dtype)
    check(inputs, cu_seqlens=offsets_of(draw, [11, 19]).long())


@pytest.mark.parametrize("kind", ["whole", "log_decay", "nan"])
def test_long_packed_sequences_equal_separate_calls(draw, kind, set_threads):
    """They are few enough to be cut into segments."""

    def apart(kv, k_sum, cu_seqlens, **arguments):
        results = []
        for index, (begin, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            start = {"kv": kv[index, None], "k_sum": k_sum[index, None]}
            tokens = {name: arguments[name][:, :, begin:end] for name in names}
            results.append(ours(**arguments | start | tokens))
        return torch.cat([out for out, _ in results], 2), torch.cat([each for _, each in results])

    set_threads(8)
    decays = [] if kind == "whole" else ["log_decay"]
    names = ["q", "k", "v", *decays]
    inputs = draw_inputs(draw, 3000, *decays, heads=(2, 1), features=(32, 32), states=3)
    if kind == "nan":
        inputs["k"][0, 0, 2000, 0] = math.nan
        inputs["log_decay"][0, 0, [1900, 2100]] = -math.inf
    options = {"causal": kind != "whole", "cu_seqlens": offsets_of(draw, [129, 2800, 71])}
    found, expected = (both_passes(each, inputs, options | NORMALIZED) for each in (ours, apart))
    for name, value in found.items():
        assert_same_values(name, value, expected[name], draw.dtype, gradient=True)


@pytest.mark.parametrize("options", [{}, NORMALIZED], ids=["plain", "normalized"])
def test_a_packed_sequence_of_nan_stays_apart(draw, options):
    inputs = draw_inputs(draw, 100, "log_decay")
    options = options | {"cu_seqlens": offsets_of(draw, [30, 47, 23])}
    expected = both_passes(oracle, inputs, options, dtype=torch.float64)
    for each in inputs.values():
        each[:, :, 30:77] = math.nan
    found, others = both_passes(ours, inputs, options), [*range(30), *range(77, 100)]
    found, expected = (
        {name: x[::2] if name == "state" else x[:, :, others] for name, x in each.items()}
        for each in (found, expected)
    )
    assert_all_accurate(found, expected, draw.dtype)


@pytest.mark.per_device
def test_packed_tokens_without_heads(draw):
    q, k, v = draw.normal(3, 20, 8)
    offsets = offsets_of(draw, [9, 11])
    out, state = ours(q, k, v, cu_seqlens=offsets)
    expected = oracle(*(each.double()[None, None] for each in (q, k, v)), cu_seqlens=offsets)
    expected = {"out": expected[0][0, 0], "state": expected[1][:, 0]}
    assert_all_accurate({"out": out, "state": state}, expected, draw.dtype)


BAD_CALLS = {
    "feature_log_decay is given without causal": lambda k, offsets: {
        "causal": False,
        "feature_log_decay": k * 0,
    },
    r"feature_log_decay has shape \[1, 2, 9\]": lambda k, offsets: {"feature_log_decay": k[..., 0]},
    "v has 513 features; with feature_log_decay": lambda k, offsets: {
        "v": k.new_zeros(1, 2, 9, 513),
        "feature_log_decay": k * 0,
    },
    "cu_seqlens and key_lengths are both given": lambda k, offsets: {
        "cu_seqlens": offsets,
        "key_lengths": offsets[:1],
    },
    "q has 8 tokens and k has 9; with cu_seqlens": lambda k, offsets: {
        "causal": False,
        "q": k[:, :, :8],
        "cu_seqlens": offsets,
    },
    r"initial_kv has shape \[1, 2, 20, 12\]; expected \[2, 2, 20, 12\]": lambda k, offsets: {
        "cu_seqlens": offsets,
        "kv": k.new_zeros(1, 2, 20, 12).float(),
        "k_sum": k.new_zeros(1, 2, 20).float(),
    },
}


@pytest.mark.per_device
@pytest.mark.parametrize("message", BAD_CALLS)
def test_errors(draw, message):
    inputs = draw_inputs(draw, 9)
    with pytest.raises(ValueError, match=message):
        ours(**inputs | BAD_CALLS[message](inputs["k"], offsets_of(draw, [4, 5])))


@pytest.mark.per_device
@pytest.mark.parametrize("decay", ["log_decay", "feature_log_decay"])
def test_bad_offsets(family, draw, monkeypatch, decay):
    arguments = draw_inputs(draw, 90, decay) | {"cu_seqlens": draw.int32([0, 20, 1000, 90])}
    if family.gpu:
        out, _ = ours(**arguments)
        assert out[:, :, :20].isfinite().all()
        assert out[:, :, 20:].isnan().all()
        monkeypatch.setenv("ATTENTILE_CHECK", "1")
    with pytest.raises(ValueError, match=r"cu_seqlens\[2\] is 1000; expected 20 to 90"):
        ours(**arguments)


@pytest.mark.per_device
def test_compiled(draw):
    inputs = draw_inputs(draw, 20, "log_decay", "feature_log_decay", states=2)
    inputs["log_decay"] = inputs["log_decay"][0, :, :1]
    options = {"cu_seqlens": offsets_of(draw, [9, 11])}
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    found, expected = (both_passes(each, inputs, options) for each in (compiled, ours))
    assert all(torch.equal(found[name], expected[name]) for name in expected)


@pytest.mark.per_device("cpu")
@pytest.mark.parametrize("kind", ["lengths", "packed", "whole"])
def test_the_fallback(draw, monkeypatch, kind):
    use_pytorchs_operators(monkeypatch)
    decays = () if kind == "whole" else ("log_decay", "feature_log_decay")
    options = {"causal": kind != "whole", "cu_seqlens": offsets_of(draw, [9, 0, 7], start=1)}
    if kind == "lengths":
        options = {"key_lengths": draw.int32([12])}
    inputs = draw_inputs(draw, 20, *decays, states=1 if kind == "lengths" else 3)
    check(inputs, **options, **NORMALIZED)
