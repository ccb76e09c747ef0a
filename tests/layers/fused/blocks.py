"""Blocks as users write them, and a compressed copy of a model."""

import copy

import torch
from torch import nn
from torch.nn import functional

import sparseframe as sf


class Block(nn.Module):
    def __init__(self, width=32, heads=4, neurons=48, depth=None, activation=functional.gelu):
        super().__init__()
        inner = heads * (depth or width // heads)
        self.heads, self.activation = heads, activation
        self.first, self.second = nn.LayerNorm(width), nn.RMSNorm(width, eps=1e-5)
        self.q, self.k, self.v = (nn.Linear(width, inner) for _ in range(3))
        self.out, self.up, self.down = nn.Linear(inner, width), nn.Linear(width, neurons), nn.Linear(neurons, width)

    def attend(self, q, k, v, mask):
        return functional.scaled_dot_product_attention(q, k, v, mask)

    def forward(self, x, mask=None):
        normal = self.first(x)
        heads = (layer(normal).unflatten(2, (self.heads, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = x + self.out(self.attend(*heads, mask).transpose(1, 2).flatten(2))
        return x + self.down(self.activation(self.up(self.second(x))))


class Encoder(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.eval()

    def forward(self, x, mask=None):
        for block in self.blocks:
            x = block(x, mask)
        return x


def stirred(model):
    """Norms and biases start as ones and zeros, which would hide a mistake."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def pair(dense, pattern="2:4", **settings):
    """The pruned dense model, a compressed copy, and the report."""
    sf.prune(stirred(dense), pattern)
    model = copy.deepcopy(dense)
    return dense, model, sf.compress(model, **(settings or {"layout": "csr"}))


def padding(lengths, side="right"):
    is_real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return is_real if side == "right" else is_real.flip(1)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
