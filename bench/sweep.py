"""Sweeps budgets on the reference models, and plots peak memory against step time."""

import argparse
import dataclasses
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import ebbtide
from measure import Trainer
from paired import ROUNDS, TIMED_MODELS, keep_freed_memory, median_ratios, warmed_up
from peers import Peer, each_block, peers
from sweep_report import EACH_BLOCK, OFFLOAD, RECOMPUTE, Point, plot, print_tables
from workloads import WORKLOADS, Workload

MEASURED_STEPS = 3
SHARES = [0.7, 0.5, 0.3]


class Field:
    """Contenders that are timed against one plain run."""

    def __init__(self, make: Callable[[], Workload]) -> None:
        self._make = make
        self.points: dict[str, Point] = {}
        self._trainers: dict[str, Trainer] = {}
        plain = Trainer(make)
        self.plain_bytes = plain.run(MEASURED_STEPS).peak_bytes[-1]
        self._plain = warmed_up(plain)
        # Of one forward and backward.
        step_seconds = statistics.median(self._plain() for _ in range(5))
        self.pass_seconds = step_seconds / plain.workload.micro_batches
        self.add_peer("plain: control", lambda _: None)

    def add_peer(self, name: str, peer: Peer) -> None:
        trainer = Trainer(self._make)
        peer(trainer.workload)
        self._add(name, trainer)

    def add_ebbtide(self, method: str, budget_bytes: int, **options: Any) -> None:
        name = f"{method}: {budget_bytes}"
        options["budget"] = budget_bytes
        try:
            self._add(name, Trainer(self._make, options))
            # That one has tuned its plan to the times of steps under the profiler.
            self._trainers[name] = Trainer(self._make, options)
        except ebbtide.BudgetError:
            print(f"  {method} does not fit {budget_bytes / self.plain_bytes:.2f} of the peak")
            # Autograd keeps a failed backward's tensors until the next one, whose peak would be
            # measured short by them.
            torch.ones((), requires_grad=True).exp().backward()

    def _add(self, name: str, trainer: Trainer) -> None:
        # Compiling is no part of a step's memory, so the last step counts.
        run = trainer.run(MEASURED_STEPS)
        point = Point(name, torch.get_num_threads(), run.peak_bytes[-1] / self.plain_bytes)
        if run.stats:
            point.predicted_peak_share = run.stats[-1].predicted_peak_bytes / self.plain_bytes
        self.points[name] = point
        self._trainers[name] = trainer

    def peak_bytes(self, name: str) -> int:
        return round(self.points[name].peak_share * self.plain_bytes)

    def time(self, rounds: int) -> list[Point]:
        steps = {name: warmed_up(trainer) for name, trainer in self._trainers.items()}
        stalls: dict[str, list[float]] = {name: [] for name in steps if name.startswith("Ebbtide")}

        def watched(name: str) -> float:
            seconds = steps[name]()
            stalls[name].append(self._trainers[name].stats().stall_seconds)
            return seconds

        timed = steps | {name: functools.partial(watched, name) for name in stalls}
        for name, ratio in median_ratios(self._plain, timed, rounds).items():
            self.points[name].time_ratio = ratio
        plain_seconds = statistics.median(self._plain() for _ in range(5))
        for name, seconds in stalls.items():
            stats, point = self._trainers[name].stats(), self.points[name]
            point.budget_share = int(name.split(": ")[1]) / self.plain_bytes
            # The stats are of the last micro-batch.
            step_seconds = plain_seconds / self._trainers[name].workload.micro_batches
            point.predicted_extra = stats.predicted_extra_seconds / step_seconds
            point.least_extra = stats.least_extra_seconds / step_seconds
            point.stall_seconds = statistics.median(seconds)
            point.offloaded_bytes = stats.offloaded_bytes
        return list(self.points.values())


def sweep(make: Callable[[], Workload], arguments: argparse.Namespace) -> list[Point]:
    field = Field(make)
    shares = [] if arguments.brief else SHARES
    for name, peer in peers(arguments.device, arguments.compile_budgets).items():
        if name == EACH_BLOCK or not arguments.brief:
            field.add_peer(name, peer)
    peer_bytes = [field.peak_bytes(name) for name in field.points if not name.startswith("plain")]
    spare_bytes = [
        int(share * field.plain_bytes)
        for share in shares
        if all(abs(share - other / field.plain_bytes) > 0.06 for other in peer_bytes)
    ]
    for budget_bytes in sorted({*peer_bytes, *spare_bytes}):
        field.add_ebbtide(RECOMPUTE, budget_bytes, host_budget=0)
    points = field.time(arguments.rounds)

    # On the CPU, the copy threads need the other core.
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if arguments.device == "cpu" else threads)
    field = Field(make)
    field.add_peer(EACH_BLOCK, each_block)
    # About a consumer card's ratio.
    rate = field.plain_bytes / field.pass_seconds if arguments.device == "cpu" else None
    for budget_bytes in {
        field.peak_bytes(EACH_BLOCK),
        *(int(s * field.plain_bytes) for s in shares),
    }:
        field.add_ebbtide(OFFLOAD, budget_bytes, host_budget=field.plain_bytes, link_bandwidth=rate)
    for point in field.time(arguments.rounds):
        point.is_offload_round, point.link_bytes_per_second = True, rate
        points.append(point)
    torch.set_num_threads(threads)
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TIMED_MODELS, default=list(TIMED_MODELS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--size", choices=["tiny", "small", "full"], default="small")
    parser.add_argument(
        "--brief", action="store_true", help="only against checkpointing each block"
    )
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument(
        "--compile-budgets",
        nargs="*",
        type=float,
        default=[1.0, 0.3],
        help="values of activation_memory_budget; each takes minutes to compile",
    )
    parser.add_argument("--output", type=Path, default=Path("build/sweep"), help="less its suffix")
    arguments = parser.parse_args()
    keep_freed_memory()

    results = {}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    for model in arguments.models:
        print(model, flush=True)
        workload = WORKLOADS[TIMED_MODELS[model]]
        make = functools.partial(workload, arguments.size, device=arguments.device)
        results[model] = sweep(make, arguments)
        text = json.dumps(results, default=dataclasses.asdict, indent=1)
        arguments.output.with_suffix(".json").write_text(text)
    print_tables(results)
    where = "the CPU" if arguments.device == "cpu" else torch.cuda.get_device_name()
    plot(results, where, arguments.output.with_suffix(".svg"))


if __name__ == "__main__":
    main()
