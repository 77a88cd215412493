"""The function that a transformers attention layer calls."""

from typing import Any

import torch
from torch import Tensor

from attentile._attention.dense import attention
from attentile._attention.packed import attention_varlen
from attentile._attention.sparse import attention as sparse_attention
from attentile._errors import ArgumentError, UnsupportedError
from attentile._transformers.documents import separate_at_offsets
from attentile._transformers.layer_code import only_forwards
from attentile._transformers.lazy_mask import LazyMask
from attentile._transformers.loading import place_of
from attentile._transformers.packing import Packing
from attentile._transformers.paged_step import PagedStep
from attentile._transformers.selection import Selection, block_size_of
from attentile._transformers.visibility import CAUSAL, UNBOUNDED, Visibility, read_mask

# A layer may have its own use for these, but they do not change attention.
_HARMLESS = frozenset(
    {
        "cache",
        "cache_position",
        "encoder_hidden_states",
        "max_length_k",
        "max_length_q",
        "past_key_values",
        "position_embeddings",
        "position_ids",
        "seq_idx",
    }
)


def layer_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    attentile_packing: Packing | None = None,
    attentile_step: PagedStep | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    output_attentions: bool | None = False,
    deterministic: bool | None = None,
    **extras: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes `[B, H, tokens, D]`. Returns `[B, L, H, Dv]`, and the weights if they are asked for."""
    for name, extra in extras.items():
        harmless = extra is None or isinstance(extra, bool) or name in _HARMLESS
        if not (harmless or only_forwards(type(module), name)):
            raise _unsupported(module, name)
    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap,
        "sinks": _readable(s_aux, query),
    }
    if attentile_step is not None:
        others = {"sinks": sinks, "position_bias": position_bias, "indices": indices}
        others["block_indices"] = block_indices
        if attention_mask is not None and attention_mask.numel():
            others["a mask of its own"] = attention_mask
        for name in (name for name, each in others.items() if each is not None):
            raise _unsupported(module, f"{name} in continuous batching")
        return attentile_step.attend(module, query, key, value, **options), None
    if (cu_seq_lens_q is None) != (cu_seq_lens_k is None):
        raise ArgumentError("attentile: cu_seq_lens_q and cu_seq_lens_k must come together")

    # A mask is the authority: some models have their window nowhere else, and some widen it there.
    if isinstance(attention_mask, LazyMask):
        visible = attention_mask.current_visibility()
    elif attention_mask is not None:
        visible = read_mask(attention_mask, type(module).__name__)
    elif not place_of(module).flags_are_reliable:
        visible = Visibility()
    else:
        reach = None if sliding_window is None else sliding_window - 1
        visible = Visibility((reach, 0 if _is_causal(module, is_causal) else reach))

    offsets, about_this_layer, keys = None, False, key.shape[2]
    # Models hand their keywords to every layer, so the text's documents reach other layers too.
    if cu_seq_lens_q is not None or attentile_packing is not None:
        reads_text, causal = place_of(module).reads_text, _is_causal(module, is_causal)
        about_this_layer = causal or (reads_text is True and query.shape[2] == keys)
        if reads_text is not False and cu_seq_lens_q is not None and cu_seq_lens_k is not None:
            offsets = cu_seq_lens_q, cu_seq_lens_k
        elif reads_text is not False and attentile_packing is not None and about_this_layer:
            lazy = isinstance(attention_mask, LazyMask) and visible.selection is None
            visible = attentile_packing.separate(visible, query, keys, causal, shared=lazy)

    heads = query.shape[1]
    if visible.selection is None:  # or else the model has made its mask from these same lists
        if indices is not None:
            visible = visible.among(Selection.of(indices))
        if block_indices is not None:
            if attention_mask is None:
                raise _unsupported(module, "block_indices without a mask")
            blocks = Selection.of(block_indices, block_size_of(module))
            visible = visible.without_lists(heads, keys).among(blocks)

    options["deterministic"] = deterministic or None
    plain = position_bias is None and sinks is None and not output_attentions
    if visible.selection is not None:
        if offsets:
            visible = separate_at_offsets(visible, query, key, offsets, about_this_layer)
            offsets = None
        if plain and not dropout and _takes_lists(visible, query, key):
            return _listed(query, key, value, visible, options), None
        visible = visible.without_lists(heads, keys)

    options["dropout_p"] = dropout
    window, ranges, mask, bias, documents, _ = visible
    if plain:
        if documents is not None and all(documents.start_at(each) for each in offsets or ()):
            options |= {"max_seqlen_q": documents.longest, "max_seqlen_k": documents.longest}
            options["window"] = (documents.reach, 0)
            return _packed(query, key, value, documents.offsets, documents.offsets, options), None
        if offsets and about_this_layer and ranges is None and mask is None and bias is None:
            return _packed(query, key, value, *offsets, options | {"window": window}), None
    if offsets:
        window, ranges, *_ = separate_at_offsets(visible, query, key, offsets, about_this_layer)
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias

    causal = window == CAUSAL  # which, said so, takes the shortest way to the kernel
    results = attention(
        query,
        key,
        value,
        causal=causal,
        window=None if causal or window == UNBOUNDED else window,
        key_ranges=ranges,
        mask=mask,
        bias=_readable(bias, query),
        return_lse=sinks is not None,
        return_weights=bool(output_attentions),
        **options,
    )
    if sinks is not None:
        out, weights = _with_query_sinks(sinks, *results)
    else:
        out, weights = results if output_attentions else (results, None)
    return out.transpose(1, 2).contiguous(), weights


def _unsupported(module: torch.nn.Module, argument: str) -> UnsupportedError:
    return UnsupportedError(
        f"attentile: {type(module).__name__} passes {argument} to its attention function, which "
        "may change the result and is not supported; choose another attn_implementation"
    )


def _is_causal(module: torch.nn.Module, is_causal: bool | None) -> bool:
    return bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)


def _packed(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, key_starts: Tensor, options: Any
) -> Tensor:
    q, k, v = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    out = attention_varlen(q, k, v, starts.to(q.device), key_starts.to(q.device), **options)
    return torch.unflatten(out, 0, (query.shape[0], query.shape[2])).contiguous()


def _takes_lists(visible: Visibility, query: Tensor, key: Tensor) -> bool:
    assert visible.selection is not None
    supported = visible.bias is None and visible.window in (CAUSAL, UNBOUNDED)
    return supported and visible.selection.beats_a_mask(query, key)


def _listed(query: Tensor, key: Tensor, value: Tensor, visible: Visibility, options: Any) -> Tensor:
    assert visible.selection is not None
    out: Tensor = sparse_attention(
        query,
        key,
        value,
        visible.selection.lists(key.shape[2]),
        block_size=(1, visible.selection.block_size),
        causal=visible.window == CAUSAL,
        key_ranges=visible.ranges,
        mask=visible.mask,
        **options,
    )
    return out.transpose(1, 2).contiguous()


def _with_query_sinks(
    sinks: Tensor, out: Tensor, lse: Tensor, weights: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The kernels take a sink for each head. One for each query, `[B, H, L, 1]`, scales its row."""
    share = torch.sigmoid(lse[..., None] - (sinks[:, None, None] if sinks.dim() == 1 else sinks))
    if weights is not None:
        weights = (weights * share).to(weights.dtype)
    return (out * share).to(out.dtype), weights


def _readable(tensor: Tensor | None, query: Tensor) -> Tensor | None:
    """The kernels take a bias or sinks in the query's type or in float32."""
    if tensor is None or tensor.dtype == query.dtype:
        return tensor
    return tensor.to(torch.promote_types(query.dtype, torch.float32))
