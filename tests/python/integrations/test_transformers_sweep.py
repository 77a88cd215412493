"""Each type of model is right or refused by name. ATTENTILE_TEST_ALL_MODELS=1 tries them all."""

import os
from unittest import mock

import pytest

import attentile

transformers = pytest.importorskip("transformers")
attentile.register_transformers()

from attentile._transformers import layer  # noqa: E402
from support import sweep, tiny_models  # noqa: E402
from support.tiny_inputs import PADDINGS  # noqa: E402

pytestmark = [pytest.mark.per_device, pytest.mark.slow]

WHOLE = bool(os.environ.get("ATTENTILE_TEST_ALL_MODELS"))
whole = pytest.mark.skipif(not WHOLE, reason="make test-transformers runs it")

GENERATING = (*PADDINGS, "dynamic cache", "static cache")
# A model of each kind, and trials that it must complete.
SAMPLE = {
    "llama": (*GENERATING, "packed"),
    "gpt_oss": (*GENERATING, "packed"),  # windows and sinks; written for additive masks only
    "llama4_text": (*PADDINGS, "dynamic cache", "packed"),  # chunks
    "gpt_bigcode": (*GENERATING, "packed"),  # keeps its positions from its layers
    "distilbert": (*PADDINGS, "packed"),  # keeps them from its mask too
    "bart": GENERATING,
    "whisper": ("unpadded",),
    "bridgetower": PADDINGS,  # marks bidirectional layers as causal
    "nemotron_asr_streaming_encoder": PADDINGS,  # needs a bool mask
    # These read or edit their masks.
    "doge": (*GENERATING, "packed", "compiled"),
    "t5gemma2": (*PADDINGS, "dynamic cache", "compiled"),
    "qwen4_exp_text": (*PADDINGS, "dynamic cache"),
    "deepseek_v4": (*PADDINGS, "dynamic cache"),
    # These list the keys, or the blocks of keys, that a query sees.
    "deepseek_v32": GENERATING,
    "glm_moe_dsa": GENERATING,
    "minimax_m3_vl_text": (*PADDINGS, "dynamic cache"),
    # These pass their keywords to a vision tower.
    "llava": ("image",),
    "gemma3": ("image",),  # its image's tokens see each other
    "qwen2_vl": ("image", "packed"),
    "inkling2_text": PADDINGS,  # a sink for each query
}

# Some add their mask to their scores, some look a class up by name, and some have no attention.
# A release may move one to the attention interface, and then it has to be right.
OWN_ATTENTION = [
    *("mpnet", "bloom", "mpt", "codegen", "xglm", "longformer", "falcon", "gptj", "gpt_neo"),
    *("deberta", "wavlm", "xlm", "mamba"),
]


@pytest.mark.parametrize("name", SAMPLE)
def test_a_model_of_each_kind_is_right(family, name):
    if name not in tiny_models.TYPES:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    outcome = sweep.compare(name, family.device, SAMPLE[name])
    assert outcome.verdict == "right", outcome.detail
    assert tuple(outcome.errors) == SAMPLE[name]


@pytest.mark.parametrize("name", OWN_ATTENTION)
def test_a_model_with_its_own_attention_is_refused_by_name(family, name):
    outcome = sweep.compare(name, family.device, ("left", "hole"))
    assert outcome.verdict in ("refused", "right"), outcome.detail
    assert outcome.verdict == "refused" or outcome.errors


def _ignoring_ranges(*inputs, **options):
    return attentile.attention(*inputs, **options | {"key_ranges": None})


@pytest.mark.parametrize(
    ("fault", "verdict"), [(_ignoring_ranges, "wrong"), (KeyError("attentile"), "obscure")]
)
@pytest.mark.per_device("cpu")
def test_the_sweep_notices_a_fault(family, fault, verdict):
    with mock.patch.object(layer, "attention", side_effect=fault):
        assert sweep.compare("bert", family.device, ["right"]).verdict == verdict


@whole
@pytest.mark.parametrize("name", tiny_models.TYPES if WHOLE else ["each"])
def test_every_type_is_right_or_refused_by_name(family, name):
    outcome = sweep.compare(name, family.device)
    if outcome.verdict == "unbuilt":
        pytest.skip(f"no tiny model of this type runs on eager attention: {outcome.detail}")
    assert outcome.verdict in ("right", "refused"), outcome.detail
    assert outcome.verdict == "refused" or outcome.errors


@whole
@pytest.mark.per_device("cpu")
def test_the_sweep_builds_enough_types(family):
    assert sum(map(sweep.can_build, tiny_models.TYPES)) >= 350
