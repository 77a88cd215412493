"""Documents that share a row, positions that only look like them, and what finding them costs."""

import dataclasses
from unittest import mock

import pytest
import torch

import attentile

transformers = pytest.importorskip("transformers")
attentile.register_transformers()

from support import sweep  # noqa: E402
from support.tiny_inputs import DOCUMENTS, TOKENS, on_device, packed_row, words  # noqa: E402
from support.tiny_models import tiny_config, tiny_model  # noqa: E402

pytestmark = [pytest.mark.per_device, pytest.mark.slow]


def _models(family, name):
    return (tiny_model(name, each, family.device) for each in ("attentile", "eager"))


@dataclasses.dataclass
class Use:
    ones: bool = False
    offsets: bool = False
    checkpointing: dict | None = None
    compiled: bool = False


USES = {
    "default": Use(),
    "ones": Use(ones=True),
    "offsets": Use(offsets=True),
    "checkpointed": Use(ones=True, checkpointing={"use_reentrant": False}),
    "reentrant": Use(ones=True, checkpointing={"use_reentrant": True}),
    "compiled": Use(compiled=True),
    "compiled with ones": Use(ones=True, compiled=True, checkpointing={"use_reentrant": False}),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_flattened_batch_trains_as_its_documents_would_alone(family, use):
    ours, eager = _models(family, "mistral")
    documents = words(1, TOKENS).to(family.device).split(DOCUMENTS, dim=1)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=use.offsets)
    batch = collate([{"input_ids": each[0].tolist()} for each in documents])
    batch |= on_device(ours, {name: each for name, each in batch.items() if torch.is_tensor(each)})
    if use.ones:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    if use.checkpointing:
        ours.train().gradient_checkpointing_enable(use.checkpointing)
    if use.compiled:
        torch.compiler.reset()
        ours.compile(backend="aot_eager", fullgraph=not use.checkpointing)
    else:
        assert "attention_varlen" in attentile.explain(ours, **batch)

    ours(**batch).loss.backward()
    for each in documents:
        eager(each, labels=each, num_items_in_batch=TOKENS - len(documents)).loss.backward()
    gradients = ([each.grad for each in model.parameters()] for model in (ours, eager))
    assert sweep.relative_error(*gradients) <= sweep.TOLERANCE


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_rows_may_differ_and_have_padding(family, name):
    ours, eager = _models(family, name)
    rows = [[0, 1, 2, 0, 1, 0, 0, 0], [1, 1, 0, 1, 2, 0, 0, 1]]
    real = torch.tensor([[1, 1, 1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1, 1, 1]], device=family.device)
    inputs = on_device(ours, {"input_ids": words(2, 8), "position_ids": torch.tensor(rows)})
    documents = inputs["input_ids"][real.bool()].split([3, 2, 1, 3, 1, 2])
    alone = torch.cat([eager(each[None]).logits[0] for each in documents])
    out = sweep.real_outputs(ours, inputs | {"attention_mask": real})
    assert sweep.relative_error([out], [alone]) <= sweep.TOLERANCE


def test_one_row_of_positions_serves_the_whole_batch(family):
    ours, eager = _models(family, "llama")
    inputs = packed_row(ours) | on_device(ours, {"input_ids": words(3, TOKENS)})
    alone = [eager(each).logits for each in inputs["input_ids"].split(DOCUMENTS, dim=1)]
    assert sweep.relative_error(ours(**inputs).logits, torch.cat(alone, dim=1)) <= sweep.TOLERANCE


NOT_PACKED = {
    "above 0": ("llama", [[5, 6, 7, 8, 9, 10]]),
    "a jump": ("llama", [[0, 1, 2, 40, 41, 42]]),
    "a padding token's": ("roberta", [[2, 3, 1, 4, 5, 6]]),
    "three axes": ("qwen2_vl", [[[0, 0, 0, 0, 2, 3]], [[0, 0, 1, 1, 2, 3]], [[0, 1, 0, 1, 2, 3]]]),
}


