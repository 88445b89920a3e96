"""Plans are tuned to what warm steps take. The virtual device's clock makes that repeatable."""

import pytest
import torch

import ebbtide
import virtual_device
from harness import OFFLOAD, RECOMPUTE, plain_step, tight, tower

pytestmark = pytest.mark.devices("virtual")
STEPS_TO_TUNE = 5


@pytest.fixture(autouse=True)
def _steps_long_enough_to_tune(_on_device):
    virtual_device.configure(host_runs_ahead=False, **{"aten::addmm": 5e-4, "aten::mm": 5e-4})


def seconds_of_steps(model, count):
    """Of the last one."""
    for _ in range(count):
        model.zero_grad()
        start = virtual_device.seconds()
        plain_step(model)
    return virtual_device.seconds() - start


def replays_in_a_step(model, name):
    before = virtual_device.count(f"op aten::{name}")
    seconds_of_steps(model, 1)
    return virtual_device.count(f"op aten::{name}") - before - len(model)


def planned_while_tanh_was_slow(**options):
    """Its plan replays no tanh. Only a tuned one does."""
    model = tower(lambda _, x: x.tanh() + x.exp())
    ebbtide.wrap(model, **tight(RECOMPUTE, 24), **options)
    virtual_device.configure(**{"aten::tanh": 1e-1, "aten::exp": 1e-2})
    seconds_of_steps(model, 1)
    virtual_device.configure(**{"aten::tanh": 1e-6})
    assert replays_in_a_step(model, "tanh") == 0
    return model


def waits_in_steps(model, count):
    before = virtual_device.count("synchronizations")
    for _ in range(count):
        model.zero_grad()
        plain_step(model)
    torch.zeros(1)
    return virtual_device.count("synchronizations") - before


def test_an_op_that_is_slow_only_the_first_time_is_replayed_in_the_end():
    model = planned_while_tanh_was_slow(verify="off")
    assert waits_in_steps(model, STEPS_TO_TUNE) == 0
    assert replays_in_a_step(model, "tanh") > 0
    assert replays_in_a_step(model, "exp") == 0
    assert ebbtide.stats(model).plans_made == 1


def test_stalls_on_a_link_that_is_slower_than_its_rate_move_the_copies():
    virtual_device.configure(link_bytes_per_second=3e8)
    model = ebbtide.wrap(tower(depth=16), link_bandwidth=1.1e9, **tight(OFFLOAD, 56))
    seconds_of_steps(model, 2)
    stall_seconds = ebbtide.stats(model).stall_seconds
    assert waits_in_steps(model, STEPS_TO_TUNE) == 0
    assert ebbtide.stats(model).stall_seconds < 0.5 * stall_seconds


def test_the_extra_time_is_as_predicted_and_above_the_bound():
    plain_seconds = seconds_of_steps(tower(), 1)
    model = ebbtide.wrap(tower(), **tight(RECOMPUTE))
    extra_seconds = seconds_of_steps(model, STEPS_TO_TUNE + 1) - plain_seconds
    stats = ebbtide.stats(model)
    assert extra_seconds == pytest.approx(stats.predicted_extra_seconds, rel=0.1)
    assert 0 < stats.least_extra_seconds <= stats.predicted_extra_seconds


def test_tuning_adds_no_wait_to_the_one_that_checks_replays():
    model = planned_while_tanh_was_slow()
    assert waits_in_steps(model, STEPS_TO_TUNE) == STEPS_TO_TUNE
    assert replays_in_a_step(model, "tanh") > 0
