"""Emits the custom call that runs one pass on one device."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax

from attentile_jax import _library
from attentile_jax._call import Arrays, Description


def launch(description: Description, arrays: Arrays, types: Sequence[Any]) -> Arrays:
    call = description.call
    attributes = description.attributes([*arrays, *call.results])
    workspace_bytes = _workspace_bytes(description)

    def plain(*values: jax.Array) -> Any:
        return tuple(jax.ffi.ffi_call(_library.TARGET, types)(*values, **attributes))

    def with_workspace(*values: jax.Array) -> Any:
        workspace = jax.ShapeDtypeStruct((workspace_bytes,), "uint8")
        function = jax.ffi.ffi_call(_library.TARGET_WITH_WORKSPACE, [*types, workspace])
        return tuple(function(*values, **attributes)[:-1])

    with jax.named_scope(call.function):
        if workspace_bytes is None:
            results = plain(*arrays.values())
        else:
            branches = {_library.GPU_PLATFORM: with_workspace}
            results = jax.lax.platform_dependent(*arrays.values(), default=plain, **branches)
    return dict(zip(call.results, results, strict=True))


def _workspace_bytes(description: Description) -> int | None:
    """What this process's GPUs need, if it has any and they take the call.

    A call that they refuse may be meant for the CPU. On a GPU it will raise when it runs.
    """
    with contextlib.suppress(ValueError, RuntimeError):
        return max(map(description.workspace_on_gpu, _library.gpus()), default=None)
    return None
