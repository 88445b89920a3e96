"""A replay that gives other bits is an error before the update, and the next step works."""

import ctypes
import threading

import pytest
import torch
from torch import distributed, nn

import ebbtide
import virtual_device
from ebbtide._native import evict_all
from harness import (
    ACTIVATION_BYTES,
    ON_ANY_DEVICE,
    RECOMPUTE,
    ROWS,
    WIDTH,
    assert_trains_exactly,
    batch,
    check,
    gradients,
    plain_step,
    standing_bytes,
    tight,
    tower,
)

ON_VIRTUAL = pytest.mark.devices("virtual")
WITH_HOST_POINTERS = pytest.mark.devices("cpu", "virtual")
MISMATCH = "gave other bits when it was recomputed"
LEARNED_STEPS = 4
LINE_BYTES, LINES_PER_PERIOD = 64, 67


def overwrite(tensor, offset_bytes=0, size_bytes=None):
    if not tensor.is_cpu:
        torch.accelerator.synchronize()
    ctypes.memset(tensor.data_ptr() + offset_bytes, 0x3C, size_bytes or tensor.nbytes // 2)


def overwrite_on_another_thread(tensor):
    thread = threading.Thread(target=lambda: tensor.data.fill_(0.25))
    thread.start()
    thread.join()


def writing_tower():
    """Block 2 calls its `write`, once it has one, on a tensor that it then saves."""

    def function(block, x):
        x = x * 2
        block.write(x)
        return x

    return tower(function, lambda block: setattr(block, "write", lambda _: None))


def forward_then_evict(model):
    """Whatever the plan, all that can be recomputed then is."""
    loss = model(batch()).square().mean()
    evict_all()
    return loss


def step_with_all_evicted(model, wrapped):
    loss = forward_then_evict(model) if model is wrapped else model(batch()).square().mean()
    loss.backward()


def learned(model, step=plain_step, **options):
    ebbtide.wrap(model, **tight(RECOMPUTE, 24), **options)
    for _ in range(LEARNED_STEPS):
        step(model)
        model.zero_grad()
    return model


def assert_next_steps_are_exact(model, twin, step=plain_step):
    for seed in range(3):
        assert_trains_exactly(model, RECOMPUTE, twin, step, seed)


@WITH_HOST_POINTERS
@pytest.mark.parametrize("verify", ["sample", "all"])
@pytest.mark.parametrize("write", [overwrite, overwrite_on_another_thread])
def test_a_write_that_first_appears_in_a_planned_step(write, verify):
    model, twin = learned(writing_tower(), verify=verify), writing_tower()
    model[2].write = twin[2].write = model[5].write = twin[5].write = write
    with pytest.raises(RuntimeError, match=MISMATCH) as caught:
        forward_then_evict(model).backward()
    assert str(caught.value).startswith('ebbtide: aten::mul after module "2.first" gave')
    assert "Zero the gradients and run the step again" in str(caught.value)
    assert_next_steps_are_exact(model, twin, lambda each: step_with_all_evicted(each, model))


@WITH_HOST_POINTERS
def test_with_verification_off_such_a_write_goes_unnoticed():
    model, twin = learned(writing_tower(), verify="off"), writing_tower()
    model[2].write = twin[2].write = overwrite
    twin.load_state_dict(model.state_dict())
    for each in (twin, model):
        each.zero_grad()
        torch.manual_seed(0)
        step_with_all_evicted(each, model)
    assert gradients(model) != gradients(twin)


@pytest.mark.needs_values
@ON_ANY_DEVICE
def test_biases_that_another_thread_changes_before_each_backward():
    def step(each):
        loss = forward_then_evict(each) if each is model else each(batch()).square().mean()
        thread = threading.Thread(target=lambda: [b.first.bias.data.add_(0.5) for b in each])
        thread.start()
        thread.join()
        loss.backward()

    model = learned(tower())
    with pytest.raises(RuntimeError, match=MISMATCH):
        step(model)
    assert_next_steps_are_exact(model, tower(), step)


def is_caught(model):
    model.zero_grad()
    try:
        forward_then_evict(model).backward()
    except RuntimeError as error:
        if MISMATCH not in str(error):
            raise
        return True
    return False


@WITH_HOST_POINTERS
@pytest.mark.parametrize("offset_bytes", [0, 4, 50_001, -2])
def test_by_default_any_one_byte_is_noticed(offset_bytes):
    model = learned(writing_tower())
    model[2].write = lambda x: overwrite(x, offset_bytes % x.nbytes, 1)
    assert is_caught(model)


@WITH_HOST_POINTERS
@pytest.mark.parametrize("offset_bytes", [0, 1000, 100_000])
def test_a_sample_notices_any_write_longer_than_its_period_at_once(offset_bytes):
    model = learned(writing_tower(), verify="sample")
    model[2].write = lambda x: overwrite(x, offset_bytes, LINE_BYTES * LINES_PER_PERIOD)
    assert is_caught(model)


@WITH_HOST_POINTERS
@pytest.mark.parametrize("offset_bytes", [0, 70_000])
def test_a_sample_comes_round_to_every_line(offset_bytes):
    model = learned(writing_tower(), verify="sample")
    model[2].write = lambda x: overwrite(x, offset_bytes, 4)
    assert any(is_caught(model) for _ in range(LINES_PER_PERIOD))


@WITH_HOST_POINTERS
def test_an_optimizer_that_steps_inside_backward_never_gets_a_wrong_gradient():
    model = writing_tower()
    # The weights of this block get their gradients after the wrong tensor has been used.
    optimizer = torch.optim.SGD(model[1].second.parameters(), lr=0.1)
    model[1].second.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    learned(model)
    # On an accelerator, a step with more checksums than earlier ones waits for some of them early.
    assert not any(is_caught(model) for _ in range(2))
    model[2].write = overwrite
    before = model[1].second.weight.detach().clone()
    assert is_caught(model)
    assert torch.equal(model[1].second.weight, before)


@WITH_HOST_POINTERS
def test_a_hook_that_updates_a_weight_by_hand_never_gets_a_wrong_gradient():
    model = writing_tower()
    weight = model[1].second.weight

    def update(_):
        weight.data.sub_(weight.grad, alpha=0.1)

    weight.register_post_accumulate_grad_hook(update)
    learned(model)
    model[2].write = overwrite
    before = weight.detach().clone()
    assert is_caught(model)
    assert torch.equal(weight, before)


@WITH_HOST_POINTERS
@pytest.mark.usefixtures("one_rank")
def test_no_other_rank_is_ever_sent_a_wrong_gradient():
    """The others cannot finish backward without this rank's share, so none takes the step."""
    model, sent = writing_tower(), []

    def all_reduce(weight):
        torch.ops._c10d_functional.all_reduce(
            weight.grad, "sum", distributed.group.WORLD.group_name
        )
        sent.append(weight)

    first, last = model[0].first.weight, model[-1].second.weight
    learned(model)
    for weight in (first, last):
        weight.register_post_accumulate_grad_hook(all_reduce)
    model[2].write = overwrite
    assert is_caught(model)
    assert all(weight is last for weight in sent)


@ON_VIRTUAL
def test_a_device_that_is_too_full_for_a_checksum_still_checks():
    def forward_and_evict_with_no_memory():
        loss = model(batch()).square().mean()
        virtual_device.configure(op_without_memory="aten::sum")
        evict_all()
        virtual_device.configure(op_without_memory="")
        return loss

    model = ebbtide.wrap(writing_tower(), **tight(RECOMPUTE, 60))
    for _ in range(2):
        forward_and_evict_with_no_memory().backward()
        model.zero_grad()
    assert ebbtide.stats(model).recomputed_ops > 0
    assert virtual_device.count("ops without memory") > 0
    model[2].write = lambda x: overwrite(x, 4, 1)
    with pytest.raises(RuntimeError, match=MISMATCH):
        forward_and_evict_with_no_memory().backward()


@WITH_HOST_POINTERS
def test_autograd_grad_and_a_retained_graph_never_return_a_wrong_gradient():
    model = learned(writing_tower())
    model[2].write = overwrite
    loss = forward_then_evict(model)
    with pytest.raises(RuntimeError, match=MISMATCH):
        torch.autograd.grad(loss, model[0].first.weight, retain_graph=True)
    with pytest.raises(RuntimeError, match="other bits when it was recomputed"):
        torch.autograd.grad(loss, model[0].first.weight)


class Visit(torch.autograd.Function):
    """Saves its input, and shows it to `block.in_backward`."""

    @staticmethod
    def forward(ctx, x, block):
        ctx.save_for_backward(x)
        ctx.block = block
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        ctx.block.in_backward(ctx.saved_tensors[0])
        return gradient, None


def visiting_tower():
    def function(block, x):
        saved = x * 2
        block.write(saved)
        return x + Visit.apply(saved, block)[:1, :0].sum()

    def setup(block):
        block.write = block.in_backward = lambda _: None

    return tower(function, setup)


@ON_VIRTUAL
def test_a_wrong_tensor_that_the_program_has_got_hold_of_is_not_used_again():
    # A sample's checksums fit their table, so none is compared before the end of backward.
    model, held = learned(visiting_tower(), verify="sample"), []
    assert not any(is_caught(model) for _ in range(2))
    model.zero_grad()
    model[2].write, model[2].in_backward = overwrite, held.append
    loss = forward_then_evict(model)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="other bits when it was recomputed"):
            loss.backward(retain_graph=True)
    assert len(held) == 1


