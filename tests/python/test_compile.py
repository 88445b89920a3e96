"""torch.compile, torch.func and TorchScript."""

import contextlib

import pytest
import torch
from torch import nn

import ebbtide
from harness import (
    OFFLOAD,
    RECOMPUTE,
    Block,
    assert_trains_exactly,
    batch,
    check,
    gradients,
    plain_step,
    tight,
    tower,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:(?!ebbtide)")]


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


class Graphs(list):
    """A back end that notes the size of each graph."""

    def __call__(self, graph, inputs):
        self.append(len(graph.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def test_blocks_compiled_by_inductor_are_offloaded():
    def make():
        model = tower(lambda _, x: nn.functional.dropout(x, 0.1))
        for block in model:
            block.compile()
        # The memory that compiling takes is no part of a step.
        with torch.random.fork_rng():
            plain_step(model)
        return model

    check(make, OFFLOAD)


def test_a_compiled_block_between_eager_ones_that_are_recomputed():
    def make():
        model = tower()
        model[3] = torch.compile(model[3], backend="aot_eager")
        return model

    check(make, RECOMPUTE)


def compile_in_place(model, **options):
    model.compile(**options)
    return model


@torch.compiler.disable
def heavy_loss(output):
    """A compiled graph needs all its tensors at once, so only the loss can push them out."""
    return output.sum() + torch.ones(output.numel() * 20).sum()


def heavy_loss_step(model):
    heavy_loss(model(batch())).backward()


@pytest.mark.parametrize("make", [tower, Block])
@pytest.mark.parametrize("compile_", [torch.compile, compile_in_place])
@pytest.mark.parametrize("wraps_first", [True, False])
def test_a_whole_model_in_either_order_is_the_same_one_graph(make, compile_, wraps_first):
    def run(options):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, graphs = make(), Graphs()
        if options and wraps_first:
            ebbtide.wrap(model, **options)
        # Around its own classes, Module.compile adds a frame, from which the forward is a break.
        is_whole = wraps_first or (make, compile_) != (tower, compile_in_place)
        model = compile_(model, backend=graphs, fullgraph=is_whole)
        if options and not wraps_first:
            ebbtide.wrap(model, **options)
        for _ in range(3):
            heavy_loss_step(model)
        return model, graphs

    plain, plain_graphs = run(None)
    wrapped, graphs = run(tight(OFFLOAD, 50 if make is tower else 24))
    assert gradients(wrapped) == gradients(plain)
    assert graphs == plain_graphs
    assert ebbtide.stats(wrapped).offloaded_bytes > 0


def test_a_wrapped_model_inside_a_compiled_function_keeps_its_budget():
    def make():
        model = tower()
        for block in model:
            block.forward = torch.compiler.disable(block.forward)
        return model

    loss_of = torch.compile(lambda model, x: model(x).square().mean(), backend="aot_eager")
    check(make, RECOMPUTE, lambda model, _: loss_of(model, batch()).backward())


def test_a_step_inside_a_compiled_function():
    @torch.compile(backend="aot_eager")
    def step(model, scope):
        with scope:
            heavy_loss_step(model)

    runtime, results = ebbtide.Runtime(**tight(OFFLOAD, 24)), []
    for scope in (contextlib.nullcontext, runtime.step):
        torch.manual_seed(0)
        model = Block()
        step(model, scope())
        results.append(gradients(model))
    assert results[0] == results[1]
    assert runtime.stats().offloaded_bytes > 0


def test_one_full_graph_around_a_wrapped_model_names_the_limit():
    model = nn.Sequential(ebbtide.wrap(Block()), Block())
    with pytest.raises(RuntimeError, match="Ebbtide cannot act inside a compiled graph"):
        torch.compile(model, backend="eager", fullgraph=True)(batch())


def test_a_graph_too_large_for_the_budget_names_the_limit():
    model = ebbtide.wrap(torch.compile(tower(), backend="aot_eager"), **tight(OFFLOAD))
    with pytest.raises(ebbtide.BudgetError, match="Compile each block"):
        plain_step(model)


def test_a_transform_of_a_wrapped_model_is_exact_and_names_the_limit():
    def per_sample_gradients(model):
        def loss(weights, row):
            return torch.func.functional_call(model, weights, row).sum()

        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        return torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, rows)

    model, rows = tower(), batch(4)
    plain = per_sample_gradients(model)
    with pytest.warns(UserWarning, match="torch.func transform.*without the budget"):
        wrapped = per_sample_gradients(ebbtide.wrap(model, **tight(RECOMPUTE)))
    torch.testing.assert_close(wrapped, plain, rtol=0, atol=0)
    assert_trains_exactly(model, RECOMPUTE)


def test_a_functional_call_with_ordinary_backward(mode):
    def step(model, _):
        weights = {name: weight * 2 for name, weight in model.named_parameters()}
        torch.func.functional_call(model, weights, batch()).square().mean().backward()

    check(tower, mode, step, explicit=True)


def test_a_torchscript_module(mode):
    check(lambda: torch.jit._trace.trace(tower(), batch(1)), mode)
