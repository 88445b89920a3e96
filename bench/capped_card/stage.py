"""Runs one workload under one cap, by each method, and appends the figures to a results file."""

import argparse
import gc
import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from capped_card.batch_search import search_batch
from capped_card.card import USABLE_BYTES, Card
from capped_card.methods import METHODS, Contender
from paired import WARM_UP_STEPS

WORKLOAD_NAMES = {
    "randla": "randla",
    "bert": "bert",
    "biggan": "biggan-g",
    "marian": "marian-longest",
}
STAGES = [f"{workload}-{gigabytes}" for workload in WORKLOAD_NAMES for gigabytes in USABLE_BYTES]
# One to learn, one to plan, and one in which the allocator's cache settles. Ebbtide goes on, time
# allowing, until it has tuned its plan.
LEAST_WARM_UP_STEPS = 3
MOST_TIMED_STEPS = 5
# Ebbtide can offload all that this method does, so it must fit as large a batch.
RIVAL = "save_on_cpu"

Report = Callable[[dict[str, Any]], None]


def find_largest_batch(contender: Contender, first: int, deadline: float, report: Report) -> int:
    seconds_per_sample = 0.0

    def fits(batch_size: int) -> bool:
        nonlocal seconds_per_sample
        start = time.monotonic()
        does_fit = contender.fits(batch_size)
        if does_fit:
            seconds_per_sample = (time.monotonic() - start) / batch_size
        return does_fit

    def may_try(batch_size: int) -> bool:
        return time.monotonic() + seconds_per_sample * batch_size < deadline

    bracket = search_batch(fits, first, may_try)
    report({"largest_batch": bracket.fitting, "smallest_failing_batch": bracket.failing})
    return bracket.fitting


def measure(card: Card, contender: Contender, batch_size: int, deadline: float) -> dict[str, Any]:
    contender.start(batch_size)
    for step in range(WARM_UP_STEPS):
        if step < LEAST_WARM_UP_STEPS or (contender.is_ebbtide and time.monotonic() < deadline):
            contender.step()
    torch.accelerator.reset_peak_memory_stats()
    start, steps = card.seconds(), 0
    while steps == 0 or (steps < MOST_TIMED_STEPS and time.monotonic() < deadline):
        contender.step()
        steps += 1
    return {
        "batch": batch_size,
        "samples_per_second": steps * batch_size / (card.seconds() - start),
        "peak_bytes": torch.accelerator.max_memory_allocated(),
        "peak_reserved_bytes": torch.accelerator.max_memory_reserved(),
        "copy_overlap": card.trace(contender.step).copy_overlap(),
    }


def run_method(
    card: Card, stage: str, method: str, seconds: float, least_batch: int, report: Report
) -> None:
    """Exits with status 1 if `least_batch` does not fit, unless that is 0."""
    workload, gigabytes = stage.split("-")
    usable_bytes = card.cap(workload, int(gigabytes))
    about: dict[str, Any] = {"source": card.source, "card": card.name(), "torch": torch.__version__}
    if usable_bytes is None:
        report({**about, "skipped": f"the card has less free than one of {gigabytes} GB"})
        return
    about["usable_bytes"] = usable_bytes
    contender = Contender(card, WORKLOAD_NAMES[workload], method)
    # The optimizer's state appears after one step, and must be there for the rest.
    contender.fits(2)
    start = time.monotonic()
    first = least_batch or contender.trainer.workload.default_batch_size()
    batch_size = find_largest_batch(
        contender, first, start + seconds / 2, lambda r: report(about | r)
    )
    if batch_size < least_batch:
        sys.exit(f"{stage}: {method} does not fit the batch of {least_batch} that {RIVAL} does")
    while batch_size > 0:
        try:
            figures = measure(card, contender, batch_size, start + seconds)
        except torch.OutOfMemoryError:
            # One step fitted, but the cache fragments over several.
            batch_size -= 1 + batch_size // 32
            continue
        if contender.is_ebbtide:
            stats = contender.trainer.stats()
            for name in ("predicted_peak_bytes", "recomputed_ops", "offloaded_bytes"):
                figures[name] = getattr(stats, name)
        report(about | figures)
        return


def run_stage(card: Card, stage: str, results: Path, seconds: float, limit_seconds: float) -> bool:
    """Returns whether every method has passed."""
    processes = multiprocessing.get_context("fork")
    rivals_batch = processes.Value("q", 0)
    has_passed = True
    for method in METHODS:

        def report(figures: dict[str, Any], method: str = method) -> None:
            if method == RIVAL and "largest_batch" in figures:
                rivals_batch.value = figures["largest_batch"]
            line = json.dumps({"stage": stage, "method": method, **figures})
            with results.open("a") as file:
                print(line, file=file)
            print(line, flush=True)

        least_batch = rivals_batch.value if method == "ebbtide" else 0
        # A CUDA error lasts as long as its process, and so do caches.
        process = processes.Process(
            target=run_method, args=(card, stage, method, seconds, least_batch, report)
        )
        process.start()
        process.join(limit_seconds)
        if process.exitcode != 0:
            has_passed = False
            is_late = process.exitcode is None
            report({"failed": "out of time" if is_late else f"exit code {process.exitcode}"})
            process.kill()
            process.join()
    return has_passed


def main(card: Card) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+", choices=STAGES)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--seconds", type=float, required=True, help="to aim for, for each method")
    parser.add_argument("--limit-seconds", type=float, required=True, help="for each method")
    arguments = parser.parse_args()

    # The first optimizer imports much of torch. Here that happens once for all processes.
    torch.optim.SGD([torch.zeros(1)])
    # Otherwise each collection walks through all that was imported.
    gc.freeze()
    passed = [
        run_stage(card, stage, arguments.results, arguments.seconds, arguments.limit_seconds)
        for stage in arguments.stages
    ]
    gc.unfreeze()
    return int(not all(passed))
