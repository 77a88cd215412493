"""transformers' continuous batching."""

import inspect
from unittest import mock

import pytest
import torch

import attentile

transformers = pytest.importorskip("transformers")
attentile.register_transformers()

from transformers.generation.continuous_batching import (  # noqa: E402
    cache,
    continuous_api,
    input_outputs,
)

from attentile._transformers import paged_step  # noqa: E402
from support.tiny_inputs import words  # noqa: E402
from support.tiny_models import tiny_model  # noqa: E402

pytestmark = [
    pytest.mark.per_device,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:The `paged.` prefix"),
]

NEW_TOKENS = 8
_LONG = words(1, 45)[0].tolist()
# More than fit in one step, of which some share pages, and one shares them all.
PROMPTS = [_LONG[:16], _LONG[30:33], _LONG[:37], _LONG[5:6], _LONG[:16], _LONG[:16], _LONG[20:]]
_GENERATION = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": -1}


@pytest.fixture(autouse=True)
def quick_manager(monkeypatch):
    # transformers 5.17 finds no free memory on a CPU unless psutil is installed.
    if sizing := getattr(cache, "PagedAttentionMemoryHandler", None):
        monkeypatch.setattr(sizing, "get_available_memory", lambda _: 1 << 30)
    # The manager collects garbage when it stops, which takes longer than these models do.
    monkeypatch.setattr(continuous_api.gc, "collect", lambda: 0)


def _batching(**changes):
    kind = transformers.ContinuousBatchingConfig
    page_size = "page_size" if "page_size" in inspect.signature(kind).parameters else "block_size"
    settings = {page_size: 8, "num_blocks": 64, "max_batch_tokens": 16, "max_requests_per_batch": 4}
    return kind(**settings | {"return_logprobs": True} | changes)


def _assert_generates_as_eager(model, name, **changes):
    """With log probabilities, as a random model's tokens can survive a wrong mask."""
    outputs = model.generate_batch(
        PROMPTS,
        transformers.GenerationConfig(**_GENERATION),
        _batching(**changes),
        progress_bar=False,
    )
    assert [each.error for each in outputs.values()] == [None] * len(PROMPTS)
    eager = tiny_model(name, "eager", model.device)
    for prompt, output in zip(PROMPTS, outputs.values(), strict=True):
        tokens = torch.tensor([prompt + output.generated_tokens], device=model.device)
        with torch.no_grad():
            best = eager(tokens).logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
        assert len(output.generated_tokens) == NEW_TOKENS
        assert output.generated_tokens == best.indices.tolist()
        assert output.logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


def _spy(name):
    return mock.patch.object(paged_step, name, side_effect=getattr(paged_step, name))


# All full; all rings; both, with softcap; both, with sinks.
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_the_cache_is_read_in_place(family, name):
    model = tiny_model(name, "attentile", family.device)
    with _spy("attention_with_cache") as attend, mock.patch("torch.index_select") as gather:
        _assert_generates_as_eager(model, name)
    assert not gather.called
    sizes = {call.args[1].shape[2] for call in attend.call_args_list}
    assert sizes == {"llama": {8}, "mistral": {1}}.get(name, {1, 8})
    assert model.config._attn_implementation == "attentile"


@pytest.mark.parametrize("name", ["deepseek_v3", "diffllama"])
def test_a_layer_may_change_what_the_cache_returns(family, name):
    if not hasattr(continuous_api, "hook_cached_tensor_meta"):
        pytest.skip("this release's continuous batching does not run such layers")
    _assert_generates_as_eager(tiny_model(name, "attentile", family.device), name)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_padded_steps(family, name):
    """Compiling pads them, as CUDA graphs do."""
    compiled = transformers.CompileConfig(mode="default", fullgraph=False)
    with mock.patch("torch.compile", lambda function, **_: function):
        _assert_generates_as_eager(
            tiny_model(name, "attentile", family.device),
            name,
            varlen_compile_config=compiled,
            decode_compile_config=compiled,
        )


@pytest.mark.parametrize("implementation", ["attentile", "paged|attentile"])
def test_flash_attn_does_not_take_over(family, implementation, monkeypatch):
    monkeypatch.setattr(continuous_api, "is_flash_attn_3_available", lambda **_: True)
    model = tiny_model("llama", implementation, family.device).bfloat16()
    manager = model.init_continuous_batching(
        transformers.GenerationConfig(**_GENERATION), _batching()
    )
    assert model.config._attn_implementation.endswith("attentile")
    settings = manager.continuous_batching_config
    assert settings.cuda_graph_booleans == (family.gpu, family.gpu)
    assert settings.max_blocks_per_request > 0


def test_the_paged_name_serves_and_the_model_still_runs_as_usual(family):
    model, eager = (
        tiny_model("llama", each, family.device) for each in ("paged|attentile", "eager")
    )
    _assert_generates_as_eager(model, "llama", max_blocks_per_request=0)
    inputs = {"input_ids": words(2, 5).to(family.device)}
    inputs["attention_mask"] = torch.tensor([[0, 0, 1, 1, 1], [1] * 5], device=family.device)
    torch.testing.assert_close(*(each(**inputs).logits[:, 2:] for each in (model, eager)))


@pytest.mark.per_device("cpu")
def test_other_implementations_are_untouched(family):
    model = tiny_model("llama", "attentile")
    model.init_continuous_batching(transformers.GenerationConfig(**_GENERATION), _batching())
    model.set_attn_implementation("paged|eager")
    with _spy("attention_varlen") as attend:
        _assert_generates_as_eager(model, "llama")
    assert not attend.called


@pytest.mark.per_device("cpu")
def test_a_hybrid_model_is_refused(family):
    with pytest.raises(ValueError, match="BambaForCausalLM has recurrent layers"):
        tiny_model("bamba", "attentile").init_continuous_batching()


@pytest.mark.card
@pytest.mark.per_device("cuda")
def test_the_first_step_waits_for_its_inputs_to_be_cleared(family, monkeypatch):
    clear = input_outputs.ContinuousBatchingIOs.reset

    def clear_late(self):
        torch.cuda._sleep(200_000_000)  # as if another process had the card
        clear(self)

    monkeypatch.setattr(input_outputs.ContinuousBatchingIOs, "reset", clear_late)
    _assert_generates_as_eager(tiny_model("llama", "attentile", family.device), "llama")
