"""Times steps against each other on a noisy machine."""

import ctypes
import gc
import random
import statistics
from collections.abc import Callable, Mapping

from measure import Trainer

ROUNDS = 21
# The four reference models, each with one shape.
MODELS = {
    "RandLA-Net": "randla",
    "BERT": "bert",
    "BigGAN": "biggan-g",
    "Marian": "marian-longest",
}
# Its step is an update with four micro-batches.
TIMED_MODELS = MODELS | {"Llama": "llama"}
# Enough for Ebbtide to learn, plan, and tune the plan to warm times.
WARM_UP_STEPS = 6

Timed = Callable[[], float]


def keep_freed_memory() -> None:
    """Stops glibc from handing memory back, since page faults would swamp the results."""
    trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
    libc = ctypes.CDLL(None)
    for option, value in [(trim_threshold, 2**31 - 1), (mmap_threshold, 2**25), (mmap_max, 0)]:
        libc.mallopt(option, value)


def warmed_up(trainer: Trainer) -> Timed:
    batch = trainer.workload.make_batch(0)
    for _ in range(WARM_UP_STEPS):
        trainer.step(batch)
    return lambda: trainer.step(batch)[1]


def median_ratios(plain: Timed, steps: Mapping[str, Timed], rounds: int) -> dict[str, float]:
    """Each step's time over that of a plain step right before or right after it."""
    ratios: dict[str, list[float]] = {name: [] for name in steps}
    order, shuffler = list(steps), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(order)
        gc.collect(1)
        for first in range(0, len(order), 2):
            before, *rest = order[first : first + 2]
            seconds, plain_seconds = steps[before](), plain()
            ratios[before].append(seconds / plain_seconds)
            for after in rest:
                ratios[after].append(steps[after]() / plain_seconds)
    return {name: statistics.median(values) for name, values in ratios.items()}
