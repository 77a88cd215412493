"""attention_varlen: values, gradients, isolation of the sequences, and errors."""

import math
import os
import random
import re
from itertools import pairwise

import pytest
import torch

import attentile
from support.accuracy import assert_accurate
from support.families import each_type
from support.poison import poisoned_allocations
from support.tensors import LAYOUTS
from support.varlen import check_packed, evaluate, offsets_of, packed, packed_formula
from support.watchers import use_pytorchs_operators

pytestmark = pytest.mark.also_unforced

LENGTHS = (130, 0, 1, 200, 37)
KEY_LENGTHS = (64, 9, 0, 260, 37)


@each_type()
@pytest.mark.parametrize("causal", [False, True])
def test_types(family, draw, dtype, causal):
    if dtype not in family.dtypes:
        pytest.skip("not a type of this family")
    check_packed(*packed(draw, LENGTHS, dtype=dtype), causal=causal)


def slopes(draw, *shape):
    return draw.normal(*shape, dtype=torch.float32).abs() / 50


OPTIONS = {
    "causal": lambda draw: {"causal": True},
    "window": lambda draw: {"window": (20, 3), "max_seqlen_q": 200, "max_seqlen_k": 260},
    "top-left": lambda draw: {"causal": True, "query_offset": 0},
    "offsets": lambda draw: {"causal": True, "query_offset": draw.int32([-5, 0, 2, 70, 1 << 30])},
    "softcap": lambda draw: {"softcap": 3.0, "scale": 0.2},
    "sinks": lambda draw: {"sinks": draw.normal(4, dtype=torch.float32), "causal": True},
    "deterministic": lambda draw: {"deterministic": True, "window": (None, 30)},
    "alibi": lambda draw: {"alibi_slopes": slopes(draw, 4)},
    "alibi-shifted": lambda draw: {"alibi_slopes": slopes(draw, 4), "query_offset": -3},
    "alibi-all-heads": lambda draw: {"alibi_slopes": slopes(draw, 5, 1), "causal": True},
    "alibi-each": lambda draw: {
        "alibi_slopes": slopes(draw, 5, 4),
        "query_offset": draw.int32([-5, 0, 2, 70, 9]),
        "window": (90, 40),
        "max_seqlen_q": 200,
    },
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("keys", [None, KEY_LENGTHS], ids=["self", "cross"])
def test_options(draw, option, keys):
    check_packed(*packed(draw, LENGTHS, keys, slack=(3, 5)), **OPTIONS[option](draw))


@pytest.mark.parametrize("features", [1, 20, 96, 128, (192, 128), 256, 512])
@pytest.mark.parametrize("option", ["causal", "softcap"])
def test_feature_sizes(family, draw, features, option):
    arguments = packed(draw, (150, 70), (90, 140), heads=(2, 1), features=features, slack=(1, 1))
    with family.skip_if_declined():
        check_packed(*arguments, **OPTIONS[option](draw))


@pytest.mark.gpu
@pytest.mark.parametrize("features", [64, 128, 256, 512])
@pytest.mark.parametrize("option", ["causal", "deterministic", "alibi-each"])
def test_halves_on_every_gpu_family(family, draw, features, option):
    arguments = packed(
        draw, LENGTHS, KEY_LENGTHS, features=features, slack=(3, 5), dtype=torch.bfloat16
    )
    with family.skip_if_declined():
        check_packed(*arguments, **OPTIONS[option](draw))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.per_device
def test_layouts(draw, layout):
    *tensors, offsets, _ = packed(draw, (70, 33), heads=(4, 2, 1), features=16)
    strided = torch.stack([offsets, -offsets], dim=1).long()[:, 0]
    check_packed(*map(LAYOUTS[layout], tensors), strided, offsets, causal=True)


def test_slack_rows_and_their_gradients_are_zero(draw):
    results = check_packed(*packed(draw, (144, 288, 512), heads=(1, 1), slack=(0, 2)))
    for name in ("out", "dq", "dk", "dv"):
        assert not results[name][944:].any()


@pytest.mark.parametrize(
    ("queries", "keys", "slack"),
    [((), (), 0), ((), (), 4), ((0, 0), (0, 0), 0), ((0, 0), (5, 6), 0), ((5, 6), (0, 0), 0)],
)
@pytest.mark.parametrize("option", ["sinks", "alibi"])
def test_nothing_to_attend_to(draw, queries, keys, slack, option):
    check_packed(*packed(draw, queries, keys, slack=(0, slack)), **OPTIONS[option](draw))


@pytest.mark.per_device
def test_many_short_sequences(draw):
    lengths = random.Random(0).choices(range(4), k=300)
    check_packed(*packed(draw, lengths, heads=(1, 1), features=8), causal=True)


@pytest.mark.parametrize("spoiled", range(3), ids=["q", "k", "v"])
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}], ids=["plain", "general"])
def test_nan_stays_in_its_sequence(draw, spoiled, options):
    arguments = packed(draw, (50, 30, 60), heads=(2, 1))
    clean = check_packed(*arguments, **options)
    arguments[spoiled][50:80] = math.nan
    results = evaluate(attentile.attention_varlen, *arguments, **options)
    others = [*range(50), *range(80, 140)]
    assert results["out"][50:80].isnan().all()
    for name in ("out", "dq", "dk", "dv"):
        assert_accurate(name, results[name][others], clean[name][others])


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["window", "sinks", "alibi", "alibi-all-heads", "alibi-each"])
def test_the_exact_route_follows_the_sequences(draw, option):
    q, *others = packed(draw, (30, 0, 1, 70, 37), (9, 9, 0, 100, 37), features=16, slack=(3, 5))
    # Such a scale sends every result along that route.
    check_packed(q * 2.0**80, *others, scale=2.0**-82, **OPTIONS[option](draw))


