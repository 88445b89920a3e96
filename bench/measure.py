"""Runs a workload and measures it from outside: nothing here asks Ebbtide what memory it used."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import ebbtide
from ebbtide._check.meters import PeakMeter, digest, storage_bytes, training_state, weights_of
from workloads import Workload

__all__ = ["PeakMeter", "Run", "Trainer", "digest", "storage_bytes", "training_state", "weights_of"]


@dataclass
class Run:
    """One entry a step in each list. `stats` is empty for a plain run."""

    results: list[dict[str, str]] = field(default_factory=list)
    peak_bytes: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    stats: list[ebbtide.Stats] = field(default_factory=list)


class Trainer:
    """A workload, plain if `options` is None and otherwise under Ebbtide with those options."""

    def __init__(self, make: Callable[[], Workload], options: dict[str, Any] | None = None) -> None:
        torch.manual_seed(0)
        self.workload = make()
        self._is_plain = options is None
        self._runtime = None
        if options is not None and self.workload.is_one_call:
            ebbtide.wrap(self.workload.model, **options)
        elif options is not None:
            self._runtime = ebbtide.Runtime(**options)

    def step(self, batch: tuple[Tensor, ...]) -> tuple[Tensor, float]:
        """Returns the loss and the seconds taken."""
        start = time.perf_counter()
        with self._runtime.step() if self._runtime else contextlib.nullcontext():
            loss = self.workload.train_step(batch)
        if self.workload.device.type != "cpu":
            torch.accelerator.synchronize(self.workload.device)
        return loss, time.perf_counter() - start

    def stats(self) -> ebbtide.Stats:
        return self._runtime.stats() if self._runtime else ebbtide.stats(self.workload.model)

    def graph(self) -> ebbtide.Graph:
        return self._runtime.graph() if self._runtime else ebbtide.graph(self.workload.model)

    def run(self, steps: int) -> Run:
        """Trains from the start, measuring memory. On the CPU the profiler slows the steps."""
        run = Run()
        model, device = self.workload.model, self.workload.device
        with PeakMeter(device, storage_bytes(weights_of(model))) as meter:
            for seed in range(steps):
                batch = self.workload.make_batch(seed)
                with meter.step():
                    loss, seconds = self.step(batch)
                run.seconds.append(seconds)
                run.results.append({"loss": digest(loss), **training_state(model, device)})
                if not self._is_plain:
                    run.stats.append(self.stats())
                del batch, loss
        run.peak_bytes = meter.peak_bytes
        return run
