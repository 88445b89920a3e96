"""Runs examples/finetune_causal_lm.py plainly, with gradient checkpointing, and under Ebbtide.

Ebbtide gets the peak of gradient checkpointing as its budget. It exits with 1 if the weights differ
from the plain run's, or if a step goes over the budget.
"""

import argparse
import runpy
import statistics
import sys
import tempfile
import time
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


def compare(arguments: argparse.Namespace, folder: str) -> bool:
    # Trainer fetches micro-batches ahead: tokens, mask and labels. On the CPU the profiler counts
    # them, but a budget counts only the one that a step reads.
    waiting_bytes = (arguments.accumulation + 1) * arguments.batch_size * arguments.length * 3 * 8

    def make(budget_bytes: int | None = None, **more: Any) -> Any:
        trainer = EXAMPLE["make_trainer"](arguments, folder, disable_tqdm=True, **more)
        trainer.remove_callback(transformers.PrinterCallback)
        if budget_bytes is not None:
            ebbtide.wrap(
                trainer.model, budget_bytes - waiting_bytes, host_budget=arguments.host_budget
            )
        return trainer

    plain_peaks, plain_weights = measure(make())
    budget_bytes = max(measure(make(gradient_checkpointing=True))[0])
    peaks, weights = measure(make(budget_bytes))
    verdict = "identical" if weights == plain_weights else "DIFFERENT"
    print(
        f"peak: plain {max(plain_peaks) / MIB:,.1f} MiB, gradient checkpointing "
        f"{budget_bytes / MIB:,.1f} MiB, Ebbtide {max(peaks) / MIB:,.1f} MiB\n"
        f"weights against the plain run: {verdict}",
        flush=True,
    )

    flagged, wrapped = make(gradient_checkpointing=True), make(budget_bytes)
    ratios = []
    # The first round is the warm-up. The two take turns at going first.
    for seed in range(1 + arguments.rounds):
        order = [flagged, wrapped][:: 1 if seed % 2 else -1]
        seconds = {trainer: seconds_of_run(trainer, seed) for trainer in order}
        ratios.append(seconds[wrapped] / seconds[flagged])
    print(
        f"time against gradient checkpointing: {statistics.median(ratios[1:]):.2f} "
        f"(rounds: {', '.join(f'{ratio:.2f}' for ratio in ratios[1:])}; warm-up {ratios[0]:.2f}), "
        f"with {ebbtide.stats(wrapped.model).plans_made} plans"
    )
    return weights == plain_weights and max(peaks) <= budget_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each, after a warm-up")
    parser.add_argument("--host-budget", help="default: Ebbtide's, which on the CPU is none")
    arguments = EXAMPLE["parse_arguments"](parser)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not compare(arguments, folder))


if __name__ == "__main__":
    main()
