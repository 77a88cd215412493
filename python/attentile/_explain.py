"""Describes how a call would run."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from attentile._errors import ArgumentError


class _Explaining(threading.local):
    report: list[str] | None = None


explaining = _Explaining()


def current_report() -> list[str] | None:
    """Inside `explain`, the list to which an operation adds its description instead of running."""
    return None if torch.compiler.is_compiling() else explaining.report


def explain_fallback(operation: str, x: torch.Tensor) -> str:
    return (
        f"{operation}: runs on PyTorch's own operators, because attentile has no kernel for "
        f"{x.dtype} on {x.device.type}\n"
        "memory: the unfused formula holds all its intermediate results"
    )


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """Says which kernel `fn(*args, **kwargs)` would run, without running it.

    The text gives the kernel's tiles and workspace, any copy, and why faster kernels declined. If
    an input needs a gradient, it covers the backward pass too. `fn` is a function of attentile, or
    any callable that uses them; while it is being explained they return zeros.
    """
    report: list[str] = []
    outer, explaining.report = explaining.report, report
    try:
        fn(*args, **kwargs)
    finally:
        explaining.report = outer
    if not report:
        name = getattr(fn, "__name__", type(fn).__name__)
        raise ArgumentError(f"explain: {name} called no function of attentile")
    return "\n\n".join(text.rstrip() for text in report)
