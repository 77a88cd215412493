"""A call of PyTorch's function under `override_sdpa`: ours if we can take it, or else its own."""

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import has_torch_function

from attentile._arguments import is_causal_bias, is_dtensor, is_jagged, needs_gradient
from attentile._attention.sdpa import scaled_dot_product_attention
from attentile._native import by_formula
from attentile._native.library import has_gpu
from attentile._native.operation import FAILURES

NAME = "scaled_dot_product_attention"
PYTORCHS = functional.scaled_dot_product_attention
# The most features that the GPU's kernels take, with and without a backward pass.
_TRAINED_FEATURES, _FEATURES = 512, 576

reported: set[str] = set()
_has_gpu: bool | None = None  # a plain value, which torch.compile can read


def look_for_gpu() -> None:
    global _has_gpu
    if _has_gpu is None:
        _has_gpu = has_gpu()


def report(reason: str) -> None:
    kind = re.sub(r"[\d\s,]+", "", reason)  # other sizes are no other reason
    if kind not in reported:
        reported.add(kind)
        warnings.warn(f"override_sdpa left a call to PyTorch: {reason}", stacklevel=1)


def function(*args: Any, **kwargs: Any) -> Any:
    given = (*args, *kwargs.values()) if kwargs else args
    if has_torch_function(given) and _is_watched(given):
        return _show_to_watcher(args, kwargs)
    return _ours_or(PYTORCHS, *args, **kwargs)


def _scriptable(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    out: Tensor = PYTORCHS(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return out


function.__name__ = NAME  # by which context parallelism replaces it in turn
function.__prepare_scriptable__ = lambda: _scriptable  # type: ignore[attr-defined]


def _is_watched(given: Any) -> bool:
    """Whether a function mode, or a subclass that we do not know, may look out for the call."""
    plain = (Tensor, torch.nn.Parameter)
    others = [x for x in given if isinstance(x, Tensor) and type(x) not in plain]
    if not others:
        return not torch.compiler.is_compiling()
    return not all(_is_familiar(x) for x in others)


def _is_familiar(x: Tensor) -> bool:
    if is_causal_bias(x) or is_jagged(x) or is_dtensor(x):
        return True
    return type(x).__torch_function__ is torch.nn.Parameter.__torch_function__  # it is turned off


def _show_to_watcher(args: Any, kwargs: dict[str, Any]) -> Any:
    """It may compare the function with what has that name. If it passes, the operator is ours."""
    if torch.compiler.is_dynamo_compiling() or getattr(functional, NAME) is not function:
        return PYTORCHS(*args, **kwargs)
    setattr(functional, NAME, PYTORCHS)
    try:
        return PYTORCHS(*args, **kwargs)
    finally:
        if by_formula.report is not None:  # unless another thread has ended the override
            setattr(functional, NAME, function)


def _ours_or(pytorchs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        on_cpu = len(args) > 0 and type(args[0]) is Tensor and args[0].is_cpu
        if (reason := None if on_cpu else _why_not(*args, **kwargs)) is None:
            out = scaled_dot_product_attention(*args, **kwargs)
            # PyTorch runs other ranks unfused, and then lets its caller overwrite the result.
            return out.clone() if out.requires_grad and out.dim() != 4 else out
    except torch.OutOfMemoryError:
        raise
    except FAILURES as error:
        reason = "" if torch.compiler.is_dynamo_compiling() else str(error)
    out = pytorchs(*args, **kwargs)  # a bad call raises PyTorch's own error here
    if not torch.compiler.is_dynamo_compiling():
        report(reason)
    return out


kernel = functools.partial(_ours_or, torch.ops.aten.scaled_dot_product_attention.default.decompose)


def _why_not(query: Any, key: Any, value: Any, *others: Any, **keywords: Any) -> str | None:
    """What our function would find out too late, as in the backward pass, or not at all."""
    # Context parallelism shards the tokens, in an order that only PyTorch knows.
    placements = query.placements if type(query) is not Tensor and is_dtensor(query) else ()
    if placements and any(each.is_shard(query.dim() - 2) for each in placements):
        return "query is a DTensor that is sharded over its tokens"
    if not (query.is_cuda and _has_gpu) or query.dtype is torch.float64:
        if query.is_cpu or query.is_meta:
            return None
        return f"attentile has no kernel for {query.dtype} on {query.device.type}"
    if query.size(-1) <= _TRAINED_FEATURES and value.size(-1) <= _TRAINED_FEATURES:
        return None
    tensors = [x for x in (query, key, value, *others, *keywords.values()) if isinstance(x, Tensor)]
    limit = _TRAINED_FEATURES if torch.is_grad_enabled() and needs_gradient(tensors) else _FEATURES
    features = max(query.size(-1), value.size(-1))
    return None if features <= limit else f"there are {features} features; the limit is {limit}"
