"""The mask function and the attention function that transformers calls."""

import types
from unittest import mock

import pytest
import torch

import attentile
from support.accuracy import assert_accurate
from support.oracle import formula

masking = pytest.importorskip("transformers.masking_utils")

from attentile._transformers import layer, masks  # noqa: E402
from attentile._transformers.layer import layer_attention  # noqa: E402
from attentile._transformers.selection import Selection  # noqa: E402

pytestmark = pytest.mark.per_device

DECODER, ENCODER = (types.SimpleNamespace(is_causal=each) for each in (True, False))


def _mask_function(name, device):
    documents = torch.tensor([[0] * 5 + [1] * 15, [0] * 11 + [1] * 9], device=device)
    return {
        "causal": masking.causal_mask_function,
        "full": masking.bidirectional_mask_function,
        "window": masking.sliding_window_causal_mask_function(4),
        "two-sided": masking.sliding_window_bidirectional_mask_function(3),
        "chunks": masking.chunked_causal_mask_function(6, torch.tensor([0, 3], device=device)),
        "packed": masking.and_masks(
            masking.causal_mask_function, masking.packed_sequence_mask_function(documents)
        ),
        "checkered": lambda batch, head, query, key: (query + key) % 2 == 0,
    }[name]


PADDINGS = {
    "none": None,
    "ones": ["1" * 20] * 2,
    "ends": ["000" + "1" * 17, "1" * 14 + "0" * 6],
    "short": ["0" + "1" * 12, "0" * 13],
    "holes": ["1" * 20, "1" * 8 + "00" + "1" * 10],
}


@pytest.mark.parametrize("place", [(20, 20, 0, 0), (3, 20, 10, 0), (1, 8, 19, 12)], ids=str)
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(
    "pattern", ["causal", "full", "window", "two-sided", "chunks", "packed", "checkered"]
)
@pytest.mark.per_device("cpu")
def test_masks_keep_what_the_librarys_own_keep(family, monkeypatch, pattern, padding, place):
    monkeypatch.setattr(masks, "_SCAN_ELEMENTS", 300)
    rows = PADDINGS[padding]
    arguments = {
        **dict(zip(("q_length", "kv_length", "q_offset", "kv_offset"), place, strict=True)),
        "batch_size": 2,
        "mask_function": _mask_function(pattern, family.device),
        "attention_mask": rows and torch.tensor([[each == "1" for each in row] for row in rows]),
        "allow_is_causal_skip": False,
    }
    mask = masks.make_mask(**arguments)
    q, k = torch.ones(2, 1, place[0], 8), torch.randn(2, 1, place[1], 8)
    with mock.patch.object(layer, "attention", wraps=attentile.attention) as attention:
        out, _ = layer_attention(DECODER, q, k, k, mask, output_attentions=True)

    dense = pattern == "checkered" or (padding == "holes" and place[3] == 0)
    unpadded = padding in ("none", "ones") or (padding == "holes" and place[3] > 0)
    only_causal = pattern == "causal" and unpadded and place[2] != 10
    given = {name for name, each in attention.call_args.kwargs.items() if torch.is_tensor(each)}
    assert given == (set() if only_causal else {"mask"} if dense else {"key_ranges"})
    _assert_layer((q, k, k), (out, None), mask=masking.sdpa_mask(**arguments))
    assert torch.equal(mask, masking.eager_mask(**arguments))


@pytest.mark.per_device("cpu")
def test_a_mask_outlives_a_change_to_the_offset(family):
    offset = torch.tensor(5)
    mask = masks.make_mask(batch_size=1, q_length=1, kv_length=64, q_offset=offset)
    offset += 1
    assert (mask.flatten() == 0).tolist() == [True] * 6 + [False] * 58


def _causal_mask(device):
    return masks.make_mask(batch_size=2, q_length=70, kv_length=150, q_offset=80, device=device)


def _open_first_row(mask):
    mask[:, :, 0] = 0


EDITS = {
    "assignment": _open_first_row,
    "through a view": lambda mask: mask[..., 0, :].zero_(),
    "out": lambda mask: torch.mul(mask, torch.arange(70).to(mask)[:, None].sign(), out=mask),
}


