"""Float64 formulas for what flash-attn's functions add to attention."""

import torch


def rotated(x, positions, cos, sin, interleaved):
    """Each pair of features of `[tokens, H, D]` is a complex number, which its position turns."""
    x, pairs = x.double().clone(), cos.shape[-1]
    real = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    turns = torch.complex(cos.double(), sin.double())[list(positions), None]
    turned = torch.complex(x[..., real], x[..., imaginary]) * turns
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x
