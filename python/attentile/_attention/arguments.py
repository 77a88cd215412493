"""The tensors and options of softmax attention's operators, in their order."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile._arguments import integer, pair, real
from attentile._errors import ArgumentTypeError
from attentile._explain import current_report
from attentile._storage import check_storage

_SEED_LIMIT = 1 << 62
INT32_MAX = (1 << 31) - 1


class Inputs(NamedTuple):
    """After these a packed call has cu_seqlens_q and cu_seqlens_k, and a sparse one indices."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    sinks: Tensor | None = None
    query_offsets: Tensor | None = None
    key_ranges: Tensor | None = None
    mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
    dropout_seed: Tensor | None = None


class CachedInputs(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    cache_lengths: Tensor
    k: Tensor | None = None
    v: Tensor | None = None
    page_table: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    query_offsets: Tensor | None = None
    key_ranges: Tensor | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


class Options(NamedTuple):
    """A packed call has max_seqlen_q and max_seqlen_k after these.

    A sparse one has the two sizes of a block. One over a cache has max_seqlen_q, and then k_scale
    and v_scale if those are numbers.
    """

    scale: float | None
    dropout_p: float
    causal: bool
    query_offset: int | None
    window_left: int | None = None
    window_right: int | None = None
    softcap: float = 0.0
    deterministic: bool | None = None
    return_lse: bool = False
    return_weights: bool = False
    batch_invariant: bool = False


DROPOUT_P, DETERMINISTIC, RETURN_LSE, RETURN_WEIGHTS = (
    Options._fields.index(name)
    for name in ("dropout_p", "deterministic", "return_lse", "return_weights")
)


def read_options(
    operation: str,
    /,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    query_offset: Any = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    deterministic: bool | None = None,
    return_lse: bool = False,
    return_weights: bool = False,
    batch_invariant: bool = False,
    **unknown: object,
) -> tuple[Tensor | None, tuple[Any, ...]]:
    """The query offset if it is a tensor, and the fields of Options, which is slow to build."""
    for name in unknown:
        raise ArgumentTypeError(f"{operation}: there is no option {name}")
    offsets = None
    if query_offset is not None and isinstance(query_offset, Tensor):
        offsets, query_offset = query_offset, None
    left, right = (None, None) if window is None else pair(operation, "window", window)
    return offsets, (
        None if scale is None else real(operation, "scale", scale),
        dropout_p if type(dropout_p) is float else real(operation, "dropout_p", dropout_p),
        bool(causal),
        None if query_offset is None else integer(operation, "query_offset", query_offset),
        None if left is None else integer(operation, "a side of window", left),
        None if right is None else integer(operation, "a side of window", right),
        0.0 if softcap is None else real(operation, "softcap", softcap),
        None if deterministic is None else bool(deterministic),
        bool(return_lse),
        bool(return_weights),
        bool(batch_invariant),
    )


def length_limit(operation: str, name: str, value: Any) -> int:
    """A bound such as max_seqlen_q, with 0 for none."""
    # Code written for flash-attn often passes lengths.max() as it is.
    if isinstance(value, Tensor) and value.dim() == 0 and value.dtype in (torch.int32, torch.int64):
        # It needs no range check, which a compiler could not make without knowing the value.
        return value.item()  # type: ignore[return-value]
    return 0 if value is None else integer(operation, name, value)


def draw_seed(q: object) -> Tensor | None:
    """Drawn on the device, so that checkpointing repeats it and each replay of a graph does not."""
    if not isinstance(q, Tensor):
        return None
    if current_report() is not None:  # explaining leaves the generator alone
        return torch.empty(1, dtype=torch.int64, device=q.device)
    return torch.randint(_SEED_LIMIT, (1,), device=q.device)


def as_int32(operation: str, name: str, positions: Any, k: Any) -> Any:
    """The kernels read int32, whose limits mean the same as any position past the keys."""
    if not (isinstance(positions, Tensor) and positions.dtype == torch.int64):
        return positions
    if not torch.compiler.is_compiling() and max(getattr(k, "shape", ()), default=0) > INT32_MAX:
        return positions  # for the library to refuse
    check_storage(operation, (name,), (positions,))
    return positions.clamp(-INT32_MAX, INT32_MAX).int()
