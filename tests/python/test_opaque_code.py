"""Code that Ebbtide cannot see into, tensors that it cannot move, and marks."""

import ctypes
import itertools
import threading

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import ebbtide
from harness import (
    ACTIVATION_BYTES,
    ON_CPU_ONLY,
    RECOMPUTE,
    ROWS,
    WIDTH,
    assert_trains_exactly,
    batch,
    check,
    gradients,
    plain_step,
    tight,
    tower,
)

ticks = itertools.count()


def raw(tensor):
    """The tensor's memory, as a kernel would get it: torch is told nothing."""
    if not tensor.is_cpu:
        torch.accelerator.synchronize()
    pointer = ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_float))
    return np.ctypeslib.as_array(pointer, tuple(tensor.shape))


class RawSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        result = torch.empty_like(x)
        raw(result)[:] = raw(x) ** 2
        return result

    @staticmethod
    def backward(ctx, gradient):
        return 2 * torch.tensor(raw(ctx.saved_tensors[0]).copy(), device=gradient.device) * gradient


class RawDoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, owns_up):
        raw(x)[:] *= 2
        if owns_up:
            ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(_, gradient):
        return 2 * gradient, None


@torch.library.custom_op("ebbtide_tests::drifting", mutates_args=())
def drifting(x: torch.Tensor) -> torch.Tensor:
    return x + next(ticks) % 7


drifting.register_autograd(
    lambda ctx, gradient: gradient * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


@torch.library.custom_op("ebbtide_tests::halve_", mutates_args=("x",))
def halve_(x: torch.Tensor) -> None:
    raw(x)[:] /= 2


@torch.library.custom_op("ebbtide_tests::halve_secretly", mutates_args=())
def halve_secretly(x: torch.Tensor) -> torch.Tensor:
    raw(x)[:] /= 2
    return torch.zeros(())


def written_by(write, *, is_saved):
    """The tensor is read by a replayable op both before and after the write."""

    def function(_, x):
        scale = x.detach().cos()
        before = (x + scale).sin()
        write(scale)
        return before * scale if is_saved else (before + scale).sin()

    return function


def raw_write_after_saving(_, x):
    x = x * 2
    result = x.sin()
    raw(x)[0, 0] += 1
    return result


def raw_write_after_the_last_read(_, x):
    # Dear to make and small, so that a plan would choose to keep it as a checkpoint.
    shift = (x.detach().T @ x.detach()).sin()[0] * 1
    result = x + shift
    raw(shift)[:] = 9
    return result


class ScribbleInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        raw(ctx.saved_tensors[0])[:] /= 2
        return gradient


def raw_write_in_backward(_, x):
    x = x * 1
    early = x.sin()
    for _ in range(3):
        early = early.sin()
    return ScribbleInBackward.apply(x) + early


def raw_fill_of_empty_memory(_, x):
    scale = torch.empty(ROWS, WIDTH)
    raw(scale)[:] = 3
    return (x + scale).sin()


def duplicate_indices(_, x):
    return x.index_put((torch.zeros(8, dtype=torch.long),), x.new_ones(WIDTH), accumulate=True)


WRITES = {
    "pointer": lambda t: np.negative(raw(t)[5], out=raw(t)[5]),
    "numpy": lambda t: t.numpy().fill(2),
    "dlpack": lambda t: np.from_dlpack(t).fill(2),
    "custom op": halve_,
    "undeclared custom op": halve_secretly,
}
FUNCTIONS = {
    "Function over pointers": lambda _, x: RawSquare.apply(x),
    "Function that marks dirty": lambda _, x: RawDoubleInPlace.apply(x * 1, True),
    "Function that does not": lambda _, x: RawDoubleInPlace.apply(x * 1, False),
    "unrepeatable custom op": lambda _, x: drifting(x),
    "write after saving": raw_write_after_saving,
    "write in backward": raw_write_in_backward,
    "fill of empty memory": raw_fill_of_empty_memory,
    "tensor from a list": lambda _, x: x * torch.tensor([float(next(ticks) % 5)] * WIDTH),
    "racing writes": duplicate_indices,
    **{f"{name}, saved": written_by(write, is_saved=True) for name, write in WRITES.items()},
    **{f"{name}, unsaved": written_by(write, is_saved=False) for name, write in WRITES.items()},
}


def counting_tower(function):
    global ticks
    ticks = itertools.count()
    return tower(function)


@pytest.mark.devices("cpu", "virtual")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=ON_CPU_ONLY if name.startswith(("numpy", "dlpack")) else ())
        for name in FUNCTIONS
    ],
)
def test_opaque_code(name, mode):
    check(lambda: counting_tower(FUNCTIONS[name]), mode, steps=4)


