"""Marian's WMT-2017 transformer. Every batch has another shape."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from workloads.base import Batch, Blocks, Workload
from workloads.transformer import DROPOUT, Layer, Shape, padding_mask

TINY = Shape(layers=2, width=32, heads=4, vocabulary=200, length=64)
SMALL = Shape(layers=4, width=64, heads=4, vocabulary=1000, length=64)
FULL = Shape(layers=6, width=512, heads=8, vocabulary=36_000, length=100)


class Translator(Blocks):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.words = nn.Embedding(shape.vocabulary, shape.width)
        nn.init.normal_(self.words.weight, std=shape.width**-0.5)
        self.encoder = nn.ModuleList(Layer(shape, functional.silu) for _ in range(shape.layers))
        self.decoder = nn.ModuleList(
            Layer(shape, functional.silu, is_decoder=True) for _ in range(shape.layers)
        )
        self.word_bias = nn.Parameter(torch.zeros(shape.vocabulary))

    def _embed(self, tokens: Tensor) -> Tensor:
        width = self.words.embedding_dim
        rates = 1e4 ** -(torch.arange(0, width, 2, device=tokens.device) / width)
        angles = torch.arange(tokens.size(1), device=tokens.device).unsqueeze(1) * rates
        rows = self.words(tokens) * math.sqrt(width) + torch.cat([angles.sin(), angles.cos()], 1)
        return functional.dropout(rows, DROPOUT, self.training)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        source_mask = padding_mask(source)
        memory = self._embed(source)
        for layer in self.encoder:
            memory = self.run_block(layer, memory, source_mask)
        future_mask = torch.full((target.size(1),) * 2, -1e4, device=target.device).triu(1)
        rows = self._embed(target)
        for layer in self.decoder:
            rows = self.run_block(layer, rows, future_mask, memory, source_mask)
        return functional.linear(rows, self.words.weight, self.word_bias)


class Marian(Workload):
    """Sentences are from half the longest length up to it, unless `length` is set."""

    length: int | None = None

    @property
    def shape(self) -> Shape:
        return {"tiny": TINY, "small": SMALL, "full": FULL}[self.size]

    def default_batch_size(self) -> int:
        return 146 if self.size == "full" else 16

    def build(self) -> nn.Module:
        return Translator(self.shape)

    def draw(self, random: torch.Generator) -> Batch:
        longest = self.shape.length
        length = self.length or int(torch.randint(longest // 2, longest + 1, (), generator=random))
        size = (self.batch_size, length)
        return tuple(torch.randint(self.shape.vocabulary, size, generator=random) for _ in range(3))

    def loss(self, batch: Batch) -> Tensor:
        words, *inputs = batch
        return functional.cross_entropy(
            self.model(*inputs).flatten(0, 1), words.flatten(), label_smoothing=0.1
        )


class LongestMarian(Marian):
    """Every batch has the longest sentences, which is what a batch size must allow for."""

    def draw(self, random: torch.Generator) -> Batch:
        self.length = self.shape.length
        return super().draw(random)