@pytest.mark.parametrize("mode", ["plain", "inference", "compiled"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_layer_follows_an_edit_in_place(draw, edit, mode):
    inputs = draw.qkv()

    def run():
        mask = _causal_mask(draw.device)
        EDITS[edit](mask)
        return layer_attention(DECODER, *inputs, mask)

    if mode == "compiled":
        torch.compiler.reset()
        run = torch.compile(run, backend="aot_eager")
    with torch.inference_mode(mode == "inference"):
        result = run()
    kept = torch.ones(70, 150, dtype=torch.bool, device=draw.device).tril(80)
    kept[0] = True
    _assert_layer(inputs, result, mask=kept)


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask.contiguous().detach(),
        lambda mask: mask.to(mask.device, torch.bfloat16),
        lambda mask: (mask.sum(), mask[:, 0], mask)[-1],
    ],
    ids=["copied", "cast", "read"],
)
def test_a_mask_that_is_not_edited_still_reaches_the_kernel_as_a_flag(draw, use):
    mask = use(_causal_mask(draw.device))
    with mock.patch.object(layer, "attention", wraps=attentile.attention) as attention:
        layer_attention(DECODER, *draw.qkv(), mask)
    assert attention.call_args.kwargs["causal"]
    assert not any(map(torch.is_tensor, attention.call_args.kwargs.values()))
    assert mask.min() == torch.finfo(mask.dtype).min


@pytest.mark.slow
def test_inductor_takes_a_mask_that_was_made_outside_its_graph(draw):
    inputs, real = draw.qkv(), torch.arange(150, device=draw.device) >= draw.int32([[0], [30]])
    sizes = {"batch_size": 2, "q_length": 70, "kv_length": 150, "q_offset": 80}
    sizes |= {"attention_mask": real, "device": draw.device}

    def run(mask):
        return layer_attention(DECODER, *inputs, mask), mask[:, 0]

    torch.compiler.reset()
    result, rows = torch.compile(run, fullgraph=True)(masks.make_mask(**sizes))
    _assert_layer(inputs, result, mask=real[:, None, None], causal=True)
    assert torch.equal(rows, masking.eager_mask(**sizes)[:, 0])


def test_a_read_that_bypasses_dispatch_is_an_error(draw):
    with pytest.raises(RuntimeError, match=r"pass mask\.clone"):
        torch.as_tensor(_causal_mask(draw.device), dtype=torch.float64)


def _assert_layer(inputs, result, **options):
    out, _ = result
    assert out.is_contiguous()
    expected = formula(*(each.double() for each in inputs), **options)["out"]
    assert_accurate("out", out.transpose(1, 2), expected)


@pytest.mark.parametrize(
    ("module", "keywords", "meaning"),
    [
        (DECODER, {}, {"causal": True}),
        (ENCODER, {"scaling": 0.05}, {"scale": 0.05}),
        (DECODER, {"is_causal": False}, {}),
        (ENCODER, {"is_causal": True}, {"causal": True}),
        (DECODER, {"sliding_window": 16}, {"window": (15, 0)}),
        (ENCODER, {"sliding_window": 16}, {"window": (15, 15)}),
        (ENCODER, {"position_ids": torch.arange(70), "use_cache": True, "indices": None}, {}),
    ],
)
def test_arguments_without_a_mask(draw, module, keywords, meaning):
    inputs = draw.qkv()
    _assert_layer(inputs, layer_attention(module, *inputs, None, **keywords), **meaning)


def test_the_mask_is_the_authority(draw):
    inputs, ranges = draw.qkv(), draw.int32([[[[3, 140]]]])
    result = layer_attention(DECODER, *inputs, ranges, sliding_window=4)
    _assert_layer(inputs, result, key_ranges=ranges)


def test_float_mask_position_bias_softcap_and_sinks(draw):
    inputs, sinks = draw.qkv(), draw.normal(4, dtype=torch.bfloat16)
    mask, bias = draw.normal(2, 1, 70, 150), draw.normal(1, 4, 70, 150)
    result = layer_attention(DECODER, *inputs, mask, position_bias=bias, softcap=2.0, s_aux=sinks)
    _assert_layer(inputs, result, bias=mask + bias, softcap=2.0, sinks=sinks)


