"""Lets torch.load open attentile's objects with its default settings."""

import torch


def register_for_loading(kind: type, public_module: str, first_module: str) -> None:
    """Files name the class by its public module, and the earliest files by `first_module`."""
    kind.__module__ = public_module
    torch.serialization.add_safe_globals([kind, (kind, f"{first_module}.{kind.__name__}")])
