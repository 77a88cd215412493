"""Compares a tiny model of one type on attentile with the same model on eager attention."""

import contextlib
import functools
import inspect
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch
import transformers

import attentile
from support.accuracy import distance, norm
from support.tiny_inputs import (
    DOCUMENTS,
    PADDINGS,
    batch_for,
    on_device,
    packed_row,
    prompt_with_image,
)
from support.tiny_models import tiny_model

# Both sides round in float32 through a few layers. A wrong mask is off by 1e-2 or more.
TOLERANCE = 1e-4

# Its layers read their mask as bool, so under eager attention they see exactly the wrong keys.
_RIGHT_ONLY_ON_SDPA = ("nemotron_asr_streaming", "nemotron3_5_asr")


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


def train_with_image(model):
    """With the offsets that a collator adds, which are not meant for the vision tower."""
    inputs = prompt_with_image(model)
    offsets = torch.tensor([0, inputs["input_ids"].shape[1]], dtype=torch.int32)
    inputs |= on_device(model, {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets})
    return outputs_and_gradients(model, inputs)


@torch.no_grad()
def _packed(model):
    """With the default cache, and with a mask of ones."""
    inputs = packed_row(model)
    ones = {"attention_mask": torch.ones_like(inputs["input_ids"])}
    return [real_outputs(model, inputs)[0], real_outputs(model, inputs | ones)]


@torch.no_grad()
def _separated(model):
    """What transformers gives without a cache, if that separates documents; else each alone."""
    inputs = packed_row(model) | {"use_cache": False}
    other = inputs["input_ids"].clone()
    other[0, : DOCUMENTS[0]] += 1
    out, changed = (real_outputs(model, inputs | more)[0] for more in ({}, {"input_ids": other}))
    if relative_error([changed[DOCUMENTS[0] :]], [out[DOCUMENTS[0] :]]) <= TOLERANCE:
        return [out, out]
    if not _a_mask_separates_documents(model):
        raise ValueError("a recurrence or a convolution joins the documents")
    return [_each_alone(model, DOCUMENTS)] * 2


def _each_alone(model, lengths):
    inputs = packed_row(model, lengths)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    pieces = zip(*(each.split(lengths, dim=1) for each in inputs.values()), strict=True)
    return torch.cat([real_outputs(model, dict(zip(inputs, each, strict=True))) for each in pieces])


def _a_mask_separates_documents(model):
    lengths = (5, 5, 5, 5)  # within every window, which a 4-D mask would replace
    inputs, expected = packed_row(model, lengths), [_each_alone(model, lengths)]
    document = (inputs["position_ids"][0] == 0).cumsum(0)
    same = (document[:, None] == document)[None, None]
    masks = ({"attention_mask": torch.where(each, 0, -1e30)} for each in (same, same.tril()))
    results = (_if_eager_can(real_outputs, model, inputs | each) for each in masks)
    return any(each is not None and relative_error(each, expected) <= TOLERANCE for each in results)


@torch.no_grad()
def _generate(cache, model):
    # There its indexer takes positions for slots, so after left padding some real tokens list only
    # padding. Eager attention then averages all keys, later ones too, and ours gives zeros.
    misplaces = (
        model.config.model_type == "minimax_m3_vl_text" and "5.17." in transformers.__version__
    )
    inputs = batch_for(model, "unpadded" if misplaces else "left")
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
def _infer(model, wrap=lambda model: model):
    return [real_outputs(wrap(model), batch_for(model, "left"))]


def _compiled(model):
    torch.compiler.reset()
    return _infer(model, functools.partial(torch.compile, backend="eager"))


TRIALS = {
    **{each: functools.partial(_train, each) for each in PADDINGS},
    "image": train_with_image,
    "packed": _packed,
    "dynamic cache": functools.partial(_generate, None),
    "static cache": functools.partial(_generate, "static"),
    "compiled": _compiled,
}
# Where the expected result comes from another use of the eager model.
_REFERENCES = {"packed": _separated, "compiled": _infer}


def _if_eager_can(trial, *arguments):
    try:
        results = trial(*arguments)
    except Exception:
        return None
    return results if all(each.isfinite().all() for each in results) else None


@contextlib.contextmanager
def controlled():
    """No downloads, no warnings about odd configs, and no TF32 to magnify roundings."""
    with (
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


def _eager_model(name, device):
    """The model, and whether it uses the attention interface."""
    eager = tiny_model(name, "sdpa" if name.startswith(_RIGHT_ONLY_ON_SDPA) else "eager", device)
    interface = transformers.AttentionInterface
    spy = {"autospec": True, "side_effect": interface.get_interface}
    with torch.no_grad(), mock.patch.object(interface, "get_interface", **spy) as lookup:
        assert real_outputs(eager, batch_for(eager, "unpadded")).isfinite().all()
    return eager, lookup.called


@controlled()
def can_build(name):
    try:
        _eager_model(name, "cpu")
    except Exception:
        return False
    return True


@controlled()
def compare(name, device, trials=tuple(TRIALS)):
    try:
        eager, uses_interface = _eager_model(name, device)
    except Exception as error:
        return Outcome("unbuilt", _summary(error))

    errors, trial = {}, "loading"
    try:
        ours = tiny_model(name, "attentile", device)
        for trial in trials:
            run = TRIALS[trial]
            expected = _if_eager_can(_REFERENCES.get(trial, run), eager)
            if expected is None and trial in PADDINGS and eager._supports_sdpa:
                # Eager attention's gradients are NaN in some models when a row sees no key.
                expected = _if_eager_can(run, tiny_model(name, "sdpa", device))
            if expected is None:
                if trial in _REFERENCES and _if_eager_can(run, eager):
                    _run_or_refuse_documents(run, ours)
                continue
            try:
                errors[trial] = relative_error(run(ours), expected)
            except Exception:
                if trial != "compiled" or _if_eager_can(run, eager):
                    raise
        if uses_interface:
            trial = "explain"
            attentile.explain(ours, **batch_for(ours, "unpadded"))  # raises if it is never called
        else:
            trial = "being told"
            sources = (inspect.getsource(inspect.getmodule(each)) for each in _classes(ours))
            assert any("ALL_ATTENTION_FUNCTIONS" in each for each in sources), "never calls us"
    except Exception as error:
        named = f"no layer of {type(eager).__name__} " in str(error)
        refused = named and trial == "loading" and not uses_interface
        return Outcome("refused" if refused else "obscure", f"{trial}: {_summary(error)}", errors)
    wrong = [f"{trial}: {error:.2g}" for trial, error in errors.items() if not error <= TOLERANCE]
    return Outcome("wrong" if wrong else "right", ", ".join(wrong), errors)


def _run_or_refuse_documents(run, model):
    try:
        run(model)
    except NotImplementedError as error:
        if "across packed documents" not in str(error):
            raise


def _classes(model):
    return {type(each) for each in model.modules() if type(each).__module__.startswith("transf")}


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