def test_a_sink_for_each_query(draw):
    inputs, sinks = draw.qkv(), draw.normal(2, 4, 70, 1) + 4
    q, k, v = (each.double().repeat_interleave(4 // each.shape[1], 1) for each in inputs)
    expected = torch.cat([q @ k.mT / 8, sinks.double()], dim=-1).softmax(-1)[..., :-1]
    out, weights = layer_attention(ENCODER, *inputs, None, sinks=sinks, output_attentions=True)
    assert_accurate("weights", weights, expected)
    assert_accurate("out", out.transpose(1, 2), expected @ v)


@pytest.mark.parametrize("block", [1, 16])
@pytest.mark.parametrize("route", ["lists", "mask"])
def test_listed_keys_are_seen_once_and_only_if_the_mask_keeps_them(draw, monkeypatch, block, route):
    monkeypatch.setattr(Selection, "beats_a_mask", lambda *_: route == "lists")
    monkeypatch.setattr(layer, "attention" if route == "lists" else "sparse_attention", None)
    inputs, listed = draw.qkv(), draw.integers(-1, -(-150 // block) + 2, 2, 2, 70, 6)
    listed[..., 0] = listed[..., 3]
    module = types.SimpleNamespace(indexer=types.SimpleNamespace(block_size=block))
    keywords = {"block_indices": listed} if block > 1 else {"indices": listed[:, 0]}
    listed = listed.repeat_interleave(2, 1) if block > 1 else listed[:, :1]
    kept = (listed[..., None] == torch.arange(150, device=draw.device) // block).any(-2)
    result = layer_attention(module, *inputs, _causal_mask(draw.device), **keywords)
    _assert_layer(inputs, result, mask=kept, causal=True)


@pytest.mark.parametrize(("ends", "separated"), [((140, 300), True), ((29, 29), False)])
def test_offsets_hold_for_cross_attention_only_if_they_count_its_tokens(draw, ends, separated):
    inputs = draw.qkv()
    offsets = {
        f"cu_seq_lens_{side}": draw.int32([0, 9, end // 2, end])
        for side, end in zip("qk", ends, strict=True)
    }
    kept = torch.ones(2, 1, 70, 150, dtype=torch.bool, device=draw.device)
    if separated:
        kept[0, :, :9, 9:] = kept[0, :, 9:, :9] = False
    _assert_layer(inputs, layer_attention(ENCODER, *inputs, None, **offsets), mask=kept)


def test_dropout_and_output_attentions(draw):
    _, weights = layer_attention(ENCODER, *draw.qkv(), None, dropout=0.25, output_attentions=True)
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("with_mask", [False, True])
def test_packed_documents(draw, with_mask):
    inputs = draw.qkv(40, 40)
    starts = draw.int32([0, 7, 7, 40, 55, 76])  # an empty document, and four tokens of slack
    token = torch.arange(80, device=draw.device).view(2, 1, 40)
    document = torch.bucketize(token, starts, right=True)
    together = (document[..., None] == document[..., None, :]) & (token[..., None] < 76)
    mask = None
    if with_mask:
        window = masking.sliding_window_causal_mask_function(9)
        sizes = {"batch_size": 2, "q_length": 40, "kv_length": 40}
        mask = masks.make_mask(**sizes, mask_function=window, device=draw.device)
    packing = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": 33}
    result = layer_attention(DECODER, *inputs, mask, sliding_window=9, **packing)
    _assert_layer(inputs, result, mask=together, window=(8, 0))


@pytest.mark.parametrize("reach", [None, 3])
@pytest.mark.parametrize("given", [None, [0, 5, 20, 31, 40], [0, 9, 40]], ids=str)
def test_documents_in_the_mask_run_as_packed_sequences(draw, reach, given):
    function = _mask_function("packed", draw.device)
    if reach:
        function = masking.and_masks(function, masking.sliding_window_overlay(reach + 1))
    sizes = {"batch_size": 2, "q_length": 20, "kv_length": 20}
    mask = masks.make_mask(**sizes, mask_function=function, device=draw.device)
    inputs = draw.qkv(20, 20)
    starts = given and draw.int32(given)
    packing = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}

    token = torch.arange(40, device=draw.device).view(2, 1, 20)
    document = torch.bucketize(
        token, draw.int32([0, 5, 20, 31, *(given or [])]).unique(), right=True
    )
    together = document[..., None] == document[..., None, :]
    result = layer_attention(DECODER, *inputs, mask, **packing)
    _assert_layer(inputs, result, mask=together, window=(reach, 0))
    text = attentile.explain(layer_attention, DECODER, *inputs, mask, **packing)
    assert ("attention_varlen" in text) == (given != [0, 9, 40])


@pytest.mark.parametrize(
    ("message", "mask", "keywords"),
    [
        ("SimpleNamespace passes decay", None, {"decay": torch.zeros(3)}),
        ("block_indices without a mask", None, {"block_indices": torch.zeros(3)}),
        ("must come together", None, {"cu_seq_lens_q": torch.zeros(3)}),
        (r"attention_mask of torch.int64 with shape \[2, 150\]", torch.ones(2, 150).long(), {}),
    ],
)
def test_what_cannot_be_honoured_is_refused(draw, message, mask, keywords):
    with pytest.raises((ValueError, TypeError), match=message):
        layer_attention(DECODER, *draw.qkv(), mask, **keywords)