@pytest.mark.gpu
def test_float32_keeps_a_small_feature_of_one_short_sequence(family, draw):
    q, k, v, *offsets = packed(draw, (9, 9, 9), heads=(1, 1), dtype=torch.float32)
    v[9:18, :, 5] *= 2.0**-30
    with family.skip_if_declined():
        out = attentile.attention_varlen(q, k, v, *offsets)
    expected, _ = packed_formula(q.double(), k.double(), v.double(), *offsets, return_lse=True)
    assert_accurate("out", out[9:18, :, 5], expected[9:18, :, 5])


@pytest.mark.parametrize(
    ("queries", "keys", "exact"),
    [
        (LENGTHS, KEY_LENGTHS, False),
        ((3, 1, 0, 4, 2, 5) * 3, (2, 4, 3, 0, 1, 5) * 3, False),
        ((1, 2), (5, 7), False),
        ((9, 0, 40), (12, 3, 37), True),
    ],
    ids=["long", "short", "few", "exact"],
)
def test_dropout_drops_what_it_would_in_a_padded_batch(draw, queries, keys, exact):
    q, *others = packed(draw, queries, keys, slack=(3, 5))
    arguments = (q * 2.0**80 if exact else q, *others)
    options = {"dropout_p": 0.25, "scale": 2.0**-83 if exact else None}

    def padded(q, k, v, query_offsets, key_offsets, **options):
        def batch(tokens, offsets):
            parts = [tokens[begin:end] for begin, end in pairwise(offsets.tolist())]
            return torch.nn.utils.rnn.pad_sequence(parts, batch_first=True).transpose(1, 2)

        q, k, v = batch(q, query_offsets), batch(k, key_offsets), batch(v, key_offsets)
        ranges = draw.int32([[0, length] for length in keys])[:, None, None]
        out, lse = attentile.attention(q, k, v, key_ranges=ranges, **options)

        def tokens(results, filler):
            parts = [results[item, :, :length] for item, length in enumerate(queries)]
            spare = [torch.full_like(results[0, :, :1], filler)]
            return torch.cat(spare * 3 + parts + spare * 5, dim=1)

        return tokens(out, 0).transpose(0, 1), tokens(lse, -math.inf)

    torch.manual_seed(3)
    expected = evaluate(padded, *arguments, **options)
    torch.manual_seed(3)
    with poisoned_allocations():
        actual = evaluate(attentile.attention_varlen, *arguments, **options)
    for name in ("out", "dq", "dk", "dv"):
        assert_accurate(name, actual[name], expected[name].double(), gradient=name != "out")


