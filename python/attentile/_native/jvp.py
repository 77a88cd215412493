"""The quick way through `torch.func.jvp`.

There, each `autograd.Function` takes the host longer than attention's kernels take a GPU. The
dispatcher takes a transform off an operator's tensors much faster. So an overload takes the
tangents as arguments, and applies the passes once the innermost transform is gone.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from attentile._arguments import autocast_type, needs_gradient
from attentile._native.library import SCHEMAS
from attentile._native.operator import LIBRARY, TRANSFORMS, Options, Tensors
from attentile._native.passes import Call, is_transformed


class Jvp:
    """attentile::<name>.jvp, which gives an operation's results and then their tangents."""

    def __init__(self, operation: Any) -> None:
        self._operation = operation
        name, arguments = f"{operation.name}.jvp", SCHEMAS[operation.name].split(" -> ")[0]
        LIBRARY.define(f"{name}{arguments.removesuffix(')')}, Tensor?[] moved) -> Tensor?[]")
        self._overload = getattr(torch.ops.attentile, operation.name).jvp
        self._take_off_transform: Any = torch.library.get_kernel(self._overload, TRANSFORMS)
        LIBRARY.impl(name, self._differentiate, "Autograd", with_keyset=True)
        for key in (TRANSFORMS, "CompositeExplicitAutograd"):
            LIBRARY.impl(name, self._run, key)

    def __call__(self, keys: Any, tensors: Tensors, options: Options) -> Sequence[Any] | None:
        """The results as dual tensors, or None if the innermost transform needs more than that."""
        if any(_is_mapped(x) for x in tensors if x is not None):
            return None
        duals = [(None, None) if x is None else forward_ad.unpack_dual(x) for x in tensors]
        tensors, moved = zip(*duals, strict=True)
        if all(x is None for x in moved) or needs_gradient((*tensors, *moved)):
            return None
        if any(t is not None and t.dtype is not x.dtype for x, t in duals):  # type: ignore[union-attr]
            return None
        found = self._take_off_transform.call_boxed(keys, *tensors, *options, moved)
        count = len(self._operation.result_names)
        results = list(found[:count])
        for i, tangent in enumerate(found[count:]):
            if tangent is not None:
                results[i] = forward_ad.make_dual(results[i], tangent)
        return results

    def _differentiate(self, keys: Any, *arguments: Any) -> Any:
        if is_transformed(arguments[:1]):
            return self._overload.redispatch(keys.remove(keys.highestPriorityTypeId()), *arguments)
        operation, moved = self._operation, arguments[-1]
        tensors, options = operation.split(arguments[:-1])
        trains = torch.is_grad_enabled() and needs_gradient((*tensors, *moved))
        if trains or autocast_type(tensors[0]) is not None:
            return self._run(*arguments)
        results = operation.compute(tensors, options)
        saved = operation.derivative.save(tensors, options, results)
        return [*results, *operation.derivative.tangents(saved, options, moved)]

    def _run(self, *arguments: Any) -> list[Any]:
        """As passes, which autograd and the outer transforms can follow."""
        tensors, options = self._operation.split(arguments[:-1])
        call = Call(self._operation, options)
        results = call.results(tensors)
        known = call.known_of(call.saved_of((*tensors, *results)))
        return [*results, *call.tangents(known, arguments[-1])]


def _is_mapped(x: torch.Tensor) -> bool:
    return bool(torch.func.debug_unwrap(x, recurse=False).dim() != x.dim())
