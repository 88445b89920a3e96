"""Measures a run from outside: nothing here asks Ebbtide what memory it used."""

import bisect
import contextlib
import ctypes
import gc
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.profiler import profile, record_function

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
