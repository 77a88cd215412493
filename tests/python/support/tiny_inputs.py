"""Inputs for a tiny model of any type, chosen by the parameters of its forward method."""

import inspect

import torch

from support.tiny_models import WORDS

TOKENS = 20
DOCUMENTS = (7, 9, 4)
_PADDED = {"unpadded": slice(0), "left": slice(5), "right": slice(15, None), "hole": slice(6, 9)}
PADDINGS = tuple(_PADDED)


def words(*shape):
    return torch.randint(*WORDS, shape, generator=torch.Generator().manual_seed(1))


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2))


def on_device(model, inputs):
    return {name: each.to(model.device) for name, each in inputs.items()}


def batch_for(model, padding):
    """Two rows, of which the second is padded."""
    config, parameters = model.config, _parameters(model)
    real = torch.ones(2, TOKENS, dtype=torch.long)
    real[1, _PADDED[padding]] = 0

    main, inputs = model.main_input_name, {}
    if "input_ids" in parameters and (main == "input_ids" or not config.is_encoder_decoder):
        inputs = {"input_ids": words(2, TOKENS), "attention_mask": real}
    elif main == "input_values":
        inputs = {main: normal(2, TOKENS * 320), "attention_mask": real.repeat_interleave(320, 1)}
    elif main == "input_features":
        inputs = _spectrogram(getattr(config, "encoder_config", config), real)
    if "pixel_values" in parameters:
        required = parameters["pixel_values"].default is inspect.Parameter.empty
        if required or not (inputs and model.can_generate()):
            inputs["pixel_values"] = _pixels(config, 2)
    if "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = words(2, 7)
    return on_device(model, inputs)


def packed_row(model, lengths=DOCUMENTS):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return on_device(model, {"input_ids": words(1, TOKENS), "position_ids": positions})


def prompt_with_image(model):
    """One row: an image, in the first form that the model takes, between two runs of words."""
    *others, last = _forms_of_an_image(model.config)
    for image in others:
        try:
            return _prompt_with(model, on_device(model, image))
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError):
            continue
    return _prompt_with(model, on_device(model, last))


def _parameters(model):
    return inspect.signature(model.forward).parameters


def _prompt_with(model, image):
    with torch.no_grad():
        features = model.base_model.get_image_features(**image).pooler_output
    features = features if isinstance(features, torch.Tensor) else torch.cat(list(features))
    placeholders = torch.full((1, features[..., 0].numel()), model.config.image_token_id)
    tokens = torch.cat([words(1, 4), placeholders, words(1, 9)], dim=1)
    inputs = {"input_ids": tokens}
    for name in {"token_type_ids", "mm_token_type_ids"} & _parameters(model).keys():
        inputs[name] = (tokens == model.config.image_token_id).int()
    return on_device(model, inputs) | image


def _forms_of_an_image(config):
    vision, pixels = config.vision_config, _pixels(config, 1)
    if isinstance(patch := getattr(vision, "patch_size", None), int):
        features = 3 * patch * patch * getattr(vision, "temporal_patch_size", 1)
        yield {"pixel_values": normal(64, features), "image_grid_thw": torch.tensor([[1, 8, 8]])}
    yield {"pixel_values": pixels}
    yield {"pixel_values": pixels, "image_sizes": torch.tensor([pixels.shape[-2:]])}
    yield {"pixel_values": pixels[None]}


def _pixels(config, batch):
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", 64) or 64
    frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
    sides = (size, size) if isinstance(size, int) else size
    return normal(batch, *frames, getattr(vision, "num_channels", 3), *sides)


def _spectrogram(config, real):
    names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim")
    bins = next((getattr(config, name) for name in names if hasattr(config, name)), 80)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return {"input_features": normal(2, bins, 2 * config.max_source_positions)}  # as in Whisper
    real = real.repeat_interleave(8, 1)
    return {"input_features": normal(*real.shape, bins), "attention_mask": real}
