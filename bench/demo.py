"""Trains RandLA-Net plainly and under a memory budget, and compares the two runs."""

import argparse
import gc
import os
import statistics
import sys
from collections.abc import Callable
from typing import Any

# cuBLAS reads this as it starts, and is not deterministic without it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
# The profiler would report each start and stop, and the lack of a GPU.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")

import torch

import ebbtide
from measure import Run, Trainer
from workloads import Workload
from workloads.randla import RandLa

COMPARED_STEPS = 3
TIMED_STEPS = 5


def train(make: Callable[[], Workload], options: dict[str, Any] | None) -> tuple[Run, float]:
    """Returns the measured run, and the median seconds of further steps that are not measured."""
    gc.collect()
    trainer = Trainer(make, options)
    run = trainer.run(COMPARED_STEPS)
    batch = trainer.workload.make_batch(COMPARED_STEPS)
    return run, statistics.median(trainer.step(batch)[1] for _ in range(TIMED_STEPS))


def mebibytes(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:,.1f} MiB"


def report(name: str, run: Run, seconds: float, plain: Run, plain_seconds: float) -> None:
    peak_bytes = max(run.peak_bytes)
    print(
        f"{name:<13} peak {mebibytes(peak_bytes):>12} ({peak_bytes / max(plain.peak_bytes):.2f}x)"
        f"   step {seconds:.3f} s ({seconds / plain_seconds:.2f}x)"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", help='such as "2GiB"; default: 0.45 of the plain peak')
    parser.add_argument("--batch-size", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.batch_size < 1:
        parser.error("--batch-size must be at least 1")

    on_gpu = torch.cuda.is_available()
    torch.use_deterministic_algorithms(on_gpu)

    def make() -> Workload:
        return RandLa(
            "full" if on_gpu else "small", arguments.batch_size, "cuda" if on_gpu else "cpu"
        )

    where = torch.cuda.get_device_name() if on_gpu else "the CPU, where offload is a rehearsal"
    print(f"RandLA-Net, batch {arguments.batch_size}, on {where}\n")
    plain, plain_seconds = train(make, None)
    report("plain", plain, plain_seconds, plain, plain_seconds)
    control, seconds = train(make, None)
    report("plain again", control, seconds, plain, plain_seconds)

    options: dict[str, Any] = {"budget": arguments.budget or int(0.45 * max(plain.peak_bytes))}
    if not on_gpu:
        # A consumer card's link moves about one plain peak per step.
        options |= {"host_budget": "50%", "link_bandwidth": max(plain.peak_bytes) / plain_seconds}
    try:
        wrapped, seconds = train(make, options)
    except (ebbtide.BudgetError, ValueError) as error:
        print(error, file=sys.stderr)
        return 2
    report("with Ebbtide", wrapped, seconds, plain, plain_seconds)

    stats = wrapped.stats[-1]
    is_identical = wrapped.results == plain.results
    is_repeatable = control.results == plain.results
    print(
        f"\nbudget        {arguments.budget or mebibytes(options['budget'])}\n"
        f"kept          {mebibytes(stats.kept_bytes)}\n"
        f"recomputed    {mebibytes(stats.recomputed_bytes)} in {stats.recomputed_ops} ops\n"
        f"offloaded     {mebibytes(stats.offloaded_bytes)}\n\n"
        f"Bits of loss, gradients, weights, buffers and RNG state, {COMPARED_STEPS} steps:\n"
        f"  plain against plain:   {'identical' if is_repeatable else 'DIFFERENT'}\n"
        f"  Ebbtide against plain: {'identical' if is_identical else 'DIFFERENT'}"
    )
    return 1 if is_repeatable and not is_identical else 0


if __name__ == "__main__":
    sys.exit(main())
