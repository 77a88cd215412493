"""Trains a small Llama-style model twice, on attentile and on PyTorch, and prints both loss curves.

    python examples/train.py [--device cuda] [--hybrid]

With --hybrid, every other layer is a gated delta rule in place of softmax attention, as in Qwen3.5.
The text is the language reference in Python's standard library, read as bytes.
"""

import argparse
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

import attentile

WIDTH, LAYERS, HEADS, KEY_HEADS, FEATURES, TAPS = 128, 2, 4, 2, 32, 4
BATCH, LENGTH, BYTES = 8, 256, 256
REPORTS = 10

Attend = Callable[..., Tensor]


def rotate(x: Tensor) -> Tensor:
    """Rotary position embedding of [batch, tokens, heads, features]."""
    frequencies = 10000 ** -(torch.arange(0, FEATURES, 2, device=x.device) / FEATURES)
    angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * frequencies
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class SoftmaxAttention(nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * FEATURES, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (-1, FEATURES))
        q, k, v = heads.split([HEADS, KEY_HEADS, KEY_HEADS], dim=2)
        q, k, v = (each.transpose(1, 2) for each in (rotate(q), rotate(k), v))
        return self.attend(q, k, v, is_causal=True, enable_gqa=True)


class GatedDeltaNet(nn.Module):
    def __init__(self, rule: Attend) -> None:
        super().__init__()
        self.rule = rule
        channels = (2 * KEY_HEADS + HEADS) * FEATURES
        self.qkv = nn.Linear(WIDTH, channels, bias=False)
        self.convolution = nn.Conv1d(channels, channels, TAPS, groups=channels, bias=False)
        self.gates = nn.Linear(WIDTH, 2 * HEADS, bias=False)
        self.log_rates = nn.Parameter(torch.linspace(-4, 0, HEADS))  # from long memories to short
        self.norm = nn.RMSNorm(FEATURES, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        # A short causal convolution lets each token's q, k and v depend on the few before it.
        mixed = self.convolution(functional.pad(self.qkv(x).mT, (TAPS - 1, 0))).mT.contiguous()
        heads = functional.silu(mixed).unflatten(-1, (-1, FEATURES)).transpose(1, 2)
        q, k, v = heads.split([KEY_HEADS, KEY_HEADS, HEADS], dim=1)
        write, forget = self.gates(x).float().mT.chunk(2, dim=1)
        log_decay = -self.log_rates.exp()[:, None] * functional.softplus(forget)
        out = self.rule(q, k, v, write.sigmoid(), log_decay=log_decay, l2_norm=True)
        return self.norm(out.float())


def delta_rule_in_pytorch(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, l2_norm: bool
) -> Tensor:
    """What attentile.delta_rule computes, one token at a time."""
    q, k = (x.float().repeat_interleave(HEADS // KEY_HEADS, dim=1) for x in (q, k))
    if l2_norm:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    # Each token's keys and queries become columns, and its values a row.
    inputs = (q[..., None], k[..., None], v[..., None, :], beta[..., None, None])
    tokens = zip(*(x.unbind(2) for x in (*inputs, log_decay.exp()[..., None, None])), strict=True)
    state, rows = q.new_zeros(len(q), HEADS, FEATURES, FEATURES), []
    for query, key, value, rate, decay in tokens:
        state = decay * state
        state = state + key * (rate * (value - (key * state).sum(-2, keepdim=True)))
        rows.append((query * state).sum(-2))
    return torch.stack(rows, dim=2) / FEATURES**0.5


class Block(nn.Module):
    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        self.mixer = mixer
        self.mixer_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.merge = nn.Linear(HEADS * FEATURES, WIDTH, bias=False)
        self.gate_and_up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.merge(self.mixer(self.mixer_norm(x)).transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(functional.silu(gate) * up)


def make_model(attend: Attend, rule: Attend, hybrid: bool, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    blocks = (
        Block(GatedDeltaNet(rule) if hybrid and layer % 2 == 0 else SoftmaxAttention(attend))
        for layer in range(LAYERS)
    )
    head = nn.Linear(WIDTH, BYTES, bias=False)
    return nn.Sequential(nn.Embedding(BYTES, WIDTH), *blocks, nn.RMSNorm(WIDTH), head).to(device)


def loss_of(model: nn.Module, batch: Tensor) -> Tensor:
    with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
        logits = model(batch[:, :-1])
    return functional.cross_entropy(logits.float().flatten(0, 1), batch[:, 1:].flatten())


def train(model: nn.Module, batches: Tensor) -> Tensor:
    """Returns the loss at each step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for batch in batches:
        loss = loss_of(model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--hybrid", action="store_true", help="use the delta rule in some layers")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    text = torch.tensor(list("\n".join(topics.values()).encode()))
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(len(text) - LENGTH, (options.steps, BATCH, 1), generator=generator)
    batches = text[starts + torch.arange(LENGTH + 1)].to(options.device)

    settings = (options.hybrid, options.device)
    ours = make_model(attentile.scaled_dot_product_attention, attentile.delta_rule, *settings)
    theirs = make_model(functional.scaled_dot_product_attention, delta_rule_in_pytorch, *settings)
    forward, backward, *_ = attentile.explain(loss_of, ours, batches[0]).split("\n\n")
    print(forward, backward, f"Training on {len(text):,} bytes of text", sep="\n\n", flush=True)

    curves = torch.stack([train(ours, batches), train(theirs, batches)], dim=1)
    print(f"\n{'step':>5} {'attentile':>10} {'pytorch':>10}   (mean loss since the row before)")
    step = 0
    for part in curves.tensor_split(min(REPORTS, options.steps)):
        step += len(part)
        print(f"{step:5} {part[:, 0].mean():10.4f} {part[:, 1].mean():10.4f}")
    print(f"\nThe largest difference at any step is {curves.diff(dim=1).abs().max():.2g}.")


if __name__ == "__main__":
    main()
