"""Holds attention_varlen to the oracle, which takes one sequence at a time."""

import math
from itertools import accumulate, pairwise

import torch

import attentile
from support.accuracy import Conditioning, assert_accurate, norm
from support.oracle import formula
from support.poison import poisoned_allocations
from support.tensors import Source


def offsets_of(draw, lengths, first=0):
    return draw.int32(list(accumulate(lengths, initial=first)))


def packed(draw, queries, keys=None, *, heads=(4, 2), features=64, slack=(0, 0), dtype=None):
    """q, k, v and both offsets. The tokens outside every sequence are NaN."""
    key_features, value_features = features if isinstance(features, tuple) else (features,) * 2

    def tensor(lengths, *shape):
        drawn = draw.normal(slack[0] + sum(lengths) + slack[1], *shape, dtype=dtype)
        drawn[: slack[0]] = drawn[len(drawn) - slack[1] :] = math.nan
        return drawn

    query_offsets = offsets_of(draw, queries, slack[0])
    return (
        tensor(queries, heads[0], key_features),
        tensor(queries if keys is None else keys, heads[1], key_features),
        tensor(queries if keys is None else keys, heads[-1], value_features),
        query_offsets,
        query_offsets if keys is None else offsets_of(draw, keys, slack[0]),
    )


def packed_formula(q, k, v, query_offsets, key_offsets, *, return_lse, **options):
    out = q.new_zeros(*q.shape[:2], v.shape[-1])
    lse = q.new_full((q.shape[1], len(q)), -math.inf)
    spans = zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True)
    for index, (queries, keys) in enumerate(spans):
        own = dict(options)
        for name, rank in (("query_offset", 1), ("alibi_slopes", 2)):
            if isinstance(own.get(name), torch.Tensor) and own[name].dim() == rank:
                own[name] = own[name][index]
        queries, keys = slice(*queries), slice(*keys)
        results = formula(*(each.transpose(0, 1) for each in (q[queries], k[keys], v[keys])), **own)
        out[queries], lse[:, queries] = results["out"].transpose(0, 1), results["lse"]
    return out, lse


def _given_gradients(q, *results):
    source = Source(q.device, q.dtype, seed=1)
    return [source.normal(*each.shape).to(each.dtype) for each in results]


def evaluate(function, q, k, v, *offsets, wide=False, **options):
    """Both results and every gradient, by name."""
    learned = {name: options[name] for name in ("sinks", "alibi_slopes") if name in options}
    inputs = {"q": q, "k": k, "v": v, **learned}
    inputs = {
        name: (each.double() if wide else each).detach().requires_grad_()
        for name, each in inputs.items()
        if each is not None
    }
    options |= {name: inputs.get(name) for name in learned}
    out, lse = function(*list(inputs.values())[:3], *offsets, return_lse=True, **options)
    given = _given_gradients(q, out, lse)
    if out.requires_grad:
        gradients = torch.autograd.grad(
            (out, lse), list(inputs.values()), given, materialize_grads=wide
        )
    else:
        gradients = [torch.zeros_like(each) for each in inputs.values()]
    named = {f"d{name}": each for name, each in zip(inputs, gradients, strict=True)}
    return {"out": out.detach(), "lse": lse.detach(), **named}


def check_packed(*arguments, function=attentile.attention_varlen, **options):
    with poisoned_allocations():
        actual = evaluate(function, *arguments, **options)
    expected = evaluate(packed_formula, *arguments, wide=True, **options)

    def sink_conditioning():
        """A sink's gradient is one sum over all rows, which can come out near zero by chance."""
        out, lse = expected["out"], expected["lse"]
        grad_out, grad_lse = _given_gradients(arguments[0], out, lse)
        shares = (options["sinks"][:, None] - lse).exp().nan_to_num(posinf=0)
        terms = shares * (grad_lse - (grad_out * out).sum(-1).T)
        unfused = evaluate(packed_formula, *arguments, **options)["dsinks"]
        return Conditioning(False, 0, norm(terms), unfused)

    for name, result in actual.items():
        assert_accurate(
            name,
            result,
            expected[name],
            max(arguments[0].dtype, result.dtype, key=lambda each: torch.finfo(each).eps),
            gradient=name.startswith("d"),
            conditioning=sink_conditioning if name == "dsinks" else None,
        )
    unseen = (expected["lse"] == -math.inf).T
    assert not actual["out"][unseen].any()
    assert not actual["dq"][unseen].any()
    return actual