def test_a_write_in_backward_to_a_tensor_that_a_second_backward_reads():
    model = learned(visiting_tower(), step=backward_twice)
    model[2].in_backward = overwrite
    with pytest.raises(RuntimeError, match=MISMATCH):
        backward_twice(model)


def backward_twice(model):
    loss = forward_then_evict(model)
    loss.backward(retain_graph=True)
    evict_all()
    loss.backward()


@WITH_HOST_POINTERS
def test_a_small_write_that_is_undone_between_picks_of_rows_is_noticed_while_learning():
    table, rows = torch.randn(8 * ROWS, WIDTH), torch.arange(ROWS)
    original = table.cpu().clone()

    def function(_, x):
        x = x * table[rows]
        overwrite(table, 70_000, 4)
        x = x * table[rows]
        if not table.is_cpu:
            torch.accelerator.synchronize()
        ctypes.memmove(table.data_ptr(), original.data_ptr(), table.nbytes)
        return x

    model = ebbtide.wrap(tower(function, depth=1), **tight(RECOMPUTE, 40))
    with pytest.raises(RuntimeError, match=rf"aten::index .*{MISMATCH}"):
        forward_then_evict(model).backward()


def test_a_write_is_learned_even_in_a_step_that_recomputes_nothing():
    def step(each, evicts=True):
        loss = each(batch()).square().mean()
        if each is model and evicts:
            evict_all()
        overwrite(each[2].first.bias)
        loss.backward()

    model = ebbtide.wrap(tower(), **tight(RECOMPUTE, 60))
    step(model, evicts=False)
    assert ebbtide.stats(model).recomputed_ops == 0
    nn.init.normal_(model[2].first.bias)
    assert_next_steps_are_exact(model, tower(), step)