def test_a_plan_does_not_checkpoint_on_what_is_written_after_its_last_read(mode):
    check(lambda: tower(raw_write_after_the_last_read), mode, share=0.4)


def test_a_numpy_buffer_that_is_refilled_before_backward(mode):
    def step(model, _):
        array = np.ones((1, WIDTH), np.float32)
        for block in model:
            block.shift = torch.from_numpy(array)
        loss = model(batch()).sum()
        array += 1
        loss.backward()

    check(lambda: tower(lambda block, x: x + block.shift), mode, step)


class RawSgd(torch.optim.SGD):
    """Updates through pointers, as 8-bit optimizers do."""

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            raw(parameter)[:] -= 0.01 * raw(parameter.grad)


def test_an_optimizer_that_writes_through_pointers_in_the_middle_of_a_step(mode):
    def step(model, _):
        plain_step(model)
        RawSgd(model.parameters()).step()
        plain_step(model)

    check(tower, mode, step, share=0.4, explicit=True)


def test_such_an_optimizer_between_a_forward_and_its_backward():
    def step(model, _):
        plain_step(model)
        loss = model(batch()).square().mean()
        RawSgd(model.parameters()).step()
        loss.backward()

    check(tower, RECOMPUTE, step)


def overwrite_by_pointer(bias):
    raw(bias)[:] = 5


def overwrite_on_another_thread(bias):
    thread = threading.Thread(target=lambda: bias.detach().add_(1))
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    ("write", "earlier_steps"), [(overwrite_by_pointer, 0), (overwrite_on_another_thread, 2)]
)
def test_an_unseen_write_that_cannot_be_survived_is_a_clear_error(write, earlier_steps):
    model = ebbtide.wrap(tower(), **tight(RECOMPUTE))
    for _ in range(earlier_steps):
        plain_step(model)
    loss = model(batch()).square().mean()
    for block in model:
        write(block.first.bias)
        write(block.second.bias)
    with pytest.raises(RuntimeError, match="has since been changed"):
        loss.backward()
    assert_trains_exactly(ebbtide.wrap(model, **tight(RECOMPUTE)), RECOMPUTE)


def through_a_subclass(_, x):
    part = TwoTensor(x.detach()[:8] + 1, x.detach()[:8] + 2).requires_grad_()
    part.sin().cos().sum().backward()
    return x + part.grad.a[0]


UNUSUAL_TENSORS = {
    "sparse": lambda _, x: torch.sparse.mm(torch.eye(WIDTH).to_sparse(), x.T).T,
    "sparse activation": lambda _, x: (
        x + (x[:8].to_sparse() * x[8:16].to_sparse()).to_dense().sum()
    ),
    "quantised": lambda _, x: (
        x * torch.quantize_per_tensor(x.detach(), 0.1, 0, torch.qint8).dequantize()
    ),
    "empty": lambda _, x: torch.cat([x, x[:0].sin(), torch.empty(0, WIDTH)]),
    "scalar": lambda _, x: x * torch.tensor(2.0).sin() * x.mean(),
    "oneDNN layout": lambda _, x: x + x[:8].to_mkldnn().relu().to_dense().sum(),
    "other device": lambda _, x: x + torch.ones(4, device="meta", requires_grad=True).sin().numel(),
    "subclass": through_a_subclass,
}


