"""Runs examples/finetune_causal_lm.py plainly, with gradient checkpointing, and under Ebbtide.

Ebbtide gets the peak of gradient checkpointing as its budget. It exits with 1 if the weights differ
from the plain run's, or if a step goes over the budget.
"""

import argparse
import functools
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

import ebbtide
from measure import PeakMeter, digest, storage_bytes, weights_of
from paired import keep_freed_memory

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/finetune_causal_lm.py"))
MIB = 2**20


class StepPeaks(transformers.TrainerCallback):
    def __init__(self, meter: PeakMeter) -> None:
        self._meter = meter

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._step = self._meter.step()
        self._step.__enter__()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._step.__exit__(None, None, None)


def measure(trainer: Any) -> tuple[list[int], list[str]]:
    """Trains once, and returns the peak of each step and digests of the weights."""
    with PeakMeter(trainer.args.device, storage_bytes(weights_of(trainer.model))) as meter:
        trainer.add_callback(StepPeaks(meter))
        trainer.train()
    return meter.peak_bytes, [digest(weight) for weight in trainer.model.parameters()]


def seconds_of_run(trainer: Any, seed: int) -> float:
    """The seed picks the passages, so each round has new ones of other lengths."""
    trainer.args.seed = trainer.args.data_seed = seed
    start = time.perf_counter()
    trainer.train()
    return time.perf_counter() - start


def make_trainer(
    arguments: argparse.Namespace, folder: str, budget_bytes: int | None = None, **more: Any
) -> Any:
    trainer = EXAMPLE["make_trainer"](arguments, folder, disable_tqdm=True, **more)
    trainer.remove_callback(transformers.PrinterCallback)
    if budget_bytes is not None:
        ebbtide.wrap(trainer.model, budget_bytes, host_budget=arguments.host_budget)
    return trainer


def compare_memory(arguments: argparse.Namespace, make: Callable[..., Any]) -> tuple[int, bool]:
    """Returns the budget, and whether Ebbtide's run was exact and inside it."""
    plain_peaks, plain_weights = measure(make())
    budget_bytes = max(measure(make(gradient_checkpointing=True))[0])
    wrapped = make(budget_bytes)
    peaks, weights = measure(wrapped)
    verdict = "identical" if weights == plain_weights else "DIFFERENT"
    print(
        f"peak: plain {max(plain_peaks) / MIB:,.1f} MiB, gradient checkpointing "
        f"{budget_bytes / MIB:,.1f} MiB, Ebbtide {max(peaks) / MIB:,.1f} MiB "
        f"({max(peaks) - budget_bytes:+,} bytes)\n"
        f"weights against the plain run: {verdict}",
        flush=True,
    )
    # Trainer fetches micro-batches ahead: tokens, mask and labels. On the CPU the profiler counts
    # them all, but a budget counts only the one that a step reads.
    waiting_bytes = arguments.accumulation * arguments.batch_size * arguments.length * 3 * 8
    allowed_bytes = budget_bytes + waiting_bytes * (wrapped.args.device.type == "cpu")
    return budget_bytes, weights == plain_weights and max(peaks) <= allowed_bytes


def compare_time(arguments: argparse.Namespace, flagged: Any, wrapped: Any) -> None:
    # Ebbtide needs to meet the range of lengths. The flag has nothing to learn.
    for trainer, steps in ((flagged, 1), (wrapped, arguments.warm_up)):
        trainer.args.max_steps = steps
        seconds_of_run(trainer, 0)
        trainer.args.max_steps = arguments.steps
    ratios = []
    for seed in range(1, 1 + arguments.rounds):
        order = [flagged, wrapped][:: 1 if seed % 2 else -1]
        seconds = {trainer: seconds_of_run(trainer, seed) for trainer in order}
        ratios.append(seconds[wrapped] / seconds[flagged])
    print(
        f"time against gradient checkpointing: {statistics.median(ratios):.2f} "
        f"(rounds: {', '.join(f'{ratio:.2f}' for ratio in ratios)}), "
        f"with {ebbtide.stats(wrapped.model).plans_made} plans"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="timed runs of each")
    parser.add_argument("--warm-up", type=int, default=12, help="Ebbtide's steps before those")
    parser.add_argument("--host-budget", help="default: Ebbtide's, which on the CPU is none")
    arguments = EXAMPLE["parse_arguments"](parser)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        make = functools.partial(make_trainer, arguments, folder)
        budget_bytes, is_sound = compare_memory(arguments, make)
        compare_time(arguments, make(gradient_checkpointing=True), make(budget_bytes))
    sys.exit(not is_sound)


if __name__ == "__main__":
    main()
