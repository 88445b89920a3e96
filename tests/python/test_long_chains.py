"""Recurrent cells, and loops over the rows of one large tensor."""

import ctypes

import pytest
import torch
from torch import nn

import virtual_device
from harness import (
    ON_ANY_DEVICE,
    RECOMPUTE,
    ROWS,
    WIDTH,
    Block,
    batch,
    check,
    tower,
    train,
)

TABLE_ROWS = 16


class Unrolled(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell = kind(4, WIDTH)

    def forward(self, rows):
        state = None
        for row in rows:
            state = self.cell(row, state)
        return state[0] if isinstance(state, tuple) else state


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
def test_an_unrolled_cell_costs_about_one_more_forward(kind):
    cells, ops_per_cell = 150, 13

    def step(model, _):
        model(torch.randn(cells, 256, 4)).sum().backward()

    stats = check(lambda: Unrolled(kind), RECOMPUTE, step, share=0.2).stats
    assert all(each.recomputed_ops <= 1.25 * cells * ops_per_cell for each in stats)


@ON_ANY_DEVICE
@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: x.mul_(y),
        lambda x, y: x.div_(y.abs() + 1),
        lambda x, _: x.sin_(),
        lambda x, y: x.t().mul_(y.t()).t(),
        lambda x, y: (x[:, ::2].mul_(y[:, ::2]), x)[1],
        lambda x, y: x.detach().mul_(y),
    ],
    ids=["mul", "div", "sin", "transposed", "strided", "no gradient"],
)
def test_the_old_contents_that_an_in_place_op_saves_can_be_recomputed(change):
    def function(_, x):
        for _ in range(6):
            x = change(x + 1, x)
        return x

    # The copies alone take more than this.
    check(lambda: tower(function, depth=10), RECOMPUTE, share=0.25)


def test_a_value_that_all_cells_read_is_not_remade_for_each():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            state = 0
            for row in self.layer(x).neg().add(1).split(ROWS // 8):
                state = (row + state).sin().cos().sin().cos().sin().cos().sin()
            return state

    def step(model, _):
        model(batch(8 * ROWS)).sum().backward()

    forward_ops = 3 + 64 * 8
    assert (
        check(Gated, RECOMPUTE, step, share=0.75, steps=1).stats[0].recomputed_ops < forward_ops / 2
    )


def row_of(table, at):
    return table[at]


def column_of(table, at):
    return table.view(ROWS, -1, WIDTH)[:, at]


def gathered_from(table, at):
    return table.view(-1, WIDTH).index_select(0, torch.arange(ROWS) + at * ROWS)


READS = pytest.mark.parametrize("read", [row_of, column_of, gathered_from])


def step_over(table, read, after_read=lambda *_: None):
    def step(model, _):
        loss = 0
        for at in range(TABLE_ROWS):
            loss = loss + model(read(table, at) + 1).sum()
            after_read(at)
        loss.backward()

    return step


@ON_ANY_DEVICE
@READS
def test_parts_of_a_large_tensor_are_inputs_like_any_other(read, mode):
    step = step_over(torch.randn(TABLE_ROWS, ROWS, WIDTH), read)
    check(Block, mode, step, share=0.6, explicit=True)


@pytest.mark.devices("virtual")
@pytest.mark.parametrize("read", [row_of, gathered_from])
def test_learning_does_not_hash_a_whole_table_for_each_read(read):
    def device_seconds(table, options):
        start = virtual_device.seconds()
        train(Block, step_over(table, read), options, steps=1, explicit=True)
        return virtual_device.seconds() - start

    def extra_seconds(table):
        return device_seconds(table, {"budget": "1GiB"}) - device_seconds(table, None)

    small, large = (torch.ones(rows, ROWS, WIDTH) for rows in (TABLE_ROWS, 64 * TABLE_ROWS))
    start = virtual_device.seconds()
    large.sum()
    one_pass_seconds = virtual_device.seconds() - start
    assert extra_seconds(large) - extra_seconds(small) < 4 * one_pass_seconds


def overwrite(tensor, source):
    ctypes.memmove(tensor.data_ptr(), source.data_ptr(), tensor.nbytes)


@READS
@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize("undone_at", [None, 9], ids=["for good", "undone"])
def test_a_hidden_write_between_partial_reads_never_changes_a_gradient(
    read, is_computed, undone_at
):
    def step(model, index):
        source = torch.randn(TABLE_ROWS, ROWS, WIDTH)
        table = source + 1 if is_computed else source
        old, new = table.clone(), table * 2

        def write(at):
            if at in (5, undone_at):
                overwrite(table, new if at == 5 else old)

        step_over(table, read, write)(model, index)

    plain = train(Block, step, explicit=True, steps=1)
    options = {"budget": int(0.7 * max(plain.peak_bytes)), **RECOMPUTE}
    try:
        wrapped = train(Block, step, options, explicit=True, steps=1)
    except RuntimeError as error:
        assert "raw pointer" in str(error)  # noqa: PT017
    else:
        assert wrapped.results == plain.results
        assert wrapped.stats[0].recomputed_ops > 0


@pytest.mark.parametrize("read", [row_of, column_of])
def test_a_kernel_may_fill_each_row_just_before_it_is_read(read):
    def step(model, _):
        table, loss = torch.zeros(TABLE_ROWS, ROWS, WIDTH), 0
        for at in range(TABLE_ROWS):
            ctypes.memset(read(table, at).data_ptr(), 60 + at % 3, 4 * WIDTH)
            loss = loss + model(read(table, at) + 1).sum()
        loss.backward()

    check(Block, RECOMPUTE, step, share=0.6, explicit=True)