@pytest.mark.parametrize(("name", "positions"), NOT_PACKED.values(), ids=NOT_PACKED)
def test_other_positions_are_not_packing(family, name, positions):
    models = list(_models(family, name))
    inputs = {"input_ids": words(1, 6), "position_ids": torch.tensor(positions)}
    results = ([each(**on_device(each, inputs)).logits] for each in models)
    assert sweep.relative_error(*results) <= sweep.TOLERANCE


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.int32], ids=str)
def test_a_mask_of_the_users_own_overrides_the_positions(family, dtype):
    ours, eager = _models(family, "llama")
    additive = torch.full((1, 1, TOKENS, TOKENS), -1e30, device=family.device).triu(1)
    end = torch.arange(1, TOKENS + 1, dtype=torch.int32, device=family.device)
    ranges = torch.stack([0 * end, end], dim=-1)[None, None]
    mask = {torch.bool: additive == 0, torch.float32: additive, torch.int32: ranges}[dtype]
    out = ours(**packed_row(ours), attention_mask=mask).logits
    expected = eager(**packed_row(eager), attention_mask=additive).logits
    assert sweep.relative_error([out], [expected]) <= sweep.TOLERANCE


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_the_offsets_of_29_tokens_do_not_cut_64_patches(family, name):
    config = tiny_config(name)
    config.text_config.layer_types = ["full_attention"] * 2  # a recurrent layer refuses offsets
    models = (tiny_model(name, each, family.device, config) for each in ("attentile", "eager"))
    with sweep.controlled():
        assert sweep.relative_error(*map(sweep.train_with_image, models)) <= sweep.TOLERANCE


class Costs(torch.overrides.TorchFunctionMode):
    """Counts the waits for the device, and finds the largest tensor."""

    waits = largest = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.waits += func.__name__ in ("__bool__", "item", "tolist", "nonzero", "equal")
        if type(result) is torch.Tensor:
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


def test_costs_notices_a_wait():
    with Costs() as costs:
        bool(torch.ones(1))
    assert costs.waits == 1


@pytest.mark.parametrize("kind", ["unpadded", "padded", "packed", "padded and packed", "static"])
def test_no_layer_waits_and_nothing_holds_every_pair_of_tokens(family, kind):
    tokens, waits = 1500, set()
    inputs = {"input_ids": words(1, tokens), "attention_mask": torch.ones(1, tokens).long()}
    inputs["attention_mask"][0, :5] = kind in ("unpadded", "packed")
    inputs["position_ids"] = torch.arange(tokens)[None] % (400 if "packed" in kind else tokens)
    for layers in (1, 3):
        config = tiny_config("llama", num_hidden_layers=layers)
        model = tiny_model("llama", "attentile", family.device, config)
        given = on_device(model, inputs)
        scan = mock.patch("attentile._transformers.masks._SCAN_ELEMENTS", 200_000)
        with scan, torch.no_grad(), Costs() as costs:
            if kind == "static":
                options = {"max_new_tokens": 2, "min_new_tokens": 2, "disable_compile": True}
                model.generate(**given, **options, cache_implementation="static")
            else:
                model(**given)
        assert 0 < costs.largest < tokens * tokens
        waits.add(costs.waits)
    assert len(waits) == 1


def test_a_model_that_compresses_keys_across_documents_refuses_them(family):
    model = tiny_model("deepseek_v4", "attentile", family.device)
    row = packed_row(model)
    offsets = torch.tensor([0, DOCUMENTS[0], sum(DOCUMENTS)], device=family.device)
    for marks in (
        row,
        {"input_ids": row["input_ids"], "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
    ):
        with pytest.raises(NotImplementedError, match="compresses keys across packed documents"):
            model(**marks)
    one_document = row | {"position_ids": torch.arange(sum(DOCUMENTS), device=family.device)[None]}
    assert model(**one_document).logits.isfinite().all()
