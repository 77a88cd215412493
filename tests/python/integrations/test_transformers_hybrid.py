"""The delta-rule and Mamba-2 layers of transformers' hybrid models."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import attentile

transformers = pytest.importorskip("transformers")
attentile.register_transformers()

from attentile._transformers import recurrent_functions  # noqa: E402
from support import sweep, tiny_models  # noqa: E402
from support.tiny_inputs import DOCUMENTS, TOKENS, batch_for, packed_row  # noqa: E402
from support.tiny_models import tiny_config, tiny_model  # noqa: E402

pytestmark = [pytest.mark.per_device, pytest.mark.slow]

# The first of each kind runs in CI.
KINDS = {
    "gated": (
        "qwen3_next olmo_hybrid qwen3_5_text qwen3_5_moe_text qwen4_text qwen4_moe_text "
        "qwen4_exp_text lara_mini"
    ),
    "kda": "kimi_linear glm5_next bailing_hybrid",
    "mamba": "bamba mamba2 falcon_h1 granitemoehybrid nemotron_h zamba2",
}
OLD = transformers.__version__.startswith("5.17.")
FIRST = [each.split()[0] for each in KINDS.values()]
OPERATIONS = {
    name: "linear_attention" if kind == "mamba" else "delta_rule"
    for kind, names in KINDS.items()
    for name in names.split()
}
each_model = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in FIRST else [pytest.mark.long])
        for name in OPERATIONS
        if name in tiny_models.TYPES
    ],
)


@pytest.fixture(autouse=True)
def controlled():
    with sweep.controlled():
        yield


def _models(family, name, config=None):
    return [tiny_model(name, each, family.device, config) for each in ("attentile", "eager")]


def _spy(name):
    operation = OPERATIONS[name]
    return mock.patch.object(recurrent_functions, operation, wraps=getattr(attentile, operation))


@each_model
def test_training_and_generating_follow_eager(family, name):
    ours, eager = _models(family, name)
    for trial in ("left", "dynamic cache"):
        with _spy(name) as operation:
            expected = sweep.TRIALS[trial](eager)
            assert not operation.called
            assert sweep.relative_error(sweep.TRIALS[trial](ours), expected) <= sweep.TOLERANCE
        lengths = {call.args[0].shape[-2] for call in operation.call_args_list}
        decodes = trial != "left" and not (OLD and name == "falcon_h1")
        assert lengths == ({TOKENS, 1} if decodes else {TOKENS})


def _assert_documents_stay_apart(ours, eager, inputs):
    def backward(model, logits):
        model.zero_grad()
        weights = torch.arange(logits.numel(), device=logits.device).view(logits.shape).cos()
        (logits * weights).sum().backward()
        gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
        return logits, torch.cat(gradients)

    alone = [eager(each).logits for each in inputs["input_ids"].split(DOCUMENTS, dim=1)]
    results = backward(ours, ours(**inputs).logits), backward(eager, torch.cat(alone, dim=1))
    assert sweep.relative_error(*results) <= sweep.TOLERANCE


@each_model
def test_packed_documents_train_as_they_would_alone(family, name):
    if OLD and name in ("glm5_next", "mamba2"):
        pytest.skip("in this release, the model's own code keeps the documents from its layers")
    ours, eager = _models(family, name)
    _assert_documents_stay_apart(ours, eager, packed_row(ours))


@pytest.mark.parametrize(
    "use", ["offsets", "checkpointed", pytest.param("compiled", marks=pytest.mark.long)]
)
@pytest.mark.parametrize("name", ["qwen3_next", pytest.param("bamba", marks=pytest.mark.long)])
def test_other_ways_to_train_on_them(family, name, use):
    ours, eager = _models(family, name)
    inputs = packed_row(ours) | {"use_cache": False}
    if use == "offsets":
        starts = inputs["position_ids"][0] == 0
        offsets = torch.cat([starts, starts[:1]]).nonzero()[:, 0].int()
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        inputs["seq_idx"] = starts.cumsum(0, dtype=torch.int32)[None] - 1
    elif use == "checkpointed":
        ours.train().gradient_checkpointing_enable()
    else:
        torch.compiler.reset()
        mixer = next(each for each in ours.modules() if hasattr(each, "attentile_route"))
        mixer.compile(backend="aot_eager", fullgraph=True)
    _assert_documents_stay_apart(ours, eager, inputs)


@pytest.mark.skipif(OLD, reason="Mamba2ForCausalLM drops its keywords")
def test_mamba_with_groups_of_heads_and_numbered_documents(family):
    ours, eager = _models(family, "mamba2", tiny_config("mamba2", n_groups=2))
    inputs = packed_row(ours)
    inputs["seq_idx"] = (inputs.pop("position_ids") == 0).cumsum(-1)
    _assert_documents_stay_apart(ours, eager, inputs)
    results = (sweep.TRIALS["dynamic cache"](each) for each in (ours, eager))
    assert sweep.relative_error(*results) <= sweep.TOLERANCE


@pytest.mark.parametrize("name", FIRST)
@pytest.mark.parametrize("how", ["bfloat16", "autocast"])
def test_half_precision_is_about_as_close_as_eagers(family, name, how):
    models = _models(family, name)
    inputs = batch_for(models[0], "unpadded")
    with torch.no_grad():
        truth = models[1](**inputs).logits
        with torch.autocast(family.device, torch.bfloat16, enabled=how == "autocast"):
            models = [each.bfloat16() if how == "bfloat16" else each for each in models]
            ours, eager = (sweep.relative_error([m(**inputs).logits], [truth]) for m in models)
    assert ours <= 3 * eager


@pytest.mark.per_device("cpu")
def test_a_model_changes_to_attentile_and_back(family):
    model = tiny_model("qwen3_next", "eager")
    inputs = batch_for(model, "unpadded")
    before = model(**inputs).logits
    model.set_attn_implementation("attentile")
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.set_attn_implementation("eager")
    assert torch.equal(model(**inputs).logits, before)
    assert all("delta_rule" in attentile.explain(each, **inputs) for each in copies)
