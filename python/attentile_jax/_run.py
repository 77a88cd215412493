"""Runs an operation, with its gradient, under any of JAX's transformations."""

import functools
import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from attentile_jax._batching import batchable_call
from attentile_jax._call import GRAD, Arrays, Call, Operation
from attentile_jax._structs import STRUCTS

# The arrays that the backward pass reads, and for each argument an empty array whose width says
# whether it needs a gradient. The pytree's structure must not say that: when JAX reuses an earlier
# trace of the forward pass, it pairs it with the structure from the latest one.
_Residuals = tuple[Arrays, Arrays]


def run(
    operation: Operation,
    arrays: Mapping[str, Any],
    options: Mapping[str, float | None],
    results: Mapping[str, bool],
    tokens_first: bool,
    saved: tuple[str, ...] = (),
) -> Arrays:
    """An array or option that is None is absent. `results` says which of those are wanted."""
    given = tuple((name, value) for name, value in options.items() if value is not None)
    wanted = tuple(name for name, is_wanted in results.items() if is_wanted)
    call = Call(operation, given, wanted, bool(tokens_first), saved)
    present = {
        name: array if isinstance(array, jax.Array) else jnp.asarray(array)
        for name, array in arrays.items()
        if array is not None
    }
    values: Arrays = _compiled(call, present)
    return values


def real(operation: str, name: str, value: Any) -> float | None:
    if value is None:
        return None
    return float(_constant(operation, name, value, numbers.Real, "a number"))


def integer(operation: str, name: str, value: Any) -> int | None:
    if value is None:
        return None
    number = int(_constant(operation, name, value, numbers.Integral, "an integer"))
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{operation}: {name} is {number}; expected it to fit in 64 bits")
    return number


def _constant(operation: str, name: str, value: Any, kind: type, expected: str) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{operation}: {name} is traced; expected {expected} that is known when compiling"
        )
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, kind):
        raise TypeError(f"{operation}: {name} is {value!r}; expected {expected}")
    return number


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _compiled(call: Call, arrays: Arrays) -> Arrays:
    # Under shard_map, this cast is what sums the gradient of an array that the devices share.
    axes = {name: jax.typeof(array).manual_axis_type.varying for name, array in arrays.items()}
    every_axis = frozenset().union(*axes.values())
    varying = {
        name: jax.lax.pcast(array, tuple(every_axis - axes[name]), to="varying")
        for name, array in arrays.items()
    }
    results: Arrays = _differentiable(call, varying)
    return results


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(call: Call, arrays: Arrays) -> Arrays:
    return batchable_call(call, arrays)


def _forward(call: Call, primals: Mapping[str, Any]) -> tuple[Arrays, _Residuals]:
    arrays = {name: primal.value for name, primal in primals.items()}
    names = tuple(dict.fromkeys(call.results + call.saved))
    results = batchable_call(replace(call, results=names), arrays)
    results = checkpoint_name(results, "attentile")  # so that a policy can keep them
    gradients = STRUCTS[call.operation.name].gradients
    flags = {
        name: jnp.zeros((0, int(primal.perturbed)))
        for name, primal in primals.items()
        if hasattr(gradients, name)
    }
    return (
        {name: results[name] for name in call.results},
        (arrays | {name: results[name] for name in call.saved}, flags),
    )


def _backward(call: Call, residuals: _Residuals, given: Mapping[str, Any]) -> tuple[Any]:
    arrays, flags = residuals
    wanted = [name for name, flag in flags.items() if flag.shape[-1]]
    cotangents = {
        GRAD + name: value for name, value in given.items() if not isinstance(value, SymbolicZero)
    }
    gradients: Arrays = {}
    if wanted and cotangents:
        if isinstance(out := given["out"], SymbolicZero):  # the library requires this one
            cotangents[GRAD + "out"] = jnp.zeros(out.shape, out.dtype)
        backward = replace(call, results=tuple(GRAD + name for name in wanted))
        gradients = batchable_call(backward, arrays | cotangents)
    return ({name: gradients.get(GRAD + name) for name in arrays if name not in call.saved},)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
