"""A tiny MLP applied row by row: nothing is worth evicting, and bookkeeping is the cost."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from workloads.base import Batch, Workload


class RowByRow(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            *(nn.Linear(192, 10), nn.Dropout(0.5), nn.ReLU()),
            *(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 3)),
        )

    def forward(self, rows: Tensor) -> Tensor:
        return torch.cat([self.mlp(row) for row in rows.chunk(len(rows))])


class PerSampleLoop(Workload):
    def default_batch_size(self) -> int:
        return 2000 if self.size == "full" else 200

    def build(self) -> nn.Module:
        return RowByRow()

    def draw(self, random: torch.Generator) -> Batch:
        return tuple(torch.randn(self.batch_size, width, generator=random) for width in (192, 3))

    def loss(self, batch: Batch) -> Tensor:
        rows, targets = batch
        return functional.mse_loss(self.model(rows), targets)
