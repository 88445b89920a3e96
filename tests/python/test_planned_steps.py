"""A planned step does little beside its ops, and can be left at any of them."""

import threading

import pytest
import torch

import ebbtide
import virtual_device
from harness import (
    ACTIVATION_BYTES,
    ON_ANY_DEVICE,
    RECOMPUTE,
    batch,
    check,
    plain_step,
    tight,
    tower,
    train,
)

ON_VIRTUAL = pytest.mark.devices("virtual")
# By then a plan has been made, timed and tuned.
WARM_STEPS = 6
COUNTS = ("allocator queries", "calls", "synchronizations")


def sines(_, x):
    for _ in range(16):
        x = (x + 1) * 0.5
    return x.sin()


def counts_of_a_warm_step(model):
    for _ in range(WARM_STEPS + 1):
        before = [virtual_device.count(name) for name in (*COUNTS, "ops")]
        model.zero_grad()
        plain_step(model)
        torch.empty(0)
    after = [virtual_device.count(name) for name in (*COUNTS, "ops")]
    return [late - early for early, late in zip(before, after, strict=True)]


@ON_VIRTUAL
@pytest.mark.parametrize("verify", ["sample", "all", "off"])
def test_ops_with_no_action_ask_neither_the_allocator_nor_the_driver(verify):
    model = ebbtide.wrap(tower(sines, depth=32), verify=verify, **tight(RECOMPUTE, 190))
    queries, driver_calls, waits, ops = counts_of_a_warm_step(model)
    replays = ebbtide.stats(model).recomputed_ops
    assert 0 < replays < ops / 20
    # One op in 32 is near the peak and is measured, and one in 64 of the others is checked.
    assert queries <= 2 * replays + ops / 8
    assert driver_calls <= 2 * replays + 4
    assert waits == (verify != "off")


@ON_VIRTUAL
def test_a_watched_step_asks_the_allocator_for_few_of_its_ops():
    model = ebbtide.wrap(tower(sines, depth=32), budget="1GiB")
    queries, driver_calls, waits, ops = counts_of_a_warm_step(model)
    output = model(batch())
    assert ebbtide._native.is_step_watched()
    del output
    assert queries <= ops / 2
    assert driver_calls <= 4
    assert waits == 0


@ON_ANY_DEVICE
@pytest.mark.parametrize("position", range(8))
@pytest.mark.parametrize("change", ["forward op", "size", "backward op", "held value"])
def test_the_online_policy_takes_over_at_any_op(change, position, mode):
    def function(block, x):
        if block.is_changed and change == "forward op":
            x = (x.cos() * x).tanh()
        if block.is_changed and change == "backward op":
            x.register_hook(lambda gradient: torch.stack([gradient] * 4).mean(0))
        if block.is_changed and change == "held value":
            block.held = [x := x.relu(), x := x.relu()]
        else:
            x = x.relu().relu()
        return x.repeat(4 if block.is_changed and change == "size" else 1, 1)[: len(x)] + 1

    def step(model, index):
        for at, block in enumerate(model):
            block.held, block.is_changed = None, index == 3 and at == position
        return plain_step(model)

    stats = check(lambda: tower(function), mode, step, share=0.45, steps=5).stats
    assert stats[2].predicted_peak_bytes > 0


@ON_VIRTUAL
def test_memory_that_another_thread_takes_in_a_planned_step_is_made_room_for(mode):
    taken = []

    def take():
        taken.append(torch.empty(40 * ACTIVATION_BYTES, dtype=torch.uint8, device="virtual"))

    def step(model, index):
        x = model[0](batch())
        if index == WARM_STEPS:
            thread = threading.Thread(target=take)
            thread.start()
            thread.join()
        for block in model[1:]:
            x = block(x)
        x.sum().backward()
        taken.clear()

    options, how = tight(mode, 100), {"steps": WARM_STEPS + 1, "explicit": True}
    wrapped = train(lambda: tower(depth=32), step, options, **how)
    assert wrapped.results == train(lambda: tower(depth=32), step, **how).results
    assert wrapped.stats[-1].predicted_peak_bytes > 0
    assert max(wrapped.peak_bytes) <= options["budget"]


@ON_VIRTUAL
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_an_accelerators_replay_runs_under_the_cpu_flags_of_its_first_run(phase):
    """Only processors with bfloat16 units would show this flag in the bits."""
    model = ebbtide.wrap(tower(), **tight(RECOMPUTE, 12))
    try:
        torch.set_float32_matmul_precision("medium" if phase == "forward" else "highest")
        loss = model(batch()).sum()
        torch.set_float32_matmul_precision("medium" if phase == "backward" else "highest")
        loss.backward()
    finally:
        torch.set_float32_matmul_precision("highest")
    products = virtual_device.count("op aten::addmm")
    assert products > 2 * len(model)
    assert virtual_device.count("bfloat16 op aten::addmm") == products * (phase == "forward")
