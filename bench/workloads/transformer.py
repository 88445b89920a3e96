"""The post-norm layer that BERT and Marian share."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

DROPOUT = 0.1


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    vocabulary: int
    length: int


class Attention(nn.Module):
    def __init__(self, shape: Shape, *, is_fused: bool = False) -> None:
        super().__init__()
        self.heads = shape.heads
        self.is_fused = is_fused
        self.query, self.key, self.value, self.output = (
            nn.Linear(shape.width, shape.width) for _ in range(4)
        )
        self.norm = nn.LayerNorm(shape.width)

    def _split(self, rows: Tensor) -> Tensor:
        return rows.view(*rows.shape[:2], self.heads, -1).transpose(1, 2)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        if self.is_fused:
            dropout = DROPOUT if self.training else 0.0
            return functional.scaled_dot_product_attention(query, key, value, mask, dropout)
        weights = (query @ key.transpose(2, 3) / math.sqrt(query.size(3)) + mask).softmax(dim=3)
        return functional.dropout(weights, DROPOUT, self.training) @ value

    def forward(self, rows: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
        """`mask` is added to the scores."""
        query = self._split(self.query(rows))
        key, value = self._split(self.key(memory)), self._split(self.value(memory))
        mixed = self.output(self._attend(query, key, value, mask).transpose(1, 2).flatten(2))
        normed: Tensor = self.norm(rows + functional.dropout(mixed, DROPOUT, self.training))
        return normed


class Layer(nn.Module):
    def __init__(
        self,
        shape: Shape,
        activation: Callable[[Tensor], Tensor],
        *,
        is_fused: bool = False,
        is_decoder: bool = False,
    ) -> None:
        super().__init__()
        self.attention = Attention(shape, is_fused=is_fused)
        self.cross_attention = Attention(shape) if is_decoder else None
        self.expand = nn.Linear(shape.width, 4 * shape.width)
        self.activation = activation
        self.contract = nn.Linear(4 * shape.width, shape.width)
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, rows: Tensor, mask: Tensor, *memory_and_mask: Tensor) -> Tensor:
        rows = self.attention(rows, rows, mask)
        if self.cross_attention is not None:
            rows = self.cross_attention(rows, *memory_and_mask)
        change = self.contract(self.activation(self.expand(rows)))
        normed: Tensor = self.norm(rows + functional.dropout(change, DROPOUT, self.training))
        return normed


def padding_mask(tokens: Tensor) -> Tensor:
    """Hides token 0 from attention."""
    return (tokens == 0)[:, None, None, :] * -1e4
