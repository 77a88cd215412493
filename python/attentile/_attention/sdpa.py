"""The drop-in for torch.nn.functional.scaled_dot_product_attention."""

import math
import re
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from attentile._arguments import MAX_RANK, check_tensors, is_causal_bias, is_jagged, real
from attentile._attention.arguments import draw_seed
from attentile._attention.plain import NOT_CAUSAL, TOP_LEFT, as_pytorch, attend
from attentile._errors import CALL_ERRORS, ArgumentError
from attentile._layout import broadcast_shape
from attentile._native.operation import FAILURES

_NAME = "scaled_dot_product_attention"
_PYTORCH_NAMES = {
    "attention": _NAME,
    "q": "query",
    "k": "key",
    "v": "value",
    "mask": "attn_mask",
    "bias": "attn_mask",
}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function of the same name, with the same meanings, on attentile's kernels.

    `is_causal` aligns the first query with the first key. Given together with `attn_mask`, both
    apply. Jagged nested tensors run as packed sequences.
    """
    try:
        if scale is not None:
            scale = real(_NAME, "scale", scale)
        if type(dropout_p) is not float:
            dropout_p = real(_NAME, "dropout_p", dropout_p)
        if (
            attn_mask is None
            and not dropout_p
            and _have_usual_shapes(query, key, value, enable_gqa)
        ):
            diagonal = TOP_LEFT if is_causal else NOT_CAUSAL
            return attend(query, key, value, None, None, scale, diagonal)
        return _attend(query, key, value, attn_mask, dropout_p, bool(is_causal), scale, enable_gqa)
    except FAILURES as error:
        given = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        if any(isinstance(each, torch.fx.Proxy) for each in given):  # symbolic_trace is at work
            keywords = {"scale": scale, "enable_gqa": enable_gqa}
            function = scaled_dot_product_attention
            traced: Tensor = handle_torch_function(function, given, *given[:6], **keywords)
            return traced
        if not isinstance(error, CALL_ERRORS):
            raise
        message = re.sub(r"\w+", lambda word: _PYTORCH_NAMES.get(word[0], word[0]), str(error))
        raise type(error)(message) from None


def _have_usual_shapes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    """Whether they are known at a glance to mean what they do to `attention`."""
    try:
        q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
        return len(q_shape) == len(k_shape) == len(v_shape) == 4 and (
            enable_gqa or q_shape[1] == k_shape[1] == v_shape[1]
        )
    except (AttributeError, RuntimeError):  # no tensor, or a nested one
        return False


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    offset, batch, fused = 0, None, True
    usual = _have_usual_shapes(q, k, v, enable_gqa) and (mask is None or type(mask) is Tensor)
    if not usual and is_jagged(q):
        if not enable_gqa and is_jagged(k) and is_jagged(v):
            _broadcast_heads(q.values(), k.values(), v.values())  # for its error
    elif not usual:
        dense_mask = None if is_causal_bias(mask) else mask
        check_tensors(_NAME, ("q", "k", "v", "mask"), (q, k, v, dense_mask), required=3)
        shapes = q.shape, k.shape, v.shape
        if not enable_gqa and not shapes[0][-3:-2] == shapes[1][-3:-2] == shapes[2][-3:-2]:
            q, fused = _broadcast_heads(q, k, v), False
        if mask is not dense_mask:
            # Beside is_causal, the diagonal that hides more is the one that counts.
            offset = _causal_bias_offset(mask, q, k)
            offset = min(offset, 0) if causal else offset
            mask, causal = None, True
        if max([len(shape) for shape in shapes]) > MAX_RANK:
            batch, fused = broadcast_shape(*[shape[:-3] for shape in shapes]), False
            q, k, v = (_flatten_batch(each, batch) for each in (q, k, v))
            mask = None if mask is None else _flatten_batch(mask, batch)

    bias, mask = (mask, None) if mask is not None and mask.is_floating_point() else (None, mask)
    if bias is not None and q.dtype is torch.float64 and bias.dtype is torch.float32:
        bias = bias.double()
    learns = bias is not None and bias.requires_grad
    if fused and offset == 0 and not (dropout_p or learns):
        return attend(q, k, v, bias, mask, scale, TOP_LEFT if causal else NOT_CAUSAL)
    out = as_pytorch(
        (q, k, v, bias, None, None, None, mask, None, draw_seed(q) if dropout_p else None),
        (scale, dropout_p, causal, offset, None, None, 0.0, None, False, False, False),
        fused and not (q.is_cpu and (dropout_p or learns)),
    )
    return out if batch is None else out.view(*batch, *out.shape[1:])


def _broadcast_heads(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Without enable_gqa the heads are one more batch axis, so a single query head broadcasts."""
    counts = [each.shape[-3] if each.dim() > 2 else 1 for each in (q, k, v)]
    (heads,) = broadcast_shape(*[(count,) for count in counts])
    if any(count != 1 and count != heads for count in counts):
        raise ArgumentError(
            f"{_NAME}: q has {counts[0]} heads, k has {counts[1]} and v has {counts[2]}; "
            "they must be equal or 1 unless enable_gqa is True"
        )
    return q.expand(*q.shape[:-3], heads, *q.shape[-2:]) if q.dim() > 1 else q


def _causal_bias_offset(bias: Any, q: Tensor, k: Tensor) -> int:
    queries, keys = (each.shape[-2] if each.dim() > 1 else 0 for each in (q, k))
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ArgumentError(
            f"{_NAME}: mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} "
            f"keys; there are {queries} and {keys}"
        )
    return keys - queries if bias.variant.name == "LOWER_RIGHT" else 0


def _flatten_batch(tensor: Tensor, batch: list[int]) -> Tensor:
    """Merges more batch axes than the library takes into one. It copies what broadcasts."""
    if tensor.dim() <= 3:
        return tensor
    inner = tensor.shape[-3:]
    return tensor.expand(*batch, *inner).reshape(math.prod(batch), *inner)
