"""The rows of every suite."""

import dataclasses
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32

from attentile._bench import survey
from attentile._bench.attention import DENSE_GPU_PEERS, AttentionCase, Mask
from attentile._bench.calls import PACKAGES
from attentile._bench.case import FORWARD, Case
from attentile._bench.csr import CsrCase
from attentile._bench.decode import DecodeCase
from attentile._bench.delta import DeltaCase, DeltaStepCase
from attentile._bench.derivatives import JvpCase, SecondCase
from attentile._bench.floor import FLOOR
from attentile._bench.host_time import HostCase
from attentile._bench.key_lists import ListedCase
from attentile._bench.linear import LinearCase, ReluCase
from attentile._bench.llama import LlamaCase
from attentile._bench.products import (
    BatchedProduct,
    ReluScores,
    TriangularProduct,
    TriangularScores,
)
from attentile._bench.selection import SelectCase
from attentile._bench.serving import StepCase
from attentile._bench.varlen import VarlenCase
from attentile._bench.vnm import ScoresCase, VnmCase


@dataclasses.dataclass(frozen=True)
class Suite:
    name: str
    title: str
    device_type: str
    cases: Sequence[Case]
    units: str | None = None  # a key of report.UNITS; by default, the device's
    needs: str | None = None  # a package
    draw: Callable[[int], Sequence[Case]] | None = None  # random cases, for a seed


def _square(dtype: Any, *sizes: int, **options: Any) -> AttentionCase:
    """As many keys as queries. The defaults are those of the GPU's suites."""
    batch, heads, key_heads, length, features = sizes
    options = {"layout": "BLHD", "peers": DENSE_GPU_PEERS, **options}
    return AttentionCase(dtype, batch, heads, key_heads, length, length, features, **options)


