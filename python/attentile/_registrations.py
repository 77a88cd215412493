"""Makes attentile known to PyTorch's own tools. Each part is imported only when it is used."""

import importlib
from typing import Any

import torch.nn.attention

from attentile._after_import import after_import


def _activate() -> Any:
    return importlib.import_module("attentile._flash_switch").Activation()


def register_with_pytorch() -> None:
    torch.nn.attention.register_flash_attention_impl("attentile", register_fn=_activate)
    after_import("torch.utils.flop_counter", lambda: importlib.import_module("attentile._flops"))
