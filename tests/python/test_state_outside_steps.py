"""Other threads, other processes and custom kernels use state while it moves."""

import ctypes
import functools
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn

import ebbtide
import harness
import virtual_device
from large_models import (
    RUNGS,
    WIDTH,
    all_bits,
    backward,
    compare,
    options_for,
    start,
    usual_step,
    wide,
)
from measure import digest

pytestmark = [harness.ON_ANY_DEVICE, pytest.mark.needs_values]
SMALLEST = RUNGS["weights"]
WITH_HOST_POINTERS = pytest.mark.devices("cpu", "virtual")

frozen = functools.partial(wide, frozen=True)


def weights_of(model):
    return {str(at): layer[0].weight for at, layer in enumerate(model)}


def through_safetensors(weights):
    return safetensors.torch.load(
        safetensors.torch.save({k: w.detach() for k, w in weights.items()})
    )


def through_torch_save(weights):
    torch.save(weights, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


def on_a_side_stream(weights):
    with torch.Stream(harness.DEVICE):
        return {name: weight.to("cpu", copy=True) for name, weight in weights.items()}


@pytest.mark.parametrize("save", [through_safetensors, through_torch_save, on_a_side_stream])
def test_a_checkpoint_that_a_thread_saves_is_whole(save):
    if save is on_a_side_stream and harness.DEVICE == "cpu":
        pytest.skip("the CPU has no streams")
    want = [digest(weight) for weight in weights_of(start(make=frozen)[0]).values()]
    model, _ = start(options_for(SMALLEST), frozen)
    backward(model)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(5):
            saving = pool.submit(save, weights_of(model))
            while not saving.done():
                backward(model)
            assert [digest(saving.result()[name]) for name in weights_of(model)] == want
    assert ebbtide.stats(model).host_state_bytes > 0


@harness.ON_CPU_ONLY
def test_on_the_cpu_a_pointer_to_a_weight_stays_valid():
    model, optimizer = start(options_for(SMALLEST))
    usual_step(model, optimizer, 0)
    weights = list(weights_of(model).values())
    views = [(ctypes.c_char * w.nbytes).from_address(w.data_ptr()) for w in weights]
    for index in range(2):
        usual_step(model, optimizer, index)
    assert ebbtide.stats(model).moved_state_bytes > 0
    for view, weight in zip(views, weights, strict=True):
        assert digest(torch.frombuffer(view, dtype=weight.dtype).view_as(weight)) == digest(weight)


def halve_on_another_thread(tensors):
    thread = threading.Thread(target=lambda: [tensor.data.mul_(0.5) for tensor in tensors])
    thread.start()
    thread.join()


def test_another_thread_edits_frozen_weights_between_steps():
    def step(model, optimizer, index):
        usual_step(model, optimizer, index)
        halve_on_another_thread(weights_of(model).values())

    compare(SMALLEST, step, make=frozen)


def fill_by_pointer(tensors):
    """As a Triton kernel would."""
    if harness.DEVICE != "cpu":
        torch.accelerator.synchronize()
    for tensor in tensors:
        row = torch.randint(WIDTH, (), device="cpu").item()
        ctypes.memset(tensor.data_ptr() + row * WIDTH * 4, 0, WIDTH * 4)


class Codebook(nn.Module):
    """Forward writes its buffer after reading it, and the next one's before that is read."""

    def __init__(self, write):
        super().__init__()
        self.register_buffer("codes", torch.randn(WIDTH, WIDTH) / 8)
        self.bias, self.write, self.next = nn.Parameter(torch.zeros(WIDTH)), write, []

    def forward(self, x):
        with torch.no_grad():
            shift = x @ self.codes
        self.write([self.codes, *(each.codes for each in self.next)])
        return (x + shift + self.bias).tanh()


@pytest.mark.parametrize(
    "write", [halve_on_another_thread, pytest.param(fill_by_pointer, marks=WITH_HOST_POINTERS)]
)
def test_a_write_to_a_buffer_in_the_middle_of_forward_is_never_lost(write):
    def make():
        model = nn.Sequential(*(Codebook(write) for _ in range(32)))
        for at, block in enumerate(model[:-1]):
            block.next.append(model[at + 1])
        return model

    compare(SMALLEST, make=make, options={"recompute": False})
    if harness.DEVICE == "virtual":
        # A fetch that the write overlaps is thrown away.
        overlap = "race: aten::mul_ on default is not ordered after copy on in"
        assert set(virtual_device.take_faults()) <= {overlap}


@harness.ON_CPU_ONLY
def test_weights_that_are_shared_in_mid_run_stay_shared():
    def run(options):
        model, optimizer = start(options)
        usual_step(model, optimizer, 0)
        model.share_memory()
        for index in range(2):
            usual_step(model, optimizer, index)
        assert all(weight.is_shared() for weight in model.parameters())
        return all_bits(model, optimizer)

    assert run(options_for(RUNGS["gradients"])) == run(None)
