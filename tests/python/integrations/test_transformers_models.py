"""Small random models of each architecture, against the library's own attention."""

import copy
import dataclasses

import pytest
import torch

import attentile
from support.accuracy import TOLERANCES, distance

transformers = pytest.importorskip("transformers")
attentile.register_transformers()

from support.sweep import TOLERANCE, relative_error  # noqa: E402
from support.tiny_models import tiny_model  # noqa: E402

pytestmark = [pytest.mark.per_device, pytest.mark.slow]

VOCABULARY = 96
_LAYERS = 2
_ENCODER = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": _LAYERS}
_ENCODER |= {"num_attention_heads": 4, "vocab_size": VOCABULARY, "initializer_range": 0.08}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0}

# Between them: windows, softcap (Gemma 2), sinks (gpt-oss), a bias and cross-attention (T5).
MODELS = {
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 9},
    "gemma2": _DECODER | {"sliding_window": 9, "attn_logit_softcapping": 1.0},
    "gpt_oss": _DECODER | {"sliding_window": 9, "num_local_experts": 4},
    "t5": {"d_model": 64, "d_ff": 96, "num_layers": _LAYERS, "vocab_size": VOCABULARY},
    "bert": _ENCODER,
    "vit": _ENCODER | {"image_size": 32, "patch_size": 4},
}


@pytest.fixture(autouse=True)
def _eager_mask_within_float32(monkeypatch):
    """Eager attention takes its softmax in float32, where float64's lowest number gives NaN."""

    def eager_mask(**arguments):
        mask = transformers.masking_utils.eager_mask(**arguments)
        return None if mask is None else mask.clamp(min=-1e30)

    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "eager", eager_mask)


def _models(family, name, *implementations, kind="AutoModel", **changes):
    """The same weights under each implementation, then under eager attention in float64."""
    config = transformers.AutoConfig.for_model(name, **MODELS[name] | changes)
    models = []
    for each in (*implementations, "eager"):
        torch.manual_seed(0)
        keywords = {"attn_implementation": each, "experts_implementation": "eager"}
        model = getattr(transformers, kind).from_config(copy.deepcopy(config), **keywords)
        models.append(model.to(family.device, family.dtype).eval())
    return *models[:-1], models[-1].double()


def _batch(draw, padding="left", length=40):
    real = torch.ones(3, length, dtype=torch.long, device=draw.device)
    if padding == "left":
        real[1, :13] = real[2, :30] = 0
    elif padding == "right":
        real[1, -13:] = 0
    elif padding == "holes":
        real[1, 5:9] = 0
    return {"input_ids": draw.integers(3, VOCABULARY, 3, length).long(), "attention_mask": real}


def _text(draw, name, padding):
    """A model's inputs, and which of its outputs are not padding."""
    inputs = _batch(draw, padding)
    if name == "t5":
        return inputs | {"decoder_input_ids": inputs["input_ids"][:, :11]}, ...
    return inputs, inputs["attention_mask"].bool()


def _assert_as_close(ours, theirs, exact):
    """Within rounding: no more than twice as far from float64 as the library's own attention."""
    assert distance(ours, exact) <= 2 * distance(theirs, exact) < 0.2 * exact.norm()


def _outputs_and_gradients(model, inputs, real):
    hidden = model(**inputs).last_hidden_state[real]
    direction = torch.arange(hidden.numel(), device=hidden.device).view_as(hidden).cos()
    (hidden * direction).sum().backward()
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return hidden, torch.cat(gradients)


def _assert_trains_alike(models, inputs, real=...):
    results = [_outputs_and_gradients(model, inputs, real) for model in models]
    for ours, theirs, exact in zip(*results, strict=True):
        _assert_as_close(ours, theirs, exact)


@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("name", [name for name in MODELS if name != "vit"])
def test_text_model(family, draw, name, padding):
    inputs, real = _text(draw, name, padding)
    models = _models(family, name, "attentile", "eager")
    assert "kernel" in attentile.explain(models[0], **inputs)
    _assert_trains_alike(models, inputs, real)