@pytest.mark.filterwarnings("ignore:.*(quantiz|Sparse invariant)")
@pytest.mark.parametrize("name", UNUSUAL_TENSORS)
def test_tensors_that_are_not_plain_pass_through(name, mode):
    check(lambda: tower(UNUSUAL_TENSORS[name]), mode)


def test_a_dispatch_mode_sees_only_the_programs_own_ops(mode):
    def step(model, _):
        loss = model(batch()).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return [torch.tensor(counter.get_total_flops())]

    check(tower, mode, step)


def marked_stats(how, **options):
    model = tower()
    for block in model[:4]:
        ebbtide.mark(block, how)
    ebbtide.wrap(model, **options)
    stats = []
    for _ in range(3):
        plain_step(model)
        stats.append(ebbtide.stats(model))
    return stats


def test_keep_holds_a_modules_saves_on_the_device(mode):
    assert all(
        s.kept_bytes >= 20 * ACTIVATION_BYTES for s in marked_stats("keep", **tight(mode, 28))
    )
    with pytest.raises(ebbtide.BudgetError):
        marked_stats("keep", **tight(mode, 20))


def test_offload_sends_a_modules_saves_away_even_with_room_to_spare():
    for stats in marked_stats("offload", budget="1GiB", host_budget="1GiB"):
        assert 19 * ACTIVATION_BYTES <= stats.offloaded_bytes <= 20 * ACTIVATION_BYTES


def test_never_recompute_leaves_only_offload():
    with pytest.raises(ebbtide.BudgetError):
        marked_stats("never_recompute", **tight(RECOMPUTE))
    assert all(
        s.offloaded_bytes for s in marked_stats("never_recompute", **tight({"host_budget": "1GiB"}))
    )


@pytest.mark.parametrize("op", [torch.ops.aten.addmm, torch.ops.aten.addmm.default, "aten::linear"])
def test_a_marked_op_is_never_replayed(op):
    def count_addmm():
        model = ebbtide.wrap(tower(), **tight(RECOMPUTE, 24))
        with torch.profiler.profile() as profile:
            plain_step(model)
        assert ebbtide.stats(model).recomputed_ops > 0
        replays = [e for e in profile.events() if e.name == "ebbtide::recompute"]
        return sum(child.name == "aten::addmm" for e in replays for child in e.cpu_children)

    ebbtide.mark(op, "never_recompute")
    try:
        assert count_addmm() == 0
    finally:
        ebbtide.mark(op, None)
    assert count_addmm() > 0


def test_a_mark_covers_a_raw_write_that_first_appears_in_a_planned_step():
    def function(block, x):
        x = x * 2
        if block.is_writing:
            raw(x)[:] += 1
        return x

    def run(wrap):
        torch.manual_seed(0)
        model = wrap(tower(function))
        ebbtide.mark(model[0], "never_recompute")
        for index in range(3):
            for block in model:
                block.is_writing = index == 2 and block is model[0]
            plain_step(model)
        return gradients(model)

    assert run(lambda model: ebbtide.wrap(model, **tight(RECOMPUTE))) == run(lambda model: model)


def test_bad_marks_are_refused_and_marks_can_be_removed():
    model = tower()
    with pytest.raises(ValueError, match="how must be one of"):
        ebbtide.mark(model, "recompute")
    with pytest.raises(ValueError, match='no op "addmm"'):
        ebbtide.mark("addmm", "keep")
    with pytest.raises(TypeError, match="expected a module or an op"):
        ebbtide.mark(torch.addmm, "keep")
    assert ebbtide.mark(ebbtide.mark(drifting, "keep"), None) is drifting
    assert "forward" not in vars(ebbtide.mark(ebbtide.mark(model, "keep"), None))
