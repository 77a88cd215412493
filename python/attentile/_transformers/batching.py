"""Makes transformers' continuous batching run on attentile.

Its manager knows only a few implementations by name, and refuses or replaces the others. So some of
its methods are wrapped; they do nothing more for other implementations.
"""

import copy
import functools
import sys
from typing import Any

import torch
from torch import Tensor
from transformers.generation import continuous_batching
from transformers.generation.continuous_batching import initialization, input_outputs

from attentile._errors import UnsupportedError
from attentile._transformers import NAMES
from attentile._transformers.paged_step import PagedStep
from attentile._transformers.recurrent import is_recurrent


@functools.cache
def serve_continuous_batching() -> None:
    manager: Any = continuous_batching.ContinuousBatchingManager
    cache: Any = continuous_batching.PagedAttentionCache
    start, switch, gather = manager.__init__, manager.switch_to_cb_friendly_attn, cache.update

    @functools.wraps(start)
    def __init__(
        self: Any,
        model: Any,
        generation_config: Any,
        continuous_batching_config: Any,
        workload_hints: Any = None,
    ) -> None:
        if model.config._attn_implementation not in NAMES:
            start(self, model, generation_config, continuous_batching_config, workload_hints)
            return
        if any(is_recurrent(type(each)) for each in model.modules()):
            raise _refusal(model, "has recurrent layers, whose states are not kept")
        config = _with_graphs(continuous_batching_config, model)
        config.max_blocks_per_request = 0  # or it warns that only flash-attn takes a table of pages
        start(self, model, generation_config, config, workload_hints)
        _prepare(model)
        pages = _pages_for_each_request(continuous_batching_config, workload_hints, model)
        self.continuous_batching_config.max_blocks_per_request = pages

    @functools.wraps(switch)
    def switch_to_cb_friendly_attn(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation not in NAMES:
            switch(self, model, *args, **kwargs)
        elif hasattr(self, "model"):  # a manager that was kept may have begun with another
            _prepare(model)

    @functools.wraps(gather)
    def update(
        self: Any, key_states: Tensor, value_states: Tensor, *args: Any, **named: Any
    ) -> Any:
        given = dict(zip(("layer_idx", "kwargs"), args, strict=False)) | named
        keywords = given.get("kwargs")
        step = keywords.get("attentile_step") if isinstance(keywords, dict) else None
        if step is not None:
            step.updated_layer = given["layer_idx"]
            if step.in_place:
                return key_states, value_states
        return gather(self, key_states, value_states, *args, **named)

    manager.__init__, manager.switch_to_cb_friendly_attn = __init__, switch_to_cb_friendly_attn
    cache.update = update
    _wait_for_cleared_inputs()

    # transformers 5.17 sets memory aside for masks, unless it takes the model for flash-attn's.
    sizing = vars(sys.modules[cache.__module__])
    if is_flash := sizing.get("is_flash_attention_requested"):
        sizing["is_flash_attention_requested"] = lambda config, *args, **kwargs: (
            config._attn_implementation in NAMES or is_flash(config, *args, **kwargs)
        )


def _wait_for_cleared_inputs() -> None:
    """transformers 5.17 clears its inputs on one stream, and fills them on another without waiting.

    On a busy card the first step could then run on zeros.
    """
    inputs: Any = input_outputs.ContinuousBatchingIOs
    clear = inputs._reset_static_tensors

    @functools.wraps(clear)
    def _reset_static_tensors(self: Any, full_reset: bool = False) -> None:
        clear(self, full_reset=full_reset)
        if full_reset and self.device.type == "cuda" and self.config._attn_implementation in NAMES:
            torch.cuda.current_stream(self.device).synchronize()

    inputs._reset_static_tensors = _reset_static_tensors


def _prepare(model: Any) -> None:
    if hasattr(model, "attentile_in_place"):
        return
    probe, token = _Probe(), torch.zeros(1, 1, dtype=torch.long, device=model.device)
    with torch.no_grad():
        given = {"input_ids": token, "position_ids": token, "cache": probe, "use_cache": False}
        model(**_with_step(given, probe))
    if not probe.unchanged:
        raise _refusal(model, "does not hand its keywords on to its attention function")
    model.attentile_in_place = all(probe.unchanged) or not probe.updated
    model.register_forward_pre_hook(_begin_step, with_kwargs=True)


def _refusal(model: Any, reason: str) -> UnsupportedError:
    name = type(model).__name__
    return UnsupportedError(f"attentile: {name} {reason} in continuous batching; use generate")


class _Probe:
    """Stands for a cache and a step, to see whether layers attend to just what the cache returns.

    Those that first expand it, as latent attention does, need their whole contexts gathered.
    """

    def __init__(self) -> None:
        self.updated = False  # in some releases only the attention function updates the cache
        self.unchanged: list[bool] = []
        self._returned: tuple[Tensor, Tensor] | None = None

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.updated, self._returned = True, (key, value)
        return key, value

    def attend(self, _: Any, q: Tensor, k: Tensor, v: Tensor, **__: Any) -> Tensor:
        returned, self._returned = self._returned, None
        self.unchanged.append(returned is not None and returned[0] is k and returned[1] is v)
        return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[-1])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin_step(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "read_index" not in kwargs or model.config._attn_implementation not in NAMES:
        return None
    return args, _with_step(kwargs, PagedStep(kwargs, model.attentile_in_place))


def _with_step(kwargs: dict[str, Any], step: object) -> dict[str, Any]:
    # The step's offsets say who sees whom. A model that is given a 4-D mask makes none.
    no_mask = kwargs["input_ids"].new_empty(1, 1, 0, 0, dtype=torch.bool)
    return kwargs | {"attentile_step": step, "attention_mask": no_mask}


def _with_graphs(config: Any, model: Any) -> Any:
    """A copy with the defaults that flash-attn gets, since attentile needs no mask either."""
    config = copy.deepcopy(config)
    if config.use_cuda_graph is None:
        compiled = [config.varlen_compile_config, config.decode_compile_config]
        compiled.append(getattr(model.config, "compile_config", None))
        if not any(compiled) and _can_be_captured(model):
            config.use_cuda_graph = True
    if config.use_async_batching is None:
        config.use_async_batching = model.device.type == "cuda" and any(config.cuda_graph_booleans)
    return config


def _can_be_captured(model: Any) -> bool:
    """Most ways to run a mixture of experts wait for the device, as do some rotary embeddings."""
    experts = getattr(model.config, "_experts_implementation", None)
    experts_wait = (experts, model.dtype) != ("grouped_mm", torch.bfloat16)
    for each in model.modules():
        rope = str(getattr(each, "rope_type", ""))
        if "dynamic" in rope or "longrope" in rope:
            return False
        if experts_wait and experts != "batched_mm" and "Experts" in type(each).__name__:
            return False
    return {each.device for each in model.parameters()} == {model.device} and (
        model.device.type == "cuda" and model.dtype != torch.float64
    )


def _pages_for_each_request(config: Any, hints: Any, model: Any) -> int:
    """A table of pages spares the host listing every slot while all requests are decoding."""
    text = model.config.get_text_config()
    types = getattr(text, "layer_types", None)
    has_rings = "sliding_attention" in types if types else getattr(text, "sliding_window", None)
    if has_rings or not model.attentile_in_place:
        return 0
    resolved = copy.deepcopy(config)
    initialization.resolve_using_hints(resolved, hints)
    initialization.resolve_without_hints(resolved)
    return int(resolved.max_blocks_per_request)
