import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Size = Literal["tiny", "small", "full"]
Batch = tuple[Any, ...]
# Called with a block and its inputs.
Checkpoint = Callable[..., Tensor]
EACH_BLOCK: Checkpoint = functools.partial(checkpoint, use_reentrant=False)


class Blocks(nn.Module):
    """A model whose blocks can be checkpointed by hand, as the yardstick for Ebbtide."""

    checkpoint: Checkpoint | None = None

    def run_block(self, block: Callable[..., Tensor], *inputs: Any) -> Tensor:
        return self.checkpoint(block, *inputs) if self.checkpoint else block(*inputs)


class LossOf(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[[Batch], Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, *batch: Tensor) -> Tensor:
        return self.loss(batch)


class Workload(ABC):
    """A model with its optimizers, its synthetic data and its training step.

    Attributes:
        model: Holds every weight. Wrapping it covers the step only if `is_one_call` is true;
            otherwise the step needs a `Runtime`.
        micro_batches: How many of Ebbtide's steps one `train_step` makes.
    """

    is_one_call = True
    micro_batches = 1
    model: nn.Module
    optimizers: list[torch.optim.Optimizer]

    def __init__(
        self, size: Size = "small", batch_size: int | None = None, device: str = "cpu"
    ) -> None:
        self.size = size
        self.batch_size = batch_size or self.default_batch_size()
        self.device = torch.device(device)
        self.model = self.build().to(device)
        self.optimizers = self.make_optimizers()

    @abstractmethod
    def default_batch_size(self) -> int: ...

    @abstractmethod
    def build(self) -> nn.Module: ...

    @abstractmethod
    def draw(self, random: torch.Generator) -> Batch:
        """A batch on the CPU, as a flat tuple of tensors."""

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor: ...

    def as_module(self) -> nn.Module:
        """From a batch to its loss, for `trace` and `max_batch`."""
        return LossOf(self.model, self.loss)

    def make_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(self.model.parameters(), lr=1e-3)]

    def make_batch(self, seed: int) -> Batch:
        """Leaves the default generators alone."""
        with torch.device("cpu"):
            batch = self.draw(torch.Generator().manual_seed(seed))
        return tuple(tensor.to(self.device) for tensor in batch)

    def make_inputs(self, batch_size: int) -> Batch:
        """A batch of another size, on the default device."""
        resized = copy.copy(self)
        resized.batch_size = batch_size
        return resized.draw(torch.Generator().manual_seed(0))

    def train_step(self, batch: Batch) -> Tensor:
        """Returns the loss, and leaves the step's gradients in place."""
        self.optimizers[0].zero_grad()
        loss = self.loss(batch)
        loss.backward()
        self.optimizers[0].step()
        return loss.detach()

    def checkpoint_blocks(self, how: Checkpoint = EACH_BLOCK) -> None:
        for module in self.model.modules():
            if isinstance(module, Blocks):
                module.checkpoint = how
