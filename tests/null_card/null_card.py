"""Reads the null card's clock and counts, in a process that scripts/null-card has started."""

import collections
import contextlib
import ctypes
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

IS_PRESENT = "NULL_CARD_OP_TIMES" in os.environ

_card = ctypes.CDLL(None)
if IS_PRESENT:
    _card.null_card_counts.restype = _card.null_card_take_launches.restype = ctypes.c_char_p


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]


def counts() -> collections.defaultdict[str, float]:
    """This thread's simulated `seconds`, the `pinned_bytes` now, and the counts so far."""
    return collections.defaultdict(float, json.loads(_card.null_card_counts()))


@contextlib.contextmanager
def counting() -> Iterator[collections.defaultdict[str, float]]:
    """Once the block has ended, what it yields holds the rise of each count."""
    before, rises = counts(), collections.defaultdict[str, float](float)
    yield rises
    rises.update({name: amount - before[name] for name, amount in counts().items()})


@contextlib.contextmanager
def logging_launches() -> Iterator[list[Launch]]:
    """Once the block has ended, what it yields holds the launches of all threads, in order."""
    launches: list[Launch] = []
    _card.null_card_take_launches(True)
    try:
        yield launches
    finally:
        for line in _card.null_card_take_launches(False).decode().splitlines():
            kernel, *sizes = line.split()
            launches.append(Launch(kernel, tuple(map(int, sizes[:3])), tuple(map(int, sizes[3:]))))


@contextlib.contextmanager
def occupied(size_bytes: int) -> Iterator[None]:
    """Another program, such as the desktop, takes this much of the card meanwhile."""
    torch.cuda.empty_cache()
    start = ctypes.c_void_p()
    if _card.cudaMalloc(ctypes.byref(start), ctypes.c_size_t(size_bytes)) != 0:
        raise MemoryError(f"the card has no {size_bytes} bytes free")
    try:
        yield
    finally:
        _card.cudaFree(start)


def time_triton_kernels() -> None:
    """From now on a Triton kernel, and so one of Inductor's, takes one pass over its tensors."""
    from torch._inductor import config
    from triton.backends.nvidia.driver import CudaLauncher  # type: ignore[import-untyped]

    def timed(*arguments: Any, launch: Any = CudaLauncher.__call__) -> None:
        launch(*arguments)
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        operands = [(t.data_ptr(), min(t.nbytes, t.untyped_storage().nbytes())) for t in tensors]
        array = (ctypes.c_size_t * (2 * len(operands)))(*itertools.chain(*operands))
        _card.null_card_time_last_launch(array, ctypes.c_size_t(len(operands)))

    CudaLauncher.__call__ = timed
    # All of a kernel's variants would take the same time here.
    config.triton.autotune_pointwise = False
