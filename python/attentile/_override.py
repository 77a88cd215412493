"""Sends PyTorch's scaled_dot_product_attention to attentile, in code that knows nothing of it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import CheckpointFunction

from attentile import _overridden_call as call
from attentile._native import by_formula
from attentile._native.operator import TRANSFORMS

_lock = threading.Lock()
_users = 0
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def override_sdpa() -> Iterator[None]:
    """While it is open, `torch.nn.functional.scaled_dot_product_attention` runs on attentile.

    A call that attentile cannot take goes to PyTorch, with one warning for each reason.

    It acts on the whole process, since PyTorch recomputes checkpoints on other threads, and it
    may be nested.
    """
    if _users == 0:
        call.reported.clear()
    with _installed():
        yield


@contextlib.contextmanager
def _installed() -> Iterator[None]:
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


def _replace(owner: Any, name: str, value: Any) -> None:
    if name in vars(owner):
        _undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        _undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _install() -> None:
    call.look_for_gpu()
    _replace(by_formula, "report", call.report)

    # torch.compile notices that the name has changed, and compiles again. If somebody has wrapped
    # the function, as context parallelism does, the calls arrive through the operator.
    if getattr(functional, call.NAME) is call.PYTORCHS:
        _replace(functional, call.NAME, call.function)

    # In evaluation mode nn.MultiheadAttention would otherwise run a fused layer of its own.
    _undo.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)
    _replace(torch.nn.MultiheadAttention, "__call__", _call_layer)

    # The operator's kernels serve code that imported the function earlier, and callers in C++.
    # They stay for as long as something refers to their library.
    libraries = [torch.library.Library("aten", "IMPL")]
    _undo.callback(libraries.clear)
    # Nested tensors get none: PyTorch would not restore its own when that is removed.
    for key in ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA", TRANSFORMS):
        libraries[0].impl(call.NAME, call.kernel, key)

    _follow_checkpoints()


def _call_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Only its fused layer takes nested tensors."""
    query = args[0] if args else kwargs.get("query")
    if not (type(query) is Tensor and query.is_nested):
        return torch.nn.Module.__call__(layer, *args, **kwargs)
    torch.backends.mha.set_fastpath_enabled(True)
    try:
        out = torch.nn.Module.__call__(layer, *args, **kwargs)
    finally:
        torch.backends.mha.set_fastpath_enabled(False)
    call.report("nn.MultiheadAttention is given a nested tensor")
    return out


def _follow_checkpoints() -> None:
    """A checkpoint is recomputed as it was computed, even if the block has ended by then."""
    apply: Any = CheckpointFunction.apply
    hooks = torch.autograd.graph.saved_tensors_hooks
    _replace(CheckpointFunction, "apply", lambda run, *rest: apply(_overridden(run), *rest))

    def initialise(self: Any, *args: Any, plainly: Any = hooks.__init__, **kwargs: Any) -> None:
        plainly(self, *args, **kwargs)
        if type(self).__module__ == CheckpointFunction.__module__:  # one that is not reentrant
            self.unpack_hook = _overridden(self.unpack_hook)

    _replace(hooks, "__init__", initialise)


def _overridden(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        with _installed():
            return function(*arguments)

    return run
