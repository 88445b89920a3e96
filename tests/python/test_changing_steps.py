"""Steps that differ from the last one, in shape or in what they run."""

import pytest
import torch
from torch import nn

import ebbtide
import harness
from harness import ON_ANY_DEVICE, ROWS, WIDTH, batch, check, evicted, tight, tower, train

pytestmark = ON_ANY_DEVICE


def step_with_rows(rows):
    return lambda model, index: model(batch(rows[index])).square().mean().backward()


def test_a_new_shape_every_batch(mode):
    rows = [ROWS - 37 * (index * 5 % 12) for index in range(12)]
    check(tower, mode, step_with_rows(rows), share=0.4, steps=len(rows))


def test_room_is_left_for_a_tensor_that_only_some_steps_read_late(mode):
    def step(model, index):
        labels = batch(2 * ROWS)
        loss = model(batch(ROWS - 200 * index)).sum()
        (loss + labels.sum() if index != 1 else loss).backward()

    # Where it is not read, it is not counted.
    wrapped = train(tower, step, options := tight(mode, 20))
    assert wrapped.results == train(tower, step).results
    assert evicted(wrapped.stats[2], mode) > 0
    assert wrapped.peak_bytes[2] <= options["budget"]


def test_a_plan_carries_over_to_slightly_smaller_shapes(mode):
    rows = [ROWS, *range(ROWS - 8, ROWS - 80, -8)]
    stats = check(tower, mode, step_with_rows(rows), steps=len(rows)).stats
    assert all(each.predicted_peak_bytes for each in stats[1:])
    assert stats[-1].plans_made == 1


def test_a_small_batch_does_not_pay_for_a_large_ones_plan(mode):
    stats = check(tower, mode, step_with_rows([ROWS, ROWS, ROWS // 4, ROWS]), steps=4).stats
    assert [evicted(each, mode) > 0 for each in stats] == [True, True, False, True]
    assert stats[-1].plans_made == 1


@pytest.mark.parametrize("explicit", [False, True])
def test_a_batch_four_times_longer_than_any_before(explicit, mode):
    rows = [ROWS, ROWS, ROWS, 4 * ROWS, ROWS, 4 * ROWS]
    check(tower, mode, step_with_rows(rows), share=0.2, steps=len(rows), explicit=explicit)


def test_a_step_that_grows_only_halfway_through(mode):
    def function(block, x):
        return x.repeat(block.copies, 1).sin().view(-1, ROWS, WIDTH).sum(0)

    def step(model, index):
        for position, block in enumerate(model):
            block.copies = 4 if index % 3 == 2 and position > 4 else 1
        model(batch()).sum().backward()

    check(lambda: tower(function), mode, step, share=0.4, steps=7)


def test_data_dependent_branches_and_loops(mode):
    def function(_, x):
        if x[0, 0] > 0:
            x = x.tanh() * x
        for _ in range(int(x[1].argmax()) % 3):
            x = x.cos()
        return x

    check(lambda: tower(function), mode, share=0.4, steps=12)


def test_expert_routing(mode):
    def setup(block):
        block.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def route(block, x):
        weights, choices = x[:, :4].softmax(1).max(1)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(block.experts):
            (rows,) = torch.where(choices == number)
            if len(rows):
                mixed.index_add_(0, rows, expert(x[rows]).sin() * weights[rows, None])
        return mixed + x

    check(lambda: tower(route, setup, depth=5), mode, share=0.5, steps=8)


def test_two_kinds_of_step_in_turn_each_keep_their_plan(mode):
    def step(model, index):
        output = model(batch())
        (output.exp() if index % 2 else output).sum().backward()

    stats = check(tower, mode, step, steps=8).stats
    assert all(each.predicted_peak_bytes for each in stats[3:])
    assert stats[-1].plans_made == 2


def test_a_step_that_starts_holding_its_activations_gets_a_new_plan(mode):
    def function(block, x):
        block.kept = x.detach() if block.is_keeping else None
        return x

    def step(model, index):
        for block in model:
            block.kept, block.is_keeping = None, index >= 2
        model(batch()).sum().backward()

    last = check(lambda: tower(function), mode, step, share=0.5, steps=6).stats[-1]
    # An accelerator's prediction allows for its allocator's rounding.
    lowest_share = 0.99 if harness.DEVICE == "cpu" else 0.97
    assert lowest_share <= last.peak_bytes / last.predicted_peak_bytes <= 1.01


def test_the_plan_cache_forgets_old_steps(mode):
    def step(index):
        model.zero_grad()
        output = model(batch())
        for _ in range(index):
            output = output + 1
        output.sum().backward()
        return ebbtide.stats(model).predicted_peak_bytes > 0

    model = ebbtide.wrap(tower(depth=2), **tight(mode, 9))
    for index in range(60):
        assert [step(index), step(index)] == [False, True]
    assert step(20)
    assert not step(0)


def test_recomputation_and_offload_together_on_changing_shapes():
    rows = [ROWS - 100 * (index % 4) for index in range(10)]
    plain = train(tower, step_with_rows(rows), steps=10)
    options = tight({"host_budget": "1MiB", "link_bandwidth": "100GB/s"}, 12)
    wrapped = train(tower, step_with_rows(rows), options, steps=10)
    assert wrapped.results == plain.results
    assert max(wrapped.peak_bytes) <= options["budget"]
    assert all(stats.recomputed_ops and stats.offloaded_bytes for stats in wrapped.stats)
