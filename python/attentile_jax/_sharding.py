"""A call on sharded arrays, which each device runs on its own share of the batch and the heads."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from attentile_jax._call import GRAD, Arrays, Call, Description
from attentile_jax._launch import launch

# An axis has one of these roles, or is the nth batch axis from the right and has the role n.
_WHOLE, _HEADS = -1, 0

_Shapes = Mapping[str, Sequence[int]]
_Specs = dict[str, PartitionSpec]


def sharded_call(call: Call, arrays: Arrays) -> Arrays:
    meshes = (jax.typeof(array).sharding.mesh for array in arrays.values())
    mesh = max(meshes, key=lambda mesh: mesh.size)  # that of a constant may be empty
    if mesh.size <= 1 or mesh.manual_axes:
        return _unsplit(call, arrays)
    shapes = Description(call, arrays).shapes
    rule = " -> ".join(
        ", ".join(_factors(call, name, shapes[name]) for name in sorted(names))
        for names in (arrays, call.results)
    )
    function = custom_partitioning(lambda arrays: _unsplit(call, arrays))
    partition = functools.partial(_partition, call, shapes)
    function.def_partition(partition, sharding_rule=rule, decode_shardings=False)
    results: Arrays = function(arrays)
    return results


def _unsplit(call: Call, arrays: Arrays) -> Arrays:
    """A gradient's type has the sharding of its array, and any other result's follows q."""
    description, q = Description(call, arrays), jax.typeof(arrays["q"])
    specs = _specs(call, description.shapes, q.sharding)

    def result_type(name: str, shape: Sequence[int], dtype: str) -> Any:
        if name.startswith(GRAD):
            sharding = jax.typeof(arrays[name.removeprefix(GRAD)]).sharding
        elif name == "out" and len(shape) == q.ndim:
            sharding = q.sharding
        else:
            sharding = q.sharding.update(spec=specs[name])
        sharding = None if sharding.mesh.empty else sharding
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=sharding, manual_axis_type=q.manual_axis_type
        )

    types = [result_type(name, *each) for name, each in description.results.items()]
    return launch(description, arrays, types)


def _partition(call: Call, shapes: _Shapes, mesh: Any, arguments: Any, _: Any) -> tuple[Any, ...]:
    """XLA calls this while it compiles, with the shardings that it proposes."""
    (arrays,) = arguments
    specs = _specs(call, shapes, _on_mesh(mesh, arrays["q"]))
    axes = {name: jax.tree.leaves(tuple(spec)) for name, spec in specs.items()}

    def on_each_device(arrays: Arrays) -> Arrays:
        description = Description(call, arrays)
        types = [jax.ShapeDtypeStruct(*each) for each in description.results.values()]
        # Inside the caller's mesh, JAX would add shardings to the types of these shards.
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            results = launch(description, arrays, types)
            for name in results:  # the gradient of an array that devices share is a sum over them
                if others := tuple(axis for axis in axes["q"] if axis not in axes[name]):
                    results[name] = jax.lax.psum(results[name], others)
        return results

    def shardings(names: Iterable[str]) -> dict[str, NamedSharding]:
        return {name: NamedSharding(mesh, specs[name]) for name in names}

    return mesh, on_each_device, shardings(call.results), (shardings(arrays),)


def _roles(call: Call, name: str, rank: int) -> list[int]:
    array = name.removeprefix(GRAD)
    if (inner := call.operation.inner_axes.get(array)) is None:
        return [_HEADS if array == "sinks" else _WHOLE] * rank
    roles = [*range(rank, 0, -1), *[_HEADS, _WHOLE, _WHOLE][:inner]]
    return call.swapped(name, roles, _WHOLE)[inner:]


def _factors(call: Call, name: str, shape: Sequence[int]) -> str:
    """XLA passes shardings on between the axes that have the same factor in its rule."""
    return " ".join(
        f"{name}_{axis}" if role == _WHOLE or size == 1 else f"role{role}_size{size}"
        for axis, (role, size) in enumerate(zip(_roles(call, name, len(shape)), shape, strict=True))
    )


def _specs(call: Call, shapes: _Shapes, of_q: NamedSharding) -> _Specs:
    """Every array's sharding: as much of q's as leaves each device a call of its own."""
    roles = {name: _roles(call, name, len(shape)) for name, shape in shapes.items()}
    sizes = {name: dict(zip(roles[name], shapes[name], strict=True)) for name in shapes}
    # The devices may share an input, but not a result or its gradient.
    cotangents = [name for name in shapes if name.startswith(GRAD) and name not in call.results]
    unshared = cotangents if call.is_backward else call.results

    def divides(role: int, entry: Any) -> bool:
        devices = math.prod(of_q.mesh.shape[axis] for axis in jax.tree.leaves(entry))
        counts = ((name, each.get(role, 1)) for name, each in sizes.items())
        return all(n % devices == 0 or (n == 1 and name not in unshared) for name, n in counts)

    # Dropout depends on the numbers of an item and a head, which a shard does not know.
    entries = () if "dropout_seed" in shapes else zip(roles["q"], of_q.spec, strict=False)
    split = {role: entry for role, entry in entries if role != _WHOLE and divides(role, entry)}
    return {
        name: PartitionSpec(*(None if sizes[name][role] == 1 else split.get(role) for role in each))
        for name, each in roles.items()
    }


def _on_mesh(mesh: Any, array: Any) -> NamedSharding:
    """The sharding that XLA proposes, less any axis of the mesh that cuts two of the array's.

    A reshape into fewer heads than devices leaves such an axis, and JAX's own decoding then fails.
    """
    parts = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    steps: list[dict[str, int]] = [{} for _ in array.shape]
    for number, name in enumerate(mesh.axis_names):
        line = np.moveaxis(mesh.devices, number, -1).flat[: mesh.shape[name]]
        for axis, found in enumerate(steps):
            starts = [parts[device][axis].start for device in line]
            if len(set(starts)) == len(line) > 1:
                found[name] = starts[1] - starts[0]
                break
    spec = (tuple(sorted(found, key=found.__getitem__, reverse=True)) for found in steps)
    return NamedSharding(mesh, PartitionSpec(*spec))
