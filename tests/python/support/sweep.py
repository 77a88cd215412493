"""Compares a tiny model of one type on attentile with the same model on eager attention."""

import functools
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch
import transformers

import attentile
from support.accuracy import distance, norm
from support.tiny_inputs import PADDINGS, batch_for, on_device, prompt_with_image, words
from support.tiny_models import tiny_config, tiny_model

# Both sides round in float32 through a few layers. A wrong mask is off by 1e-2 or more.
TOLERANCE = 1e-4


@dataclass
class Outcome:
    verdict: str  # unbuilt, right, refused, wrong or obscure
    detail: str = ""
    errors: dict = field(default_factory=dict)  # for each trial that eager attention completes


def relative_error(ours, eager):
    return max(distance(a, b) / (norm(b) or 1) for a, b in zip(ours, eager, strict=True))


def real_outputs(model, inputs):
    torch.manual_seed(0)
    outputs = model(**inputs)
    # What a pair of towers pools may be a padding token, whose output has no meaning.
    towers = [outputs.get(f"{each}_model_output") for each in ("text", "vision")]
    if all(each is not None and "last_hidden_state" in each for each in towers):
        text, image = (each.last_hidden_state for each in towers)
        return torch.cat([_without_padding(text, inputs).flatten(), image.flatten()])
    names = ("logits", "last_hidden_state")
    return _without_padding(next((outputs[n] for n in names if n in outputs), outputs[0]), inputs)


def _without_padding(out, inputs):
    real = inputs.get("attention_mask")
    return out[real.bool()] if real is not None and out.shape[:2] == real.shape else out


def outputs_and_gradients(model, inputs):
    model.zero_grad()
    out = real_outputs(model, inputs)
    (out * torch.arange(out.numel(), device=out.device).view(out.shape).cos()).sum().backward()
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return out.detach(), torch.cat(gradients)


def _train(where, model):
    return outputs_and_gradients(model, batch_for(model, where))


def _image(model):
    """With the offsets that a collator adds, which are not meant for the vision tower."""
    inputs = prompt_with_image(model)
    offsets = torch.tensor([0, inputs["input_ids"].shape[1]], dtype=torch.int32)
    inputs |= on_device(model, {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets})
    return outputs_and_gradients(model, inputs)


@torch.no_grad()
def _packed(model):
    """Eager attention needs a mask to separate documents, and that does not stop a recurrence."""
    positions = torch.cat([torch.arange(each) for each in (7, 9, 4)])[None]
    inputs = on_device(model, {"input_ids": words(1, 20), "position_ids": positions})
    if model.config._attn_implementation != "eager":
        ones = torch.ones_like(inputs["input_ids"])
        return [real_outputs(model, inputs | more)[None].flatten() for more in ({}, {"attention_mask": ones})]
    pieces = zip(*(each.split([7, 9, 4], dim=1) for each in inputs.values()), strict=True)
    alone = torch.cat([real_outputs(model, dict(zip(inputs, each, strict=True))) for each in pieces], dim=1)
    document = (inputs["position_ids"][0] == 0).cumsum(0)
    same = document[:, None] == document
    tries = [{"use_cache": False}] + [{"attention_mask": torch.where(each, 0, -1e30)[None, None]} for each in (same, same.tril())]
    assert any(_if_eager_can(lambda: [real_outputs(model, inputs | each)]) and relative_error([real_outputs(model, inputs | each)], [alone]) < TOLERANCE for each in tries)
    return [alone.flatten()] * 2


@torch.no_grad()
def _generate(cache, model):
    inputs = batch_for(model, "left")
    inputs.pop("decoder_input_ids", None)
    if model.config.is_encoder_decoder:
        inputs["decoder_start_token_id"] = 2
    generated = model.generate(
        **inputs,
        max_new_tokens=3,
        min_new_tokens=3,
        do_sample=False,
        num_beams=1,
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return [torch.stack(generated.logits)]


@torch.no_grad()
def _compiled(model, compile_it=True):
    inputs = batch_for(model, "left")
    torch.compiler.reset()
    return [real_outputs(torch.compile(model, backend="eager") if compile_it else model, inputs)]


TRIALS = {
    **{each: functools.partial(_train, each) for each in PADDINGS},
    "image": _image,
    "packed": _packed,
    "dynamic cache": functools.partial(_generate, None),
    "static cache": functools.partial(_generate, "static"),
    "compiled": _compiled,
}


def _if_eager_can(trial, *arguments):
    try:
        results = trial(*arguments)
    except Exception:
        return None
    return results if all(each.isfinite().all() for each in results) else None


def compare(name, device, trials=tuple(TRIALS)):
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.simplefilter("ignore")
        return _compare(name, device, trials)


def _compare(name, device, trials):
    interface = transformers.AttentionInterface
    try:
        config = tiny_config(name)
        eager = tiny_model(name, "eager", device, config)
        inputs = batch_for(eager, "unpadded")
        with mock.patch.object(
            interface, "get_interface", autospec=True, side_effect=interface.get_interface
        ) as lookup:
            assert real_outputs(eager, inputs).isfinite().all()
    except Exception as error:
        return Outcome("unbuilt", _summary(error))

    errors, trial = {}, "loading"
    try:
        ours = tiny_model(name, "attentile", device, config)
        for trial in trials:
            run = TRIALS[trial]
            expected = _if_eager_can(run, eager, *([False] if trial == "compiled" else []))
            if expected is None:
                continue
            try:
                errors[trial] = relative_error(run(ours), expected)
            except Exception:
                if trial != "compiled" or _if_eager_can(run, eager):
                    raise
        if lookup.called:
            trial = "explain"
            attentile.explain(ours, **inputs)  # which raises if attentile is never called
    except Exception as error:
        named = f"no layer of {type(eager).__name__} " in str(error)
        refused = named and trial == "loading" and not lookup.called
        return Outcome("refused" if refused else "obscure", f"{trial}: {_summary(error)}", errors)
    wrong = [f"{trial}: {error:.2g}" for trial, error in errors.items() if not error <= TOLERANCE]
    return Outcome("wrong" if wrong else "right", ", ".join(wrong), errors)


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
