"""What holds on any accelerator: on a GPU, and on the virtual one."""

import functools
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional

import ebbtide
import harness
from harness import ROWS, WIDTH, batch, check, plain_step, tight, tower
from measure import Trainer
from workloads import WORKLOADS

pytestmark = pytest.mark.devices("cuda", "virtual")


@pytest.mark.parametrize("name", ["randla", "bert", "bert-sdpa", "marian-longest"])
@pytest.mark.devices("cuda")
def test_trains_bit_equal_inside_the_budget(name, mode):
    def run(options=None):
        gc.collect()
        return Trainer(functools.partial(WORKLOADS[name], "small", 32, "cuda"), options).run(4)

    plain = run()
    assert run().results == plain.results, "two plain runs differ, so nothing can be compared"
    budget = int(0.6 * max(plain.peak_bytes))
    wrapped = run(
        {"budget": budget, **mode} | ({"host_budget": "4GiB"} if mode["host_budget"] else {})
    )
    assert wrapped.results == plain.results
    assert max(wrapped.peak_bytes) <= budget
    assert all(harness.evicted(stats, mode) for stats in wrapped.stats[1:])


def test_planned_steps_peak_as_predicted(mode):
    run = check(tower, mode, steps=5)
    last = run.stats[-1]
    assert last.peak_bytes == pytest.approx(run.peak_bytes[-1], rel=0.01)
    assert 0.95 * last.predicted_peak_bytes <= run.peak_bytes[-1] <= last.predicted_peak_bytes


def test_training_on_a_stream_of_its_own(mode):
    with torch.Stream(harness.DEVICE):
        check(tower, mode)
        torch.accelerator.synchronize()


def test_a_new_stream_for_each_step(mode):
    streams = [torch.Stream(harness.DEVICE) for _ in range(2)]

    def step(model, index):
        stream, outer = streams[index % 2], torch.accelerator.current_stream()
        stream.wait_stream(outer)
        with stream:
            plain_step(model)
        outer.wait_stream(stream)

    check(tower, mode, step, steps=4)


def test_batches_that_a_side_stream_prefetches(mode):
    loader = torch.Stream(harness.DEVICE)

    def step(model, _index):
        compute = torch.accelerator.current_stream()
        with loader:
            x = batch()
        compute.wait_stream(loader)
        # Programs get by without this, because autograd holds the batch until backward.
        if "forward" not in vars(model):
            x.record_stream(compute)
        output = model(x)
        del x
        output.square().mean().backward()
        loader.wait_stream(compute)

    check(tower, mode, step)


def test_a_backward_that_reads_its_saved_tensor_on_a_side_stream(mode):
    side = torch.Stream(harness.DEVICE)

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            compute = torch.accelerator.current_stream()
            side.wait_stream(compute)
            with side:
                slope = ctx.saved_tensors[0].cos()
            compute.wait_stream(side)
            slope.record_stream(compute)
            return gradient * slope

    check(lambda: tower(lambda _, x: Sine.apply(x * 2)), mode)


def test_a_second_runtime_evicts_what_the_first_holds_on_their_card():
    first = ebbtide.wrap(tower(), **tight(harness.RECOMPUTE, 60))
    options = tight(harness.RECOMPUTE, 24)
    second = ebbtide.wrap(tower(), **options)
    hidden = first(batch())
    assert torch.accelerator.memory_allocated() > options["budget"]
    output = second(hidden)
    assert torch.accelerator.memory_allocated() <= options["budget"]
    del hidden, output


def test_a_branch_that_runs_on_a_side_stream(mode):
    side = torch.Stream(harness.DEVICE)

    def branch(_, x):
        compute = torch.accelerator.current_stream()
        side.wait_stream(compute)
        with side:
            y = x.cos()
        x.record_stream(side)
        compute.wait_stream(side)
        y.record_stream(compute)
        return (x + y).sin().sin()

    check(lambda: tower(branch), mode, share=0.75)


def test_batch_norm_advances_its_statistics_once(mode):
    def setup(block):
        block.norm = nn.BatchNorm2d(WIDTH)

    def normalise(block, x):
        return block.norm(x.view(-1, WIDTH, 4, 4)).view_as(x)

    check(lambda: tower(normalise, setup), mode)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_fused_attention_with_dropout(kernel, mode):
    if kernel == "FLASH_ATTENTION" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no flash attention")

    def attend(_, x):
        heads = x.view(ROWS // 64, 1, 64, WIDTH).half()
        with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, kernel)):
            mixed = functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2)
        return mixed.float().reshape_as(x)

    check(lambda: tower(attend, depth=16), mode, share=0.7)


@pytest.mark.devices("cuda")
def test_a_cudnn_rnn_with_dropout_between_dropouts(mode):
    def setup(block):
        block.rnn = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.3)

    def recur(block, x):
        output = block.rnn(functional.dropout(x, 0.1).view(8, -1, WIDTH))[0]
        return output.reshape_as(x).sin().sin().sin()

    check(lambda: tower(recur, setup, depth=12), mode, share=0.92)


@pytest.mark.devices("cuda")
def test_capture_into_a_cuda_graph_is_refused():
    model = ebbtide.wrap(tower().cuda(), budget="1GiB")
    x = batch().cuda()
    with (
        pytest.raises(RuntimeError, match="cannot be captured into a CUDA graph"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        model(x)
    model(x).sum().backward()
    assert ebbtide.stats(model).kept_bytes > 0


def test_room_is_made_for_a_new_op_at_which_a_step_leaves_its_plan(mode):
    options = tight(mode)
    model = ebbtide.wrap(tower(), **options)
    for copies in (0, 0, 6):
        model.zero_grad()
        torch.accelerator.reset_peak_memory_stats()
        output = model(batch())
        (torch.cat([output] * copies) if copies else output).sum().backward()
        del output
        assert torch.accelerator.max_memory_allocated() <= options["budget"]
    assert ebbtide.stats(model).plans_made == 1
