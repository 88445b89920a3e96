"""Ops whose CUDA kernels hide state or memory, and the ways to set up CUDA's allocator."""

import gc
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import ebbtide
import harness
import virtual_device
from harness import ROWS, WIDTH, batch, check, evicted, tight, tower, train

pytestmark = pytest.mark.devices("cuda", "virtual")


def scale():
    """On a card, tensors must dwarf the libraries' workspaces, and scans span many blocks."""
    return 64 if harness.DEVICE == "cuda" else 1


def large_step(model, _index=0):
    loss = model(batch(scale() * ROWS)).square().mean()
    loss.backward()
    return [loss]


@pytest.fixture
def _default_kernels(_on_device):
    """Most programs run without the deterministic algorithms that other tests ask of a card."""
    torch.use_deterministic_algorithms(False)


def tied_topk(_, x):
    order = x.round().topk(WIDTH // 2, sorted=False).indices
    return x * torch.cat([order, order], 1).to(x.dtype).cos()


def long_cumprod(_, x):
    return x * (1 + x.detach().flatten() * 1e-4).cumprod(0).view_as(x)


def long_logcumsumexp(_, x):
    return x * x.detach().flatten().logcumsumexp(0).view_as(x).cos()


@pytest.mark.parametrize(
    ("function", "name"),
    [(tied_topk, "topk"), (long_cumprod, "cumprod"), (long_logcumsumexp, "_logcumsumexp")],
)
@pytest.mark.usefixtures("_default_kernels")
def test_kernels_that_may_not_repeat_leave_every_replay_exact(function, name, mode):
    """Two plain runs may differ here, so the runtime's own comparison is the judge."""
    if harness.DEVICE == "virtual":
        virtual_device.configure(unrepeatable_op=f"aten::{name}")
    model = ebbtide.wrap(tower(function), verify="all", **tight(mode, 32 * scale()))
    for _ in range(3):
        large_step(model)
        assert evicted(ebbtide.stats(model), mode) > 0
    if harness.DEVICE == "virtual":
        assert virtual_device.count(f"op aten::{name}") == 3 * len(model)


def test_convolutions_inside_the_budget(mode):
    def setup(block):
        block.convolution = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)

    def convolve(block, x):
        return block.convolution(x.view(-1, WIDTH, 8, 8)).view_as(x)

    check(lambda: tower(convolve, setup, depth=16), mode, large_step, share=0.7)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize(
    ("kernel", "head_width"), [("FLASH_ATTENTION", 20), ("CUDNN_ATTENTION", 32)]
)
@pytest.mark.usefixtures("_default_kernels")
def test_attention_with_padded_heads_and_on_cudnn(kernel, head_width, mode):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has neither kernel")

    def attend(_, x):
        heads = x[:, :head_width].bfloat16().reshape(-1, 1, 128, head_width)
        with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, kernel)):
            mixed = functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.125)
        # Its backward adds with atomics, and cuDNN's kernel has no deterministic form.
        mixed = mixed.detach().float().reshape(-1, head_width)
        return x * functional.pad(mixed, (0, WIDTH - head_width), value=1)

    check(lambda: tower(attend, depth=16), mode, large_step, share=0.7)


@pytest.mark.devices("cuda")
def test_the_first_step_has_room_for_a_cudnn_rnn(mode):
    def make():
        model = tower(lambda block, x: block.recur(x) if hasattr(block, "recur") else x, depth=24)
        last = model[-1]
        last.rnn = nn.LSTM(WIDTH, WIDTH)
        last.recur = lambda x: last.rnn(x.view(64, -1, WIDTH))[0].reshape_as(x)
        return model

    check(make, mode, large_step, share=0.7)


@pytest.fixture
def _rounding_allocator(_on_device):
    torch._C._accelerator_setAllocatorSettings("roundup_power2_divisions:2")
    yield
    torch._C._accelerator_setAllocatorSettings("")