# The shapes that fused attention kernels are usually compared on.
_DENSE = [
    # The grouped-query shapes of PyTorch's own enable_gqa benchmark.
    *(_square(bfloat16, batch, 32, 8, 2048, 64, causal=True) for batch in (1, 8, 16, 32)),
    _square(bfloat16, 2, 32, 8, 8192, 128, causal=True),
    *(
        _square(bfloat16, 16384 // length, heads, heads, length, 2048 // heads, causal=causal)
        for heads in (32, 16, 8)
        for length in (1024, 4096, 16384)
        for causal in (False, True)
    ),
]
_PORTABLE = [dataclasses.replace(case, kernel="sm80", peers=("flash",)) for case in _DENSE]

# Shapes that fit no tile, as a check that the kernels are not tuned to the dense suite alone.
_ODD_SHAPES = [
    _square(bfloat16, 16, 16, 16, 1000, 64),
    _square(bfloat16, 32, 16, 16, 577, 64),
    _square(bfloat16, 4, 16, 16, 3001, 128, causal=True),
    _square(bfloat16, 32, 16, 16, 520, 128, causal=True),
    _square(bfloat16, 16, 16, 16, 729, 72),
    _square(bfloat16, 4, 16, 16, 4096, 72),
    _square(bfloat16, 4, 32, 32, 2048, 80, causal=True),
    _square(bfloat16, 4, 32, 32, 2048, 96),
    _square(bfloat16, 2, 32, 32, 4096, 96, causal=True),
    _square(bfloat16, 2, 28, 4, 4096, 128, causal=True),
    _square(bfloat16, 8, 14, 2, 1500, 64, causal=True),
    _square(bfloat16, 3, 28, 4, 3000, 128, causal=True),
    _square(bfloat16, 4, 32, 32, 2500, 96, causal=True),
    _square(float16, 4, 32, 32, 2048, 64),
    _square(float16, 4, 16, 16, 4096, 128, causal=True),
]

# The memory-efficient back end is PyTorch's only fused one for float32.
_FLOAT32 = [
    _square(float32, 4, 4, 4, 4096, 64, causal=True, peers=("efficient",)),  # Lux.jl's benchmark
    _square(float32, 8, 12, 12, 1024, 64, causal=True, peers=("efficient",)),  # GPT-2
    _square(float32, 2, 16, 16, 4096, 128, peers=("efficient",)),
]


_FUSED_PEERS = ("cudnn", "flash", "efficient", *PACKAGES)


def _options() -> Iterator[Case]:
    """The first has no option, to compare the next three with."""
    case = functools.partial(_square, bfloat16, causal=True, peers=_FUSED_PEERS)
    usual = functools.partial(case, 4, 16, 16, 4096, 128)
    yield usual(groups=())
    yield usual(spread=12)
    yield usual(softcap=50, peers=("flex", *PACKAGES))
    yield usual(dropout=0.1)
    yield case(64, 12, 12, 512, 64, causal=False, dropout=0.1)  # BERT
    yield case(2, 32, 32, 4096, 192, value_features=128)  # DeepSeek
    yield case(2, 8, 8, 4096, 512)  # Gemma 4


def _short() -> Iterator[Case]:
    peers = (*_FUSED_PEERS, FLOOR)
    case = functools.partial(_square, bfloat16, peers=peers)
    yield case(512, 12, 12, 128, 64)  # BERT
    yield case(256, 12, 12, 197, 64)  # ViT
    yield case(4096, 8, 8, 16, 64)  # attention across the frames of a video
    yield case(2048, 4, 4, 64, 32)
    yield dataclasses.replace(case(32, 8, 8, 4096, 40), keys=77)  # Stable Diffusion's prompt
    biased = functools.partial(case, bias="learned", peers=("cudnn", "efficient", FLOOR))
    yield biased(4096, 4, 4, 49, 32)  # Swin
    yield biased(384, 4, 4, 384, 32)  # AlphaFold's triangle attention
    lengths = random.Random(0).choices(range(1, 80), k=820)  # about 32K tokens
    for dropout in (0.0, 0.1):
        peers = ("flash", *PACKAGES, FLOOR)
        yield VarlenCase(bfloat16, lengths, 12, 64, False, dropout, peers, groups=("all",))


def _masks() -> Iterator[Case]:
    """attentile's time includes its scan of the mask."""

    def padded(item: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key < 4096 - item * 1024)

    def window(item: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key > query - 1024)

    def documents(item: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key // 512 == query // 512)

    case, peers = functools.partial(_square, bfloat16, 4, 16, 16, 4096, 128), ("cudnn", "efficient")
    masks = {"padded": padded, "window of 1024": window, "documents of 512": documents}
    for name, keeps in masks.items():
        yield case(mask=Mask(f"causal, {name}", keeps), peers=(*peers, "flex"), groups=("masks",))
    for bias in ("fixed", "learned"):
        yield case(bias=bias, peers=peers, groups=(f"{bias} bias",))


def _packed() -> Iterator[Case]:
    """Each is followed by a dense batch, to compare its rate with."""
    lengths = random.Random(0).choices(range(64, 8193), k=16)
    for heads, features in ((32, 64), (16, 128)):
        for causal in (False, True):
            yield VarlenCase(bfloat16, lengths, heads, features, causal)
            sizes = (len(lengths), heads, heads, 4096, features)
            yield _square(bfloat16, *sizes, causal=causal, peers=(), groups=())


_EAGER_PEERS = ("paged", "attention", "sdpa", "pytorch")


def _decode() -> Iterator[Case]:
    case = functools.partial(DecodeCase, bfloat16)
    for batch, keys in [(1, 1024), (1, 32768), (1, 131072), (8, 8192), (64, 4096)]:
        yield case((keys,) * batch, ("paged", "attention", "cudnn", "read"), groups=("even",))
    yield case((*[1024] * 63, 65536), ("paged", "read"), groups=("uneven",))
    yield case((8192,) * 8, ("paged", "cudnn", "read"), token_major=True, groups=("token-major",))
    # So few keys that the card keeps up, and the time is the host's.
    yield case((64,), _EAGER_PEERS, calls=1000, groups=("host",))


def _decode_on_cpu() -> Iterator[Case]:
    case = functools.partial(DecodeCase, float32, groups=("float32",))
    peers = ("paged", "attention", "read")
    yield case((32768,), (*peers, "pytorch"))
    yield case((32768,), peers, token_major=True)
    yield case((4096,) * 8, peers)
    yield case((16384, *[1024] * 15), ("paged", "read"))
    yield DecodeCase(bfloat16, (32768,), (*peers, "pytorch"), groups=("bfloat16",))
    yield case((1,), _EAGER_PEERS, calls=1000, groups=("host",))


def _steps(decoding: int, longest: int, shrink: int = 1) -> dict[str, list[tuple[int, int]]]:
    """The queries and the keys of each sequence. The prompts are `shrink` times shorter."""

    def prompts(*sizes: tuple[int, int]) -> list[tuple[int, int]]:
        return [(queries // shrink, keys // shrink) for queries, keys in sizes]

    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(500, longest, (decoding,), generator=generator).tolist()
    decodes = [(1, length) for length in lengths]
    return {
        "decode": decodes,
        "four queries": [(4, length) for length in lengths],
        "mixed": decodes + prompts((1500, 3500), (420, 420)),
        "prefill": prompts((2048, 8192), (1200, 1200), (700, 4700), (148, 148)),
    }


def _serving() -> Iterator[Case]:
    peers = ("batch-invariant", "no-bound", "flash-attn-3")
    for fp8 in (False, True):
        for name, sequences in _steps(128, 8000).items():
            yardsticks = ("unquantised",) if fp8 else () if name == "prefill" else ("read",)
            for page_size in (16, 1):
                options: Any = {"fp8": fp8, "groups": ("FP8" if fp8 else "bfloat16",)}
                yield StepCase(bfloat16, name, sequences, page_size, peers + yardsticks, **options)


def _serving_on_cpu() -> Iterator[Case]:
    case = functools.partial(StepCase, name="mixed", sequences=_steps(16, 2000, 5)["mixed"])
    for dtype in (float32, bfloat16):
        for page_size in (16, 1):
            yield case(dtype, page_size=page_size, peers=("parts", "batch-invariant"))
    yield case(bfloat16, page_size=16, peers=("parts", "unquantised"), fp8=True)


def _latent() -> Iterator[Case]:
    peers = ("batch-invariant", "flash-attn-3", "read")
    case = functools.partial(StepCase, bfloat16, key_heads=1, features=576, latent=512)
    for batch, heads, queries, keys in [
        (128, 16, 1, 8192),
        (128, 128, 1, 4096),
        (64, 128, 2, 8192),
    ]:
        name = f"B{batch} L{queries} S{keys}"
        yield case(name, [(queries, keys)] * batch, 64, peers, heads=heads)


_LISTED = [
    ListedCase(bfloat16, 8, 8, 32768, 32768, 128, 32, (128, 128), peers=("flex",)),
    ListedCase(bfloat16, 12, 12, 32768, 32768, 64, 64, (64, 64), peers=("flex",)),  # video
    ListedCase(bfloat16, 128, 1, 4096, 32768, 576, 2048, latent=512),  # DeepSeek V3.2
    ListedCase(bfloat16, 64, 4, 4096, 32768, 128, 16, (1, 128)),  # MiniMax M3
    ListedCase(bfloat16, 64, 1, 4096, 32768, 576, 2048, latent=512),  # GLM-5
    # Steps of decoding, for 32 and 128 sequences in one flat cache.
    ListedCase(bfloat16, 128, 1, 32, 131072, 576, 2048, latent=512, passes=(FORWARD,)),
    ListedCase(bfloat16, 128, 1, 128, 1048576, 576, 2048, latent=512, passes=(FORWARD,)),
    ListedCase(bfloat16, 32, 8, 8, 65536, 128, 2048, passes=(FORWARD,)),  # decoding, grouped heads
    ListedCase(bfloat16, 64, 4, 2048, 8192, 128, 16, (1, 64)),  # NSA
    ListedCase(bfloat16, 32, 2, 2048, 16384, 128, 1024),
    ListedCase(bfloat16, 8, 8, 16384, 16384, 128, 64, (32, 32)),
    ListedCase(float32, 8, 8, 8192, 8192, 64, 16, (64, 64)),
]
_LISTED_ON_CPU = [
    case
    for dtype in (float32, bfloat16)
    for case in (
        ListedCase(dtype, 4, 4, 4096, 8192, 128, 8, (128, 128)),
        ListedCase(dtype, 128, 1, 32, 32768, 576, 2048, latent=512),
        ListedCase(dtype, 32, 4, 256, 32768, 128, 512),
        ListedCase(dtype, 32, 2, 128, 32768, 128, 16, (1, 128)),
        ListedCase(dtype, 8, 8, 256, 16384, 128, 256),
    )
]

_SELECT = [
    SelectCase(bfloat16, 1, 64, 2048, 65536),  # DeepSeek V3.2
    SelectCase(bfloat16, 1, 32, 2048, 65536),  # GLM-5
    SelectCase(bfloat16, 1, 8, 2048, 65536, 64, 512),
    SelectCase(bfloat16, 2, 64, 8192, 8192, causal=True),
    SelectCase(bfloat16, 1, 64, 256, 1 << 20, causal=True),
    SelectCase(float32, 1, 64, 256, 65536),
    SelectCase(bfloat16, 1, 64, 1, 131072),
    SelectCase(bfloat16, 32, 64, 1, 131072),
    SelectCase(bfloat16, 128, 64, 4, 16384, causal=True),
]
_SELECT_ON_CPU = [
    SelectCase(dtype, *sizes)
    for dtype in (float32, bfloat16)
    for sizes in (
        (1, 64, 64, 65536),
        (1, 32, 128, 16384),
        (1, 8, 512, 16384, 64, 512),
        (4, 64, 1, 32768),
    )
]

_LINEAR = [
    LinearCase(bfloat16, 8, 16, 4096, 64),
    LinearCase(bfloat16, 4, 16, 4096, 128),
    LinearCase(bfloat16, 4, 16, 4096, 128, normalize=True),
    LinearCase(bfloat16, 4, 16, 4096, 128, normalize=True, elu=True),
    LinearCase(bfloat16, 4, 16, 4096, 128, decay="fixed"),
    LinearCase(bfloat16, 4, 16, 4096, 128, decay="learned"),
    LinearCase(bfloat16, 1, 8, 65536, 128),
    LinearCase(float32, 8, 16, 4096, 64),
    LinearCase(float32, 4, 16, 4096, 128),
    LinearCase(float32, 1, 8, 65536, 128),
    LinearCase(float32, 1, 4, 2048, 1024),
]

_DELTA = [
    *(DeltaCase(bfloat16, batch, 16, 32, 8192) for batch in (1, 4)),
    *(DeltaCase(bfloat16, batch, 32, 32, 8192, per_feature=True) for batch in (1, 4)),
    *(DeltaStepCase(bfloat16, batch, 16, 32, 1) for batch in (1, 128)),
]
# transformers' function for KDA holds a decay for every pair of tokens in a chunk and each feature.
_DELTA_ON_CPU = [
    *(DeltaCase(dtype, 1, 16, 16, 2048, peers=("transformers",)) for dtype in (float32, bfloat16)),
    DeltaCase(float32, 1, 4, 4, 1024, per_feature=True, peers=("transformers",)),
]

_TRIANGULAR = [
    case(dtype, 8, 12, 1024, 64)
    for case in (TriangularScores, TriangularProduct)
    for dtype in (float32, bfloat16)
]
_BATCHED = [
    ((8, 1024, 12, 64), (8, 1024, 12, 64), (3, 3), ((0, 2), (0, 2))),
    ((8, 12, 1024, 1024), (8, 1024, 12, 64), (3, 1), ((0, 1), (0, 2))),
    ((4096, 32, 32), (4096, 32, 32), (2, 1), ((0,), (0,))),
    ((1, 512, 512), (64, 512, 512), (2, 1), ((0,), (0,))),
]
_PRODUCTS = [
    *_TRIANGULAR,
    # The rows of these triangles are no multiple of 16 bytes.
    *(
        case(bfloat16, 6, 10, length, 64)
        for case in (TriangularScores, TriangularProduct)
        for length in (1500, 1501)
    ),
    ReluScores(bfloat16, 4, 1, 16384, 64),
    ReluScores(bfloat16, 4, 1, 16384, 96),
    ReluCase(bfloat16, 4, 1, 16384, 64),
    *(BatchedProduct(dtype, *shapes) for dtype in (float32, bfloat16) for shapes in _BATCHED),
]

_SPARSE = [
    *(CsrCase(float32, 8, 4096, density) for density in (0.001, 0.01, 0.05)),
    *(CsrCase(float32, 8, 4096, density, power_law=True) for density in (0.001, 0.01)),
    *(CsrCase(float32, 8, 65536, 0.0002, power_law) for power_law in (False, True)),
    VnmCase(float16, 1024, 4096, 4096),
    VnmCase(float16, 1024, 12288, 4096),
    VnmCase(float16, 8192, 8192, 8192),
    *(VnmCase(float16, 1024, 12288, 4096, m) for m in (8, 20, 100)),
    ScoresCase(bfloat16, 4, 16384, 64, 0.01),
]
_SPARSE_ON_CPU = [
    CsrCase(float32, 8, 4096, 0.001, on_gpu=False),
    CsrCase(float32, 8, 4096, 0.01, on_gpu=False),
    CsrCase(float32, 2, 4096, 0.05, on_gpu=False),
    CsrCase(float32, 8, 4096, 0.01, power_law=True, on_gpu=False),
    CsrCase(float32, 2, 65536, 0.0002, on_gpu=False),
]


def _on_cpu() -> Iterator[Case]:
    prefill = functools.partial(_square, causal=True, layout="BHLD", peers=("pytorch",))
    for sizes in [(2, 12, 12, 1024, 64), (1, 4, 4, 4096, 64), (1, 32, 8, 1024, 128)]:
        yield prefill(float32, *sizes, groups=("prefill", "prefill in float32"))
    yield prefill(bfloat16, 1, 32, 8, 1024, 128, groups=("prefill", "prefill in bfloat16"))
    for dtype in (float32, bfloat16):
        yield AttentionCase(dtype, 1, 32, 8, 1, 32768, 128, passes=(FORWARD,), groups=("decode",))
    yield LinearCase(float32, 2, 8, 4096, 64)
    yield from _TRIANGULAR


def _derivatives(*rows: tuple[Any, ...]) -> list[Case]:
    return [case(*row) for case in (JvpCase, SecondCase) for row in rows]


_DERIVATIVES = _derivatives(
    (bfloat16, 4, 16, 2048, 64),
    (bfloat16, 2, 16, 2048, 128, True),
    (bfloat16, 16, 16, 1024, 72),
    (bfloat16, 2, 16, 2048, 256),
    (float32, 4, 16, 2048, 64),
)
_DERIVATIVES_ON_CPU = _derivatives(
    (float32, 1, 8, 2048, 64), (bfloat16, 1, 8, 2048, 64), (float32, 1, 8, 2048, 128, True)
)


def _host_time(device_type: str) -> Suite:
    cases: list[Case] = []
    for function in ("scaled_dot_product_attention", "attention"):
        if device_type == "cpu":
            case = functools.partial(HostCase, float32, function, (1, 2, 8), ("pytorch",))
            cases += case(), case(new_shapes=True)
            continue
        for shape in [(8, 16, 64), (4, 128, 64)]:
            case = functools.partial(HostCase, bfloat16, function, shape)
            # PyTorch may choose cuDNN, which compiles anew for every shape.
            cases += case(("pytorch", "flash")), case(("flash",), new_shapes=True)
    return Suite("host-time", f"a tiny call on {device_type}", device_type, cases, "calls")


# The last is so small that the host bounds it.
_LLAMA = [LlamaCase(bfloat16, *tokens) for tokens in ((4, 2048), (1, 8192), (1, 512))]

SUITES = [
    Suite("dense", "bfloat16, [B,L,H,D] in memory", "cuda", _DENSE),
    Suite("odd-shapes", "odd lengths, features and heads, and float16", "cuda", _ODD_SHAPES),
    Suite("options", "softcap, dropout, spread logits and wide heads", "cuda", [*_options()]),
    Suite("short", "short sequences", "cuda", [*_short()]),
    Suite("survey", "random calls, kernels alone", "cuda", (), draw=survey.draw),
    Suite("portable", "the dense suite forced onto the portable kernels", "cuda", _PORTABLE),
    Suite("float32", "dense float32", "cuda", _FLOAT32),
    Suite("masks", "masks and bias", "cuda", [*_masks()]),
    Suite("packed", "packed sequences", "cuda", [*_packed()]),
    Suite("derivatives", "jvp and second derivatives", "cuda", _DERIVATIVES),
    Suite("decode", "decode, one query", "cuda", [*_decode()]),
    Suite("serving", "a server's step over a paged cache", "cuda", [*_serving()]),
    Suite("latent", "latent attention over a paged cache", "cuda", [*_latent()]),
    Suite("listed", "sparse attention", "cuda", _LISTED),
    Suite("select", "selecting keys", "cuda", _SELECT),
    Suite("linear", "causal linear attention", "cuda", _LINEAR),
    Suite("delta", "the delta rule, with the L2 norm", "cuda", _DELTA),
    Suite("products", "products without a softmax", "cuda", _PRODUCTS),
    Suite("sparse", "sparse products", "cuda", _SPARSE),
    Suite("llama", "one step of a model in transformers", "cuda", _LLAMA, needs="transformers"),
    _host_time("cuda"),
    _host_time("cpu"),
    Suite("cpu", "prefill, training, decoding and products on the CPU", "cpu", [*_on_cpu()]),
    Suite("derivatives-cpu", "jvp and second derivatives on the CPU", "cpu", _DERIVATIVES_ON_CPU),
    Suite("decode-cpu", "decode on the CPU, one query", "cpu", [*_decode_on_cpu()]),
    Suite("serving-cpu", "a server's step on the CPU", "cpu", [*_serving_on_cpu()]),
    Suite("listed-cpu", "sparse attention on the CPU", "cpu", _LISTED_ON_CPU),
    Suite("select-cpu", "selecting keys on the CPU", "cpu", _SELECT_ON_CPU),
    Suite("delta-cpu", "the delta rule on the CPU", "cpu", _DELTA_ON_CPU),
    Suite("sparse-cpu", "sparse products on the CPU", "cpu", _SPARSE_ON_CPU),
]

# The suites' names in release 0.1.0, which `--suite` still takes.
LETTERS = {
    "A": "dense",
    "B": "float32",
    "C": "masks",
    "D": "decode",
    "DC": "decode-cpu",
    "E": "linear",
    "F": "products",
    "G": "sparse",
    "H": "cpu",
    "O": "odd-shapes",
    "P": "portable",
    "S": "sparse-cpu",
    "V": "packed",
}
