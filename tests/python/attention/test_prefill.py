"""The GPU's prefill kernels: many queries over a cache, alone and beside decoding sequences."""

import itertools
import math

import pytest
import torch

import attentile
from support.accuracy import assert_same_values
from support.cache import Caches, same
from support.families import HALF_TYPES, each_type
from support.oracle import formula

pytestmark = pytest.mark.gpu

# Queries and keys of each sequence: prompts, a chunk, decodes, a draft, and one that rests.
_MIXED = [(70, 70), (1, 300), (0, 40), (45, 333), (3, 129), (20, 21)]
# So few tiles that their keys are split, even on the emulator's small card.
_ONE_LONG = [(20, 1500)]


@pytest.fixture
def dtype(family):
    return next(each for each in family.dtypes if each in HALF_TYPES)


class Step:
    """Packed queries over caches that hold NaN wherever no token is."""

    def __init__(self, draw, dtype, sizes, *, heads=(4, 1), features=64, page_size=1, float8=False):
        self.sizes = sizes
        step = page_size or 1
        capacity = -(-max(keys for _, keys in sizes) // step) * step
        self.starts = [0, *itertools.accumulate(queries for queries, _ in sizes)]
        q, k, v = draw.qkv(
            self.starts[-1], capacity, batch=(len(sizes),), heads=heads, features=features,
            dtype=dtype,
        )  # fmt: skip
        self.q = q[0].transpose(0, 1).contiguous()
        self.offsets = draw.int32(self.starts)
        self.scales = {}
        if float8:
            k, v = (each.to(torch.float8_e4m3fn).to(dtype) for each in (k, v))
            self.scales = {
                "k_scale": torch.linspace(0.7, 1.3, k.shape[1], device=k.device),
                "v_scale": torch.linspace(0.2, 3.0, v.shape[1], device=v.device),
            }
        stored = torch.float8_e4m3fn if float8 else dtype
        lengths = [keys for _, keys in sizes]
        self.caches = Caches(k, v, lengths, page_size, lambda cache: cache.to(stored))

    def rows(self, item):
        return slice(self.starts[item], self.starts[item + 1])

    def attend(self, **options):
        keywords = {"cu_seqlens_q": self.offsets, "return_lse": True} | self.scales | options
        return self.caches.attend(self.q, **keywords)

    def expected(self, item, **options):
        k, v = (each[item, :, : self.sizes[item][1]].double() for each in self.caches.dense)
        if self.scales:
            k, v = (x * s[:, None, None] for x, s in zip((k, v), self.scales.values(), strict=True))
        q = self.q[self.rows(item)].transpose(0, 1).double()
        results = formula(q, k, v, **{"causal": True} | options)
        return results["out"].transpose(0, 1), results["lse"]

    def check(self, spoiled=(), **options):
        assert " prefill\n" in attentile.explain(self.attend, **options)
        out, lse = self.attend(**options)
        for item in range(len(self.sizes)):
            rows = self.rows(item)
            if item in spoiled:
                assert out[rows].isnan().all()
                assert lse[:, rows].isnan().all()
                continue
            wanted_out, wanted_lse = self.expected(item, **options)
            assert_same_values(f"out of sequence {item}", out[rows], wanted_out)
            assert_same_values(f"lse of sequence {item}", lse[:, rows], wanted_lse, out.dtype)


@pytest.mark.parametrize("page_size", [None, 1, 7, 16])
def test_page_sizes(draw, dtype, page_size):
    Step(draw, dtype, _MIXED, page_size=page_size).check()


@pytest.mark.parametrize("float8", [False, True], ids=["halves", "float8"])
@pytest.mark.parametrize("features", [48, 128, (144, 80), 256], ids=str)
@each_type(HALF_TYPES)
def test_every_kernel(draw, dtype, features, float8):
    sizes = [(50, 520), (1, 100), (33, 33)]
    Step(draw, dtype, sizes, heads=(6, 2), features=features, page_size=5, float8=float8).check()


@pytest.mark.parametrize("heads", [(2, 2), (7, 1), (40, 1), (8, 2, 4)], ids=str)
def test_groups_of_any_size(draw, dtype, heads):
    Step(draw, dtype, [(37, 150), (1, 60), (2, 9)], heads=heads).check()


def _options(name, draw):
    return {
        "plain": {},
        "not causal": {"causal": False},
        "window": {"window": (300, 0)},
        "narrow window": {"window": (5, 3), "causal": False},
        "sinks": {"sinks": draw.normal(4).float() + 4},
        "softcap": {"softcap": 2.0},
        "alibi": {"alibi_slopes": draw.normal(4).float().abs() / 100},
        "alibi and softcap": {"alibi_slopes": draw.normal(4).float().abs() / 100, "softcap": 3.0},
        "negative scale": {"scale": -0.1},
        "no scale": {"scale": 0.0},
        "early queries": {"query_offset": -8},
    }[name]


@pytest.mark.parametrize("sizes", [_MIXED, _ONE_LONG], ids=["mixed", "split"])
@pytest.mark.parametrize(
    "name",
    [
        *("plain", "not causal", "window", "narrow window", "sinks", "softcap", "alibi"),
        *("alibi and softcap", "negative scale", "no scale", "early queries"),
    ],
)
def test_option(draw, dtype, sizes, name):
    Step(draw, dtype, sizes).check(**_options(name, draw))


def test_more_queries_than_keys(draw, dtype):
    Step(draw, dtype, [(90, 30), (40, 0), (1, 1)]).check(sinks=draw.normal(4).float())


def test_more_prompts_than_the_lanes_of_a_warp(draw, dtype):
    sizes = [(9 + item % 5, 9 + 7 * item % 150) for item in range(140)]
    Step(draw, dtype, sizes, features=16, page_size=16).check()


@pytest.mark.parametrize("float8", [False, True], ids=["halves", "float8"])
@pytest.mark.parametrize("sizes", [[(40, 200)], _ONE_LONG], ids=["whole", "split"])
def test_a_later_token_may_be_nan(draw, dtype, sizes, float8):
    step = Step(draw, dtype, sizes, float8=float8)
    last = sizes[0][1] - 1
    step.caches.v[step.caches.table[0, last]] = step.caches.v.new_tensor(math.nan)
    out, _ = step.attend()
    assert out[-1].isnan().all()
    assert_same_values("out", out[:-1], step.expected(0)[0][:-1])


@pytest.mark.parametrize("fault", ["negative length", "long length", "low page", "high page"])
@pytest.mark.parametrize("sizes", [_MIXED, [(1, 30), (2, 2), (9, 9), (20, 1500)]], ids=str)
def test_a_fault_spoils_only_its_own_sequence(draw, dtype, sizes, fault):
    step = Step(draw, dtype, sizes, page_size=4)
    if "length" in fault:
        step.caches.lengths[3] = -1 if "negative" in fault else 1 << 30
    else:
        step.caches.table[3, 11] = -1 if "low" in fault else 1 << 30
    step.check(spoiled=[3])


def test_pages_behind_the_window_may_be_gone(draw, dtype):
    step = Step(draw, dtype, [(50, 400)])
    step.caches.table[0, : 400 - 50 - 100] = -1
    step.check(window=(100, 0))


@pytest.mark.parametrize("float8", [False, True], ids=["halves", "float8"])
def test_batch_invariant_prompts(draw, dtype, float8):
    step = Step(draw, dtype, [*_MIXED, (20, 700)], features=128, float8=float8)
    out, lse = step.attend(batch_invariant=True)
    stored = step.caches.k.dtype
    for item in (0, 3, 6):
        rows, keys = step.rows(item), step.sizes[item][1]
        k, v = (each[item : item + 1, :, :keys].to(stored) for each in step.caches.dense)
        alone_out, alone_lse = attentile.attention_with_cache(
            step.q[None, rows].transpose(1, 2), k, v, draw.int32([keys]), batch_invariant=True,
            return_lse=True, **step.scales,
        )  # fmt: skip
        assert same(alone_out[0].transpose(0, 1), out[rows])
        assert same(alone_lse[0], lse[:, rows])


@pytest.mark.card
@pytest.mark.parametrize("float8", [False, True], ids=["halves", "float8"])
def test_one_graph_takes_any_mix(draw, dtype, float8):
    """The two kernels then share the card in different proportions."""
    keys = [3000] * 40
    step = Step(
        draw, dtype, [(25, each) for each in keys], heads=(8, 2), features=128, float8=float8
    )
    step.attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = step.attend()
    for queries in ([1] * 40, [961] + [1] * 39, [2] * 39 + [30], [0] * 39 + [64], [25] * 40):
        step.sizes = list(zip(queries, keys, strict=True))
        step.starts = [0, *itertools.accumulate(queries)]
        step.offsets.copy_(draw.int32(step.starts))
        graph.replay()
        for item in (0, 20, 39):
            assert_same_values("out", out[step.rows(item)], step.expected(item)[0])
        assert not out[step.starts[-1] :].any()
