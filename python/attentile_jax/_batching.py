"""A call under vmap, whose axis becomes one more batch axis of the library's."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from attentile_jax._call import GRAD, Arrays, Call, Description
from attentile_jax._sharding import sharded_call
from attentile_jax._structs import MAX_RANK


def batchable_call(call: Call, arrays: Arrays) -> Arrays:
    function = jax.custom_batching.custom_vmap(functools.partial(sharded_call, call))

    @function.def_vmap
    def _(size: int, batched: list[dict[str, bool]], arrays: Arrays) -> tuple[Arrays, object]:
        return _mapped(call, arrays, batched[0], size), dict.fromkeys(call.results, True)

    results: Arrays = function(arrays)
    return results


def _mapped(call: Call, arrays: Arrays, batched: Mapping[str, bool], size: int) -> Arrays:
    items = {
        name: jax.ShapeDtypeStruct(array.shape[1:] if batched[name] else array.shape, array.dtype)
        for name, array in arrays.items()
    }
    batch_axes = max(3, *(items[name].ndim for name in "qkv")) - 3
    # The library broadcasts an input that the items share. But q gives the results their batch
    # axes, each item needs gradients of its own, and results and their gradients do not broadcast.
    expanded = {name for name in arrays if batched[name] or name.startswith(GRAD)}
    expanded |= {"q", *call.saved, *(name.removeprefix(GRAD) for name in call.results)} & {*arrays}
    inner_axes = {name: call.operation.inner_axes.get(name.removeprefix(GRAD)) for name in arrays}

    # Dropout depends on an item's place in the batch, and packed sequences take a batch of one.
    if (
        {"dropout_seed", "cu_seqlens"} & {*arrays}
        or any(inner_axes[name] is None for name in expanded)
        or 1 + batch_axes + 3 > MAX_RANK
    ):
        own = {name: array for name, array in arrays.items() if batched[name]}
        looped: Arrays = jax.lax.map(lambda item: batchable_call(call, arrays | item), own)
        return looped

    def with_new_axis(name: str) -> jax.Array:
        if (inner := inner_axes[name]) is None:
            return arrays[name]
        rank = batch_axes + inner
        shape = ((1,) * rank + items[name].shape)[items[name].ndim :]
        array = arrays[name].reshape(size if batched[name] else 1, *shape)
        return jnp.broadcast_to(array, (size, *shape)) if name in expanded else array

    results = batchable_call(call, {name: with_new_axis(name) for name in arrays})
    of_item = Description(call, items).results
    return {name: results[name].reshape(size, *shape) for name, (shape, _) in of_item.items()}
