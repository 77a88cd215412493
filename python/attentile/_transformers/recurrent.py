"""Routes a hybrid model's delta-rule and Mamba-2 layers to attentile.

transformers has no interface for them: they call functions of their own module, with the keywords
that they were given. Those functions are wrapped, and act as before unless they get a keyword that
only the layers of a model that asks for attentile are given.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attentile._transformers import NAMES
from attentile._transformers.layer_code import globals_named
from attentile._transformers.recurrent_functions import CONVOLUTIONS, RECURRENCES

_KEYWORD = "attentile_starts"
# In some releases a layer reaches the functions through these.
_HELPERS = ("mamba2_scan_forward", "causal_conv1d_forward")


def is_recurrent(layer: type) -> bool:
    return any(name in RECURRENCES or name == _HELPERS[0] for _, name in globals_named(layer))


def route_to_attentile(layer: torch.nn.Module, config: Any) -> None:
    """Covers the convolutions of any layer whose module has one of the recurrences."""
    kind: type = type(layer)
    modules = {
        module
        for module, name in globals_named(kind)
        if (name in RECURRENCES or name in CONVOLUTIONS or name in _HELPERS)
        and any(hasattr(sys.modules.get(module), each) for each in RECURRENCES)
    }
    if modules and not hasattr(layer, "attentile_route"):
        route = layer.attentile_route = _Route(config, sorted(modules))  # type: ignore[assignment]
        layer.register_forward_pre_hook(route.add_keyword, with_kwargs=True)


class _Route:
    def __init__(self, config: Any, modules: list[str]) -> None:
        self.__setstate__({"config": config, "modules": modules})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A model may be unpickled in a process that has wrapped nothing yet."""
        self.config, self.modules = state["config"], state["modules"]
        for module in self.modules:
            _wrap_functions(module)

    def add_keyword(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.config._attn_implementation not in NAMES:
            return None
        hidden_states = args[0] if args else kwargs["hidden_states"]
        return args, kwargs | {_KEYWORD: _starts(hidden_states, kwargs)}


def _starts(hidden_states: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
    """Where a row's second and later documents start, as bool `[B or 1, L]`."""
    batch, tokens = hidden_states.shape[:2]
    offsets, numbers = kwargs.get("cu_seq_lens_q"), kwargs.get("seq_idx")
    if tokens < 2:
        return None
    if offsets is not None:
        starts = hidden_states.new_zeros(batch * tokens + 1, dtype=torch.bool)
        offsets = offsets.to(starts.device).long().clamp(0, batch * tokens)
        later = starts.index_fill(0, offsets, True)[:-1].view(batch, tokens)[:, 1:]
    elif numbers is not None:
        later = numbers.diff(dim=-1) != 0
    elif kwargs.get("attentile_packing") is not None:
        later = kwargs["attentile_packing"].starts[:, 1:]
    else:
        return None
    return torch.nn.functional.pad(later.to(hidden_states.device), (1, 0))


@functools.cache
def _wrap_functions(module: str) -> None:
    names = vars(sys.modules[module])
    for name, ours in (RECURRENCES | CONVOLUTIONS).items():
        theirs = names.get(name)
        if isinstance(theirs, torch.nn.Module):
            # The package `kernels` gives each function a class, and finds that by the function's
            # name when it unpickles a model. So the object must stay.
            kind: Any = type(theirs)
            kind.__call__ = _either(ours, kind.__call__, bound=1)
        elif theirs is not None:
            names[name] = _either(ours, theirs, bound=0)


def _either(ours: Callable[..., Any], theirs: Callable[..., Any], bound: int) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _KEYWORD not in kwargs:
            return theirs(*args, **kwargs)
        return ours(kwargs.pop(_KEYWORD), *args[bound:], **kwargs)

    return call
