"""`is_grads_batched` with `create_graph`, as in a vectorised Jacobian that is differentiated again.

That older kind of vmap does not know `autograd.Function`, and would silently cut a Function's
results off from the graph. It does run an operator once for each item, where autograd follows. So
an operator takes the items out of their batch, and puts the results back in.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._native.operator import LIBRARY, Tensors, as_tuple

_thread = threading.local()
LIBRARY.define("for_each_item(Tensor batch) -> Tensor")
LIBRARY.impl("for_each_item", lambda item: _thread.function(item), "Autograd")


def apply_function(function: Any, *inputs: Any) -> Any:
    """`function.apply(*inputs)`."""
    batched = [i for i, x in enumerate(inputs) if _is_batched(x)] if torch.is_grad_enabled() else ()
    if not batched:
        return function.apply(*inputs)
    runs = []
    for items in zip(*[_items(inputs[i]) for i in batched], strict=True):
        own = dict(zip(batched, items, strict=True))
        runs.append(function.apply(*[own.get(i, x) for i, x in enumerate(inputs)]))
    results = [_batch(each, inputs[batched[0]]) for each in zip(*map(as_tuple, runs), strict=True)]
    return results[0] if isinstance(runs[0], Tensor) else tuple(results)


def _is_batched(x: object) -> bool:
    """It has no storage, and yet `torch.func` does not wrap it."""
    if type(x) is not Tensor or torch.func.debug_unwrap(x, recurse=False) is not x:
        return False
    try:
        x.untyped_storage()
    except NotImplementedError:
        return True
    return False


def _for_each_item(batch: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    _thread.function = function
    try:
        return torch.ops.attentile.for_each_item(batch)  # type: ignore[no-any-return]
    finally:
        del _thread.function


def _items(batch: Tensor) -> Sequence[Tensor]:
    items: list[Tensor] = []

    def collect(item: Tensor) -> Tensor:
        items.append(item)
        return item.new_empty(0)

    _for_each_item(batch, collect)
    return items


def _batch(items: Tensors, like: Tensor) -> Tensor | None:
    rest = iter(items)
    return None if items[0] is None else _for_each_item(like, lambda _: next(rest))
