"""The delta rule's float64 oracle, and the comparison of both passes with it."""

import itertools
import math

import torch

import attentile
from support.accuracy import TOLERANCES, distance, norm
from support.poison import poisoned_allocations

TYPES = (torch.float32, torch.float16, torch.bfloat16)
DECAYS = {
    "none": (),
    "head": ("log_decay",),
    "feature": ("feature_log_decay",),
    "both": ("log_decay", "feature_log_decay"),
}
TOKEN_AXES = {"q": -2, "k": -2, "v": -2, "beta": -1, "log_decay": -1, "feature_log_decay": -2}


def draw_inputs(
    draw,
    tokens=70,
    decay="head",
    *,
    batch=(1,),
    heads=(1, 2),
    features=(48, 56),
    states=None,
    dtype=None,
    strength=0.05,
):
    """The floating-point arguments by name. `heads` is (Hk, Hv), and `states` is a batch shape."""
    dtype = dtype or draw.dtype
    wide = torch.promote_types(dtype, torch.float32)
    key_features, value_features = features
    keys, rows = (*batch, heads[0], tokens, key_features), (*batch, heads[1], tokens)
    k = draw.normal(*keys, dtype=torch.float32)
    inputs = {
        "q": draw.normal(*keys, dtype=dtype),
        # With longer keys the recurrence would diverge.
        "k": (k / k.norm(dim=-1, keepdim=True)).to(dtype),
        "v": draw.normal(*rows, value_features, dtype=dtype),
        "beta": draw.normal(*rows, dtype=wide).sigmoid(),
    }
    shapes = {"log_decay": rows, "feature_log_decay": (*rows, key_features)}
    for name in DECAYS[decay]:
        inputs[name] = draw.normal(*shapes[name], dtype=wide).abs() * -strength
    if states is not None:
        inputs["initial_state"] = draw.normal(*states, heads[1], *features, dtype=wide)
    return inputs


def tokens_of(inputs, begin, end):
    """The arguments that have tokens, cut to some of them."""
    return {
        name: each.narrow(TOKEN_AXES[name], begin, end - begin)
        for name, each in inputs.items()
        if name in TOKEN_AXES
    }


def offsets_of(draw, lengths, start=0):
    return draw.int32(list(itertools.accumulate(lengths, initial=start)))


def recurrence(state, q, k, v, beta, logs):
    """The definition, token by token. `logs` has an axis for the rows of the state."""
    outs = [state[..., :0, :]]
    resets = logs == -math.inf
    columns = (q, k, resets, logs.masked_fill(resets, 0).exp())
    rows = (v, beta[..., None])
    for (query, key, reset, factor), (value, rate) in zip(
        zip(*(each[..., None].unbind(-3) for each in columns), strict=True),
        zip(*(each[..., None, :].unbind(-3) for each in rows), strict=True),
        strict=True,
    ):
        state = state.masked_fill(reset, 0) * factor
        state = state + key * (rate * (value - (key * state).sum(-2, keepdim=True)))
        outs.append((query * state).sum(-2, keepdim=True))
    return torch.cat(outs, -2), state


def oracle(q, k, v, beta, *, cu_seqlens=None, initial_state=None, sweep=recurrence, **options):
    """Returns out and the final state."""
    if options.get("l2_norm"):
        q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    q = q * options.get("scale", q.shape[-1] ** -0.5)
    q, k = (each.repeat_interleave(v.shape[-3] // max(k.shape[-3], 1), -3) for each in (q, k))
    logs = options.get("log_decay", torch.zeros_like(beta))[..., None]
    logs = logs + options.get("feature_log_decay", 0)
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    items = batch if cu_seqlens is None else (len(cu_seqlens) - 1,)
    state = v.new_zeros(*items, v.shape[-3], k.shape[-1], v.shape[-1])
    state = state if initial_state is None else state + initial_state
    if cu_seqlens is None:
        return sweep(state, q, k, v, beta, logs)

    out, finals = v.new_zeros(*batch, *v.shape[-3:]), [state[:0]]
    for start, span in zip(state, itertools.pairwise(cu_seqlens.tolist()), strict=True):
        *rows, rates = (each[..., slice(*span), :] for each in (q, k, v, logs, beta[..., None]))
        start = start.expand(*batch, *start.shape)
        out[..., slice(*span), :], final = sweep(start, *rows[:3], rates[..., 0], rows[3])
        finals.append(final.reshape(1, *final.shape[-3:]))
    return out, torch.cat(finals)


def ours(**arguments):
    return attentile.delta_rule(**arguments, return_state=True)


def both_passes(function, inputs, options=None, *, dtype=None, wanted=None, used=2, given=None):
    """Named results, and gradients of the first `used` of them times fixed random numbers."""
    leaves = {
        name: each.detach().to(dtype or each.dtype).requires_grad_(name in (wanted or inputs))
        for name, each in inputs.items()
    }
    results = function(**leaves, **options or {})
    if given is None:
        # Every type holds a multiple of 1/16 of this size exactly.
        generator = torch.Generator().manual_seed(1)
        given = [(torch.randn(x.shape, generator=generator) * 16).round() / 16 for x in results]
    pairs = [(x, g.to(x)) for x, g in zip(results[:used], given, strict=False) if x.requires_grad]
    leaves = {name: each for name, each in leaves.items() if each.requires_grad}
    gradients = torch.autograd.grad(
        [x for x, _ in pairs], list(leaves.values()), [g for _, g in pairs], materialize_grads=True
    )
    found = dict(zip(("out", "state"), results, strict=False))
    return found | {f"gradient of {name}": g for name, g in zip(leaves, gradients, strict=True)}


def assert_accurate(name, actual, expected, dtype):
    """The bounds are twice the usual ones, and five times in float32."""
    assert actual.shape == expected.shape, name
    # The gradient of a float32 gate is float32, also beside float64 inputs.
    dtype = actual.dtype if dtype == torch.float64 else dtype
    bound = TOLERANCES[dtype] * (2 if dtype.itemsize == 2 else 5)
    bound *= 2 if name.startswith("gradient") else 1
    error, size = distance(actual, expected), norm(expected)
    assert error <= bound * size, f"{name}: error {error / (size or 1):.3g}, bound {bound:.3g}"


def assert_all_accurate(actual, expected, dtype):
    for name, value in actual.items():
        assert_accurate(name, value, expected[name], dtype)


def check(inputs, *, wanted=None, used=2, sweep=recurrence, **options):
    """Holds both passes to the accuracy rule, and returns what they gave."""
    with poisoned_allocations():
        actual = both_passes(ours, inputs, options, wanted=wanted, used=used)
    expected = both_passes(
        oracle, inputs, options | {"sweep": sweep}, dtype=torch.float64, wanted=wanted, used=used
    )
    assert_all_accurate(actual, expected, inputs["q"].dtype)
    return actual


def assert_same_bits(found, expected):
    for name, value in expected.items():
        assert torch.equal(found[name], value), name