@pytest.mark.parametrize("seed", range(int(os.environ.get("ATTENTILE_TEST_SEEDS", 4))))
def test_random_calls(family, draw, seed):
    chance = random.Random(seed)
    queries, keys = (
        [chance.choice([0, 3, 64, 65, 128, 193]) for _ in range(4)] + [90] for _ in "qk"
    )
    options = {}
    for name in chance.sample(["causal", "window", "softcap", "sinks", "alibi"], 2):
        options |= OPTIONS[name](draw)
    *tensors, query_offsets, key_offsets = packed(
        draw,
        queries,
        chance.choice([None, keys]),
        heads=chance.choice([(4, 4), (4, 1), (4, 2, 4)]),
        features=chance.choice([24, 64, (64, 40), 128]),
        slack=(chance.choice([0, 70]), chance.choice([0, 1])),
        dtype=chance.choice(family.dtypes),
    )
    tensors = [LAYOUTS[chance.choice(list(LAYOUTS))](each) for each in tensors]
    if "sinks" in options:
        options["sinks"] = options["sinks"].to(tensors[0].dtype)
    check_packed(*tensors, query_offsets, key_offsets, **options)


BAD_OFFSETS = {
    "falling": ([0, 40, 30, 100], {}, r"cu_seqlens_k\[2\] is 30; expected 40 to 100"),
    "past the end": ([0, 40, 1 << 30, 100], {}, r"cu_seqlens_k\[2\] is 1073741824"),
    "negative": ([0, 40, -(1 << 31), 100], {}, r"cu_seqlens_k\[2\] is -2147483648"),
    "too long": ([0, 40, 90, 100], {"max_seqlen_k": 45}, "sequence 1 has 50 tokens in k"),
}


@pytest.mark.parametrize("kind", BAD_OFFSETS)
@pytest.mark.parametrize("option", ["causal", "softcap", "alibi"])
@pytest.mark.per_device
def test_bad_offsets(family, draw, monkeypatch, kind, option):
    *tensors, offsets, _ = packed(draw, (40, 30, 30))
    bad, limits, message = BAD_OFFSETS[kind]
    options = OPTIONS[option](draw)
    if family.gpu:
        good = check_packed(*tensors, offsets, offsets, **options)
        with poisoned_allocations():
            results = evaluate(
                attentile.attention_varlen, *tensors, offsets, draw.int32(bad), **limits, **options
            )
        for name in ("out", "dq", "dk", "dv"):
            assert_accurate(name, results[name][:40], good[name][:40])
            assert results[name][40:].isnan().all()
        monkeypatch.setenv("ATTENTILE_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        attentile.attention_varlen(*tensors, offsets, draw.int32(bad), **limits, **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(1, 9, 4, 8)}, ValueError, r"q has shape \[1, 9, 4, 8\]; expected \[tok"),
        ({"v": torch.zeros(8, 2, 8)}, ValueError, "k has 9 tokens and v has 8"),
        ({"cu_seqlens_k": torch.tensor([0, 9])}, ValueError, r"cu_seqlens_k has shape \[2\]"),
        ({"cu_seqlens_q": torch.zeros(3)}, TypeError, "cu_seqlens_q .* float32"),
        ({"cu_seqlens_q": torch.tensor(0)}, ValueError, "expected one axis"),
        ({"cu_seqlens_q": [0, 4, 9]}, TypeError, "cu_seqlens_q is of type list"),
        ({"max_seqlen_q": -1}, ValueError, "max_seqlen_q is -1"),
        ({"mask": torch.ones(9, 9, dtype=torch.bool)}, ValueError, "mask is given"),
        ({"return_weights": True}, ValueError, "return_weights is given"),
        ({"alibi_slopes": torch.ones(3, 4)}, ValueError, r"alibi_slopes has shape \[3, 4\]"),
        ({"window": (-1, 0)}, ValueError, "left side of -1"),
        ({"softmax_scale": 1.0}, TypeError, "no option softmax_scale"),
    ],
)
def test_bad_arguments(change, error, message):
    offsets = torch.tensor([0, 4, 9])
    arguments = {"q": torch.zeros(9, 4, 8), "k": torch.zeros(9, 2, 8), "v": torch.zeros(9, 2, 8)}
    arguments |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, **change}
    with pytest.raises(error, match=f"attention_varlen: .*{message}"):
        attentile.attention_varlen(**arguments)


