"""What cuBLAS, cuDNN and other kernels do under an op, on the virtual accelerator."""

import contextlib
import functools

import pytest
import torch
from torch import nn

import ebbtide
import virtual_device
from by_hand import checkpointed
from harness import (
    ACTIVATION_BYTES,
    RECOMPUTE,
    WIDTH,
    batch,
    check,
    evicted,
    plain_step,
    tight,
    tower,
    train,
)

pytestmark = pytest.mark.devices("virtual")
aten = torch.ops.aten


def add_convolution(block):
    block.convolution = nn.Conv1d(WIDTH, WIDTH, 1)


def convolve(block, x):
    return block.convolution(x.view(-1, WIDTH, 16)).view_as(x)


convolving_tower = functools.partial(tower, convolve, add_convolution, depth=16)


def refusals():
    return torch.accelerator.memory_stats()["num_ooms"]


def train_on_a_full_card(mode, **behaviour):
    """The budget is far above the card's size, so only refusals make it evict."""
    plain = train(convolving_tower, plain_step)
    virtual_device.shrink(int(0.7 * max(plain.peak_bytes)), **behaviour)
    before = refusals()
    wrapped = train(convolving_tower, plain_step, {"budget": 8 * max(plain.peak_bytes), **mode})
    assert refusals() > before
    assert wrapped.results == plain.results
    assert all(evicted(stats, mode) for stats in wrapped.stats)


def test_a_convolution_keeps_its_engine_when_its_workspace_is_refused(mode):
    virtual_device.configure(convolution_workspace_bytes=12 * ACTIVATION_BYTES)
    train_on_a_full_card(mode)
    assert virtual_device.count("fallback engines") == 0


def test_a_convolution_keeps_its_engine_where_refusals_cannot_be_observed(mode, monkeypatch):
    """That is so in a C++ program."""
    monkeypatch.delattr(torch._C, "_virtual_attach_out_of_memory_observer")
    virtual_device.configure(convolution_workspace_bytes=ACTIVATION_BYTES)
    train_on_a_full_card(mode)
    assert virtual_device.count("fallback engines") == 0


def test_a_benchmarked_convolution_that_finds_no_engine_is_run_again(mode):
    workspace_bytes = 12 * ACTIVATION_BYTES
    virtual_device.configure(
        convolution_workspace_bytes=workspace_bytes, fallback_workspace_bytes=workspace_bytes
    )
    # Outputs that stay would fragment segments of the usual size.
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        train_on_a_full_card(mode, mebibyte_bytes=4096)
    assert virtual_device.count("convolutions without an engine") > 0


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_benchmarked_convolution_is_replayed_on_the_engine_that_first_ran(is_checkpointed):
    """The virtual device's benchmark finds another engine on backward's thread."""

    def convolve_often(block, x):
        for _ in range(6):
            x = convolve(block, x)
        return x

    def make():
        model = tower(convolve_often, add_convolution, depth=12)
        # Replays then also come inside a backward that is inside another.
        return (
            nn.Sequential(model, checkpointed(tower(depth=1), is_reentrant=True))
            if is_checkpointed
            else model
        )

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        check(make, RECOMPUTE, share=0.3)


def test_convolutions_are_no_longer_replayed_once_an_engine_has_had_to_change():
    def replayed_convolutions(model):
        before = virtual_device.count("op aten::convolution")
        plain_step(model)
        assert ebbtide.stats(model).recomputed_ops > 0
        return virtual_device.count("op aten::convolution") - before - len(model)

    # A plan then keeps the products, and would rather replay the convolutions.
    virtual_device.configure(**{"aten::addmm": 1e-2})
    options = tight(RECOMPUTE, 44)
    model = ebbtide.wrap(convolving_tower(), **options)
    assert sum(replayed_convolutions(model) for _ in range(3)) > 0
    del model
    capacity_bytes = 200 * ACTIVATION_BYTES
    virtual_device.shrink(capacity_bytes, convolution_workspace_bytes=capacity_bytes)
    model = ebbtide.wrap(convolving_tower(), **options)
    with pytest.warns(UserWarning, match="took another engine") as caught:
        assert [replayed_convolutions(model) for _ in range(3)] == [0, 0, 0]
    assert len(caught) == 1


def test_an_engine_that_no_run_on_this_card_could_have_is_passed_over_in_silence():
    virtual_device.shrink(400 * ACTIVATION_BYTES, convolution_workspace_bytes=2**40)
    check(convolving_tower, RECOMPUTE)
    assert virtual_device.count("fallback engines") > 0


