"""The many ways of driving autograd."""

import concurrent.futures
import contextlib
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ebbtide
import harness
from harness import (
    ON_ANY_DEVICE,
    ON_CPU_ONLY,
    WIDTH,
    assert_trains_exactly,
    batch,
    check,
    evicted,
    gradients,
    is_capturing,
    plain_step,
    tight,
    tower,
)

pytestmark = ON_ANY_DEVICE


# The virtual device has no autocast.
@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cache_enabled", [True, False])
def test_autocast_with_a_scaler(dtype, cache_enabled, mode):
    def step(model, _):
        scaler = torch.amp.GradScaler(harness.DEVICE, init_scale=256)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with torch.autocast(harness.DEVICE, dtype, cache_enabled=cache_enabled):
            loss = model(batch()).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return [loss]

    check(lambda: tower(lambda block, x: block.first(x).softmax(1)), mode, step)


@pytest.mark.devices("cpu", "cuda")
def test_backward_inside_autocast_replays_as_forward_ran(mode):
    def step(model, _):
        loss = model(batch()).sum()
        with torch.autocast(harness.DEVICE, torch.bfloat16):
            loss.backward()

    check(tower, mode, step)


def test_frozen_layers_and_adapters(mode):
    def make():
        model = tower(lambda block, x: x + block.up(block.down(x)), add_adapter)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(("up" in name or "down" in name) and not name.startswith("0"))
        return model

    def add_adapter(block):
        block.down, block.up = nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)

    check(make, mode)


def accumulate(model, _):
    for _ in range(3):
        plain_step(model)


def three_forwards(model, _):
    (model(batch()) * model(batch()) + model(batch())).sum().backward()


def two_forwards_then_two_backwards(model, _):
    first, second = model(batch()).sum(), model(batch()).sum()
    first.backward()
    second.backward()


def retain_graph(model, _):
    output = model(batch())
    output.sum().backward(retain_graph=True)
    output.square().sum().backward()


def retain_graph_into_the_next_step(model, _):
    model.last_loss = model(batch()).sum()
    model.last_loss.backward(retain_graph=True)


def autograd_grad(model, _):
    loss = model(batch()).sum()
    late = torch.autograd.grad(loss, list(model[-1].parameters()), retain_graph=True)
    return [*late, *torch.autograd.grad(loss, list(model.parameters()))]


def gradient_penalty(model, _):
    inputs = batch().requires_grad_()
    score = model(inputs).sum()
    (slope,) = torch.autograd.grad(score, inputs, create_graph=True)
    (score + (slope.norm(dim=1) - 1).square().mean()).backward()
    return [slope, inputs.grad]


def clear_gradients_late(model, _):
    plain_step(model)
    loss = model(batch()).sum()
    model.zero_grad()
    loss.backward()


def evaluate_in_between(model, _):
    loss = model(batch()).sum()
    with torch.no_grad():
        unseen = model(batch()).sum()
    with torch.inference_mode():
        inferred = model(batch()).sum()
    loss.backward()
    return [unseen, inferred]


def backward_under_no_grad(model, _):
    loss = model(batch()).sum()
    with torch.no_grad():
        loss.backward()


def hooks_and_retained_gradients(model, _):
    calls = []
    output = model(batch())
    output.retain_grad()
    handle = model[0].first.weight.register_hook(lambda gradient: calls.append(gradient * 1))
    output.square().sum().backward()
    handle.remove()
    return [output.grad, *calls]


def look_at_a_saved_tensor(model, _):
    output = model(batch())
    node = output.grad_fn
    while node.next_functions[-2 if node.name() == "AddmmBackward0" else 0][0] is not None:
        early, node = node, node.next_functions[-2 if node.name() == "AddmmBackward0" else 0][0]
    seen = early._saved_self.sum()
    output.sum().backward()
    return [seen]


