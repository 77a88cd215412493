"""What the stand-ins for flash-attn 2 and FlashAttention-3 share."""