@contextlib.contextmanager
def carveout():
    torch._C._set_sm_carveout_experimental(8)
    yield
    torch._C._set_sm_carveout_experimental(None)


def native_depthwise_kernel():
    if not hasattr(torch._C, "_set_cudnn_depthwise_kernel"):
        pytest.skip("this torch has no such choice")
    return torch.backends.cudnn.flags(enabled=True, depthwise_kernel="native")


@pytest.mark.filterwarnings("ignore:Setting the SM carveout")
@pytest.mark.parametrize("setting", [carveout, native_depthwise_kernel])
def test_a_replay_gets_the_kernel_that_forward_chose(setting):
    def step(model, _index):
        with setting():
            output = model(batch())
        output.square().mean().backward()

    def plain_results(step):
        return train(convolving_tower, step, steps=1).results[0][0]

    assert plain_results(step) != plain_results(plain_step)
    check(convolving_tower, RECOMPUTE, step, share=0.25)


class EndsIn(nn.Module):
    """`function(x)` comes when the budget is full."""

    def __init__(self, function):
        super().__init__()
        self.tower, self.function = tower(depth=16), function

    def forward(self, x):
        x = self.tower(x)
        # These fill what room was made for the tower's own products.
        for _ in range(12):
            x = x.sin()
        return x + self.function(x.detach()).mean()


def upsample(x):
    return nn.functional.interpolate(x.repeat(4, 1).view(-1, WIDTH, 16, 16), scale_factor=2)


def multiply_by_mask(x):
    rows = x.expand(8, -1, -1)
    return rows * (rows > 0)


@pytest.mark.parametrize("function", [upsample, multiply_by_mask])
def test_room_is_made_for_the_copies_of_an_op_that_is_new(function, mode):
    check(lambda: EndsIn(function), mode)


class EndsInLstm(nn.Module):
    """The LSTM comes when the budget is full. `before_lstm` gets its input."""

    def __init__(self, before_lstm=lambda _: None):
        super().__init__()
        self.tower, self.before_lstm = tower(depth=12), before_lstm
        self.weight = nn.Parameter(torch.zeros(WIDTH))
        self.register_buffer("hidden", torch.zeros(WIDTH))
        self.register_buffer("dropout_state", torch.zeros(WIDTH))

    def forward(self, x):
        x = self.tower(x)
        settings = (2, WIDTH, 0, 1, False, 0.5, True, False, [], self.dropout_state)
        self.before_lstm(x)
        return aten._cudnn_rnn(x, [self.weight], 1, None, self.hidden, None, *settings)[0]


def test_an_rnn_is_replayed_from_the_dropout_state_that_it_first_had():
    def add_state(block):
        block.register_buffer("hidden", torch.zeros(WIDTH))
        block.register_buffer("dropout_state", torch.zeros(WIDTH))

    def recur(block, x):
        settings = (2, WIDTH, 0, 1, False, 0.5, True, False, [], block.dropout_state)
        for _ in range(2):
            x = aten._cudnn_rnn(x, [block.first.bias], 1, None, block.hidden, None, *settings)[0]
        return x

    check(lambda: tower(recur, add_state, depth=12), RECOMPUTE, share=0.3)


def test_room_is_made_for_an_rnns_workspace_and_reserve(mode):
    check(EndsInLstm, mode)


@pytest.mark.parametrize("failing", [1, 4, 5])
def test_an_rnn_that_runs_out_of_memory_is_run_again(failing, mode):
    def refuse(_):
        virtual_device.configure(allocations_before_failure=failing)

    plain = train(EndsInLstm, plain_step, steps=2)
    before = refusals()
    wrapped = train(lambda: EndsInLstm(refuse), plain_step, tight(mode, 100), steps=2)
    assert refusals() == before + 2
    assert wrapped.results == plain.results


def test_an_rnns_backward_is_not_run_twice_on_one_reserve(mode):
    def has_failed(failing):
        output = model(batch())
        output.register_hook(lambda _: virtual_device.configure(allocations_before_failure=failing))
        runs = virtual_device.count("op aten::cos_")
        try:
            output.backward(torch.ones_like(output))
        except torch.OutOfMemoryError:
            return True
        finally:
            assert virtual_device.count("op aten::cos_") == runs + 1
        return False

    model = ebbtide.wrap(EndsInLstm(), **tight(mode, 100))
    assert sum(has_failed(failing) for failing in range(4)) > 0
