"""Code with state: nothing of the user's may run twice, and nothing may be read too late."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from harness import (
    ON_ANY_DEVICE,
    ON_CPU_ONLY,
    ROWS,
    WIDTH,
    batch,
    check,
    needing_values,
    plain_step,
    tower,
)

pytestmark = ON_ANY_DEVICE


def with_layer(make_layer, shape=(ROWS, WIDTH)):
    def setup(block):
        block.layer = make_layer()

    return lambda: tower(lambda block, x: block.layer(x.view(shape)).reshape(x.shape), setup)


LAYERS = {
    "batch norm": with_layer(lambda: nn.BatchNorm1d(WIDTH)),
    "cumulative batch norm": with_layer(lambda: nn.BatchNorm1d(WIDTH, momentum=None)),
    "frozen batch norm": with_layer(lambda: nn.BatchNorm1d(WIDTH).eval()),
    "instance norm": with_layer(
        lambda: nn.InstanceNorm1d(WIDTH, track_running_stats=True), (8, WIDTH, -1)
    ),
    "spectral norm": with_layer(lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH))),
    "parametrized spectral norm": with_layer(
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
    ),
    "fake quantisation": with_layer(torch.ao.quantization.FusedMovingAvgObsFakeQuantize),
    "dropout": with_layer(nn.Dropout),
    "in-place dropout": with_layer(
        lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.5, True))
    ),
    "alpha dropout": with_layer(nn.AlphaDropout),
    "rrelu, which fills its saved noise late": with_layer(nn.RReLU),
}


@pytest.mark.parametrize("layer", needing_values(LAYERS, "cumulative batch norm"))
def test_stateful_layers(layer, mode):
    check(LAYERS[layer], mode)


@pytest.mark.parametrize("layer", ["batch norm", "spectral norm"])
def test_state_that_advances_again_before_backward(layer, mode):
    check(LAYERS[layer], mode, lambda model, _: (model(batch()) * model(batch())).sum().backward())


def test_a_buffer_that_is_read_and_then_changed(mode):
    def setup(block):
        block.register_buffer("average", torch.zeros(WIDTH))
        block.calls = 0

    def function(block, x):
        block.calls += 1
        result = x - block.average + block.calls
        block.average.lerp_(x.detach().mean(0), 0.1)
        return result

    check(lambda: tower(function, setup), mode)


@pytest.mark.parametrize("cache", ["growing", "static"])
def test_key_value_caches(cache, mode):
    def function(block, x):
        if cache == "growing":
            block.keys = torch.cat([block.keys, x[:4]])
            return x + (x @ block.keys.T).softmax(1) @ block.keys
        block.filled += 4
        block.keys[block.filled - 4 : block.filled] = x[:4].detach()
        return x + block.keys.sum(0)

    def step(model, _):
        for block in model:
            block.keys, block.filled = torch.zeros(4 if cache == "growing" else 12, WIDTH), 0
        sum(model(batch()).sum() for _ in range(3)).backward()
        return [block.keys for block in model]

    check(lambda: tower(function, depth=4), mode, step)


def test_hooks_added_and_removed_between_forwards(mode):
    def step(model, index):
        calls = []

        def double(_module, _inputs, output):
            calls.append(index)
            return output * 2

        first = model(batch())
        handle = model[index].first.register_forward_hook(double)
        second = model(batch())
        handle.remove()
        (first * second).sum().backward()
        assert calls == [index]

    check(tower, mode, step)


def change_biases(model, _inputs):
    with torch.no_grad():
        for block in model:
            block.first.bias.add_(1)


def change_weights_unversioned(model, _inputs):
    for block in model:
        block.first.weight.data.mul_(0.5)


def replace_weights(model, _inputs):
    for block in model:
        block.first.bias.data = block.first.bias.data + 1


def change_biases_through_numpy(model, _inputs):
    for block in model:
        block.first.bias.detach().numpy()[:] += 1


@pytest.mark.parametrize(
    "change",
    [
        change_biases,
        change_weights_unversioned,
        replace_weights,
        pytest.param(change_biases_through_numpy, marks=ON_CPU_ONLY),
        lambda _, inputs: inputs.add_(1),
        lambda _, inputs: inputs.data.zero_(),
        lambda _, inputs: inputs.resize_(4 * ROWS, WIDTH).fill_(3),
        pytest.param(lambda _, inputs: inputs.numpy().fill(2), marks=ON_CPU_ONLY),
    ],
)
def test_a_parameter_or_input_changed_between_forward_and_backward(change, mode):
    def make():
        return nn.Sequential(*tower(depth=16))

    def step(model, _):
        inputs = batch()
        # The first block alone would save the input, and then autograd would object.
        hook = model[0].register_forward_pre_hook(lambda _, given: given[0] * 2)
        loss = model(inputs).square().mean()
        hook.remove()
        change(model, inputs)
        loss.backward()

    check(make, mode, step)


RANDOM_OPS = {
    "rand_like": lambda _, x: x * torch.rand_like(x),
    "randn": lambda _, x: x * torch.randn(x.shape),
    "odd normal, which leaves a spare sample": lambda _, x: (
        x * torch.randn(1) * torch.randn(x.shape)
    ),
    "native_dropout": lambda _, x: torch.native_dropout(x, 0.3, True)[0],
    "randperm": lambda _, x: x[torch.randperm(ROWS)],
    "gumbel": lambda _, x: functional.gumbel_softmax(x),
    "multinomial": lambda _, x: x.gather(1, x.detach().exp().multinomial(WIDTH)),
    "explicit": lambda block, x: x * torch.randn(x.shape, generator=block.generator),
    "explicit in place": lambda block, x: (
        x * torch.empty_like(x).uniform_(generator=block.generator)
    ),
    "reseeded": lambda block, x: x * torch.rand(x.shape, generator=block.generator.manual_seed(1)),
    "partial fill": lambda _, x: x * torch.ones_like(x).index_fill_(0, torch.randint(9, (3,)), 0),
}


@pytest.mark.parametrize("op", RANDOM_OPS)
def test_random_ops(op, mode):
    def setup(block):
        block.generator = torch.Generator(torch.get_default_device()).manual_seed(5)

    def step(model, index):
        return [*plain_step(model), *(block.generator.get_state() for block in model)]

    check(lambda: tower(RANDOM_OPS[op], setup), mode, step)


def write_to_out(_, x):
    scale = torch.empty(0)
    torch.add(x.detach(), 1, out=scale)
    torch.mul(scale, scale, out=scale)
    return x * scale


def write_two_arguments(_, x):
    first, second = x.detach() + 1, x.detach() + 2
    torch._foreach_mul_([first, second], 2)
    return x * first * second


def fill_after_saving(_, x):
    scale = torch.zeros_like(x)
    product = x * scale
    scale.data.fill_(2)
    return product + x


def renormalise_the_table(block, x):
    return x * functional.embedding(
        torch.arange(ROWS) % WIDTH, block.first.weight.detach() * 9, max_norm=1
    )


@pytest.mark.parametrize(
    "function", [write_to_out, write_two_arguments, fill_after_saving, renormalise_the_table]
)
def test_ops_that_write_an_argument(function, mode):
    check(lambda: tower(function), mode, share=0.8)
