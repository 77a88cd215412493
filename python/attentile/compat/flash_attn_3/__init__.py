"""Stands in for FlashAttention-3's module flash_attn_interface."""

from attentile.compat.flash_attn_3._cached import flash_attn_with_kvcache, get_scheduler_metadata
from attentile.compat.flash_attn_3._uncached import (
    flash_attn_combine,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
)

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
