"""BERT pre-training on masked words."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from workloads.base import Batch, Blocks, Workload
from workloads.transformer import DROPOUT, Layer, Shape, padding_mask

TINY = Shape(layers=3, width=32, heads=4, vocabulary=200, length=96)
SMALL = Shape(layers=6, width=128, heads=4, vocabulary=2000, length=128)
BASE = Shape(layers=12, width=768, heads=12, vocabulary=30_522, length=512)
LARGE = Shape(layers=24, width=1024, heads=16, vocabulary=30_522, length=512)
MASKED_SHARE = 0.15


class BertForMaskedWords(Blocks):
    def __init__(self, shape: Shape, *, is_fused: bool = False) -> None:
        super().__init__()
        self.words = nn.Embedding(shape.vocabulary, shape.width)
        nn.init.normal_(self.words.weight, std=0.02)
        self.positions = nn.Embedding(shape.length, shape.width)
        self.segments = nn.Embedding(2, shape.width)
        self.embedded = nn.Sequential(nn.LayerNorm(shape.width), nn.Dropout(DROPOUT))
        self.layers = nn.ModuleList(
            Layer(shape, functional.gelu, is_fused=is_fused) for _ in range(shape.layers)
        )
        self.head = nn.Sequential(
            nn.Linear(shape.width, shape.width), nn.GELU(), nn.LayerNorm(shape.width)
        )
        self.word_bias = nn.Parameter(torch.zeros(shape.vocabulary))

    def forward(self, tokens: Tensor, segments: Tensor, masked_positions: Tensor) -> Tensor:
        positions = torch.arange(tokens.size(1), device=tokens.device)
        rows = self.embedded(
            self.words(tokens) + self.positions(positions) + self.segments(segments)
        )
        mask = padding_mask(tokens)
        for layer in self.layers:
            rows = self.run_block(layer, rows, mask)
        masked = rows.gather(1, masked_positions.unsqueeze(2).expand(-1, -1, rows.size(2)))
        return functional.linear(self.head(masked), self.words.weight, self.word_bias)


class Bert(Workload):
    """With explicit attention."""

    is_fused = False
    full_shape = BASE

    @property
    def shape(self) -> Shape:
        return {"tiny": TINY, "small": SMALL, "full": self.full_shape}[self.size]

    def default_batch_size(self) -> int:
        return 15 if self.size == "full" else 8

    def build(self) -> nn.Module:
        return BertForMaskedWords(self.shape, is_fused=self.is_fused)

    def make_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.AdamW(self.model.parameters(), lr=1e-4)]

    def draw(self, random: torch.Generator) -> Batch:
        length, vocabulary = self.shape.length, self.shape.vocabulary
        masked_count = int(MASKED_SHARE * length)
        return (
            torch.randint(vocabulary, (self.batch_size, masked_count), generator=random),
            torch.randint(vocabulary, (self.batch_size, length), generator=random),
            torch.randint(2, (self.batch_size, length), generator=random),
            torch.randint(length, (self.batch_size, masked_count), generator=random),
        )

    def loss(self, batch: Batch) -> Tensor:
        words, *inputs = batch
        return functional.cross_entropy(self.model(*inputs).flatten(0, 1), words.flatten())


class BertSdpa(Bert):
    """With `scaled_dot_product_attention`."""

    is_fused = True


class BertLarge(BertSdpa):
    full_shape = LARGE
