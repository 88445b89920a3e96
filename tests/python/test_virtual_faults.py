"""The faults that other tests inject into the virtual accelerator really happen."""

import pytest
import torch

import virtual_device
from harness import OFFLOAD, plain_step, tight, tower, train

pytestmark = pytest.mark.devices("virtual")
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_unrepeatable_op_gives_slightly_other_bits_throughout(dtype):
    x = torch.rand(64, 64, dtype=dtype)
    exact = x.exp()
    virtual_device.configure(unrepeatable_op="aten::exp")
    first, second = x.exp(), x.exp()
    assert (first != second).any(1).all()
    assert torch.allclose(first, exact, rtol=0.07)
    assert torch.equal(x.sin(), x.sin())


def test_copies_from_the_host_can_be_corrupted():
    plain = train(tower, plain_step, steps=1)
    virtual_device.configure(corrupts_copies=True)
    assert train(tower, plain_step, tight(OFFLOAD), steps=1).results != plain.results


@pytest.mark.parametrize("dtype", FLOATS)
def test_freed_memory_reads_as_nan_with_other_bits_each_time(dtype):
    torch.zeros(64, dtype=dtype)
    seen = [torch.empty(64, dtype=dtype).cpu() for _ in range(2)]
    assert all(each.isnan().all() for each in seen)
    assert not torch.equal(*(each.view(torch.uint8) for each in seen))
