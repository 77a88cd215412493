"""attentile.register_transformers."""

from attentile._transformers import NAMES


def register_transformers() -> None:
    """Makes `attn_implementation="attentile"` work in Hugging Face transformers."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from attentile._transformers.batching import serve_continuous_batching
    from attentile._transformers.layer import layer_attention
    from attentile._transformers.loading import review_models_as_they_load
    from attentile._transformers.masks import make_mask
    from attentile._transformers.packing import put_documents_in_masks

    for name in NAMES:
        AttentionInterface.register(name, layer_attention)
        # Without a mask function of the same name, models would silently ignore padding.
        AttentionMaskInterface.register(name, make_mask)
    review_models_as_they_load()
    put_documents_in_masks()
    serve_continuous_batching()
