"""The ways of training that are compared."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from capped_card.card import Card
from measure import Trainer
from workloads import WORKLOADS

METHODS = ("plain", "checkpoint", "save_on_cpu", "ebbtide")


@contextlib.contextmanager
def save_on_cpu(card: Card) -> Iterator[None]:
    """Torch's own, stopped where it would take more host memory than Ebbtide gets."""
    hooks: Any = torch.autograd.graph.save_on_cpu(pin_memory=card.pins_memory)
    host_bytes = 0

    def pack(tensor: Tensor) -> object:
        nonlocal host_bytes
        host_bytes += tensor.nbytes
        if host_bytes > card.host_bytes:
            raise torch.OutOfMemoryError("save_on_cpu is over the host budget")
        return hooks.pack_hook(tensor)

    with torch.autograd.graph.saved_tensors_hooks(pack, hooks.unpack_hook):
        yield


class Contender:
    """One workload under one method, at any batch size."""

    def __init__(self, card: Card, workload: str, method: str) -> None:
        self.is_ebbtide = method == "ebbtide"
        self.trainer = Trainer(
            lambda: WORKLOADS[workload](card.size, device=card.device),
            {"host_budget": card.host_bytes} if self.is_ebbtide else None,
        )
        if method == "checkpoint":
            self.trainer.workload.checkpoint_blocks()
        self._card, self._method = card, method
        self._batch: tuple[Tensor, ...] = ()

    def start(self, batch_size: int) -> None:
        """Clears what the last batch size has left on the device and in the pinned cache."""
        self._batch = ()
        self.trainer.workload.model.zero_grad()
        gc.collect()
        torch.accelerator.empty_cache()
        if self._card.pins_memory:
            torch._C._host_emptyCache()
        self.trainer.workload.batch_size = batch_size
        self._batch = self.trainer.workload.make_batch(0)

    def step(self) -> None:
        is_hooked = self._method == "save_on_cpu"
        with save_on_cpu(self._card) if is_hooked else contextlib.nullcontext():
            self.trainer.step(self._batch)

    def fits(self, batch_size: int) -> bool:
        try:
            self.start(batch_size)
            self.step()
        except torch.OutOfMemoryError:
            return False
        return True