@WITH_HOST_POINTERS
def test_an_explicit_step_names_the_module_too():
    model, runtime = writing_tower(), ebbtide.Runtime(**tight(RECOMPUTE, 24))
    for index in range(LEARNED_STEPS + 1):
        if index == LEARNED_STEPS:
            model[2].write = overwrite
        with runtime.step():
            loss = forward_then_evict(model)
        if index < LEARNED_STEPS:
            loss.backward()
            model.zero_grad()
    with pytest.raises(RuntimeError, match=r'aten::mul after module "2\.first"'):
        loss.backward()


@ON_VIRTUAL
def test_a_kernel_that_does_not_repeat_is_one_error_and_then_kept():
    def function(_, x):
        return x.tanh()

    virtual_device.configure(unrepeatable_op="aten::tanh")
    model = ebbtide.wrap(tower(function), **tight(RECOMPUTE, 24))
    with pytest.raises(RuntimeError, match=f"aten::tanh .*{MISMATCH}"):
        forward_then_evict(model).backward()
    assert not is_caught(model)
    before = virtual_device.count("op aten::tanh")
    assert not is_caught(model)
    assert virtual_device.count("op aten::tanh") - before == len(model)
    assert ebbtide.stats(model).recomputed_ops > 0


def extra_runs(name, function, steps=1, evicts=True):
    """How often the op ran for the runtime's sake."""
    model = tower(function)
    ebbtide.wrap(model, budget=standing_bytes() + 2**26, **RECOMPUTE)
    before = virtual_device.count(f"op aten::{name}")
    for _ in range(steps):
        forward_then_evict(model).backward() if evicts else plain_step(model)
    return virtual_device.count(f"op aten::{name}") - before - steps * len(model)


