"""What contenders are built from."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# The settings that choose one of PyTorch's back ends.
BACKENDS = {
    "cudnn": functools.partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION),
    "flash": functools.partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION),
    "efficient": functools.partial(sdpa_kernel, SDPBackend.EFFICIENT_ATTENTION),
    "math": functools.partial(sdpa_kernel, SDPBackend.MATH),
}
# The peers that are installed apart from PyTorch, with their modules.
PACKAGES = {"flash-attn-2": "flash_attn", "flash-attn-3": "flash_attn_interface"}


def imported(module: str, name: str) -> Any:
    """None where the peer is not installed."""
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return None


def with_tokens_first(peer: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """For a peer that takes [B, L, H, D], and may return more than its result."""

    def call(*inputs: Tensor) -> Any:
        out = peer(*(each.transpose(1, 2) for each in inputs), **options)
        return (out[0] if isinstance(out, tuple) else out).transpose(1, 2)

    return call


def built_once(build: Callable[..., Callable[..., Any]]) -> Callable[..., Any]:
    """The first call, which is not timed, gives its inputs to `build` to make the function."""
    function = None

    def call(*inputs: Tensor) -> Any:
        nonlocal function
        function = function or build(*inputs)
        return function(*inputs)

    return call


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """On a GPU, replays a graph of the first call, where launching would take longer."""

    def capture(*inputs: Tensor) -> Callable[..., Any]:
        if not inputs[0].is_cuda:
            return function
        function(*inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = function(*inputs)

        def replay(*_: Tensor) -> Any:
            graph.replay()
            return out

        return replay

    return built_once(capture)
