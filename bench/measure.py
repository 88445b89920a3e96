"""Runs a workload and measures it from outside: nothing here asks Ebbtide what memory it used."""

import bisect
import contextlib
import ctypes
import gc
import hashlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.profiler import profile, record_function

import ebbtide
from workloads import Workload

_LABEL = "measured step"


def storage_bytes(tensors: Iterable[Tensor]) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def weights_of(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


class PeakMeter:
    """The peak of each step: from the allocator on a GPU, from the profiler on the CPU.

    On the CPU it counts what is allocated, and not yet freed, since the meter was entered, plus
    `resident_bytes` for what was there before. The peaks are ready once the meter has been left.
    """

    def __init__(self, device: torch.device, resident_bytes: int = 0) -> None:
        self.peak_bytes: list[int] = []
        self._device = device
        self._resident_bytes = resident_bytes
        self._profile: Any = profile(profile_memory=True, use_kineto=True)

    def __enter__(self) -> "PeakMeter":
        if self._device.type == "cpu":
            # Garbage from an earlier profile would be taken off this one's count when it is freed.
            gc.collect()
            self._profile.__enter__()
        return self

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        if self._device.type == "cpu":
            with record_function(_LABEL):
                yield
            return
        torch.accelerator.reset_peak_memory_stats(self._device)
        yield
        self.peak_bytes.append(torch.accelerator.max_memory_allocated(self._device))

    def __exit__(self, *_: object) -> None:
        if self._device.type != "cpu":
            return
        self._profile.__exit__(None, None, None)
        steps, changes = [], []
        for event in self._profile.kineto_results.events():
            name = event.name()
            if name == "[memory]":
                changes.append((event.start_ns(), event.nbytes()))
            elif name == _LABEL:
                steps.append((event.start_ns(), event.end_ns()))
        changes.sort(key=lambda change: change[0])
        times = [at for at, _ in changes]
        levels = list(itertools.accumulate(size for _, size in changes))
        for start, end in sorted(steps):
            during = levels[bisect.bisect_left(times, start) : bisect.bisect_right(times, end)]
            self.peak_bytes.append(self._resident_bytes + max(during))


def digest(tensor: Tensor) -> str:
    """Equal only for equal shapes, types and bits."""
    flat = tensor.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).clone()
    # Not through NumPy, which a GPU host may lack.
    bits = (ctypes.c_char * len(flat)).from_address(flat.data_ptr())
    return f"{tuple(tensor.shape)} {tensor.dtype} {hashlib.sha256(bits).hexdigest()}"


def training_state(model: nn.Module, device: torch.device) -> dict[str, str]:
    """Digests of the weights, buffers, gradients and generator states."""
    state = {name: digest(t) for name, t in (*model.named_parameters(), *model.named_buffers())}
    for name, parameter in model.named_parameters():
        state[f"{name}.grad"] = "none" if parameter.grad is None else digest(parameter.grad)
    state["cpu generator"] = digest(torch.get_rng_state())
    if device.type != "cpu":
        state["device generator"] = digest(torch.get_device_module(device).get_rng_state(device))
    return state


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
