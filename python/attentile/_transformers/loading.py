"""Reviews each model that asks for attentile, and refuses one that would never call it.

transformers lets any model load with any registered name, and has no hook for a check. So three
public methods of PreTrainedModel are wrapped; they do nothing more for other implementations.
"""

import functools
import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.nn import Module
from transformers import PreTrainedModel

from attentile._errors import UnsupportedError
from attentile._transformers import NAMES
from attentile._transformers.indexers import keep_lists
from attentile._transformers.layer_code import calls_interface
from attentile._transformers.packing import tell_layers_of_documents
from attentile._transformers.recurrent import is_recurrent, route_to_attentile


class Place(NamedTuple):
    """What a layer cannot tell from its arguments."""

    # True in a model of text, and False in a tower (for images, say) of a model that takes text.
    reads_text: bool | None = None
    # Eager attention ignores is_causal, so a model that has run on nothing else may have it wrong.
    flags_are_reliable: bool = True


_UNKNOWN_PLACE = Place()

# For each class of config, whether all its models so far are written for sdpa's masks.
_bool_masks: dict[type, bool] = {}


def place_of(layer: Module) -> Place:
    return getattr(layer, "attentile_place", _UNKNOWN_PLACE)


def expects_bool_masks(config: object) -> bool:
    """Otherwise the model gets eager attention's additive mask, which every model takes."""
    return _bool_masks.get(type(config), False)


@functools.cache
def review_models_as_they_load() -> None:
    choose = PreTrainedModel.get_correct_attn_implementation
    finish: Callable[..., None] = PreTrainedModel.post_init
    change = PreTrainedModel.set_attn_implementation

    @functools.wraps(choose)
    def get_correct_attn_implementation(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        if chosen in NAMES:
            _complete_class_tables(type(model), chosen)
        return chosen

    @functools.wraps(finish)
    def post_init(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        finish(model, *args, **kwargs)
        if _parts_that_ask(model) and not _is_part_of_another(model):
            _review(model)

    @functools.wraps(change)
    def set_attn_implementation(
        model: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any
    ) -> None:
        if _asks(attn_implementation) and not _would_call_us(model):
            raise _refusal(model)
        change(model, attn_implementation, *args, **kwargs)
        if _asks(attn_implementation) and _parts_that_ask(model):
            _review(model)

    for wrapper in (get_correct_attn_implementation, post_init, set_attn_implementation):
        setattr(PreTrainedModel, wrapper.__name__, wrapper)


def _complete_class_tables(model: type, name: str) -> None:
    """Some layers are looked up by the implementation's name. They keep their usual class."""
    for base in model.__mro__:
        for table in list(getattr(sys.modules.get(base.__module__), "__dict__", {}).values()):
            if type(table) is dict and isinstance(table.get("eager"), type):
                table.setdefault(name, table.get("sdpa", table["eager"]))


def _review(model: PreTrainedModel) -> None:
    parts = _parts_that_ask(model)
    idle = [part for part in parts if not _uses_interface(part)]
    if not any(map(_would_call_us, parts)):
        raise _refusal(parts[0])

    for part in parts:
        kind = type(part.config)
        takes_bool = part._supports_sdpa and part not in idle
        _bool_masks[kind] = takes_bool and _bool_masks.get(kind, True)
    for layer, owner in _layers(model, model):
        route_to_attentile(layer, owner.config)
        if attends := calls_interface(type(layer)):
            keep_lists(layer)
            layer.attentile_place = _place(owner, model)  # type: ignore[assignment]
        if (attends or is_recurrent(type(layer))) and _takes_text(owner):
            tell_layers_of_documents(owner)

    if attending := [part for part in idle if _has_attention(part)]:
        warnings.warn(
            f"attentile: in {type(model).__name__}, {_names(attending)} does not use transformers' "
            "attention interface, and keeps its own attention",
            stacklevel=3,
        )


def _place(owner: PreTrainedModel, whole: PreTrainedModel) -> Place:
    reads_text = None
    if _takes_text(owner) and not owner.config.sub_configs:
        reads_text = True
    elif _takes_text(whole) and not _takes_text(owner):
        reads_text = False
    # Remote code and notebooks often leave these flags unset, and rely on is_causal all the same.
    shipped = type(owner).__module__.startswith("transformers.")
    return Place(reads_text, not shipped or owner._supports_sdpa or owner._supports_flash_attn)


def _refusal(model: PreTrainedModel) -> UnsupportedError:
    return UnsupportedError(
        f"attentile: no layer of {type(model).__name__} uses transformers' attention interface, "
        "so it would never call attentile; choose another attn_implementation"
    )


def _names(models: list[PreTrainedModel]) -> str:
    return " and ".join(dict.fromkeys(type(each).__name__ for each in models))


def _asks(request: object) -> bool:
    return any(map(_asks, request.values())) if isinstance(request, dict) else request in NAMES


def _parts_that_ask(model: PreTrainedModel) -> list[PreTrainedModel]:
    parts = (each for each in model.modules() if isinstance(each, PreTrainedModel))
    return [part for part in parts if part.config._attn_implementation in NAMES]


def _is_part_of_another(model: PreTrainedModel) -> bool:
    """Whether another model's constructor is building this one, and will review the whole."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    builders = (each.f_locals.get("self") for each in frames if each.f_code.co_name == "__init__")
    return any(isinstance(each, PreTrainedModel) and each is not model for each in builders)


def _uses_interface(model: Module) -> bool:
    return any(calls_interface(type(each)) for each in model.modules())


def _would_call_us(model: Module) -> bool:
    return _uses_interface(model) or any(is_recurrent(type(each)) for each in model.modules())


def _has_attention(model: Module) -> bool:
    kinds = {type(each) for each in model.modules()}
    return any("Attention" in kind.__name__ and not is_recurrent(kind) for kind in kinds)


def _takes_text(model: PreTrainedModel) -> bool:
    return any(name.endswith("input_ids") for name in inspect.signature(model.forward).parameters)


def _layers(module: Module, owner: PreTrainedModel) -> Iterator[tuple[Module, PreTrainedModel]]:
    """Each module, with the innermost model that holds it."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    yield module, owner
    for child in module.children():
        yield from _layers(child, owner)
