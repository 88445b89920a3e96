"""What the benchmark asks of a device."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile

from workloads import Size

GIB = 2**30
# What is left of a card of so many GB after the CUDA context and the display.
USABLE_BYTES = {8: int(6.8 * GIB), 12: 11 * GIB, 16: 14 * GIB}

Interval = tuple[float, float]


@dataclass
class Timeline:
    """When the device computed, and when it copied to or from the host, in any one unit."""

    kernels: list[Interval]
    copies: list[Interval]

    def copy_overlap(self) -> float | None:
        """The share of copy time during which a kernel ran; None without copies."""
        copy_time = sum(end - start for start, end in self.copies)
        busy: list[Interval] = []
        for start, end in sorted(self.kernels):
            if busy and start <= busy[-1][1]:
                busy[-1] = (busy[-1][0], max(end, busy[-1][1]))
            else:
                busy.append((start, end))
        hidden_time = sum(
            max(0, min(end, busy_end) - max(start, busy_start))
            for start, end in self.copies
            for busy_start, busy_end in busy
        )
        return hidden_time / copy_time if copy_time else None


class Card(ABC):
    """Making one must not touch the device, because each run forks a process of its own."""

    device: str
    size: Size
    source: str
    host_bytes: int
    pins_memory: bool

    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def cap(self, workload: str, gigabytes: int) -> int | None:
        """Returns the bytes that the allocator may now reserve, or None if the card is smaller."""

    @abstractmethod
    def seconds(self) -> float:
        """Waits for the device, and reads its clock."""

    @abstractmethod
    def trace(self, step: Callable[[], object]) -> Timeline: ...


class CudaCard(Card):
    device = "cuda"
    size: Size = "full"
    source = "measured on a GPU"
    host_bytes = 12 * GIB
    pins_memory = True

    def name(self) -> str:
        return torch.cuda.get_device_name()

    def cap(self, workload: str, gigabytes: int) -> int | None:
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        if free_bytes < USABLE_BYTES[gigabytes]:
            return None
        torch.cuda.set_per_process_memory_fraction(USABLE_BYTES[gigabytes] / total_bytes)
        return USABLE_BYTES[gigabytes]

    def seconds(self) -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    def trace(self, step: Callable[[], object]) -> Timeline:
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            step()
            torch.cuda.synchronize()
        timeline = Timeline([], [])
        for event in profiler.events() or []:
            if event.device_type.name == "CUDA" and not event.is_user_annotation:
                is_copy = event.name.startswith(("Memcpy DtoH", "Memcpy HtoD"))
                interval = (event.time_range.start, event.time_range.end)
                (timeline.copies if is_copy else timeline.kernels).append(interval)
        return timeline
