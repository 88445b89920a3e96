"""A custom Function's backward gets the objects that its forward saved, as in a plain run."""

import weakref

import pytest
import torch
from torch import nn

import ebbtide
from harness import ON_ANY_DEVICE, WIDTH, batch, check, plain_step, tower

pytestmark = ON_ANY_DEVICE


class Scaled(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class FusedProduct(torch.autograd.Function):
    """It reads attributes of what it has saved, and gives the weight its gradient itself."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, None, weight, bias)
        ctx.kinds, ctx.ids = (type(x), type(weight), type(bias)), (id(weight), id(bias))
        return x @ weight.T + bias

    @staticmethod
    def backward(ctx, gradient):
        x, nothing, weight, bias = ctx.saved_tensors
        assert (type(x), type(weight), type(bias), nothing) == (*ctx.kinds, None)
        assert (id(weight), id(bias)) == ctx.ids
        weight.grad = gradient.T @ x * weight.scale * x.scale * bias.scale
        return gradient @ weight, None, None


def add_weights(block):
    block.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)
    block.register_buffer("bias", torch.randn(WIDTH))
    block.weight.scale, block.bias.scale = 3.0, 0.5


@pytest.mark.parametrize("kind", [torch.Tensor, Scaled])
def test_weights_come_back_as_themselves_and_evicted_tensors_with_their_attributes(kind, mode):
    def multiply(block, x):
        x = x.cos().as_subclass(kind)
        result = FusedProduct.apply(x, block.weight, block.bias)
        x.scale = 7.0
        return result

    check(lambda: tower(multiply, add_weights), mode, share=0.4)


def test_a_tensor_that_the_program_holds_comes_back_as_itself_also_in_watched_steps():
    class Check(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = x * 2
            ctx.save_for_backward(x, result)
            return result

        @staticmethod
        def backward(ctx, gradient):
            came_back.append([any(saved is each for each in held) for saved in ctx.saved_tensors])
            return gradient * 2

    def function(_, x):
        held.extend([x, Check.apply(x)])
        return held[-1]

    model, held, came_back = tower(function, depth=1), [], []
    plain_step(model)
    ebbtide.wrap(model, "1GiB")
    for _ in range(5):
        plain_step(model)
    assert came_back == [[True, False]] * 6


def test_attributes_go_with_the_graph():
    class Tag:
        pass

    def multiply(block, x):
        x.tag = Tag()
        tags.append(weakref.ref(x.tag))
        return FusedProduct.apply(x, block.weight, block.bias)

    tags, model = [], ebbtide.wrap(tower(multiply, add_weights, depth=1), "1GiB")
    output = model(batch())
    assert tags[0]() is not None
    del output
    assert tags[0]() is None
