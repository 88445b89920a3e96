"""Compares the planner with the exact optimum for recomputation, an integer program on HiGHS.

As in Checkmate, any op may be replayed once before each op of the program, in the original order.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

import highspy

Problem = dict[str, Any]
PROGRAM = Path(__file__).parents[1] / "build" / "main" / "bench" / "small_problems"
MICROSECONDS = 1e6
MOST_SECONDS = 15.0


def is_with_program(value: dict[str, Any], stage: int, is_replay: bool) -> bool:
    """During a replay before the op `stage`, or during that op itself, its outputs aside."""
    for first, last in value["spans"]:
        has_begun = first < stage or value["producer"] < 0
        has_begun |= first == stage and not is_replay and value["producer"] != stage
        has_ended = last < stage or (value["overwritten_by"] == stage and not is_replay)
        if has_begun and not has_ended:
            return True
    return False


def least_extra_seconds(problem: Problem) -> float | None:
    """None if no schedule fits. Raises TimeoutError if the graph is too large to solve."""
    ops, values = problem["ops"], problem["values"]
    replayable = [
        k for k, op in enumerate(ops) if any(values[v]["recomputable"] for v in op["outputs"])
    ]
    model: Any = highspy.Highs()
    model.silent()
    model.setOptionValue("mip_rel_gap", 0)
    model.setOptionValue("time_limit", MOST_SECONDS)
    # For each value: above 0 only if it was on the device, or was made, in the slot before.
    available: dict[int, Any] = {v: 1 for v, value in enumerate(values) if value["producer"] < 0}
    for stage, program_op in enumerate(ops):
        for k in [*(k for k in replayable if k < stage), stage]:
            op, is_replay = ops[k], k < stage
            cost = MICROSECONDS * (op["seconds"] + problem["action_seconds"])
            runs = model.addBinary(obj=cost) if is_replay else model.addVariable(1, 1)
            level = runs * (op["workspace_bytes"] + sum(values[v]["bytes"] for v in op["outputs"]))
            for v, before in list(available.items()):
                is_held = is_with_program(values[v], stage, is_replay)
                stays = model.addVariable(int(is_held), 1)
                model.addConstr(stays <= before)
                if is_replay and v in op["inputs"]:
                    model.addConstr(runs <= (before if values[v]["overwritten_by"] == k else stays))
                level += values[v]["bytes"] * stays
                available[v] = stays
                is_replay_input = any(
                    v in ops[r]["inputs"] or v in ops[r]["outputs"] for r in replayable
                )
                if not is_replay_input and values[v]["spans"][-1][1] < stage:
                    del available[v]
            model.addConstr(level <= problem["budget_bytes"] - program_op["background_bytes"])
            for v in op["outputs"]:
                if not is_replay:
                    available[v] = 1
                elif values[v]["recomputable"]:
                    available[v] = available[v] + runs
    model.minimize()
    if model.getModelStatus() == highspy.HighsModelStatus.kInfeasible:
        return None
    if model.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        raise TimeoutError
    return float(model.getObjectiveValue()) / MICROSECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=50, help="how many that some schedule fits")
    count = parser.parse_args().graphs
    gaps: list[float] = []
    missed = impossible = unsolved = 0
    for seed, line in enumerate(subprocess.check_output([PROGRAM], text=True).splitlines()):
        problem = json.loads(line)
        try:
            best, planned = least_extra_seconds(problem), problem.get("extra_seconds")
        except TimeoutError:
            unsolved += 1
            continue
        if best is None:
            assert planned is None, f"graph {seed}: the integer program misses a valid plan"
            impossible += 1
        elif planned is None:
            print(f"graph {seed}: the planner found no plan, though there is one")
            missed += 1
        else:
            assert problem["least_extra_seconds"] - 1e-7 <= best <= planned + 1e-7, f"graph {seed}"
            gaps.append((planned - best) / (sum(op["seconds"] for op in problem["ops"]) + best))
        if len(gaps) + missed == count:
            break
    print(
        f"{len(gaps) + missed} graphs that some schedule fits "
        f"({impossible} more fit none, {unsolved} were too large): "
        f"{missed} without a plan; step time above the optimum by {statistics.mean(gaps):.2%} "
        f"on average and {max(gaps):.2%} at worst"
    )


if __name__ == "__main__":
    main()
