"""The linear attention of pytorch-fast-transformers. Tensors are `[N, L, H, E]`.

The masks are that library's objects, or anything with the same attributes, or None.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._errors import ArgumentError
from attentile._layout import wide_type
from attentile._linear.function import causal_dot_product, linear_attention

__all__ = [
    "CausalLinearAttention",
    "LinearAttention",
    "RecurrentLinearAttention",
    "causal_dot_product",
]


class _Normalized(torch.nn.Module):
    """`feature_map` is a factory of the original's feature maps. The default, elu + 1, is fused.

    `event_dispatcher` is accepted and unused, as these classes send no event.
    """

    def __init__(
        self,
        query_dimensions: int,
        feature_map: Callable[[int], Any] | None = None,
        eps: float = 1e-6,
        event_dispatcher: Any = "",
    ) -> None:
        super().__init__()
        self.feature_map = feature_map(query_dimensions) if feature_map else None
        self.eps = eps

    def _mapped(self, queries: Tensor, keys: Tensor, redraw: bool = True) -> tuple[Tensor, Tensor]:
        if self.feature_map is None:
            return queries, keys
        if redraw:
            self.feature_map.new_feature_map(queries.device)
        return self.feature_map.forward_queries(queries), self.feature_map.forward_keys(keys)

    def _attend(self, *tensors: Tensor, **options: Any) -> Any:
        """Takes `[N, L, H, E]`, and gives what linear_attention does."""
        q, k, v = (each.transpose(1, 2) for each in tensors)
        if self.feature_map is None:
            options["feature_map"] = "elu+1"
        return linear_attention(q, k, v, normalize=True, eps=self.eps, **options)


class _OverSequences(_Normalized):
    _causal: bool

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: Any = None,
        query_lengths: Any = None,
        key_lengths: Any = None,
    ) -> Tensor:
        causal, key_mask = self._causal, key_lengths
        expected = "lower triangular" if causal else "all ones"
        if attn_mask is not None and not getattr(attn_mask, expected.replace(" ", "_")):
            raise ArgumentError(f"{type(self).__name__}: attn_mask must be {expected}")
        queries, keys = self._mapped(queries, keys)
        lengths = None
        if type(key_mask).__name__ == "FullMask":  # any keys may be hidden, not just the last
            hidden = ~key_mask.bool_matrix.to(keys.device)[:, :, None, None]
            keys = keys.masked_fill(hidden, -torch.inf if self.feature_map is None else 0)
        elif key_mask is not None:
            lengths = key_mask if isinstance(key_mask, Tensor) else key_mask.lengths
            lengths = lengths.to(keys.device)
        if causal and (count := queries.shape[1]) != keys.shape[1]:
            # The first query meets the first key, so keys are cut or padded at their end.
            given = keys.shape[1]
            keys, values = (
                torch.nn.functional.pad(each, (0, 0, 0, 0, 0, count - each.shape[1]))
                for each in (keys, values)
            )
            lengths = keys.new_full((), given, dtype=torch.int64) if lengths is None else lengths
            lengths = lengths.clamp(max=count)
        out: Tensor = self._attend(queries, keys, values, causal=causal, key_lengths=lengths)
        return out.transpose(1, 2).contiguous()


class CausalLinearAttention(_OverSequences):
    """Each query attends to the keys up to its own position."""

    _causal = True


class LinearAttention(_OverSequences):
    """Each query attends to all the keys."""

    _causal = False


class RecurrentLinearAttention(_Normalized):
    """One token `[N, H, E]` a call. The state `[S, Z]` is `[N, H, E, M]` and `[N, H, E]`.

    Unlike the original, it never changes the given state, and keeps it in at least float32.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        state: Sequence[Tensor] | None = None,
        memory: Sequence[Tensor] | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        if memory is not None:
            warnings.warn("memory is deprecated; use state", DeprecationWarning, stacklevel=2)
            state = memory if state is None else state
        query, key = self._mapped(query, key, redraw=state is None)
        if state is not None:
            if len(state[0]) != len(query):
                raise ArgumentError(
                    f"RecurrentLinearAttention: the batch size changed from {len(state[0])} to "
                    f"{len(query)}"
                )
            state = [each.to(wide_type(query.dtype)) for each in state]
        tokens = (each[:, None] for each in (query, key, value))
        out, final = self._attend(*tokens, causal=True, initial_state=state, return_state=True)
        return out[:, :, 0], list(final)
