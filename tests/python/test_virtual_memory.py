"""A card that really is too small, on the virtual accelerator."""

import functools
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional

import ebbtide
import virtual_device
from harness import (
    ACTIVATION_BYTES,
    MODES,
    OFFLOAD,
    WIDTH,
    check,
    evicted,
    plain_step,
    tight,
    tower,
    train,
)
from measure import Trainer
from workloads import WORKLOADS

pytestmark = pytest.mark.devices("virtual")

STEPS = 3
# Of the plain peak.
CARD_SHARES = {"randla": 0.55, "bert": 0.45, "biggan-g": 0.85, "marian": 0.5}


def shrink_card(capacity_bytes, **behaviour):
    gc.collect()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    virtual_device.configure(capacity_bytes=capacity_bytes, **behaviour)


def run(name, options=None):
    gc.collect()
    return Trainer(functools.partial(WORKLOADS[name], device="virtual"), options).run(STEPS)


plain_run = functools.cache(run)


@pytest.mark.parametrize("means", [*MODES, "defaults"])
@pytest.mark.parametrize("name", CARD_SHARES)
def test_workloads_train_bit_equal_where_the_plain_run_is_out_of_memory(name, means):
    plain = plain_run(name)
    capacity_bytes = int(CARD_SHARES[name] * max(plain.peak_bytes))
    shrink_card(capacity_bytes)
    with pytest.raises(torch.OutOfMemoryError, match="virtual device is out of memory"):
        run(name)

    shrink_card(capacity_bytes)
    wrapped = run(name, MODES.get(means, {}))
    assert wrapped.results == plain.results
    assert all(stats.recomputed_ops + stats.offloaded_bytes for stats in wrapped.stats)


def huge_temporaries(_, x):
    """Each small tensor that is kept lands in the hole that a huge one has just left."""
    return x + x.detach().repeat(5, 1).sin().view(5, *x.shape).sum(0)


@pytest.mark.parametrize("has_expandable_segments", [False, True])
def test_small_live_blocks_among_huge_temporaries(has_expandable_segments, mode):
    make = functools.partial(tower, huge_temporaries, depth=16)
    plain = train(make, plain_step, steps=16)
    capacity_bytes = max(plain.peak_bytes) // 2
    shrink_card(capacity_bytes, has_expandable_segments=has_expandable_segments)
    refusals = []

    def step(model, _index):
        refusals.append(torch.accelerator.memory_stats()["num_ooms"])
        return plain_step(model)

    # With no margin at all, the cache's waste does not fit.
    wrapped = train(make, step, {"budget": capacity_bytes, **mode}, steps=16)
    assert wrapped.results == plain.results
    assert refusals[-1] > refusals[0]
    assert refusals[-1] == refusals[-4], "it has not learned how much really fits"


def test_a_driver_that_spills_is_kept_from_it(mode):
    make = functools.partial(tower, depth=32)
    plain = train(make, plain_step, steps=12)
    capacity_bytes = int(0.7 * max(plain.peak_bytes))
    shrink_card(capacity_bytes, spills=True)
    train(make, plain_step)
    assert torch.accelerator.max_memory_reserved() > capacity_bytes

    shrink_card(capacity_bytes, spills=True)
    reserved_bytes = []

    def step(model, _index):
        extras = plain_step(model)
        reserved_bytes.append(torch.accelerator.max_memory_reserved())
        return extras

    wrapped = train(make, step, {"budget": 2 * capacity_bytes, **mode}, steps=12)
    assert wrapped.results == plain.results
    assert max(reserved_bytes[-3:]) <= capacity_bytes


def test_any_one_allocation_of_forward_may_fail(mode):
    def setup(block):
        block.norm = nn.BatchNorm1d(WIDTH)

    def function(block, x):
        norm = block.norm
        x = functional.batch_norm(x, norm.running_mean, norm.running_var, training=True)
        return torch.native_dropout(x, 0.2, True)[0].relu_()

    def step(model, _index):
        before = virtual_device.count("allocations")
        model[2].register_forward_pre_hook(
            lambda *_: virtual_device.configure(allocations_before_failure=failing)
        )
        extras = plain_step(model)
        assert virtual_device.count("allocations") - before > failing
        return extras

    make = functools.partial(tower, function, setup, depth=6)
    failing = -1
    plain = train(make, step, steps=2)
    refusals = torch.accelerator.memory_stats()["num_ooms"]
    for failing in range(40):
        wrapped = train(make, step, tight(mode, 60), steps=2)
        assert wrapped.results == plain.results, failing
    assert torch.accelerator.memory_stats()["num_ooms"] == refusals + 2 * 40


def test_replaying_random_ops_never_reseeds_the_default_generator():
    """That would make cuDNN's RNNs start their dropout afresh."""
    model = tower(lambda _, x: functional.dropout(x, 0.2))
    ebbtide.wrap(model, **tight(MODES["recompute"]))
    draws = virtual_device.count("op aten::native_dropout")
    reseeds = virtual_device.count("reseeds")
    plain_step(model)
    assert virtual_device.count("op aten::native_dropout") > draws + len(model)
    assert virtual_device.count("reseeds") == reseeds


def test_a_limit_on_pinning_as_under_wsl():
    plain = train(tower, plain_step)
    virtual_device.configure(pin_limit_bytes=ACTIVATION_BYTES)
    with pytest.warns(UserWarning, match="pageable") as caught:
        wrapped = train(tower, plain_step, tight(OFFLOAD))
    assert len(caught) == 1
    assert wrapped.results == plain.results
    assert all(evicted(stats, OFFLOAD) for stats in wrapped.stats)


def test_the_default_budget_leaves_a_margin_of_the_card():
    shrink_card(48 * ACTIVATION_BYTES)
    wrapped = train(tower, plain_step, {"recompute": True})
    assert 30 * ACTIVATION_BYTES < max(wrapped.peak_bytes) <= 36 * ACTIVATION_BYTES


def test_other_tensors_on_the_device_count(mode):
    others = torch.empty(30 * ACTIVATION_BYTES, dtype=torch.uint8, device="virtual")
    assert min(check(tower, mode).peak_bytes) > others.nbytes
