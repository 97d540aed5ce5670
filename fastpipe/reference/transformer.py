"""A transformer with adaLN-Zero conditioning.

After Peebles and Xie 2023, "Scalable Diffusion Models with Transformers".
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


class DiffusionTransformer(nn.Module):
    """Maps (B, tokens, values) and a (B, width) condition to (B, tokens, values)."""

    def __init__(self, values: int, tokens: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.embed = nn.Linear(values, width)
        self.positions = nn.Parameter(_waves(tokens, width))
        self.blocks = nn.ModuleList(_TransformerBlock(width, heads) for _ in range(layers))
        self.modulation = _zero_linear(width, 2 * width)
        self.project = _zero_linear(width, values)

    def forward(self, sequence: Tensor, condition: Tensor) -> Tensor:
        condition = functional.silu(condition).unsqueeze(1)
        tokens = self.embed(sequence) + self.positions
        for block in self.blocks:
            tokens = block(tokens, condition)
        shift, scale = self.modulation(condition).chunk(2, dim=-1)
        output: Tensor = self.project(_adaptive_norm(tokens, shift, scale))
        return output


class _TransformerBlock(nn.Module):
    """Starts as the identity, because its gates start at zero."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = _zero_linear(width, 6 * width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.mix_heads = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor, condition: Tensor) -> Tensor:
        modulation = self.modulation(condition).chunk(6, dim=-1)
        shift, scale, gate = modulation[:3]
        tokens = tokens.addcmul(gate, self._attend(_adaptive_norm(tokens, shift, scale)))
        shift, scale, gate = modulation[3:]
        return tokens.addcmul(gate, self.feed_forward(_adaptive_norm(tokens, shift, scale)))

    def _attend(self, tokens: Tensor) -> Tensor:
        by_head = self.query_key_value(tokens).unflatten(-1, (3, self.heads, -1))
        query, key, value = by_head.permute(2, 0, 3, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(query, key, value)
        mixed: Tensor = self.mix_heads(attended.transpose(1, 2).flatten(2))
        return mixed


def _adaptive_norm(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return shift.addcmul(functional.layer_norm(tokens, tokens.shape[-1:], eps=1e-6), 1 + scale)


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _waves(tokens: int, width: int) -> Tensor:
    """Sinusoidal positions, so that neighbouring steps start out alike."""
    angles = torch.outer(torch.arange(tokens), torch.logspace(0, -4, (width + 1) // 2))
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width].contiguous()
