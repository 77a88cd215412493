"""Stand-ins for other libraries' functions and classes, with their arguments and layouts."""

from attentile.compat import fast_transformers, fla, flash_attn, flash_attn_3

__all__ = ["fast_transformers", "fla", "flash_attn", "flash_attn_3"]
