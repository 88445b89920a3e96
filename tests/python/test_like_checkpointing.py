"""Whatever torch.utils.checkpoint can fit, wrap fits by recomputation alone."""

import contextlib
import ctypes

import pytest
import torch
from torch import nn
from torch.nn import functional

from by_hand import check_against_checkpointing
from ebbtide._native import evict_all
from harness import ON_ANY_DEVICE, RECOMPUTE, WIDTH, batch, check, tower
from random_programs import Swish


class Round(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x):
        return (x * 8).round() / 8

    @staticmethod
    def backward(_ctx, gradient):
        return gradient


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        scale = x.square().mean(-1, keepdim=True).add_(1e-6).rsqrt_()
        normed = x * scale
        ctx.save_for_backward(normed, scale, weight)
        return normed * weight

    @staticmethod
    def backward(ctx, gradient):
        normed, scale, weight = ctx.saved_tensors
        inner = gradient * weight
        slope = scale * (inner - normed * (inner * normed).mean(-1, keepdim=True))
        return slope, (gradient * normed).sum(0)


class NoisyGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        mask = torch.empty_like(x).bernoulli_(0.9)
        ctx.save_for_backward(mask)
        return x * mask

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def rounded_without_gradients(_block, x):
    with torch.no_grad():
        error = (x * 8).round() / 8 - x
    return x + error


WITHOUT_GRADIENTS = {
    "activation": lambda _, x: Swish.apply(x),
    "quantiser": lambda _, x: Round.apply(x),
    "norm": lambda block, x: RmsNorm.apply(x, block.first.bias),
    "dropout": lambda _, x: NoisyGate.apply(x),
    "no_grad": rounded_without_gradients,
}


@ON_ANY_DEVICE
@pytest.mark.parametrize("name", WITHOUT_GRADIENTS)
def test_code_that_runs_without_gradients(name):
    def thrice(block, x):
        for _ in range(3):
            x = WITHOUT_GRADIENTS[name](block, x).sin()
        return x

    check_against_checkpointing(lambda: tower(thrice, depth=12))


@pytest.mark.parametrize("is_an_op", [False, True])
def test_a_kernel_that_first_writes_a_few_bytes_late_is_never_passed_over(is_an_op):
    step_index = 0

    def clip(x):
        pointer = x.data_ptr()
        if step_index >= 3:
            ctypes.memset(pointer + 4000, 0, 4)

    class Clipped(torch.autograd.Function):
        @staticmethod
        def forward(_ctx, x):
            (torch.ops.ebbtide_clipping.clip if is_an_op else clip)(doubled := x * 2)
            return doubled

        @staticmethod
        def backward(_ctx, gradient):
            return gradient * 2

    def step(model, index):
        nonlocal step_index
        step_index = index
        loss = model(batch()).square().mean()
        if index >= 3 and "forward" in vars(model):
            # Timings decide the plan, which might keep what is written.
            evict_all()
        loss.backward()
        return [loss]

    def make():
        model = tower()
        model[1].function = lambda _, x: Clipped.apply(x)
        return model

    # A torch that does not tell when a pointer is taken leaves only the check of replays.
    is_noticed = torch.__version__ >= "2.16"
    outcome = (
        contextlib.nullcontext() if is_noticed else pytest.raises(RuntimeError, match="other bits")
    )
    with torch.library._scoped_library("ebbtide_clipping", "DEF") as library, outcome:
        library.define("clip(Tensor x) -> ()")
        library.impl("clip", clip, "CPU")
        check(make, RECOMPUTE, step, share=0.25, steps=6)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("dropout", [0, 0.2])
def test_recurrent_layers(kind, dropout):
    def add_layers(block):
        block.rnn = kind(WIDTH, WIDTH // 2, 2, dropout=dropout, bidirectional=True)

    def recur(block, x):
        return block.rnn(x.view(4, -1, WIDTH))[0].reshape(x.shape)

    check_against_checkpointing(lambda: tower(recur, add_layers))


def test_a_recurrent_graph_that_is_used_twice():
    def add_layer(block):
        block.rnn = nn.LSTM(WIDTH, WIDTH)

    def step(model, _index):
        output = model(batch())
        output.sum().backward(retain_graph=True)
        output.square().sum().backward()

    def recur(block, x):
        return block.rnn(x.view(4, -1, WIDTH))[0].reshape(x.shape)

    check_against_checkpointing(lambda: tower(recur, add_layer), step)


def penalised_step(model, _index):
    x = batch().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (slope.norm(dim=1) - 1).square().mean().backward()


def add_layers_of_a_critic(block):
    block.convolution = nn.Conv2d(2, 2, 3, padding=1)
    block.norm = nn.BatchNorm2d(2)


def pooled(_block, x):
    halved = functional.avg_pool2d(x.view(-1, 2, 4, 4), 2)
    return functional.interpolate(halved, scale_factor=2).view_as(x)


CRITICS = {
    "linear": None,
    "convolution": lambda block, x: block.convolution(x.view(-1, 2, 4, 4)).view_as(x),
    "batch norm": lambda block, x: block.norm(x.view(-1, 2, 4, 4)).view_as(x),
    "layer norm": lambda _, x: functional.layer_norm(x, (WIDTH,)),
    "slices": lambda _, x: torch.cat([x[:, 8:].sin(), x[:, :8].cos()], 1),
    "pooling": pooled,
}


@pytest.mark.parametrize("name", CRITICS)
def test_a_gradient_penalty_trains_in_a_third_of_its_peak(name):

    def make():
        return tower(CRITICS[name], add_layers_of_a_critic, depth=12)

    check(make, RECOMPUTE, penalised_step, share=0.33)