@pytest.mark.devices("cuda")
@pytest.mark.usefixtures("_rounding_allocator")
def test_the_budget_holds_where_the_allocator_rounds_by_half(mode):
    def step(model, _index):
        # Each activation is just above a power of two.
        model(batch(scale() * ROWS + 8)).square().mean().backward()

    def widen(_, x):
        return x + torch.cat([x] * 8).sin().view(8, *x.shape).sum(0)

    check(lambda: tower(widen), mode, step, share=0.4, steps=4)


@pytest.fixture
def limit_memory(_on_device):
    def limit(limit_bytes):
        gc.collect()
        torch.accelerator.empty_cache()
        fraction = limit_bytes / torch.accelerator.get_memory_info()[1]
        torch.cuda.set_per_process_memory_fraction(fraction)

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.devices("cuda")
def test_the_default_budget_is_within_the_memory_fraction(limit_memory):
    def make():
        return tower(depth=32)

    plain = train(make, large_step)
    limit_bytes = int(0.8 * max(plain.peak_bytes))
    limit_memory(limit_bytes)
    refusals = torch.accelerator.memory_stats()["num_ooms"]
    wrapped = train(make, large_step, {"recompute": True})
    assert wrapped.results == plain.results
    assert all(stats.recomputed_ops + stats.offloaded_bytes for stats in wrapped.stats)
    assert max(wrapped.peak_bytes) <= 0.75 * limit_bytes
    assert torch.accelerator.memory_stats()["num_ooms"] == refusals


def run_on_the_card(program, **environment):
    """Torch reads these settings once, so they need a process of their own."""
    opening = "import ebbtide, harness, torch; torch.set_default_device('cuda')\n"
    return subprocess.run(
        [sys.executable, "-c", opening + program],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
        capture_output=True,
        text=True,
    )


@pytest.mark.devices("cuda")
@pytest.mark.parametrize(
    ("variable", "value"),
    [("PYTORCH_ALLOC_CONF", "backend:cudaMallocAsync"), ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")],
)
def test_an_allocator_that_does_not_count_is_refused_by_name(variable, value):
    for program in (
        "ebbtide.wrap(harness.tower())",
        "harness.plain_step(ebbtide.wrap(harness.tower().cpu()).cuda())",
    ):
        done = run_on_the_card(program, **{variable: value})
        assert "no budget can be kept" in done.stderr
        assert variable in done.stderr


@pytest.mark.devices("cuda")
def test_a_pluggable_allocator_is_refused_by_name():
    program = """
pluggable = torch.cuda.memory.CUDAPluggableAllocator("libc.so.6", "malloc", "getpid")
torch.cuda.memory.change_current_allocator(pluggable)
ebbtide.wrap(torch.nn.ParameterList([torch.empty(1)]))
"""
    assert "under a pluggable allocator" in run_on_the_card(program).stderr


@pytest.mark.devices("cuda")
def test_the_budget_holds_where_each_product_allocates_its_workspace():
    program = """
harness.DEVICE = "cuda"
def step(model, _index):
    model(harness.batch(64 * harness.ROWS)).square().mean().backward()
harness.train(harness.tower, step, steps=1)
harness.check(lambda: harness.tower(depth=16), harness.RECOMPUTE, step)
"""
    done = run_on_the_card(
        program, TORCH_CUBLAS_WORKSPACE_CACHE="0", CUBLAS_WORKSPACE_CONFIG=":4096:8"
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.devices("cuda")
@pytest.mark.needs_values
def test_a_step_may_end_inside_an_unrelated_capture(mode):
    model = ebbtide.wrap(tower(), **tight(mode))
    x, graph = torch.ones(8), torch.cuda.CUDAGraph()
    loss = model(batch()).sum()
    loss.backward(retain_graph=True)
    with torch.cuda.graph(graph):
        del loss
        y = x + 1
    graph.replay()
    assert y.tolist() == [2] * 8
    harness.assert_trains_exactly(model, mode)