def with_fake_quantisation(_, x):
    return torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7)


@ON_VIRTUAL
def test_an_op_that_is_not_known_to_repeat_gets_one_trial():
    name = "fake_quantize_per_tensor_affine_cachemask"
    assert extra_runs(name, with_fake_quantisation, steps=3, evicts=False) == 1
    assert extra_runs(name, with_fake_quantisation) > 1
    virtual_device.configure(unrepeatable_op=f"aten::{name}")
    assert extra_runs(name, with_fake_quantisation, steps=3) == 1


@ON_VIRTUAL
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("topk", lambda _, x: x.detach().topk(WIDTH).values + x),
        ("cumprod", lambda _, x: x.detach().cumprod(1) + x),
        ("_logcumsumexp", lambda _, x: x.detach().logcumsumexp(1) + x),
        ("multinomial", lambda _, x: x.detach().exp().multinomial(WIDTH, True) + x),
    ],
)
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_scans_and_picks_among_ties_are_never_replayed(name, function, is_deterministic):
    torch.use_deterministic_algorithms(is_deterministic)
    assert extra_runs(name, function) == 0


def test_an_output_that_covers_only_a_part_of_its_storage_is_kept():
    x, runtime = batch().requires_grad_(), ebbtide.Runtime("1GiB")
    for columns, replays in [(WIDTH, 1), (WIDTH // 2, 0)]:
        with runtime.step():
            loss = x[:, :columns].slice_scatter(x[:2, :columns], end=2).square().sum()
            evict_all()
            loss.backward()
        assert runtime.stats().recomputed_ops == replays


@ON_VIRTUAL
def test_an_op_that_is_not_in_the_table_is_not_even_tried_in_backward():
    def function(_, x):
        x.register_hook(lambda gradient: gradient * torch.isin(gradient, gradient[0, :1]))
        return x

    model = ebbtide.wrap(tower(function, depth=1), budget=standing_bytes() + 2**26, **RECOMPUTE)
    torch.autograd.grad(model(batch()).sum(), model[0].first.bias, create_graph=True)
    assert virtual_device.count("op aten::isin") == 1


@ON_ANY_DEVICE
@pytest.mark.parametrize("verify", ["sample", "all"])
@pytest.mark.parametrize("rows", [1, 3, 1021])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64])
def test_honest_steps_of_any_size_raise_nothing(dtype, rows, verify):
    def function(_, x):
        return x + x[:rows, :7].mul(x.detach()[:rows, :7].to(dtype)).sum().float().sin()

    check(lambda: tower(function), {**RECOMPUTE, "verify": verify})


@pytest.mark.parametrize("verify", ["some", "", True, None])
def test_a_bad_choice_is_refused_by_name(verify):
    with pytest.raises((ValueError, TypeError), match=r'verify.*"sample", "all" or "off"'):
        ebbtide.wrap(nn.Linear(2, 2), verify=verify)


def test_a_graph_that_failed_for_a_lost_input_leaves_the_next_step_its_budget():
    model = ebbtide.wrap(tower(), **tight(RECOMPUTE, 24))
    # Backward fails in the second pass, and never reaches the first.
    first_loss = model(batch()).square().mean()
    loss = first_loss + forward_then_evict(model)
    for block in model:
        overwrite(block.first.bias)
    with pytest.raises(RuntimeError, match="has since been changed"):
        loss.backward()
    # An open step would refuse this.
    torch.empty(100 * ACTIVATION_BYTES, dtype=torch.uint8)
    assert_next_steps_are_exact(model, tower())
