"""What Ebbtide costs apart from its plans: bookkeeping, the first step, and checks of replays."""

import argparse
import ctypes
import functools
import gc
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from measure import Trainer
from paired import MODELS, ROUNDS, TIMED_MODELS, keep_freed_memory, median_ratios, warmed_up
from workloads import WORKLOADS, Workload
from workloads.llama import NarrowLlama
from workloads.per_sample import PerSampleLoop

AMPLE = {"budget": "16GiB"}


def just_enough(make: Callable[[], Workload]) -> dict[str, int]:
    """Nothing is evicted, but there is too little to spare for the step to be only watched."""
    return {"budget": int(1.25 * Trainer(make).run(2).peak_bytes[-1])}


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def heap_bytes() -> int:
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    counts = mallinfo2().counts
    mapped, in_use = 4, 7
    return int(counts[mapped] + counts[in_use])


def ample(rounds: int) -> None:
    makers: dict[str, Callable[[], Workload]]
    makers = {model: functools.partial(WORKLOADS[name]) for model, name in TIMED_MODELS.items()}
    makers["per-sample loop, 2,000 rows"] = functools.partial(PerSampleLoop, "full")
    for model, make in makers.items():
        budgets: dict[str, dict[str, Any] | None]
        budgets = {"ample": AMPLE, "just enough": just_enough(make), "control": None}
        steps = {name: warmed_up(Trainer(make, options)) for name, options in budgets.items()}
        ratios = median_ratios(warmed_up(Trainer(make)), steps, rounds)
        print(f"{model}:", "; ".join(f"{name} {ratio - 1:+.1%}" for name, ratio in ratios.items()))


def first_step(rounds: int) -> None:
    for model, name in TIMED_MODELS.items():
        checkpointed = Trainer(WORKLOADS[name])
        checkpointed.workload.checkpoint_blocks()
        options = {"budget": checkpointed.run(2).peak_bytes[-1]}

        def learn(name: str = name, options: dict[str, int] = options) -> float:
            trainer = Trainer(WORKLOADS[name], options)
            return trainer.step(trainer.workload.make_batch(0))[1]

        planned = warmed_up(Trainer(WORKLOADS[name], options))
        ratio = median_ratios(planned, {"first": learn}, rounds)["first"]
        print(f"first step, {model}: {ratio:.2f} times a planned step")


def verification(rounds: int) -> None:
    """All contenders follow one saved plan, so that they replay the same ops."""
    for model, name in MODELS.items():
        checkpointed = Trainer(WORKLOADS[name])
        checkpointed.workload.checkpoint_blocks()
        budget_bytes = checkpointed.run(2).peak_bytes[-1]
        planner = Trainer(WORKLOADS[name], {"budget": budget_bytes})
        warmed_up(planner)
        with tempfile.TemporaryDirectory() as folder:
            plan = Path(folder, "plan.json")
            planner.graph().report().save_plan(plan)
            off, *others = (
                Trainer(WORKLOADS[name], {"budget": budget_bytes, "plan": plan, "verify": verify})
                for verify in ("off", "sample", "all", "off")
            )
        steps = dict(zip(("sample", "all", "control"), map(warmed_up, others), strict=True))
        ratios = median_ratios(warmed_up(off), steps, 2 * rounds)
        costs = "; ".join(f"{verify} {ratio - 1:+.1%}" for verify, ratio in ratios.items())
        print(f"verification, {model}, {off.stats().recomputed_ops} replays: {costs}")


def bookkeeping(rows: int, rounds: int) -> tuple[int, float, int]:
    """A recorded step's ops, and the seconds and heap bytes that it takes beyond a plain one."""
    make = functools.partial(PerSampleLoop, batch_size=rows)
    peaks, steps = [], []
    # The profiler is too slow to measure so many ops; memory follows the rows.
    budget_bytes = just_enough(functools.partial(PerSampleLoop, batch_size=100))["budget"]
    for options in (None, {"budget": budget_bytes * max(rows // 100, 1)}):
        gc.collect()
        before_bytes = heap_bytes()
        trainer = Trainer(make, options)
        steps.append(warmed_up(trainer))
        levels: list[int] = []
        # The last gradient comes at the end of backward, when Ebbtide's records are longest.
        first_weight = next(trainer.workload.model.parameters())
        handle = first_weight.register_hook(lambda _, levels=levels: levels.append(heap_bytes()))
        steps[-1]()
        handle.remove()
        peaks.append(levels[0] - before_bytes)
    seconds = statistics.median(steps[1]() - steps[0]() for _ in range(rounds))
    return count_ops(make(batch_size=100)) * rows // 100, seconds, peaks[1] - peaks[0]


class OpCounter(TorchDispatchMode):
    """Of the ops that compute: views are not recorded."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.count = 0

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not op.is_view
        return op(*args, **kwargs or {})


def count_ops(workload: Workload) -> int:
    batch, counter = workload.make_batch(0), OpCounter()
    with counter:
        workload.loss(batch).backward()
    return counter.count


def short_ops(rounds: int) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    tight = {"budget": int(0.9 * Trainer(NarrowLlama).run(2).peak_bytes[-1])}
    plain = warmed_up(Trainer(NarrowLlama))
    steps = {
        "planned": warmed_up(Trainer(NarrowLlama, tight)),
        "watched": warmed_up(Trainer(NarrowLlama, AMPLE)),
    }
    ops = count_ops(NarrowLlama())
    op_microseconds = statistics.median(plain() for _ in range(rounds)) / ops * 1e6
    for name, ratio in median_ratios(plain, steps, 3 * rounds).items():
        print(
            f"short ops, {name}: {ratio:.2f} times plain; {ops:,} ops of "
            f"{op_microseconds:.1f} µs take {(ratio - 1) * op_microseconds:.1f} µs more"
        )
    torch.set_num_threads(threads)


def scaling(rounds: int) -> None:
    # What torch loads at its first step stays on the heap.
    bookkeeping(10, 1)
    (few, few_seconds, few_bytes), (many, many_seconds, many_bytes) = (
        bookkeeping(rows, rounds) for rows in (800, 8000)
    )
    print(
        f"{few:,} to {many:,} ops: {many_seconds / few_seconds:.1f} times the time, "
        f"{many_bytes / few_bytes:.1f} times the memory; "
        f"{many_seconds / many * 1e6:.1f} µs and {many_bytes / many:,.0f} bytes an op"
    )


def main() -> None:
    parts = {
        "ample": ample,
        "first-step": first_step,
        "short-ops": short_ops,
        "scaling": scaling,
        "verification": verification,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    keep_freed_memory()
    print(f"On the CPU, {torch.get_num_threads()} threads")
    for part in arguments.parts:
        parts[part](arguments.rounds)


if __name__ == "__main__":
    main()