@pytest.mark.per_device("cuda")
@pytest.mark.parametrize("name", [name for name in MODELS if name != "vit"])
def test_text_model_in_float32(family, draw, name):
    """Each layer's attention may add the error that the accuracy rule allows its gradients."""
    inputs, real = _text(draw, name, "left")
    family = dataclasses.replace(family, dtypes=(torch.float32,))
    models = _models(family, name, "attentile", "eager")
    results = [_outputs_and_gradients(model, inputs, real) for model in models]
    for ours, theirs, exact in zip(*results, strict=True):
        allowed = _LAYERS * 2 * TOLERANCES[torch.float32] * exact.norm()
        assert distance(ours, exact) <= distance(theirs, exact) + allowed


def test_image_model(family, draw):
    models = _models(family, "vit", "attentile", "eager")
    _assert_trains_alike(models, {"pixel_values": draw.normal(2, 3, 32, 32)})


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_training_without_padding(family, draw, packed, compiled):
    positions = torch.arange(40, device=family.device)[None] % (17 if packed else 40)
    inputs = {"input_ids": _batch(draw)["input_ids"], "position_ids": positions, "use_cache": False}
    ours, *others = _models(family, "llama", "attentile", "eager")
    if compiled:
        torch.compiler.reset()
        ours = torch.compile(ours, backend="aot_eager", fullgraph=True)
    _assert_trains_alike([ours, *others], inputs)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_generation(family, draw, name, cache):
    ours, theirs, exact = _models(family, name, "attentile", "eager", kind="AutoModelForCausalLM")
    inputs = _batch(draw)
    generated = ours.generate(
        **inputs,
        max_new_tokens=12,
        eos_token_id=None,
        do_sample=False,
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    # The others score the same tokens in one pass, so that a near tie cannot part the sequences.
    real = torch.nn.functional.pad(inputs["attention_mask"], (0, 11), value=1)
    whole = {"input_ids": generated.sequences[:, :-1], "attention_mask": real}
    whole["position_ids"] = (real.cumsum(-1) - 1).clamp(min=0)
    expected = (model(**whole).logits[:, -12:] for model in (theirs, exact))
    _assert_as_close(torch.stack(generated.logits, dim=1), *expected)


def test_generation_with_a_compiled_step(family, draw):
    """generate makes the masks outside the graph. On a GPU, CUDA graphs replay the step."""
    family = dataclasses.replace(family, dtypes=(torch.float32,))
    ours, exact = _models(family, "llama", "attentile", kind="AutoModelForCausalLM")
    options = {"max_new_tokens": 6, "eos_token_id": None, "do_sample": False} | _batch(draw)
    options |= {"output_logits": True, "return_dict_in_generate": True}
    backend = {"backend": "aot_eager", "mode": None} if family.device == "cpu" else {}
    config = transformers.CompileConfig(fullgraph=True, **backend)
    config._compile_all_devices = True
    torch.compiler.reset()
    generated = ours.generate(**options, cache_implementation="static", compile_config=config)
    assert hasattr(ours, "_compiled_call")
    logits = (torch.stack(each.logits) for each in (generated, exact.generate(**options)))
    assert relative_error(*logits) <= TOLERANCE


def test_a_model_that_edits_its_mask_with_two_tokens(family, draw):
    """A mask of two keys has the shape of key ranges."""
    models = [tiny_model("doge", each, family.device) for each in ("attentile", "eager")]
    tokens = _batch(draw, length=2)["input_ids"]
    assert relative_error(*(each(tokens).logits for each in models)) <= TOLERANCE


def test_output_attentions(family, draw):
    inputs = _batch(draw, "right")
    models = _models(family, "llama", "attentile", "eager")
    weights = (model(**inputs, output_attentions=True).attentions for model in models)
    _assert_as_close(*map(torch.stack, weights))


def test_llama_in_bfloat16_matches_sdpa(family, draw):
    """Llama 3's heads: four queries to a key, with 128 features."""
    shape = {"hidden_size": 512, "num_attention_heads": 8, "head_dim": 128}
    shape["initializer_range"] = 0.04
    *models, exact = _models(
        family, "llama", "attentile", "sdpa", kind="AutoModelForCausalLM", **shape
    )
    inputs = _batch(draw, length=300)
    real = inputs["attention_mask"].bool()
    with torch.no_grad():
        logits = [
            model(**inputs).logits[real] for model in (*(m.bfloat16() for m in models), exact)
        ]
    _assert_as_close(*logits)
