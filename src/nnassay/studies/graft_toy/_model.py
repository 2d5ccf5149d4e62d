"""A two-layer pre-LN transformer, and its training."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnassay.studies.graft_toy._programs import LENGTH, TOKENS, VALUES, Programs

_HEADS = 4
_BATCH = 64


class _Embedding(nn.Module):
    def __init__(self, width: int, scale: float) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(TOKENS, width), nn.Embedding(LENGTH, width)
        for table in self.parameters():
            nn.init.normal_(table, std=scale)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens) + self.positions.weight


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.into, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, h: Tensor) -> Tensor:
        query, key, value = self.into(h).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(width), _Attention(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, h: Tensor) -> Tensor:
        h = h + self.attention(self.attention_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class Transformer(nn.Module):
    """Gives the logits of the next value at every position."""

    def __init__(self, width: int, embedding_scale: float) -> None:
        super().__init__()
        self.embedding = _Embedding(width, embedding_scale)
        self.blocks = nn.Sequential(_Block(width), _Block(width))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VALUES))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(tokens)))


def train(model: Transformer, programs: Programs, steps: int, seed: int) -> None:
    """AdamW under a one-cycle schedule. `seed` draws the batches."""
    device = next(model.parameters()).device
    tokens, results = (each.to(device) for each in programs)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    generator = torch.Generator().manual_seed(seed)
    for batch in torch.randint(len(tokens), (steps, _BATCH), generator=generator):
        optimizer.zero_grad()
        functional.cross_entropy(model(tokens[batch]).transpose(1, 2), results[batch]).backward()
        optimizer.step()
        schedule.step()
