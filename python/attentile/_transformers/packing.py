"""Documents packed by `position_ids`.

transformers looks for them only when there is no cache and no attention mask, and many models give
the positions to neither their mask nor their layers. So they are also read as they enter a model.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, masking_utils
from transformers.utils.import_utils import is_tracing

from attentile._errors import UnsupportedError
from attentile._transformers import NAMES
from attentile._transformers.documents import separate_at_starts, with_documents
from attentile._transformers.layer_code import compresses_keys
from attentile._transformers.visibility import Visibility


class Packing:
    """The documents of one forward pass, which reach its layers as `attentile_packing`."""

    def __init__(self, starts: Tensor, has_cross_attention: bool) -> None:
        self.starts = starts
        self.has_cross_attention = has_cross_attention
        self._separated: dict[int, tuple[Visibility, Visibility]] = {}

    def separate(
        self, visible: Visibility, query: Tensor, keys: int, causal: bool, shared: bool
    ) -> Visibility:
        """Layers that have `shared` a mask share the result too, so it may wait for the device."""
        same_tokens = query.shape[2] == keys == self.starts.shape[1]
        may_be_cross_attention = self.has_cross_attention and not causal
        if visible.documents is not None or may_be_cross_attention or not same_tokens:
            return visible
        starts = self.starts.to(query.device).expand(query.shape[0], -1)
        if not shared or is_tracing(starts):
            return separate_at_starts(visible, starts)
        if id(visible) not in self._separated:
            separated = with_documents(separate_at_starts(visible, starts))
            self._separated[id(visible)] = visible, separated  # which keeps the id in use
        return self._separated[id(visible)][1]


def document_starts(positions: object, real: Tensor | None) -> Tensor | None:
    """Where a row's second and later documents start, as bool `[B, L]`, or None if nowhere.

    As in flash_attention_2, a document starts wherever the row returns to its lowest position.
    """
    if not isinstance(positions, Tensor) or positions.dim() != 2 or positions.shape[1] < 2:
        return None
    if real is None:
        real = torch.ones_like(positions, dtype=torch.bool)
    elif real.shape[1] == positions.shape[1]:
        real = real.to(positions.device, torch.bool)
    else:
        return None  # these tokens continue others
    lowest = torch.where(real, positions, positions.amax()).amin(-1, keepdim=True)
    # RoBERTa gives its padding token the lowest position, and then counts on where it left off.
    resumes = torch.nn.functional.pad((real & (positions > lowest + 1))[:, 1:], (0, 1))
    starts = real & (positions == lowest) & (real.cumsum(-1) > 1) & ~resumes
    return starts if is_tracing(starts) or starts.any() else None


def tell_layers_of_documents(model: PreTrainedModel) -> None:
    parameters = inspect.signature(model.forward).parameters
    forwards_keywords = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if forwards_keywords and not hasattr(model, "attentile_parameters"):
        model.attentile_parameters = tuple(parameters)  # type: ignore[assignment]
        model.register_forward_pre_hook(_add_packing, with_kwargs=True)
        if any(
            type(each).__name__.endswith("Compressor") and hasattr(each, "compress_rate")
            for each in model.modules()
        ):
            model.register_forward_pre_hook(_refuse_documents, with_kwargs=True)


def _refuse_documents(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """DeepSeek V4 shows each query the compressed keys from the row's start, whoever owns them."""
    if model.config._attn_implementation not in NAMES:
        return
    message = (
        f"attentile: {type(model).__name__} compresses keys across packed documents, so they would "
        "see each other; give each document a row of its own"
    )
    given = dict(zip(model.attentile_parameters, args, strict=False)) | kwargs
    packing, offsets = kwargs.get("attentile_packing"), kwargs.get("cu_seq_lens_q")
    if packing is not None and is_tracing(packing.starts):
        # A graph cannot raise, but it stops at an index that is out of range.
        starts = packing.starts
        packing.starts = starts[None].index_select(0, starts.any().long().view(1))[0]
    elif packing is not None or (offsets is not None and len(offsets) > _rows(given) + 1):
        raise UnsupportedError(message)


def _add_packing(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(model.attentile_parameters, args, strict=False)) | kwargs
    mask = given.get("attention_mask")
    # Whoever makes a 4-D mask has decided who sees whom, as in a tree of drafts.
    only_padding = mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)
    if not only_padding or model.config._attn_implementation not in NAMES:
        return None
    starts = document_starts(given.get("position_ids"), mask)
    if starts is None:
        return None
    if mask is None and "attention_mask" in model.attentile_parameters[len(args) :]:
        # Some models make no mask unless they are given one. In a graph it would have to be dense.
        ones = None if is_tracing(starts) else starts.new_ones(_rows(given), starts.shape[1]).long()
        kwargs = kwargs | {"attention_mask": ones}
    if compresses_keys(type(model)) and given.get("cu_seq_lens_q") is None:
        kwargs = kwargs | _offsets(starts, mask, _rows(given))
    packing = Packing(starts, given.get("encoder_hidden_states") is not None)
    return args, kwargs | {"attentile_packing": packing}


def _offsets(starts: Tensor, mask: Tensor | None, rows: int) -> dict[str, Tensor]:
    """Only these keep a model's choice of keys to a document, and only in one unpadded row."""
    if rows > 1 or is_tracing(starts) or not (mask is None or mask.all()):
        return {}
    bounds = torch.nn.functional.pad(starts[0, 1:], (1, 1), value=True)
    offsets = bounds.nonzero().flatten().int()
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}


def _rows(given: dict[str, Any]) -> int:
    """Positions may be one row for the whole batch."""
    names = ("input_ids", "inputs_embeds", "position_ids")
    return next(len(given[name]) for name in names if given.get(name) is not None)


@functools.cache
def put_documents_in_masks() -> None:
    """A model that picks keys by its mask, or attends in chunks, must find them there too."""
    prepare = masking_utils._preprocess_mask_arguments

    @functools.wraps(prepare)
    def prepare_with_documents(config: Any, *args: Any, **kwargs: Any) -> Any:
        prepared: Any = prepare(config, *args, **kwargs)
        if config._attn_implementation not in NAMES or len(args) < 4:
            return prepared
        finished, real, _, queries, keys, *offsets = prepared
        positions, has_looked = args[3], args[1] is None and args[2] is None
        if finished or has_looked or queries != keys or is_tracing(positions):
            return prepared
        starts = document_starts(positions, real)
        # Given documents, transformers measures windows and chunks as if there were no padding.
        if starts is None or starts.shape[1] != queries or not (real is None or real.all()):
            return prepared
        return finished, real, starts.cumsum(-1).expand(len(args[0]), -1), queries, keys, *offsets

    masking_utils._preprocess_mask_arguments = prepare_with_documents
