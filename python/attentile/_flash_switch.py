"""attentile as an implementation of PyTorch's flash attention operators.

PyTorch fixes their arguments, and the shapes and strides of their results. On a GPU, causal
attention aligns the last query with the last key, and on the CPU the first with the first.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import needs_gradient
from attentile._attention.arguments import Inputs, Options, draw_seed
from attentile._attention.cached import attention_with_cache
from attentile._attention.jagged import for_gaps_too, with_gaps
from attentile._attention.operations import (
    DENSE,
    DENSE_BACKWARD,
    PACKED,
    PACKED_BACKWARD,
    row_stats_of,
)
from attentile._errors import UnsupportedError
from attentile._recurrence import without_autocast

_NAME = "the flash attention implementation 'attentile'"
_CACHED_OPTIONS = ("scale", "dropout_p", "causal", "return_lse", "batch_invariant")


def _options(
    dropout_p: float,
    causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    num_splits: int | None = None,
    **others: Any,
) -> Options:
    for name in [name for name, value in others.items() if value is not None]:
        raise UnsupportedError(f"{_NAME}: {name} is not supported")
    left, right = (None if x is None or x < 0 else x for x in (window_size_left, window_size_right))
    options = Options(scale, dropout_p, causal, None, left, right, return_lse=True)
    return options._replace(batch_invariant=True) if num_splits == 1 else options


def _like(x: Tensor, model: Tensor) -> Tensor:
    """Our results have the strides of `empty_like`, unless their model broadcasts."""
    return torch.empty_like(model).copy_(x) if 0 in model.stride() and x.shape == model.shape else x


def _forward(inputs: Inputs, options: Options, packing: Sequence[Any] = ()) -> tuple[Tensor, ...]:
    """Gives out, lse and the random state. `packing` has both offsets and both bounds."""
    q = inputs.q
    state = torch.empty(2, dtype=torch.uint64, device=q.device)
    if options.dropout_p:
        inputs = inputs._replace(dropout_seed=draw_seed(q))
        state.view(torch.int64).copy_(inputs.dropout_seed)  # type: ignore[arg-type]
    with torch.no_grad(), without_autocast(q):  # PyTorch's operator has the derivative
        operation = PACKED if packing else DENSE
        out, lse = operation((*inputs, *packing[:2]), (*options, *packing[2:]))[:2]
    return out, lse, state


def _paged(inputs: Inputs, options: Options, cu_q: Any, max_q: int, *pages: Tensor) -> Any:
    """`pages` has the lengths and the table. `k` and `v` are `[pages, page_size, H, D]`."""
    with torch.no_grad(), without_autocast(inputs.q):
        return attention_with_cache(
            inputs.q,
            inputs.k.transpose(1, 2),
            inputs.v.transpose(1, 2),
            pages[0],
            page_table=pages[1],
            cu_seqlens_q=cu_q,
            max_seqlen_q=max_q,
            window=(options.window_left, options.window_right),
            alibi_slopes=inputs.alibi_slopes,
            **{name: getattr(options, name) for name in _CACHED_OPTIONS},
        )


def _backward(
    inputs: Inputs,
    options: Options,
    rows: Sequence[Tensor],
    state: Any,
    packing: Sequence[Any] = (),
    grad_lse: Tensor | None = None,
) -> list[Tensor]:
    """`rows` has out, lse and the gradient of out. Context parallelism passes those of all keys."""
    out, lse, grad_out = rows
    if options.dropout_p:
        inputs = inputs._replace(dropout_seed=state.view(torch.int64)[:1])
    tensors = (*inputs, *packing[:2], out, row_stats_of(lse), grad_out, grad_lse, None)
    given = (*options._replace(return_lse=False), *packing[2:], True)
    needed = [place < 3 for place in range(len(inputs))]
    backward = PACKED_BACKWARD if packing else DENSE_BACKWARD
    with torch.no_grad():
        return backward.gradients(tensors, given, needed)[:3]


def _packing(of_q: Tensor | None, of_k: Tensor | None, max_q: int, max_k: int) -> Sequence[Any]:
    return () if of_q is None else (of_q, None if of_k is of_q else of_k, max_q, max_k)


def _swapped(tensors: Sequence[Tensor], packing: Sequence[Any]) -> Sequence[Any]:
    """Between `[B, L, H, D]` and `[B, H, L, D]`."""
    return tensors if packing else [x.transpose(1, 2) for x in tensors]


def flash_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Any,
    cu_k: Any,
    max_q: int,
    max_k: int,
    dropout_p: float,
    causal: bool,
    return_debug_mask: bool,
    *,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    options = _options(dropout_p, causal, return_debug_mask=return_debug_mask or None, **keywords)
    packing = _packing(cu_q, cu_k, max_q, max_k)
    unsaved = any(x is not None for x in (seqused_k, alibi_slopes, block_table))
    if unsaved and torch.is_grad_enabled() and needs_gradient((q, k, v)):
        raise UnsupportedError(
            f"{_NAME}: an input needs a gradient, but PyTorch's backward operator is given "
            "none of seqused_k, alibi_slopes and block_table"
        )
    inputs = Inputs(*_swapped((q, k, v), packing))._replace(alibi_slopes=alibi_slopes)
    if block_table is not None:
        if not packing:
            raise UnsupportedError(f"{_NAME}: block_table is not supported without cum_seq_q")
        lengths = cu_k.diff() if seqused_k is None else seqused_k
        out, lse = _paged(inputs, options, cu_q, max_q, lengths, block_table)
        state = q.new_empty(2, dtype=torch.uint64)
    else:
        if packing and seqused_k is not None:
            packing = (with_gaps(cu_q, None), with_gaps(cu_k, seqused_k), max_q, 0)
            inputs = inputs._replace(alibi_slopes=for_gaps_too(alibi_slopes, 2))
        out, lse, state = _forward(inputs, options, packing)
    return _like(_swapped([out], packing)[0], q), lse, state, state.new_empty(()), q.new_empty(0)


def flash_forward_into(out: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    found, lse, *_ = flash_forward(*arguments, **keywords)
    out.copy_(found)
    return lse


def flash_backward(*arguments: Any, grad_logsumexp: Any = None, **keywords: Any) -> Any:
    grad_out, q, k, v, out, lse, *bounds, dropout_p, causal, state, _ = arguments
    packing = _packing(*bounds)
    *qkv, out, grad_out = _swapped((q, k, v, out, grad_out), packing)
    options = _options(dropout_p, causal, **keywords)
    found = _backward(Inputs(*qkv), options, (out, lse, grad_out), state, packing, grad_logsumexp)
    return tuple(map(_like, _swapped(found, packing), (q, k, v)))


def sdpa_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    causal: bool = False,
    return_debug_mask: bool = False,
    **keywords: Any,
) -> tuple[Any, ...]:
    options = _options(dropout_p, causal, return_debug_mask=return_debug_mask or None, **keywords)
    out, lse, state = _forward(Inputs(q, k, v), options)
    sizes = q.shape[2], k.shape[2]
    return _like(out, q), lse, None, None, *sizes, state, state.new_empty(()), q.new_empty(0)


def sdpa_backward(*arguments: Any, **keywords: Any) -> tuple[Tensor, ...]:
    grad_out, q, k, v, out, lse, *_, dropout_p, causal, state, _ = arguments
    options = _options(dropout_p, causal, **keywords)
    found = _backward(Inputs(q, k, v), options, (out, lse, grad_out), state)
    return tuple(map(_like, found, (q, k, v)))


def _cpu_options(dropout_p: float, causal: bool, keywords: dict[str, Any]) -> Options:
    """The operator has no place for a random state."""
    return _options(0.0, causal, dropout=dropout_p or None, **keywords)._replace(query_offset=0)


def _token_major(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _cpu_bias(mask: Tensor | None, q: Tensor) -> Tensor | None:
    return mask.double() if mask is not None and q.dtype == torch.float64 else mask


def cpu_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor]:
    options = _cpu_options(dropout_p, causal, keywords)
    out, lse, _ = _forward(Inputs(q, k, v, _cpu_bias(attn_mask, q)), options)
    return _like(out, q), _token_major(lse)


def cpu_backward(*arguments: Any, attn_mask: Tensor | None = None, **keywords: Any) -> Any:
    grad_out, q, k, v, out, lse, dropout_p, causal = arguments
    options = _cpu_options(dropout_p, causal, keywords)
    found = _backward(Inputs(q, k, v, _cpu_bias(attn_mask, q)), options, (out, lse, grad_out), None)
    return tuple(map(_token_major, found))


_KERNELS: tuple[tuple[str, Any, Sequence[str]], ...] = (
    ("_flash_attention_forward", flash_forward, ("CUDA", "CPU")),
    ("_flash_attention_forward_no_dropout_inplace", flash_forward_into, ("CUDA", "CPU")),
    ("_flash_attention_backward", flash_backward, ("CUDA", "CPU")),
    ("_scaled_dot_product_flash_attention", sdpa_forward, ("CUDA", "CPU")),
    ("_scaled_dot_product_flash_attention_backward", sdpa_backward, ("CUDA", "CPU")),
    ("_scaled_dot_product_flash_attention_for_cpu", cpu_forward, ("CPU",)),
    ("_scaled_dot_product_flash_attention_for_cpu_backward", cpu_backward, ("CPU",)),
)


class Activation:
    """PyTorch makes one to switch attentile on, and removes it to switch back."""

    def __init__(self) -> None:
        self._library: Any = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel, devices in _KERNELS:
                for device in devices if hasattr(torch.ops.aten, name) else ():
                    self._library.impl(name, kernel, device)
        # On Hopper, PyTorch would otherwise prefer cuDNN to any flash attention.
        self._had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)

    def remove(self) -> None:
        self._library = None  # its kernels go with it
        torch.backends.cuda.enable_cudnn_sdp(self._had_cudnn)
