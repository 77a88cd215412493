"""Batches of packed documents: recognising them, and keeping each query to its own."""

import torch
from torch import Tensor

from attentile._transformers.visibility import CAUSAL, UNBOUNDED, Documents, Visibility


def with_documents(visibility: Visibility) -> Visibility:
    """Notes the documents, if self-attention's key ranges say only that a row holds several."""
    window, ranges, mask, bias, *_ = visibility
    if ranges is None or window != UNBOUNDED or mask is not None or bias is not None:
        return visibility
    first, end = ranges[:, 0].unbind(-1)
    position = torch.arange(first.shape[1], device=first.device)
    starts = first == position
    reach = (position - first).max()
    own_start = torch.where(starts, position, 0).cummax(-1).values
    fits = ((end == position + 1) & (first == torch.maximum(own_start, position - reach))).all()
    facts = [fits & starts[:, 1:].any(), reach, (position - own_start).max() + 1]
    packed, farthest, longest = torch.stack(facts).tolist()
    if not packed:
        return visibility
    offsets = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten()
    return visibility._replace(documents=Documents(offsets.int(), longest, farthest))


def separate_at_starts(visibility: Visibility, starts: Tensor) -> Visibility:
    """Keeps each query of self-attention between the `[B, L]` starts on either side of it."""
    tokens = starts.shape[1]
    token = torch.arange(tokens, device=starts.device)
    first = torch.where(starts, token, 0).cummax(-1).values
    if visibility.window == CAUSAL:
        visibility, end = visibility._replace(window=UNBOUNDED), token + 1
    else:
        next_start = torch.where(starts, token, tokens)[:, 1:]
        next_start = torch.nn.functional.pad(next_start, (0, 1), value=tokens)
        end = next_start.flip(-1).cummin(-1).values.flip(-1)
    return visibility.within(first[:, None], end[..., None, :])


def separate_at_offsets(
    visibility: Visibility, query: Tensor, key: Tensor, offsets: tuple[Tensor, Tensor], ours: bool
) -> Visibility:
    """Keeps each query to its own document. The offsets count tokens through the whole batch.

    Unless they are known to be `ours`, they hold only if they end where the queries and keys do.
    """
    batch, queries, keys, device = query.shape[0], query.shape[2], key.shape[2], query.device
    query_starts, key_starts = (each.to(device).long() for each in offsets)
    if not ours:
        fit = (query_starts[-1] == batch * queries) & (key_starts[-1] == batch * keys)
    token = torch.arange(batch * queries, device=device).view(batch, 1, queries)
    following = torch.searchsorted(query_starts, token, right=True)
    # Tokens past the last document get the empty range at its end.
    first = key_starts[following - 1]
    following = following.clamp(max=query_starts.shape[0] - 1)
    end = key_starts[following]

    row_start = torch.arange(batch, device=device).view(batch, 1, 1) * keys
    position = end - (query_starts[following] - token)
    if not ours:
        first, end = torch.where(fit, first, row_start), torch.where(fit, end, row_start + keys)
        position = torch.where(fit, position, end - queries + token % queries)

    left, right = visibility.window
    if left is not None:
        first = torch.maximum(first, position - left)
    if right is not None:
        end = torch.minimum(end, position + right + 1)
    return visibility._replace(window=UNBOUNDED).within(first - row_start, end - row_start)