@pytest.mark.parametrize("option", ["sinks", "alibi-each"])
@pytest.mark.per_device("cpu")
def test_pytorchs_operators_agree(draw, monkeypatch, option):
    use_pytorchs_operators(monkeypatch)
    *tensors, query_offsets, key_offsets = packed(draw, LENGTHS, KEY_LENGTHS, slack=(1, 2))
    check_packed(*tensors, query_offsets, key_offsets, **OPTIONS[option](draw))
    with pytest.raises(ValueError, match="cu_seqlens_k gives sequence 0"):
        attentile.attention_varlen(*tensors, query_offsets, key_offsets.flip(0))


@pytest.mark.per_device
@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
def test_no_sequences_and_a_slope_for_each(draw, dropout_p):
    q, offsets = draw.normal(400, 4, 64), draw.int32([0])
    out = attentile.attention_varlen(
        q, q, q, offsets, offsets, alibi_slopes=slopes(draw, 0, 4), dropout_p=dropout_p
    )
    assert torch.equal(out, torch.zeros_like(q))


@each_type((torch.float32, torch.bfloat16, torch.float16))
@pytest.mark.parametrize("features", [64, 256])
@pytest.mark.parametrize("lengths", [[4] * 200, [2000] + [1] * 199], ids=["short", "uneven"])
def test_no_option_copies_or_pads(family, draw, set_threads, dtype, features, lengths):
    set_threads(1)
    q, k, v, *offsets = packed(draw, lengths, heads=(4, 4), features=features, dtype=dtype)
    learned = draw.normal(200, 4, dtype=torch.float32).requires_grad_()
    # Each tile of the backward pass has a few numbers for each of its 128 queries.
    most = 6 * q.nbytes + len(lengths) * 4 * 128 * 32 + (1 << 20)
    for options in (
        {},
        {"dropout_p": 0.1},
        {"softcap": 5.0, "window": (20, 3)},
        {"deterministic": True, "sinks": learned[0]},
        {"alibi_slopes": learned},
    ):
        with family.skip_if_declined():
            text = attentile.explain(
                attentile.attention_varlen, q.requires_grad_(), k, v, *offsets, **options
            )
        assert "copy:" not in text
        workspaces = [int(each) for each in re.findall(r"workspace: (\d+)", text)]
        assert len(workspaces) == 2
        assert max(workspaces) < most, options


@pytest.mark.per_device("cpu")
def test_operator(draw):
    q, k, v, offsets, _ = packed(draw, (5, 9), features=8)
    options = (None, 0.0, True, None, None, None, 0.0, None, True, False, False, 9, 0)
    arguments = (q.requires_grad_(), k, v, *[None] * 7, offsets, None, *options)
    torch.library.opcheck(torch.ops.attentile.attention_varlen.default, arguments)


@pytest.mark.slow
@pytest.mark.per_device
def test_compiles(draw):
    compiled = torch.compile(attentile.attention_varlen, fullgraph=True, backend="aot_eager")
    for lengths in (LENGTHS, (9, 20)):
        check_packed(*packed(draw, lengths), function=compiled, causal=True, max_seqlen_q=200)


@pytest.mark.per_device
def test_compiles_with_a_bound_that_is_a_tensor(draw):
    def call(q, k, v, offsets, _):
        longest = offsets.diff().max()
        return attentile.attention_varlen(q, k, v, offsets, offsets, max_seqlen_q=longest)

    arguments = packed(draw, (9, 20))
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*arguments), call(*arguments))


@pytest.mark.card
@pytest.mark.per_device("cuda")
def test_a_graph_follows_new_offsets(draw):
    *tensors, offsets, _ = packed(draw, (100, 200, 50))
    attentile.attention_varlen(*tensors, offsets, offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attentile.attention_varlen(*tensors, offsets, offsets)
    offsets.copy_(offsets_of(draw, (7, 300, 40)))
    graph.replay()
    assert torch.equal(out, attentile.attention_varlen(*tensors, offsets, offsets))
