"""Attention's tangents and second derivatives, and those of the oracle."""

import functools

import torch
from torch.autograd import forward_ad

import attentile
from support.accuracy import TOLERANCES, assert_accurate, distance, norm
from support.check import DIFFERENTIABLE, DROPOUT_SEED, dropout_gains
from support.oracle import formula
from support.poison import poisoned_allocations
from support.tensors import Source

_SUMS_OF_ALL_ROWS = ("ddsinks", "ddalibi_slopes")


def _results(function, arguments):
    torch.manual_seed(DROPOUT_SEED)
    results = function(**arguments)
    names = ["out", *(name for name in ("lse", "weights") if arguments.get(f"return_{name}"))]
    if isinstance(results, dict):
        return {name: results[name] for name in names}
    return dict(zip(names, results if len(names) > 1 else [results], strict=True))


def directions(arguments, names=DIFFERENTIABLE, seed=2):
    """Random tangents of those inputs that the call has."""
    source = Source(arguments["q"].device, None, seed)
    moved = {name: source.like(arguments[name]) for name in names if name in arguments}
    if "alibi_slopes" in moved:
        moved["alibi_slopes"] /= 64
    return moved


def tangents(function, arguments, moved):
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(arguments[name], x) for name, x in moved.items()}
        results = _results(function, arguments | duals)
        found = {name: forward_ad.unpack_dual(x) for name, x in results.items()}
        return {name: torch.zeros_like(x) if t is None else t for name, (x, t) in found.items()}


def second_derivatives(function, arguments, moved, given=None, seed=1):
    """By reverse over reverse: the Hessian times `moved`, as "ddq" and so on."""
    leaves = {
        name: x.detach().requires_grad_() for name, x in arguments.items() if name in DIFFERENTIABLE
    }
    results = _results(function, arguments | leaves)
    results.pop("weights", None)
    source = Source("cpu", torch.bfloat16, seed)  # every type holds these numbers
    drawn = {name: source.normal(*x.shape).to(x) for name, x in results.items()}
    gradients = torch.autograd.grad(
        list(results.values()),
        [leaves[name] for name in moved],
        [x.to(results[name]) for name, x in (drawn | (given or {})).items()],
        create_graph=True,
    )
    found = torch.autograd.grad(
        gradients, list(leaves.values()), list(moved.values()), materialize_grads=True
    )
    return {f"dd{name}": x for name, x in zip(leaves, found, strict=True)}


def both(function, arguments, moved):
    return tangents(function, arguments, moved) | second_derivatives(function, arguments, moved)


def in_float64(tensors):
    return {name: x.double() if name in DIFFERENTIABLE else x for name, x in tensors.items()}


def check_derivatives(q, k, v, *, moved=None, of=both, function=attentile.attention, **options):
    """Holds the derivatives, on inputs that count as normal, to the oracle's. Returns them."""
    arguments = {"q": q, "k": k, "v": v, **options}
    moved = moved or directions(arguments)
    with poisoned_allocations():
        actual = of(function, arguments, moved)
    oracle = functools.partial(formula, dropout_gains=dropout_gains(q, k, v, options))
    expected = of(oracle, in_float64(arguments), in_float64(moved))

    for name, result in actual.items():
        coarsest = max(q.dtype, result.dtype, key=lambda each: torch.finfo(each).eps)
        results, truths = [result], [expected[name]]
        error = distance(result, expected[name])
        if name in _SUMS_OF_ALL_ROWS and error > TOLERANCES[coarsest] * norm(expected[name]):
            # A handful of numbers may be near zero by chance, so more are drawn.
            for seed in range(3, 9):
                other = directions(arguments, moved, seed)
                draw = functools.partial(second_derivatives, seed=seed + 10)
                results.append(draw(function, arguments, other)[name])
                truths.append(draw(oracle, in_float64(arguments), in_float64(other))[name])
        assert_accurate(name, torch.stack(results), torch.stack(truths), coarsest, gradient=True)
    return actual
