"""Loops that cycle through a few kinds of step stop planning after a few rounds."""

import contextlib
import functools
import random
import subprocess
import sys

import pytest
import torch
from torch import nn

import ebbtide
from harness import (
    ACTIVATION_BYTES,
    ON_ANY_DEVICE,
    ROWS,
    batch,
    evicted,
    gradients,
    tight,
    tower,
)

ROUNDS = 10
ROUNDS_TO_SETTLE = 5


def accumulation(model, step):
    model.zero_grad()
    for _ in range(3):
        step(lambda: model(batch()).square().mean().backward())


def late_zero_grad(model, step):
    def train():
        loss = model(batch()).square().mean()
        model.zero_grad()
        loss.backward()

    step(train)


def two_halves_in_turn(model, step):
    """As with two optimizers: each step leaves the other half's gradients where they are."""
    for half in (model[:4], model[4:]):
        half.zero_grad()
        weights = list(half.parameters())
        step(lambda weights=weights: model(batch()).square().mean().backward(inputs=weights))


def several_losses(model, step):
    for loss in (torch.square, torch.exp, torch.abs):
        model.zero_grad()
        step(lambda loss=loss: loss(model(batch())).mean().backward())


def passes_with_no_graph(model, step):
    with torch.no_grad():
        model(batch(ROWS // 2))
    model(batch()).sum().item()
    accumulation(model, step)


def other_memory_in_turn(model, step):
    for activations in (1, 3, 5):
        model.zero_grad()
        model.ballast = nn.Buffer(torch.zeros(activations * ACTIVATION_BYTES, dtype=torch.uint8))
        step(lambda: model(batch()).square().mean().backward())


def run_rounds(one_round, options, *, explicit=False, rounds=ROUNDS):
    """Returns the gradients after each round, and the stats of each round's steps."""
    torch.manual_seed(0)
    model, results, stats = tower(), [], []
    optimizer = torch.optim.Adam(model.parameters())
    runtime = ebbtide.Runtime(**options) if options and explicit else None
    if options and not explicit:
        ebbtide.wrap(model, **options)

    def step(train):
        with runtime.step() if runtime else contextlib.nullcontext():
            train()
        if options:
            stats[-1].append(runtime.stats() if runtime else ebbtide.stats(model))

    for _ in range(rounds):
        stats.append([])
        one_round(model, step)
        optimizer.step()
        results.append(gradients(model))
    return results, stats


@ON_ANY_DEVICE
@pytest.mark.parametrize(
    ("one_round", "explicit"),
    [
        (accumulation, False),
        (accumulation, True),
        (late_zero_grad, False),
        (two_halves_in_turn, False),
        (two_halves_in_turn, True),
        (several_losses, False),
        (several_losses, True),
        (passes_with_no_graph, False),
        (other_memory_in_turn, False),
    ],
)
def test_a_cycle_of_steps_stops_planning(one_round, explicit, mode):
    results, stats = run_rounds(one_round, tight(mode, 24), explicit=explicit)
    assert results == run_rounds(one_round, None)[0]
    settled = [each for of_round in stats[ROUNDS_TO_SETTLE:] for each in of_round]
    assert settled[0].plans_made == settled[-1].plans_made <= 3 * len(stats[0])
    assert all(each.predicted_peak_bytes > 0 and evicted(each, mode) > 0 for each in settled)


@ON_ANY_DEVICE
def test_ragged_accumulation_needs_only_a_few_plans(mode):
    def one_round(model, step, lengths):
        model.zero_grad()
        for _ in range(3):
            rows = lengths.randrange(ROWS * 3 // 4, ROWS + 1)
            step(lambda rows=rows: model(batch(rows)).square().mean().backward())

    def run(options):
        return run_rounds(
            functools.partial(one_round, lengths=random.Random(0)), options, rounds=30
        )

    results, stats = run(tight(mode, 20))
    assert results == run(None)[0]
    late = [each for of_round in stats[20:] for each in of_round]
    assert late[-1].plans_made <= 20
    assert late[-1].plans_made - late[0].plans_made <= 3
    assert sum(each.predicted_peak_bytes > 0 for each in late) >= 0.9 * len(late)
    assert all(evicted(each, mode) > 0 for each in late)


@ON_ANY_DEVICE
def test_steps_that_never_come_again_are_not_planned_for_long(mode):
    model = ebbtide.wrap(tower(), **tight(mode))

    def step(additions):
        model.zero_grad()
        output = model(batch())
        for _ in range(additions):
            output = output + 1
        output.sum().backward()
        return ebbtide.stats(model)

    stats = [step(additions) for additions in range(12)]
    assert all(evicted(each, mode) > 0 for each in stats)
    assert stats[-1].plans_made == 2
    # One that does come again gets its plan all the same.
    assert [step(12), step(12), step(12)][-1].predicted_peak_bytes > 0


EXITS_WHILE_PLANNING = """
import ctypes, torch, ebbtide
cell = torch.nn.GRUCell(4, 64)
runtime = ebbtide.Runtime("12MiB")
# Nothing will destroy it.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(runtime))
for _ in range(4):
    cell.zero_grad()
    with runtime.step():
        state = None
        for row in torch.ones(400, 32, 4):
            state = cell(row, state)
        state.sum().backward()
assert runtime.stats().recomputed_ops > 0
"""


def test_a_process_may_exit_while_its_plan_is_being_tuned():
    done = subprocess.run([sys.executable, "-c", EXITS_WHILE_PLANNING], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.devices("cuda", "virtual")
def test_plans_settle_on_a_card_that_is_nearly_full_of_other_memory(mode):
    """The allowance for the allocator's rounding is then more than the activations have."""
    others = torch.empty(512 * ACTIVATION_BYTES, dtype=torch.uint8)
    _, stats = run_rounds(late_zero_grad, tight(mode, 24))
    assert stats[ROUNDS_TO_SETTLE][0].plans_made == stats[-1][0].plans_made <= 2
    assert stats[-1][0].peak_bytes > others.nbytes
