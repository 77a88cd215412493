"""What happens when a model asks for attentile."""

import copy
import pickle

import pytest
import torch

import attentile

transformers = pytest.importorskip("transformers")
attentile.register_transformers()

from support.sweep import TOLERANCE, real_outputs, relative_error  # noqa: E402
from support.tiny_inputs import batch_for, packed_row  # noqa: E402
from support.tiny_models import tiny_config, tiny_model  # noqa: E402

pytestmark = pytest.mark.slow


def _assert_same(ours, eager, inputs):
    results = ([real_outputs(each, inputs)] for each in (ours, eager))
    assert relative_error(*results) <= TOLERANCE


def test_from_pretrained_refuses_by_name(tmp_path):
    tiny_model("mpnet", "eager").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no layer of MPNetModel uses"):
        transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="attentile")


def test_a_refused_change_leaves_the_model_as_it_was():
    model = tiny_model("bloom", "eager")
    with pytest.raises(ValueError, match="no layer of BloomForCausalLM uses"):
        model.set_attn_implementation("attentile")
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("name", ["llava", "minimax_m3_vl_text"])
def test_a_model_changes_to_attentile_and_back(name):
    model, eager = (tiny_model(name, "eager") for _ in range(2))
    model.set_attn_implementation("attentile")
    assert "kernel" in attentile.explain(model, **batch_for(model, "left"))
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        _assert_same(each, eager, batch_for(model, "left"))
    model.set_attn_implementation("eager")
    assert torch.equal(*(each(**packed_row(model)).logits for each in (model, eager)))


def test_a_model_that_was_never_reviewed_gets_a_mask_that_it_can_add():
    model, eager = (tiny_model("bloom", "eager") for _ in range(2))
    model.config._attn_implementation = "attentile"
    _assert_same(model, eager, batch_for(model, "hole"))


def _llava_with_xglm():
    return tiny_config("llava", text_config=tiny_config("xglm"))


def test_a_part_with_its_own_attention_is_named_and_right():
    with pytest.warns(UserWarning, match=r"in LlavaFor\w+, XGLMModel does not use"):
        model = tiny_model("llava", "attentile", config=_llava_with_xglm())
    eager = tiny_model("llava", "eager", config=_llava_with_xglm())
    _assert_same(model, eager, batch_for(model, "hole"))


def test_asking_only_for_such_a_part_is_refused():
    with pytest.raises(ValueError, match="no layer of XGLMModel uses"):
        tiny_model("llava", {"text_config": "attentile"}, config=_llava_with_xglm())


def test_a_part_that_is_looked_up_by_name_keeps_its_class():
    with pytest.warns(UserWarning, match="SamVisionEncoder does not use"):
        model = tiny_model("sam", "attentile")
    inputs = {"pixel_values": torch.randn(1, 3, 64, 64)}
    assert "kernel" in attentile.explain(model, **inputs)
    results = ([each(**inputs).pred_masks] for each in (model, tiny_model("sam", "eager")))
    assert relative_error(*results) <= TOLERANCE


class _DecayingLayer(torch.nn.Module):
    def forward(self, q, decay=None, **kwargs):
        attend = transformers.AttentionInterface()["attentile"]
        return attend(self, q, q, q, None, decay=decay, **kwargs)[0]


def test_a_keyword_is_refused_only_if_the_layer_knows_of_it():
    q, layer = torch.randn(1, 2, 5, 8), _DecayingLayer()
    assert torch.equal(layer(q, sample_ids=torch.arange(3), output_hidden_states=[1]), layer(q))
    with pytest.raises(ValueError, match="_DecayingLayer passes decay"):
        layer(q, decay=0.5)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_other_implementations_are_untouched(implementation):
    """They do not separate documents when there is a cache."""
    tiny_model("llama", "attentile")
    model = tiny_model("llama", implementation)
    inputs = packed_row(model)
    causal = torch.full((1, 1, 20, 20), -1e30).triu(1)
    results = ([model(**inputs, attention_mask=each).logits] for each in (None, causal))
    assert relative_error(*results) <= TOLERANCE
    assert not any(name.startswith("attentile") for each in model.modules() for name in vars(each))