def detect_anomalies(model, _):
    with torch.autograd.set_detect_anomaly(True):
        plain_step(model)


@pytest.mark.parametrize(
    "step",
    [
        accumulate,
        three_forwards,
        two_forwards_then_two_backwards,
        retain_graph,
        retain_graph_into_the_next_step,
        autograd_grad,
        gradient_penalty,
        clear_gradients_late,
        evaluate_in_between,
        backward_under_no_grad,
        hooks_and_retained_gradients,
        look_at_a_saved_tensor,
        pytest.param(detect_anomalies, marks=pytest.mark.needs_values),
    ],
)
@pytest.mark.parametrize("explicit", [False, True])
def test_ways_of_running_backward(step, explicit, mode):
    check(tower, mode, step, share=0.45, explicit=explicit, steps=4)


def test_a_gradient_penaltys_second_graph_is_evicted_too(mode):
    # The second graph alone holds more than twice this.
    limit_bytes = tight(mode, 50)["budget"]
    assert max(check(tower, mode, gradient_penalty, share=0.35).peak_bytes) < limit_bytes


def test_backward_twice_raises_the_usual_error(mode):
    model = ebbtide.wrap(tower(), **tight(mode))
    (loss,) = plain_step(model)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


@pytest.mark.parametrize("is_used_later", [False, True])
def test_unused_branches_that_outlive_the_update(is_used_later, mode):
    def function(block, x):
        block.extra = (x + block.second.bias)[:64].sin().sin().sum()
        return x

    def step(model, index):
        late = []
        if is_used_later and index > 0:
            late = [torch.autograd.grad(b.extra, b.second.bias)[0] for b in model]
        return [*late, *plain_step(model)]

    check(lambda: tower(function), mode, step, steps=4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_regions_inside_the_model(reentrant, mode):
    def function(block, x):
        def region(inner):
            return nn.functional.dropout(block.first(inner).sin()).cos()

        return checkpoint(region, x, use_reentrant=reentrant)

    check(lambda: tower(function), mode, share=0.5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_region_around_the_model(reentrant, mode):
    def step(model, _):
        inner = checkpoint(model, batch().requires_grad_(), use_reentrant=reentrant)
        model(model(inner)).sum().backward()

    check(tower, mode, step, share=0.7)


def halving_hooks(log):
    def pack(tensor):
        log.append(tensor.shape)
        return tensor.detach().half()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed.float())


@pytest.mark.parametrize("hooks", [halving_hooks, lambda _: torch.autograd.graph.save_on_cpu()])
@pytest.mark.parametrize("where", ["inside", "around"])
def test_the_users_saved_tensor_hooks_get_what_they_would_have(hooks, where, mode):
    log = []

    def function(_, x):
        with hooks(log) if where == "inside" else contextlib.nullcontext():
            return x.sin()

    def step(model, _):
        log.clear()
        with hooks(log) if where == "around" else contextlib.nullcontext():
            first = model(batch())
        model(model(first)).sum().backward()
        return [torch.tensor(len(log))]

    check(lambda: tower(function), mode, step, share=0.7)


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
        assert read() == value
    finally:
        write(before)


FLAGS = {
    "threads": lambda: setting(
        torch.get_num_threads, torch.set_num_threads, 2 if torch.get_num_threads() == 1 else 1
    ),
    "oneDNN": lambda: setting(torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, False),
    "precision": lambda: setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
    "default type": lambda: setting(
        torch.get_default_dtype, torch.set_default_dtype, torch.float64
    ),
    "determinism": lambda: setting(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
}


@pytest.mark.parametrize(
    "flag", [pytest.param(flag, marks=ON_CPU_ONLY if flag == "oneDNN" else ()) for flag in FLAGS]
)
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_backend_flags_changed_between_forward_and_backward(flag, phase, mode):
    def function(block, x):
        kernel = block.first.weight[:, :, None, None].expand(-1, -1, 3, 3) / 9
        image = torch.conv2d(x.view(4, WIDTH, 16, 16), kernel, padding=1)
        ramp = (torch.arange(WIDTH) / 7).sin().float()
        return image.view(x.shape) * ramp + x.repeat(2, 1).sum() / 1e3

    def step(model, _):
        inputs = batch()
        with FLAGS[flag]() if phase == "forward" else contextlib.nullcontext():
            loss = model(inputs).sum()
        with FLAGS[flag]() if phase == "backward" else contextlib.nullcontext():
            loss.backward()

    check(lambda: tower(function), mode, step, share=0.4)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@ON_CPU_ONLY
def test_without_gradients_there_is_no_step(context):
    model = ebbtide.wrap(tower(), budget=1000)
    with context():
        model(batch())
    assert ebbtide.stats(model).peak_bytes == 0
    assert not is_capturing()


def test_torch_func_inside_the_model(mode):
    def function(_, x):
        return x + torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x[:4]).sum()

    check(lambda: tower(function), mode)


def gan_step(generator, discriminator, optimizers):
    fake = generator(batch())
    optimizers[1].zero_grad()
    (discriminator(fake.detach()) - discriminator(batch())).mean().backward()
    # G's graph is still waiting while D's weights change.
    optimizers[1].step()
    optimizers[0].zero_grad()
    discriminator(fake).mean().backward()
    optimizers[0].step()


def test_a_gan_under_one_runtime(mode):
    def make():
        pair = nn.ModuleList([tower(), tower()])
        pair.optimizers = [torch.optim.Adam(model.parameters()) for model in pair]
        return pair

    check(
        make,
        mode,
        lambda pair, _: gan_step(*pair, pair.optimizers),
        explicit=True,
        share=0.3,
        steps=4,
    )


@ON_CPU_ONLY
def test_a_gan_with_a_budget_for_each_model(mode):
    def run(wrap):
        torch.manual_seed(0)
        pair = [wrap(tower()), wrap(tower())]
        optimizers = [torch.optim.Adam(model.parameters()) for model in pair]
        for _ in range(3):
            gan_step(*pair, optimizers)
        return pair

    wrapped = run(lambda model: ebbtide.wrap(model, **tight(mode)))
    assert list(map(gradients, wrapped)) == list(map(gradients, run(lambda model: model)))
    assert all(evicted(ebbtide.stats(model), mode) > 0 for model in wrapped)


def test_inside_another_step_the_outer_budget_rules(mode):
    def make():
        model = tower()
        if next(runs):
            ebbtide.wrap(model[2], budget=1000)
        return model

    runs = iter([False, True])
    check(make, mode)


@ON_CPU_ONLY
def test_two_wrapped_models_on_two_threads(mode):
    def train(seed, options, barrier):
        model, random = models[seed], torch.Generator().manual_seed(seed)
        model.zero_grad()
        for block in model:
            block.random = random
        if options:
            ebbtide.wrap(model, **options)
        for _ in range(10):
            barrier.wait(60)
            model(torch.randn(1024, WIDTH, generator=random)).sum().backward()
        assert not options or evicted(ebbtide.stats(model), mode) > 0
        return gradients(model)

    def run(options):
        barrier = threading.Barrier(2)
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda seed: train(seed, options, barrier), range(2)))

    models = [tower(lambda b, x: x * torch.rand(x.shape, generator=b.random)) for _ in range(2)]
    assert run(None) == run(tight(mode))


def test_backward_on_another_thread(mode):
    options = tight(mode)
    model = ebbtide.wrap(tower(), **options)
    twin = tower()
    twin.load_state_dict(model.state_dict())
    inputs = batch()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for each in (twin, model):
            pool.submit(each(inputs).sum().backward).result()
    assert gradients(model) == gradients(twin)
    assert ebbtide.stats(model).peak_bytes <= options["budget"]
    assert_trains_exactly(model, mode)
