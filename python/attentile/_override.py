"""Sends PyTorch's scaled_dot_product_attention to attentile, in code that knows nothing of it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from attentile._attention.sdpa import scaled_dot_product_attention

_lock = threading.Lock()
_users = 0
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def override_sdpa() -> Iterator[None]:
    """While it is open, `torch.nn.functional.scaled_dot_product_attention` runs on attentile.

    It acts on the whole process, since PyTorch recomputes checkpoints on other threads, and it
    may be nested.
    """
    global _users
    with _lock:
        if _users == 0:
            _install()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _undo.close()


def _install() -> None:
    # torch.compile notices that the name has changed, and compiles again.
    functional, name = torch.nn.functional, "scaled_dot_product_attention"
    _undo.callback(setattr, functional, name, getattr(functional, name))
    setattr(functional, name, scaled_dot_product_attention)

    # In evaluation mode nn.MultiheadAttention would otherwise run a fused layer of its own.
    _undo.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)

    # The operator's kernels serve code that imported the function earlier, and callers in C++.
    # They stay for as long as something refers to their library.
    libraries = [torch.library.Library("aten", "IMPL")]
    _undo.callback(libraries.clear)
    for key in ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA"):
        libraries[0].impl(name, scaled_dot_product_attention, key)

    # A reentrant checkpoint would not notice if it were recomputed with PyTorch's dropout.
    reentrant: Any = CheckpointFunction
    apply = reentrant.apply
    _undo.callback(delattr, reentrant, "apply")
    reentrant.apply = lambda function, *rest: apply(_overridden(function), *rest)


def _overridden(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        with override_sdpa():
            return function(*arguments)

    return run
