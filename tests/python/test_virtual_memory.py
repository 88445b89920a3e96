"""A card that really is too small, on the virtual accelerator."""

import functools
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional

import ebbtide
import virtual_device
from capped_card.batch_search import search_batch
from capped_card.methods import Contender
from capped_card.stage import WORKLOAD_NAMES
from harness import (
    ACTIVATION_BYTES,
    MODES,
    OFFLOAD,
    WIDTH,
    batch,
    check,
    evicted,
    plain_step,
    tight,
    tower,
    train,
)
from measure import Trainer
from rehearse import VirtualCard
from workloads import WORKLOADS

pytestmark = pytest.mark.devices("virtual")

STEPS = 3
# Of the plain peak.
CARD_SHARES = {"randla": 0.55, "bert": 0.45, "biggan-g": 0.85, "marian": 0.5}


def run(name, options=None):
    gc.collect()
    return Trainer(functools.partial(WORKLOADS[name], device="virtual"), options).run(STEPS)


plain_run = functools.cache(run)


@pytest.mark.parametrize("means", [*MODES, "defaults"])
@pytest.mark.parametrize("name", CARD_SHARES)
def test_workloads_train_bit_equal_where_the_plain_run_is_out_of_memory(name, means):
    plain = plain_run(name)
    capacity_bytes = int(CARD_SHARES[name] * max(plain.peak_bytes))
    virtual_device.shrink(capacity_bytes)
    with pytest.raises(torch.OutOfMemoryError, match="virtual device is out of memory"):
        run(name)

    virtual_device.shrink(capacity_bytes)
    wrapped = run(name, MODES.get(means, {}))
    assert wrapped.results == plain.results
    assert all(stats.recomputed_ops + stats.offloaded_bytes for stats in wrapped.stats)


def huge_temporaries(_, x):
    """Each small tensor that is kept lands in the hole that a huge one has just left."""
    return x + x.detach().repeat(5, 1).sin().view(5, *x.shape).sum(0)


def test_small_live_blocks_among_huge_temporaries(mode):
    make = functools.partial(tower, huge_temporaries, depth=16)
    plain = train(make, plain_step, steps=16)
    capacity_bytes = max(plain.peak_bytes) // 2
    virtual_device.shrink(capacity_bytes)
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
    virtual_device.shrink(capacity_bytes, spills=True)
    train(make, plain_step)
    assert torch.accelerator.max_memory_reserved() > capacity_bytes

    virtual_device.shrink(capacity_bytes, spills=True)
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


@pytest.mark.parametrize("is_seeded_before_backward", [False, True])
def test_replaying_random_ops_never_reseeds_the_default_generator(is_seeded_before_backward):
    """Setting its seed or its offset would make cuDNN's RNNs start their dropout afresh."""

    def step(model, index):
        loss = model(batch()).square().mean()
        if is_seeded_before_backward:
            torch.manual_seed(100 + index)
        draws = virtual_device.count("op aten::native_dropout")
        reseeds = virtual_device.count("reseeds")
        loss.backward()
        replays.append(virtual_device.count("op aten::native_dropout") - draws)
        assert virtual_device.count("reseeds") == reseeds

    def drop(_, x):
        return torch.native_dropout(x, 0.2, True)[0]

    replays = []
    check(lambda: tower(drop), MODES["recompute"], step, share=0.35)
    assert min(replays[-STEPS:]) > 0


def test_a_limit_on_pinning_as_under_wsl():
    plain = train(tower, plain_step)
    virtual_device.configure(pin_limit_bytes=ACTIVATION_BYTES)
    with pytest.warns(UserWarning, match="pageable") as caught:
        wrapped = train(tower, plain_step, tight(OFFLOAD))
    assert len(caught) == 1
    assert wrapped.results == plain.results
    assert all(evicted(stats, OFFLOAD) for stats in wrapped.stats)


def test_the_default_budget_leaves_a_margin_of_the_card():
    virtual_device.shrink(48 * ACTIVATION_BYTES)
    wrapped = train(tower, plain_step, {"recompute": True})
    assert 30 * ACTIVATION_BYTES < max(wrapped.peak_bytes) <= 36 * ACTIVATION_BYTES


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_card_that_runs_out_under_the_default_budget_is_a_budget_error(phase):
    def fill_the_card():
        torch.accelerator.empty_cache()
        virtual_device.configure(capacity_bytes=torch.accelerator.memory_reserved())

    virtual_device.shrink(100 * ACTIVATION_BYTES, mebibyte_bytes=1024)
    model = ebbtide.wrap(tower(depth=1), host_budget=0)
    x = batch()
    if phase == "forward":
        model[0].function = lambda _, x: fill_the_card() or x.repeat(16, 1)
    else:
        x.requires_grad_().register_hook(lambda g: fill_the_card() or g.repeat(16, 1)[: len(g)])
    with pytest.raises(
        ebbtide.BudgetError, match=r"(?s)lies in pieces.*aten::repeat.*smaller batch"
    ):
        model(x).sum().backward()


def test_a_step_that_cannot_do_without_the_margin_gets_it():
    plain = train(tower, plain_step)
    virtual_device.shrink(48 * ACTIVATION_BYTES, mebibyte_bytes=1024)
    others = torch.empty(36 * ACTIVATION_BYTES, dtype=torch.uint8)
    wrapped = train(tower, plain_step, {"recompute": True})
    assert wrapped.results == plain.results
    assert min(wrapped.peak_bytes) > others.nbytes


@pytest.mark.parametrize("stage", ["marian-8", "bert-12"])
def test_the_largest_batch_is_not_below_that_of_save_on_cpu(stage):
    def contender(method):
        gc.collect()
        made = Contender(card, WORKLOAD_NAMES[workload], method)
        assert made.fits(2)
        return made

    card, (workload, gigabytes) = VirtualCard(), stage.split("-")
    card.cap(workload, int(gigabytes))
    largest = search_batch(contender("save_on_cpu").fits, 16, lambda _: True).fitting
    ours = contender("ebbtide")
    assert ours.fits(largest)
    # These follow a plan.
    for _ in range(3):
        ours.step()
    assert ours.trainer.stats().predicted_peak_bytes > 0


def test_other_tensors_on_the_device_count(mode):
    others = torch.empty(30 * ACTIVATION_BYTES, dtype=torch.uint8, device="virtual")
    assert min(check(tower, mode).peak_bytes) > others.nbytes
