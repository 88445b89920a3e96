"""Simulated step times of full-size fine-tunes, with their waits and frees.

usage: scripts/null-card .venv/bin/python bench/simulated_steps.py [CASE...]
"""

import argparse
import dataclasses
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

import ebbtide
import null_card
from full_size import LLAMA_1B, LLAMA_8B, Job, bert, flux, language_model

STEPS = 12
# The last of those, which are the ones that count. The other methods need no more steps to settle.
SETTLED_STEPS = 4
HOST_MEBIBYTES = 65536
UNLIMITED_MEBIBYTES = 4_000_000

Counts = Mapping[str, float]


@dataclasses.dataclass
class Case:
    make: Callable[[], Job]
    micro_batches: int = 1
    starts_on_host: bool = False
    host_budget: str = "20GiB"


CASES = {
    "bert-48": Case(partial(bert, 48)),
    "1b-lora-4": Case(partial(language_model, LLAMA_1B, 4)),
    "1b-lora-4-ragged": Case(partial(language_model, LLAMA_1B, 4, is_ragged=True), 2),
    "1b-lora-8": Case(partial(language_model, LLAMA_1B, 8)),
    "1b-full-4": Case(partial(language_model, LLAMA_1B, 4, has_adapters=False), 4, True),
    "8b-lora-4": Case(partial(language_model, LLAMA_8B, 4), 1, True),
    "8b-lora-8-ragged": Case(partial(language_model, LLAMA_8B, 8, is_ragged=True), 1, True),
    "flux-lora": Case(flux, 1, True, "28GiB"),
}


def train(case: Case, method: str) -> list[Counts] | None:
    """The counts of each step; None if it does not fit."""
    warnings.simplefilter("ignore")
    job, is_ours, steps = case.make(), method == "ebbtide", list[Counts]()
    try:
        job.place("cpu" if is_ours and case.starts_on_host else "cuda")
        if method == "flag":
            job.turn_on_checkpointing()
        if is_ours:
            device = "cuda" if case.starts_on_host else None
            ebbtide.wrap(job.model, host_budget=case.host_budget, device=device)
        trained = [weight for weight in job.model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, fused=True)
        for index in range(0 if is_ours else STEPS - SETTLED_STEPS - 1, STEPS):
            with null_card.counting() as counts:
                for micro_batch in range(case.micro_batches):
                    with torch.autocast("cuda", torch.bfloat16):
                        loss = job.loss(index * case.micro_batches + micro_batch)
                    loss.backward()
                torch.nn.utils.clip_grad_norm_(trained, 1.0)
                optimizer.step()
                optimizer.zero_grad()
                torch.cuda.synchronize()
            steps.append(counts)
            # On a card, the thread that plans would have had the step's time.
            time.sleep(min(counts["seconds"], 0.5) if is_ours else 0)
    except torch.OutOfMemoryError:
        return None
    return steps


def settled_counts(case: Case, method: str) -> Counts | None:
    """The mean of the settled steps, from a new process, which has a card of its own."""
    environment = os.environ.copy()
    os.environ.setdefault("NULL_CARD_HOST_MIB", str(HOST_MEBIBYTES))
    if method == "unlimited":
        os.environ["NULL_CARD_MIB"] = str(UNLIMITED_MEBIBYTES)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        steps = process.submit(train, case, method).result()
    os.environ.clear()
    os.environ.update(environment)
    names = ("seconds", "waits", "frees", "bytes_in", "bytes_out")
    if steps is None:
        return None
    return {name: statistics.mean(step[name] for step in steps[-SETTLED_STEPS:]) for name in names}


def row(name: str) -> str:
    plain, flag, ours = (settled_counts(CASES[name], m) for m in ("unlimited", "flag", "ebbtide"))
    assert plain is not None
    cells = [name, f"{plain['seconds']:.2f} s"]
    for counts in (flag, ours):
        cells.append(f"{counts['seconds'] / plain['seconds']:.2f}" if counts else "does not fit")
    if ours:
        cells += [f"{ours['waits'] - plain['waits']:,.0f}", f"{ours['frees']:,.0f}"]
        cells.append(f"{ours['bytes_in'] / 1e9:.1f}, {ours['bytes_out'] / 1e9:.1f}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}")
    if not null_card.IS_PRESENT:
        parser.error("start it through scripts/null-card")
    print(f"Simulated on the null card, with torch {torch.__version__}")
    print("| case | unlimited memory | the flag | Ebbtide | more waits | frees | GB in, out |")
    print("| --- " * 7 + "|")
    for name in names:
        print(row(name), flush=True)


if __name__ == "__main__":
    main()
