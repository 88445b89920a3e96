"""What planning and unplanned steps cost when every batch has another length.

Marian trains on random-length batches twice, batch by batch in turn: under one fresh runtime, and
under runtimes that each have a ready plan for their one shape.
"""

import argparse
import functools

from measure import Trainer
from paired import keep_freed_memory, warmed_up
from workloads.marian import LongestMarian, Marian

CHECKPOINTING_SHARE = 0.31


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--host-budget", default="0")
    arguments = parser.parse_args()

    keep_freed_memory()
    plain_peak_bytes = max(Trainer(LongestMarian).run(2).peak_bytes)
    budget = int(CHECKPOINTING_SHARE * plain_peak_bytes)
    options = {"budget": budget, "host_budget": arguments.host_budget}
    fresh = Trainer(Marian, options)

    @functools.cache
    def ready_for(length: int) -> Trainer:
        ready = Trainer(Marian, options)
        assert isinstance(ready.workload, Marian)
        ready.workload.length = length
        warmed_up(ready)
        return ready

    seconds = {"fresh": 0.0, "ready": 0.0}
    unplanned_steps = 0
    for seed in range(arguments.batches):
        batch = fresh.workload.make_batch(seed)
        turns = [("fresh", fresh), ("ready", ready_for(batch[0].size(1)))]
        for name, trainer in reversed(turns) if seed % 2 else turns:
            seconds[name] += trainer.step(batch)[1]
        unplanned_steps += fresh.stats().predicted_peak_bytes == 0

    print(
        f"{arguments.batches} batches of {ready_for.cache_info().currsize} lengths: "
        f"{fresh.stats().plans_made} plans made, {unplanned_steps} steps without one\n"
        f"fresh {seconds['fresh']:.1f} s, ready {seconds['ready']:.1f} s: "
        f"{seconds['fresh'] / seconds['ready'] - 1:+.1%}"
    )


if __name__ == "__main__":
    main()
